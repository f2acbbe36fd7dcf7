"""A loop for accelerate on naught's Accelerator, against the stock one in one process on the same batches."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import accelerate
import pytest
import safetensors.torch
import torch
from accelerate.utils import GradScalerKwargs, ProjectConfiguration
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from harness import every_device
from harness.models import Stack, adamw, sgd
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset
from trainer_cases import alone, example, launched, on, same, size, without_unpickling

import naught
from naught import Config
from naught.integrations.accelerate import Accelerator

COLLECTIVE = Config(transport="collective")


def loader(count=32):
    generator = torch.Generator().manual_seed(count)
    data = TensorDataset(torch.randn(count, 7, generator=generator), 3 * torch.randn(count, 1, generator=generator))
    return DataLoader(data, batch_size=4 // size())


def accelerator_of(config, **options):
    return accelerate.Accelerator(**options) if config is None else Accelerator(naught=config, **options)


class Epochs:
    done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def distilled(config, folder, resume=False, apart=False):
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=1)
    accelerator = accelerator_of(config, gradient_accumulation_steps=2, project_config=project)
    torch.manual_seed(0)
    model, teacher = Stack(), accelerator.prepare_model(Stack(2), evaluation_mode=True)
    if apart:
        model = accelerator.prepare(model)
    optimizer = sgd(model)
    # accelerate steps a scheduler once for each rank.
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, size(), 0.9)
    model, optimizer, scheduler, batches, tests = accelerator.prepare(model, optimizer, scheduler, loader(), loader(7))
    accelerator.register_for_checkpointing(epochs := Epochs())
    if resume:
        with without_unpickling():
            accelerator.load_state()
    while epochs.done < 3:
        epochs.done += 1
        for x, y in batches:
            with accelerator.accumulate(model):
                accelerator.backward(mse_loss(model(x), y + teacher(x).detach()))
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if epochs.done < 3:
            accelerator.save_state()
    outputs = []
    for x, _ in tests:
        with torch.no_grad():  # as generation would, the ranks make different numbers of passes
            *_, output = (model(x) for _ in range(1 + accelerator.process_index))
        outputs.append(accelerator.gather_for_metrics(output))
    accelerator.save_model(model, folder / "model")
    return dict(accelerator.get_state_dict(model)), {"norm": norm, "outputs": torch.cat(outputs)}


@pytest.mark.parametrize(("config", "apart"), [(Config(), False), (COLLECTIVE, True)])
@every_device
def test_a_loop_trains_evaluates_saves_and_resumes(ranks, tmp_path, config, apart):
    weights, figures = alone(distilled, None, tmp_path / "stock")
    assert figures["norm"] > 0.5
    same(on(ranks(2), distilled, config, tmp_path, apart=apart), [(weights, figures), ({}, figures)])
    same(safetensors.torch.load_file(tmp_path / "model/model.safetensors"), weights)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["checkpoint_1"]
    same(on(ranks(2), distilled, Config(stage=1), tmp_path, resume=True)[0], (weights, figures))


FILE = {
    "zero_optimization": {"stage": 3},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": 1e-2, "weight_decay": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto", "warmup_type": "linear"}},
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
}


def from_a_file(file):
    torch.manual_seed(0)
    model = Stack()
    if file:
        accelerator, optimizer = Accelerator(naught=file), DummyOptim(model.parameters(), lr=0.01, weight_decay=0.1)
        scheduler = DummyScheduler(optimizer, warmup_num_steps=2)
    else:
        accelerator, optimizer = accelerate.Accelerator(gradient_accumulation_steps=2), adamw(model)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [0, 0, 0.5, 1, 1].__getitem__)
    model, optimizer, scheduler, batches = accelerator.prepare(model, optimizer, scheduler, loader())
    for x, y in batches:
        with accelerator.accumulate(model):
            accelerator.backward(mse_loss(model(x), y))
            if accelerator.sync_gradients and not file:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return dict(accelerator.get_state_dict(model))


def test_a_deepspeed_file_gives_the_dummies_the_accumulation_and_the_clipping(ranks):
    same(on(ranks(2), from_a_file, FILE)[0], alone(from_a_file, None))


FSDP, DEEPSPEED = {"ACCELERATE_USE_FSDP": "true"}, {"ACCELERATE_USE_DEEPSPEED": "true"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, Config()),
        (
            FSDP | {"FSDP_VERSION": "1", "FSDP_OFFLOAD_PARAMS": "true", "FSDP_RESHARD_AFTER_FORWARD": "true"},
            Config(offload_optimizer="cpu", offload_parameters="cpu"),
        ),
        (
            FSDP | {"FSDP_SHARDING_STRATEGY": "2", "FSDP_ACTIVATION_CHECKPOINTING": "true"},
            Config(stage=2, recompute=True),
        ),
        (FSDP | {"FSDP_SHARDING_STRATEGY": "FULL_SHARD", "FSDP_RESHARD_AFTER_FORWARD": "no_shard"}, Config(stage=0)),
        (
            DEEPSPEED | {"ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu", "ACCELERATE_MIXED_PRECISION": "bf16"},
            Config(stage=2, offload_optimizer="cpu", precision="bf16"),
        ),
        (DEEPSPEED | {"ACCELERATE_DEEPSPEED_CONFIG_FILE": '{"zero_optimization": {"stage": 1}}'}, Config(stage=1)),
    ],
)
def test_the_launch_configuration_chooses_the_sharding(variables, expected):
    with launched(**variables):
        assert dataclasses.replace(Accelerator().naught_config, device=None) == expected


def test_the_program_wins_over_the_launch_configuration_and_says_so():
    with launched(**FSDP), pytest.warns(naught.NaughtWarning, match="fsdp_config .* is not used"):
        assert Accelerator(naught={"stage": 1}).naught_config.stage == 1


@pytest.mark.parametrize(
    ("variables", "use", "message"),
    [
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, Accelerator, "MEGATRON_LM"),
        (FSDP | {"FSDP_IGNORED_MODULES": "head"}, Accelerator, "fsdp_ignored_modules"),
        ({}, lambda: Accelerator(fsdp_plugin=object()), "fsdp_plugin"),
        ({}, lambda: Accelerator(kwargs_handlers=[GradScalerKwargs()]), "GradScalerKwargs"),
        ({}, lambda: Accelerator(naught=FILE, gradient_accumulation_steps=3), "is 2, but gradient_accumulation_steps"),
        ({}, lambda: Accelerator(naught=FILE).prepare(model := Stack(), sgd(model)), "has its own optimizer"),
        ({}, lambda: Accelerator().prepare(DummyOptim([])), "DummyOptim"),
        ({}, lambda: Accelerator().prepare(sgd(Stack())), "model that is not sharded yet"),
        ({}, lambda: Accelerator().save_model(Stack(), "model", max_shard_size="1GB"), "max_shard_size"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(variables, use, message):
    with launched(**variables), pytest.raises(naught.NaughtError, match=message):
        use()


def with_hooks(folder):
    accelerator, seen = Accelerator(naught=COLLECTIVE), []

    def on_save(models, weights, where):
        norm = weights.pop()["last.weight"].norm()
        if accelerator.is_main_process:
            Path(where, "note").write_text(f"{len(models)} {norm:.4f}")

    accelerator.register_save_state_pre_hook(on_save)
    accelerator.register_load_state_pre_hook(lambda models, where: seen.append(Path(where, "note").read_text()))
    torch.manual_seed(0)
    model = Stack()
    expected = f"1 {model.last.weight.norm():.4f}"
    accelerator.prepare(model, sgd(model))
    accelerator.save_state(folder)
    accelerator.load_state(folder)
    assert seen == [expected]


def test_the_hooks_of_save_state_and_load_state_run(ranks, tmp_path):
    on(ranks(2), with_hooks, tmp_path / "state")


def test_a_missing_library_is_named_with_its_extra():
    program = """
import importlib, sys, naught
sys.modules.update(dict.fromkeys(["accelerate", "lightning", "transformers"]))
for name in "accelerate", "lightning", "transformers":
    try:
        importlib.import_module("naught.integrations." + name)
    except naught.ConfigError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    expected = [("accelerate", "trainer"), ("lightning", "lightning"), ("transformers", "trainer")]
    assert re.findall(r'needs (\w+).*pip install "\.\[(\w+)\]"', output) == expected


def test_the_example_learns(ranks, tmp_path):
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", on(ranks(2), example, "accelerate_loop.py", tmp_path)[0]))
    assert last < first / 2
    assert (tmp_path / "model/model.safetensors").is_file()
