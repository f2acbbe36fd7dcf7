"""Scripts that were written for DeepSpeed, on its stand-in. test_deepspeed_itself.py compares with the real one."""

import argparse
import contextlib
import io
import re
import runpy
import sys
import warnings
from pathlib import Path

import deepspeed_cases as cases
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import device
from harness.models import Stack, regression
from harness.ranks import transport_of
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import naught
from naught.deepspeed_config import read
from naught.integrations import deepspeed

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"train_micro_batch_size_per_gpu": 5, "gradient_clipping": 0, "zero_optimization": {"stage": 3}}


def plain_losses(config):
    """Each rank's losses, from one process that runs the micro-batches of both."""
    settings, (model, data) = read(config), cases.model_and_data()
    optimizer = settings.optimizer.build(model.parameters())
    scheduler, losses = settings.scheduler.build(optimizer), [[], []]
    loaders = [DataLoader(data, cases.MICRO_BATCH, sampler=DistributedSampler(data, 2, rank)) for rank in range(2)]
    for index, batches in enumerate(zip(*loaders, strict=True), 1):
        for seen, (x, y) in zip(losses, batches, strict=True):
            loss = F.mse_loss(model(x), y)
            (loss / 2 / cases.ACCUMULATION).backward()
            seen.append(loss.item())
        if index % cases.ACCUMULATION == 0:
            if settings.clip:
                nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return losses


@pytest.mark.halved
@pytest.mark.parametrize(
    ("stage", "optimizer", "scheduler", "clip", "backend"),
    [
        (0, cases.SGD, "LRRangeTest", 0.5, "collective"),
        (1, cases.SGD, "WarmupLR", 0, "shared"),
        (2, cases.ADAM, "OneCycle", 0.5, "collective"),
        (3, cases.SGD, "WarmupCosineLR", 0.5, "collective"),
        (3, cases.ADAM, "WarmupCosineLR", 0.5, "cuda"),
        (3, {"type": "Lamb", "params": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}}, "WarmupLR", 1, "shared"),
        (3, {"type": "Lion", "params": {"weight_decay": 0.1}}, "WarmupDecayLR", 1, "shared"),
    ],
)
def test_a_script_trains_like_one_process(ranks, stage, optimizer, scheduler, clip, backend):
    config = cases.config_of(stage, optimizer, scheduler, gradient_clipping=clip)
    seen = ranks(2).run(
        lambda rank: cases.train(deepspeed, config, transport=transport_of(backend), device=device())["loss"],
        backend=backend,
    )
    torch.testing.assert_close(torch.tensor(seen), torch.tensor(plain_losses(config)), rtol=1e-5, atol=1e-5)


def start(config=SMALL, model=None, **arguments):
    torch.manual_seed(0)
    config = {"optimizer": cases.SGD} | config
    return deepspeed.initialize(model=model or Stack(depth=2), config=config, device="cpu", **arguments)[0]


def advance(engine, micro_batches, factor=1.0):
    for _ in range(micro_batches):
        generator = torch.Generator().manual_seed(engine.micro_steps * 2 + engine.global_rank)
        engine.backward(regression(engine, generator) * factor)
        engine.step()


def test_an_overflow_skips_the_update_and_the_scheduler_and_lowers_the_scale_the_second_time(ranks):
    def script(rank):
        scheduler = {"type": "LRRangeTest", "params": {"lr_range_test_step_size": 1}}
        engine = start(SMALL | {"fp16": {"enabled": True, "initial_scale_power": 4}, "scheduler": scheduler})
        seen = []
        for overflows in False, True, True, False:
            advance(engine, 1, 1e9 if overflows and rank == 1 else 1)
            optimizer = engine.optimizer
            seen.append((engine.was_step_applied(), optimizer.overflow, optimizer.cur_scale, engine.get_lr()[0]))
        assert seen == [
            (True, False, 16, 2e-3),
            (False, True, 16, 2e-3),
            (False, True, 8, 2e-3),
            (True, False, 8, 3e-3),
        ]
        assert (engine.global_steps, engine.skipped_steps, engine.global_samples) == (4, 2, 40)

    ranks(2).run(script)


