"""`naught train --deepspeed FILE`."""

import math

import pytest
import torch
from train_cases import deepspeed_file, metrics, prepare, run_job, tiny, train

from naught import Config, ConfigError, LossScale
from naught.train.data.batches import SampleOrder, Sequences
from naught.train.job import Job
from naught.train.models.gpt import GPT

MICRO, ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
ALL_AUTO = {
    **dict.fromkeys(("train_batch_size", MICRO, ACCUMULATION, "gradient_clipping"), "auto"),
    **{name: {"enabled": "auto"} for name in ("bf16", "fp16")},
    "zero_optimization": {"stage": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"),
    },
}
SPELT_OUT = {
    MICRO: 1,
    ACCUMULATION: 2,
    "gradient_clipping": 0.5,
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "none"}},
    "bf16": {"enabled": False},
    "optimizer": {"type": "SGD", "params": {"lr": 0.2, "momentum": 0.9, "weight_decay": 0.01}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_min_lr": 0.01, "warmup_max_lr": "auto", "warmup_num_steps": 3, "total_num_steps": 6},
    },
}


def given_with(tmp_path, keys, **flags):
    unset = dict.fromkeys(("batch_size", "steps", "precision"))
    return tiny(tmp_path, **{**unset, **flags}, deepspeed=deepspeed_file(tmp_path, **keys))


def test_a_file_decides_the_run_also_when_it_resumes_on_fewer_ranks(tmp_path, ranks):
    job = prepare(given := given_with(tmp_path, SPELT_OUT, transport="collective"), 2)
    assert (job.batch_size, job.micro_batch, job.steps, job.options.config().stage) == (4, 1, 6, 2)
    sent = job.dumps()
    ranks(2).run(lambda rank: run_job(Job.loads(sent), stop_after=3))
    train({"resume": True, "output": given["output"]})

    rates = [0.01, 0.01, 0.01 + 0.19 * math.log(2, 3), 0.2, 0.2, 0.01 + 0.19 * 2 / 3]
    torch.manual_seed(0)
    model, sequences, losses = GPT(2, 32), Sequences(tmp_path / "run/tokens", job.tokens, 16), []
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=0.01)
    for step, optimizer.param_groups[0]["lr"] in enumerate(rates):
        batch = sequences.batch(SampleOrder(len(sequences), 2, seed=0).take(4 * step, 4))
        loss = torch.nn.functional.cross_entropy(model(batch.inputs).flatten(0, 1), batch.labels.flatten())
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert metrics(given, "lr") == pytest.approx(rates) and metrics(given) == pytest.approx(losses, abs=1e-5)


def test_flags_fill_in_what_the_file_leaves_auto(tmp_path):
    flags = {"lr": 0.02, "warmup": 2, "steps": 9, "weight_decay": 0.3, "clip": 2.0, "batch_size": 5, "micro_batch": 2}
    job = prepare(given_with(tmp_path, ALL_AUTO, precision="fp16", stage=1, **flags), 2)
    assert (job.batch_size, job.micro_batch, job.options.clip) == (5, 2, 2.0)
    assert job.options.config() == Config(stage=1, device="cpu", precision="fp16", loss_scale=LossScale(hysteresis=2))
    assert job.optimizer.params == {"lr": 0.02, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.3}
    schedule = {"warmup_max_lr": 0.02, "warmup_num_steps": 2, "total_num_steps": 9}
    assert job.scheduler.params.items() >= schedule.items()


@pytest.mark.parametrize(("keys", "precision"), [(ALL_AUTO, "bf16"), (SPELT_OUT, "fp32"), ({}, "fp32")])
def test_the_hardware_chooses_the_precision_only_where_the_file_says_auto(tmp_path, monkeypatch, keys, precision):
    monkeypatch.setattr("naught.hardware.has_native_bf16", lambda device: True)
    assert prepare(given_with(tmp_path, keys)).options.config().precision == precision


@pytest.mark.parametrize(
    ("keys", "flags", "sizes"),
    [
        ({"train_batch_size": 12, ACCUMULATION: 3}, {}, (12, 2)),
        ({MICRO: 3}, {}, (6, 3)),
        ({MICRO: 3, "train_batch_size": "auto"}, {"batch_size": 12}, (12, 3)),
        ({ACCUMULATION: 4}, {}, (16, 2)),
    ],
)
def test_two_batch_sizes_give_the_third(tmp_path, keys, flags, sizes):
    job = prepare(given_with(tmp_path, keys, **flags), 2)
    assert (job.batch_size, job.micro_batch) == sizes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"stage": 3}, "--stage 3 contradicts .*ds.json, which means --stage 2"),
        ({"offload_optimizer": "cpu"}, "which means --offload-optimizer none"),
        ({"precision": "bf16"}, "which has bf16.enabled false"),
        ({"lr": 0.1}, "--lr 0.1 contradicts .* optimizer.params.lr 0.2"),
        ({"clip": 0.0}, "gradient_clipping 0.5"),
        ({"micro_batch": 2}, f"{MICRO} 1"),
        ({"batch_size": 3}, "train_batch_size, 3, is not equal to"),
        ({"warmup": 1}, "warmup_num_steps 3"),
        ({"lr_schedule": "linear"}, "which has the scheduler WarmupDecayLR"),
        ({"steps": 7}, "--steps 7 contradicts .*total_num_steps 6"),
    ],
    ids=str,
)
def test_a_flag_that_contradicts_the_file_is_refused(tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        prepare(given_with(tmp_path, SPELT_OUT, **flags))


def test_a_flag_that_agrees_with_the_file_is_taken(tmp_path):
    assert prepare(given_with(tmp_path, SPELT_OUT, stage=2, lr=0.2, precision="fp32", batch_size=2, steps=4)).steps == 4


@pytest.mark.filterwarnings("ignore::naught.NaughtWarning")
def test_a_skipped_step_does_not_advance_the_schedule_even_across_a_resume(tmp_path):
    halving = {"type": "ExponentialLR", "params": {"gamma": 0.5}}
    keys = {"fp16": {"enabled": True, "initial_scale_power": 22, "hysteresis": 1}, "scheduler": halving}
    train(given := given_with(tmp_path, keys, lr=0.001, steps=9, batch_size=2, sample=0), stop_after=7)
    train({"resume": True, "output": given["output"]})
    skipped = [norm is None for norm in metrics(given, "grad_norm")]
    assert skipped[0] and not all(skipped[:7])
    assert metrics(given, "lr") == pytest.approx([0.001 * 0.5 ** skipped[:step].count(False) for step in range(9)])
