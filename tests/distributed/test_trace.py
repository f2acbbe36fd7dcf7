"""NAUGHT_TRACE."""

import json
import os
from unittest import mock

import pytest
from harness.mixtures import own_mixture
from harness.models import Stack, regression, sgd
from harness.oracle import draw

import naught


def test_one_file_has_every_ranks_gathers_reductions_waits_and_steps(ranks, tmp_path):
    path = tmp_path / "trace.json"
    path.write_text("an older trace")

    def task(rank):
        model = Stack(2)
        optimizer = sgd(model)
        with mock.patch.dict(os.environ, NAUGHT_TRACE=str(path)):
            naught.shard(model, optimizer, transport="collective")
        for step in range(2):
            regression(model, draw(rank, step)).backward()
            optimizer.step()
        naught.close(model)
        naught.close(naught.shard(Stack(3))[0])

    ranks(2).run(task)
    events = json.loads(path.read_text())
    for rank in range(2):
        spans = [each for each in events if each["pid"] == rank and each["ph"] == "X"]
        lanes = {each["name"]: each["tid"] for each in spans}
        assert lanes["gather blocks.1"] == lanes["reduce blocks.0"] != lanes["wait for gather blocks.1"]
        assert any(name.startswith("wait for the other ranks in optimizer.step()") for name in lanes)
        first, second = (each for each in spans if each["name"] == "step SGD")
        between = [each for each in spans if first["ts"] + first["dur"] < each["ts"] < second["ts"]]
        assert sum(each["cat"] == "reduce" for each in between) == 4


def test_experts_have_tracks_of_their_own(ranks, tmp_path):
    def task(rank):
        model = own_mixture(count=4, depth=1)
        with mock.patch.dict(os.environ, NAUGHT_TRACE=str(tmp_path / "trace.json")):
            naught.shard(model, sgd(model), expert_parallel=2, expert_plan="experts")
        regression(model, draw(rank, 0)).backward()
        naught.full_state_dict(model)
        naught.close(model)
        naught.close(naught.shard(Stack(3))[0])

    ranks(2).run(task)
    events = [each for each in json.loads((tmp_path / "trace.json").read_text()) if each["pid"] == 0]
    titles = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    tracks = {titles[each["tid"]] for each in events if each["ph"] == "X"}
    assert tracks == {"compute", "transfers", "expert transfers", "experts"}


def test_a_trace_that_one_rank_cannot_write_is_refused_on_all(ranks, tmp_path):
    def task(rank):
        environment = {"NAUGHT_TRACE": str(tmp_path / "missing" / "trace.json")} if rank else {}
        with mock.patch.dict(os.environ, environment), pytest.raises(naught.ConfigError, match="cannot be written"):
            naught.shard(Stack())

    ranks(2).run(task)