def test_a_resumed_script_is_the_one_that_never_stopped(ranks, tmp_path):
    config = cases.config_of(3, cases.ADAM, "OneCycle")

    def script(rank):
        engine = start(config)
        with pytest.warns(naught.NaughtWarning, match="no checkpoint was loaded"):
            assert engine.load_checkpoint(tmp_path) == (None, None)
        advance(engine, 6)
        assert engine.save_checkpoint(tmp_path, client_state={"epoch": 7})
        saved = naught.full_state_dict(engine.module)
        advance(engine, 4)
        engine.save_checkpoint(tmp_path, tag=5, save_latest=False)

        resumed = start(config)
        advance(resumed, 1)  # the load ends a step that has begun
        assert resumed.load_checkpoint(tmp_path) == (str(tmp_path / "global_step3"), {"epoch": 7})
        advance(resumed, 4)
        assert (resumed.global_steps, resumed.global_samples, resumed.get_lr()) == (5, 60, engine.get_lr())
        torch.testing.assert_close(*(naught.full_state_dict(each.module) for each in (resumed, engine)), rtol=0, atol=0)

        fresh = start(cases.config_of(1, cases.SGD, "WarmupLR"))
        fresh.load_checkpoint(tmp_path, "global_step3", load_module_only=True)
        assert (fresh.global_steps, fresh.get_lr()) == (0, [0])
        torch.testing.assert_close(naught.full_state_dict(fresh.module), saved, rtol=0, atol=0)

    ranks(2).run(script)
    assert (tmp_path / "latest").read_text() == "global_step3"


def test_checkpoints_that_cannot_work_are_refused_on_all_ranks(ranks, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "mp_rank_00_model_states.pt").touch()
    (tmp_path / "latest").write_text("theirs\r\n")

    def script(rank):
        engine = start()
        with pytest.raises(naught.CheckpointError, match="mp_rank_00_model_states.pt is truncated or altered"):
            engine.load_checkpoint(tmp_path)
        with pytest.raises(naught.CheckpointError, match="different tags"):
            engine.save_checkpoint(tmp_path, tag=rank)
        with pytest.raises(naught.CheckpointError, match="cannot be a tag"):
            engine.save_checkpoint(tmp_path, tag="latest")
        with pytest.raises(naught.CheckpointError, match="missing"):
            engine.load_checkpoint(tmp_path, tag="missing")
        with pytest.raises(naught.CheckpointError, match="save_16bit_model failed"):
            engine.save_16bit_model(tmp_path / "latest")
        advance(engine, 1)

    ranks(2).run(script)


def test_the_16_bit_model_loads_into_a_plain_one(ranks, tmp_path):
    def script(rank):
        model = Stack(depth=2)
        model.first.requires_grad_(False)
        engine = start(SMALL | {"bf16": {"enabled": True}}, model)
        advance(engine, 2)
        engine.save_16bit_model(tmp_path)
        engine.save_16bit_model(tmp_path, "trained.bin", exclude_frozen_parameters=True)
        return naught.full_state_dict(engine.module)

    masters = ranks(2).run(script)[0]
    whole, trained = (torch.load(tmp_path / name, weights_only=True) for name in ("pytorch_model.bin", "trained.bin"))
    torch.testing.assert_close(dict(whole), {key: value.bfloat16() for key, value in masters.items()}, rtol=0, atol=0)
    assert whole.keys() - trained.keys() == {"first.weight", "first.bias"}


