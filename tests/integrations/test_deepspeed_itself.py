"""The same script under DeepSpeed itself and under naught. With `-s` it prints the largest differences."""

import importlib.machinery
import os
import sys

import deepspeed_cases as cases
import deepspeed_habits as habits
import pytest
import torch
from harness import skip_unless_in_ci
from harness.ranks import Ranks

from naught.deepspeed_config import read
from naught.integrations import deepspeed as stand_in

RUNS = {
    "sgd": (cases.SGD, "WarmupCosineLR", {}),
    "sgd, not clipped": (cases.SGD, "WarmupLR", {"gradient_clipping": 0}),
    "adam": (cases.ADAM, "WarmupDecayLR", {"gradient_clipping": 0.5}),
    "adam, one cycle": (cases.ADAM, "OneCycle", {}),
}


@pytest.fixture(scope="module")
def job():
    """Processes of its own, since DeepSpeed changes torch as it is imported."""
    if importlib.machinery.PathFinder.find_spec("deepspeed") is None:
        skip_unless_in_ci("compares with DeepSpeed, which is not installed: run `make deepspeed`")
    job = Ranks(2)
    yield job
    job.stop()


def real(rank):
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    if sys.modules["deepspeed"] is None:  # the harness hides it
        del sys.modules["deepspeed"]
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would be compiled first
    deepspeed.init_distributed("gloo")
    return deepspeed


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_losses_rates_and_norms_are_deepspeeds_for_twenty_steps(job, ranks, stage, run):
    optimizer, scheduler, more = RUNS[run]
    config = cases.config_of(stage, optimizer, scheduler, **more)
    theirs = job.run(lambda rank: cases.train(real(rank), config))
    ours = ranks(2).run(lambda rank: cases.train(stand_in, config, device="cpu"))
    # DeepSpeed does not measure the norm at every stage unless it clips.
    for name, tolerance in {"loss": 1e-5, "lr": 1e-12, "norm": 1e-5 if more.get("gradient_clipping", 1) else 0}.items():
        a, b = (torch.tensor([seen[name] for seen in side], dtype=torch.float64) for side in (ours, theirs))
        if tolerance:
            print(f"stage {stage}, {run}: {name} differs by {(a - b).abs().max():.1e} at most")
            torch.testing.assert_close(a, b, rtol=tolerance, atol=0)


@pytest.mark.parametrize(("habit", "stage"), habits.CASES, ids=lambda value: getattr(value, "__name__", value))
def test_a_scripts_habit_has_deepspeeds_result(job, ranks, tmp_path, habit, stage):
    theirs = job.run(lambda rank: habit(habits.Script(real(rank), stage, tmp_path / "theirs")))
    ours = ranks(2).run(lambda rank: habit(habits.Script(stand_in, stage, tmp_path / "ours", device="cpu")))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=habits.TOLERANCES.get(habit, 1e-6))


SCHEDULES = [
    *cases.SCHEDULERS.items(),
    ("WarmupLR", {"warmup_num_steps": 1, "warmup_min_lr": [0.001, 0.002], "warmup_max_lr": [0.1, 0.2]}),
    ("WarmupDecayLR", {"warmup_num_steps": 12, "total_num_steps": 7}),
    ("WarmupCosineLR", {"warmup_num_steps": 7, "total_num_steps": 30, "warmup_type": "linear", "cos_min_ratio": 0.2}),
    ("LRRangeTest", {"lr_range_test_step_size": 3, "lr_range_test_step_rate": 0.5}),
    ("OneCycle", {"cycle_min_lr": 0.1, "cycle_max_lr": 0.3, "cycle_first_step_size": 9, "cycle_first_stair_count": 4}),
    ("OneCycle", {"cycle_min_lr": 0.1, "cycle_max_lr": 0.3, "cycle_first_step_size": 5, "cycle_momentum": False}),
]


def options_along(make):
    optimizer = torch.optim.Adam([{"params": [torch.zeros(1)], "lr": lr} for lr in (0.03, 0.007)])
    scheduler, seen = make(optimizer), []
    for _ in range(40):
        seen += [value for group in optimizer.param_groups for value in (group["lr"], *group["betas"])]
        scheduler.step()
    return seen


@pytest.mark.parametrize(("name", "params"), SCHEDULES)
def test_each_schedule_is_deepspeeds(job, name, params):
    def theirs(rank):
        make = getattr(real(rank).runtime.lr_schedules, name)
        return options_along(lambda optimizer: make(optimizer, **params))

    ours = options_along(read({"scheduler": {"type": name, "params": params}}).scheduler.build)
    assert ours == pytest.approx(job.run(theirs)[0], rel=1e-12, abs=1e-18)
