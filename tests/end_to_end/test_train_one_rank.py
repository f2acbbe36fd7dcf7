"""`naught train` in a process group of one, with each field of `Config`."""

import dataclasses

import pytest
import torch
from train_cases import assert_matches_plain_run, metrics, plain_run, prepare, run_job, tiny

import naught

EXACT = [
    {"sequence_tile": 8},
    *({"stage": stage} for stage in range(4)),
    *({"transport": transport} for transport in ("shared", "collective")),
    *({"elementwise": elementwise} for elementwise in (True, False)),
    *({"offload_optimizer": tier, "stage": stage} for tier in ("cpu", "disk") for stage in (0, 3)),
    *({"offload_parameters": tier} for tier in ("cpu", "disk")),
    *({"offload_activations": tier, "recompute": True} for tier in ("cpu", "disk")),
    {"offload_parameters": "disk", "offload_optimizer": "disk", "offload_folder": "scratch", "keep_gathered": 10**6},
    {"recompute": 0.5},
    {"units": ["MLP", "Attention"]},
    {"host_copy": True},
    {"round_size": 2},
    {"quantize": True},  # one rank sends nothing, so nothing is rounded
    {"timeout": 60},
]
ROUNDED = [
    {"precision": "bf16", "grad_precision": "bf16"},
    {"precision": "bf16", "offload_parameters": "disk"},
    {"state_precision": "int8"},
    {"precision": "bf16", "keep_fp32": ["LayerNorm"]},
    {"precision": "fp16", "loss_scale": 128.0},
]
NEED_MORE_RANKS = [
    {"replicas": 2},
    {"sequence_parallel": 2},
    {"expert_parallel": 2, "expert_plan": ["MLP"]},
    {"tensor_parallel": 2, "tensor_plan": {"head": "colwise"}, "partition_activations": True, "recompute": True},
    {"pipeline_parallel": 2, "schedule": "rounds", "chunks": 1, "round_size": 2},
]


def test_every_field_has_a_case():
    covered = {"device"}.union(*EXACT, *ROUNDED, *NEED_MORE_RANKS)
    assert covered == {field.name for field in dataclasses.fields(naught.Config)}


def named(fields):
    return ",".join(f"{name}={value}" for name, value in fields.items())


def train_on(rank, given):
    job = prepare(given, 1)
    run_job(job)
    return job


@pytest.mark.parametrize("fields", EXACT + ROUNDED, ids=named)
def test_one_rank_trains_like_plain_pytorch(ranks, tmp_path, fields):
    folder = {"offload_folder": str(tmp_path / "scratch")} if "offload_folder" in fields else {}
    for device in "cpu", "cuda":
        if device == "cuda" and fields.get("transport") == "shared":
            continue  # it is refused for GPUs
        given = tiny(tmp_path, **fields | folder, steps=2, device=device, output=str(tmp_path / device))
        (job,) = ranks(1).run(train_on, given, backend=device if device == "cuda" else None)
        if fields in EXACT:
            assert_matches_plain_run(given, job)
        else:
            torch.testing.assert_close(metrics(given), plain_run(job)[1]["loss"], rtol=2**-7, atol=0)


@pytest.mark.parametrize("fields", NEED_MORE_RANKS, ids=named)
def test_a_field_that_needs_more_ranks_is_named(tmp_path, fields):
    with pytest.raises(naught.ConfigError, match=next(iter(fields)).replace("_", "[-_]")):
        prepare(tiny(tmp_path, **fields), 1)