@pytest.mark.parametrize("modifier", [0, 1])
def test_zero_init_defers_the_weights_and_gathered_parameters_takes_the_modifiers_writes(ranks, modifier):
    def script(rank):
        torch.manual_seed(0)
        with deepspeed.zero.Init(config_dict_or_path=SMALL, remote_device="cpu"):
            model = Stack(depth=2)
            with deepspeed.zero.GatheredParameters(model.first.bias, modifier_rank=0):
                nn.init.ones_(model.first.bias)
        assert "Deferred" in repr(model.first.weight)
        engine = start(model=model, transport="collective")
        with deepspeed.zero.GatheredParameters(engine.last.parameters(), modifier_rank=modifier):
            model.last.weight.data.fill_(rank + 5)
        return naught.full_state_dict(model)

    torch.manual_seed(0)
    expected = Stack(depth=2).state_dict()
    expected["first.bias"].fill_(1)
    expected["last.weight"].fill_(modifier + 5)
    for state in ranks(2).run(script):
        torch.testing.assert_close(state, expected, rtol=0, atol=0)


def test_the_scripts_own_optimizer_and_scheduler_win_and_only_its_parameters_are_clipped(ranks):
    def script(rank):
        torch.manual_seed(0)
        model, plain = Stack(depth=2), Stack(depth=2)
        plain.load_state_dict(model.state_dict())
        config = SMALL | {"optimizer": {"type": "OneBitAdam"}, "gradient_clipping": 0.01}
        told = pytest.warns(naught.NaughtWarning, match="own optimizer replaces the config's")
        with told if rank == 0 else contextlib.nullcontext():
            engine = start(
                config,
                model,
                model_parameters=model.last.parameters(),
                optimizer=lambda parameters: deepspeed.ops.adam.FusedAdam(parameters, lr=0.5),
                lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1),
            )
        advance(engine, 1)
        for seed in range(2):
            (regression(plain, torch.Generator().manual_seed(seed)) / 2).backward()
        norm = nn.utils.get_total_norm([parameter.grad for parameter in plain.last.parameters()])
        assert (engine.get_global_grad_norm(), *engine.get_lr()) == pytest.approx((norm.item(), 0.05))
        assert (type(engine.optimizer), engine.optimizer.defaults["weight_decay"]) == (torch.optim.AdamW, 0)
        assert naught.full_grad(model.first.weight) is None

    ranks(2).run(script)


def test_the_script_may_resize_the_batch_and_choose_the_boundary(ranks):
    def script(rank):
        engine = start()
        engine.set_train_batch_size(30)
        advance(engine, 5)
        assert (engine.get_batch_info(), engine.global_steps) == ((30, 5, 3), 1)
        engine.set_gradient_accumulation_boundary(False)
        advance(engine, 1)
        assert engine.global_steps == 1
        engine.set_gradient_accumulation_boundary(True)
        advance(engine, 1)
        assert engine.global_steps == 2

    ranks(2).run(script)


def test_without_an_optimizer_the_engine_evaluates(ranks):
    def script(rank):
        torch.manual_seed(0)
        model, x = Stack(depth=2), torch.randn(3, 7)
        expected = model(x)
        engine, *others = deepspeed.initialize(model=model, config=SMALL, device="cpu")
        assert others == [None, None, None] and not engine.eval().module.training
        torch.testing.assert_close(deepspeed.checkpointing.checkpoint(engine, x), expected)
        loader = deepspeed.utils.RepeatingLoader(engine.deepspeed_io(range(4), route="eval"))
        assert [next(loader).tolist() for _ in range(2)] == [[rank, rank + 2]] * 2
        assert (deepspeed.comm.get_rank(), deepspeed.comm.get_world_size()) == (rank, 2)
        with pytest.raises(naught.UsageError, match="needs an optimizer"):
            engine.step()

    ranks(2).run(script)


