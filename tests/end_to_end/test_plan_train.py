"""The planner in `naught train`: its advice after running out of memory, and `--auto`."""

import functools

import pytest
from train_cases import assert_matches_plain_run, prepare, run_job, tiny

import naught
from naught import ConfigError
from naught.planning.hosts import machine_of
from naught.planning.language import language_workload
from naught.planning.memory import fixed_runtime, needed
from naught.planning.search import Space
from naught.planning.transformer import transformer_of
from naught.train.advice import advise, advise_on


@functools.cache
def workload_of(parameters, gpu):
    model = transformer_of(int(parameters), layers=32)
    return language_workload(model, 4096, "adamw", naught.Config(precision="bf16"), gpu)


@pytest.mark.parametrize(
    ("gpu", "parameters", "stage", "micro_batch", "advised"),
    [
        (True, 7e9, 1, 1, "--stage 3"),
        (True, 7e9, 3, 16, "--micro-batch 1"),
        (True, 25e9, 3, 1, "--recompute --offload-optimizer cpu"),
        (False, 7e9, 3, 1, "--recompute --offload-optimizer disk"),
    ],
)
def test_advice_picks_the_cheapest_flags_that_fit(gpu, parameters, stage, micro_batch, advised):
    machine, fields = machine_of("a100" if gpu else "cpu", True, 4), {"stage": stage, "precision": "bf16"}
    space = Space(workload_of(parameters, gpu), machine, fields, 4 * micro_batch, micro_batch)
    [line] = [line for line in advise(space, 80 * 10**9).splitlines() if "<- try this" in line]
    assert line.endswith(f"GB  {advised}   <- try this")


def test_advice_on_a_job_comes_from_its_own_model(tmp_path):
    job = prepare(tiny(tmp_path, layers=8, width=256, sequence=512, batch_size=64, held_out=0, stage=1))
    advice = advise_on(job, host=True)
    assert f"({16 * job.shape.parameters / 1e6:.0f} MB of model states" in advice and "<- try this" in advice


def test_auto_trains_as_plain_pytorch_does_and_keeps_the_flags_that_are_given(tmp_path, ranks):
    job = prepare(given := tiny(tmp_path, auto=True, stage=2), 2)
    assert job.options.config().stage == 2 and job.options.micro_batch is not None
    ranks(2).run(lambda rank: run_job(job))
    assert_matches_plain_run(given, job)


@pytest.mark.slow
def test_auto_saves_memory_only_where_it_must(tmp_path, monkeypatch):
    def chosen(room, **flags):
        monkeypatch.setattr("naught.hardware.available_memory", lambda: int(needed(fixed_runtime(False)) + room))
        sizes = {"layers": 8, "width": 128, "sequence": 4096, "batch_size": 8, "held_out": 0}
        options = prepare(tiny(tmp_path, auto=True, overwrite=True, **sizes, **flags)).options
        return options.micro_batch, bool(options.config().recompute)

    assert chosen(20e9) == (8, False)
    assert chosen(1e9) == (2, False)
    assert chosen(1e9, micro_batch=4) == (4, True)
    with pytest.raises(ConfigError, match=r"no configuration that fits.*It fits on devices of"):
        chosen(1e6)
