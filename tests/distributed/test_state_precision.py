"""`state_precision`: optimizer state in 16 or 8 bits."""

import harness
import pytest
import torch
import virtual_gpu
from harness import every_backend
from harness.models import Stack, adamw, regression, sgd
from harness.oracle import draw
from torch import nn

import naught
from naught.memory.precision import BLOCK, state_bytes, state_format

OPTIMIZERS = {"adamw": adamw, "sgd": sgd, "asgd": lambda model: torch.optim.ASGD(model.parameters(), t0=1)}
DISK = {"offload_optimizer": "disk", "offload_parameters": "disk"}


def built(kind, fields=None):
    torch.manual_seed(0)
    model = harness.on_device(Stack(depth=2))
    optimizer = OPTIMIZERS[kind](model)
    return (model, optimizer) if fields is None else naught.shard(model, optimizer, device=harness.device(), **fields)


def steps(model, optimizer, numbers, after=lambda step: None):
    """All ranks get the same batch, so that the mean of their gradients is one process's, bit for bit."""
    for step in numbers:
        regression(model, draw(0, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        after(step)


def finished(model):
    weights = naught.full_state_dict(model)
    naught.close(model)
    return weights


def plain_with_rounded_state(kind, precision):
    model, optimizer = built(kind)
    kept = state_format(precision, torch.float32)

    def round_state(step):
        for state in optimizer.state.values():
            for value in (state[key] for key in ("exp_avg", "exp_avg_sq", "momentum_buffer") if key in state):
                padded = nn.functional.pad(value.flatten(), (0, -value.numel() % BLOCK))
                packed = padded.new_empty(state_bytes(kept, len(padded), padded.dtype), dtype=torch.uint8)
                kept.encode(padded, packed, step if step > 1 else None)
                value.view(-1).copy_(kept.decode(packed)[: value.numel()])

    steps(model, optimizer, range(1, 5), round_state)
    return {name: value.cpu() for name, value in model.state_dict().items()}


@every_backend
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("adamw", {"stage": 3, "state_precision": "int8"}),
        ("sgd", {"stage": 0, "state_precision": "int8"}),
        ("adamw", {"stage": 1, "state_precision": "bf16"}),
        ("adamw", {"stage": 2, "state_precision": "int8", "offload_optimizer": "cpu"}),
        ("adamw", {"stage": 3, "state_precision": "int8", **DISK}),
    ],
    ids=str,
)
def test_training_equals_one_process_that_rounds_its_state(ranks, tmp_path, backend, kind, fields):
    def train(rank, fields):
        model, optimizer = built(kind, fields)
        steps(model, optimizer, range(1, 5))
        return finished(model)

    expected = ranks(2).alone(plain_with_rounded_state, kind, fields["state_precision"], backend=backend)
    fields = fields | {"transport": "shared" if backend == "shared" else "collective"}
    fields |= {"offload_folder": str(tmp_path)} if "disk" in fields.values() else {}
    for weights in ranks(2).run(train, fields, backend=backend):
        torch.testing.assert_close(weights, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("saved", "loaded"), [("int8", "int8"), ("int8", "fp32"), ("fp32", "int8"), ("bf16", "int8")])
def test_a_checkpoint_loads_under_any_setting_and_layout(ranks, tmp_path, saved, loaded):
    def save(rank):
        model, optimizer = built("adamw", {"state_precision": saved})
        steps(model, optimizer, range(3))
        naught.save(tmp_path / "first", model, optimizer)
        steps(model, optimizer, range(3, 6))
        return finished(model)

    def resume(rank):
        fields = {"state_precision": loaded, "stage": 1, "offload_optimizer": "disk", "offload_folder": tmp_path}
        model, optimizer = built("adamw", fields)
        naught.load(tmp_path / "first", model, optimizer)
        naught.save(tmp_path / "second", model, optimizer)
        steps(model, optimizer, range(3, 6))
        return finished(model)

    def state_in(name):
        model, optimizer = built("adamw")
        naught.load(tmp_path / name, model, optimizer)
        return optimizer.state_dict()["state"]

    uninterrupted, resumed = ranks(2).run(save)[0], ranks(1).run(resume)[0]
    if saved == loaded:
        torch.testing.assert_close(resumed, uninterrupted, rtol=1e-6, atol=1e-7)
    rounds = saved != "int8"
    torch.testing.assert_close(state_in("second"), state_in("first"), rtol=2**-4 * rounds, atol=1e-6 * rounds)


def test_an_average_of_the_weights_is_not_rounded(ranks, tmp_path):
    def save(rank):
        model, optimizer = built("asgd", {"state_precision": "int8"})
        steps(model, optimizer, range(4))
        naught.save(tmp_path, model, optimizer)
        naught.close(model)

    ranks(2).run(save)
    expected, found = built("asgd"), built("asgd")
    steps(*expected, range(4))
    naught.load(tmp_path, *found)
    torch.testing.assert_close(found[1].state_dict()["state"], expected[1].state_dict()["state"])


def test_int8_holds_825_bytes_for_100_parameters_and_its_launches_do_not_grow_with_depth(ranks):
    def count(rank, depth, precision):
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(depth)))
        fields = {"precision": "bf16", "grad_precision": "bf16", "state_precision": precision, "device": "cuda"}
        model, optimizer = naught.shard(model, adamw(model), **fields)
        for _ in range(2):
            model(torch.ones(2, 64)).sum().backward()
            with virtual_gpu.recording() as update:
                optimizer.step()
            optimizer.zero_grad()
        report = naught.report(model)
        naught.close(model)
        held = 2 * (report.parameters + report.gradients + report.optimizer) / (depth * 64 * 65)
        return held, len(update.launches), len(update.host_waits)

    found = {
        key: ranks(2).run(count, *key, backend="cuda")[0]
        for key in [(2, "int8"), (6, "int8"), (2, "fp32"), (6, "fp32")]
    }
    assert [held for held, _, _ in found.values()] == [8.25, 8.25, 14, 14]
    added = {found[depth, "int8"][1] - found[depth, "fp32"][1] for depth in (2, 6)}
    assert len(added) == 1 and max(added) <= 70
    assert found[6, "int8"][2] == found[6, "fp32"][2]


def test_an_optimizer_that_gets_whole_tensors_is_named(ranks):
    def shard(rank):
        model = Stack(depth=1)
        with pytest.warns(naught.NaughtWarning, match="state_precision changes nothing for Adafactor"):
            naught.shard(model, torch.optim.Adafactor(model.parameters()), state_precision="int8")
        naught.close(model)

    ranks(1).run(shard)