def test_mistakes_are_named_before_the_model_is_changed(ranks):
    def script(rank):
        model = Stack(depth=2)
        for message, config, arguments in [
            ("train_batch_size, 7, is not a multiple", {"train_batch_size": 7}, {}),
            ('gradient_clipping is "auto"', SMALL | {"gradient_clipping": "auto"}, {}),
            ("two configs", SMALL, {"args": argparse.Namespace(deepspeed_config="other.json")}),
            ("neither mpu nor mesh_param", SMALL, {"mpu": object()}),
            ("must have a length", SMALL, {"training_data": iter([])}),
            ("no option 'confg'", SMALL, {"confg": {}}),
        ]:
            with pytest.raises(naught.ConfigError, match=message):
                start(config, model, **arguments)
        engine = start(SMALL | {"gradient_accumulation_steps": 2}, model)
        with pytest.raises(AttributeError, match="nor its model has 'train_batch'.*from-deepspeed.md"):
            engine.train_batch()
        with pytest.raises(naught.UsageError, match="pipeline_parallel"):
            deepspeed.PipelineModule([], num_stages=2)

    ranks(2).run(script)


@pytest.mark.parametrize("backend", ["shared", "cuda"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_scaled_loss_of_the_script_s_own_backward_counts_once_in_16_bits(ranks, backend, precision):
    """transformers' models return the loss beside the logits that it is made from."""

    class WithLoss(Stack):
        def forward(self, x):
            logits = super().forward(x)
            return {"loss": logits.float().square().mean(), "logits": logits}

    def script(rank, bare):
        torch.manual_seed(0)
        config = SMALL | {"optimizer": cases.SGD, "gradient_accumulation_steps": 2}
        config[precision] = {"enabled": True, "initial_scale_power": 4}
        engine = deepspeed.initialize(model=WithLoss(depth=2), config=config, device=device())[0]
        for seed in range(2):
            loss = engine(torch.randn(5, 7, generator=torch.Generator().manual_seed(2 * seed + rank)).to(device()))[
                "loss"
            ]
            if bare:
                (engine.scale(loss) if precision == "fp16" else loss).backward()
            else:
                engine.backward(loss)
            engine.step()
        return engine.get_global_grad_norm()

    bare, usual = (ranks(2).run(script, each, backend=backend) for each in (True, False))
    assert bare == pytest.approx(usual, rel=1e-4)


def test_deepspeeds_adam_takes_its_arguments_in_order_and_may_be_subclassed():
    fused, cpu = deepspeed.ops.adam.FusedAdam, deepspeed.ops.adam.DeepSpeedCPUAdam
    weights = [torch.zeros(1, requires_grad=True)]
    made = fused(weights, 0.1, True, (0.8, 0.9), 1e-3, False, 0.5)
    assert (type(made), made.defaults["betas"], made.defaults["weight_decay"]) == (torch.optim.Adam, (0.8, 0.9), 0.5)
    assert isinstance(made, fused) and not isinstance(made, cpu) and not isinstance(torch.optim.Adam(weights), fused)
    own = type("Own", (cpu,), {})(weights, lr=0.2)
    assert isinstance(own, cpu) and (own.defaults["lr"], own.defaults["decoupled_weight_decay"]) == (0.2, True)


def run_example(rank, *flags):
    argv, sys.argv = sys.argv, ["script", "--deepspeed_config", str(EXAMPLES / "deepspeed_config.json"), *flags]
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output, warnings.catch_warnings():
            warnings.simplefilter("ignore", naught.NaughtWarning)
            runpy.run_path(str(EXAMPLES / "deepspeed_script.py"), run_name="__main__")
    finally:
        sys.argv = argv
    return output.getvalue().splitlines()


def test_the_example_learns_and_resumes(ranks, tmp_path):
    whole = ranks(2).run(run_example)[0]
    halves = [ranks(2).run(run_example, "--checkpoints", str(tmp_path), "--epochs", n)[0] for n in ("2", "4")]
    assert whole == halves[0] + halves[1]
    first, *_, last = (float(re.search(r"loss (\S+)", line)[1]) for line in whole)
    assert last < first / 2


def test_the_example_runs_without_a_launcher(fresh_ranks):
    def script(rank):
        dist.destroy_process_group()
        accelerator = deepspeed.get_accelerator()
        accelerator.synchronize()
        assert torch.ones(1, device=accelerator.device_name(0)).device.type in accelerator.current_device_name()
        return run_example(rank, "--epochs", "1")

    assert "step 8" in fresh_ranks(1).run(script)[0][0]
