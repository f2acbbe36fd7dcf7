"""Half-precision compute with fp32 masters, loss scaling, and steps that must be skipped."""

import copy
import math
import warnings

import pytest
import torch
from harness import every_backend, every_stage, on_device
from harness.models import FAMILIES, Stack, classification, convnet, language, llama, mlp, regression, sgd
from harness.oracle import draw
from harness.ranks import transport_of
from torch import nn

import naught
from naught import LossScale, NaughtWarning, UsageError
from naught.zero.loss_scale import LossScaler

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def with_masters(dtype, size, steps, scale):
    """One plain process: half-precision weights compute, and fp32 masters take the fp32 sum of their gradients."""
    torch.manual_seed(0)
    masters = on_device(llama(layers=2))
    model, optimizer, losses = copy.deepcopy(masters), torch.optim.SGD(masters.parameters(), lr=0.3), []
    for step in range(steps):
        for parameter, master in zip(model.parameters(), masters.parameters(), strict=True):
            parameter.data, master.grad = master.detach().to(dtype), torch.zeros_like(master)
        for rank in range(size):
            losses.append(language(model, draw(rank, step % 2)))
            gradients = torch.autograd.grad(losses[-1] * scale, list(model.parameters()))
            for master, gradient in zip(masters.parameters(), gradients, strict=True):
                master.grad += gradient.float() / size / scale
        optimizer.step()
    return torch.stack(losses).detach().view(steps, size), masters.state_dict()


@every_backend
@every_stage
@pytest.mark.parametrize(("precision", "grad_precision"), [("bf16", "fp32"), ("fp16", "fp32"), ("bf16", "bf16")])
def test_the_loss_curve_tracks_an_unsharded_run_with_master_weights(ranks, stage, backend, precision, grad_precision):
    scale = {"loss_scale": 256} if precision == "fp16" else {}

    def task(rank):
        torch.manual_seed(0)
        model = llama(layers=2)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.3), []
        fields = {"stage": stage, "precision": precision, "grad_precision": grad_precision, **scale}
        naught.shard(model, optimizer, transport=transport_of(backend), **fields)
        assert model.dtype == DTYPES[precision] and model.model.rotary_emb.inv_freq.dtype == torch.float32
        for step in range(6):
            losses.append(language(model, draw(rank, step % 2)))
            naught.backward(model, losses[-1])
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses).detach(), naught.full_state_dict(model)

    expected_losses, expected_weights = ranks(2).alone(
        with_masters, DTYPES[precision], 2, 6, scale.get("loss_scale", 1), backend=backend
    )
    assert expected_losses[4].mean() < expected_losses[0].mean() - 0.1
    tolerance = 1e-5 if grad_precision == "fp32" else 1e-2  # bf16 sums have 8 bits
    for rank, (losses, weights) in enumerate(ranks(2).run(task, backend=backend)):
        torch.testing.assert_close(losses, expected_losses[:, rank], rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(weights, expected_weights, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_fp32_inputs_work_and_give_nearly_the_fp32_loss(family, precision):
    build, loss = FAMILIES[family]
    plain = build()
    model, _ = naught.shard(copy.deepcopy(plain), precision=precision)
    value = loss(model, draw(0, 0))
    naught.backward(model, value / 2**10)
    assert value.item() == pytest.approx(loss(plain, draw(0, 0)).item(), rel=0.02)
    assert 0 < naught.clip_grad_norm_(model, math.inf) < math.inf


def test_batch_norm_buffers_and_targets_keep_their_precision():
    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.head = convnet(), nn.Linear(3, 3)
            self.register_buffer("table", torch.full((3,), 1.001))

        def forward(self, images, target=None):
            assert target is None or target.dtype == torch.float32
            return self.head(self.net(images) + self.table)

    model, _ = naught.shard(Wrapped(), precision="bf16")
    classification(model, draw(0, 0)).backward()
    model(torch.ones(2, 3, 6, 6), target=torch.ones(2))
    norm = model.net[0][1]
    assert {norm.weight.dtype, norm.running_var.dtype, model.table.dtype} == {torch.float32}
    assert model.head.weight.dtype == torch.bfloat16


def test_without_a_precision_each_parameter_computes_as_it_is_and_small_steps_add_up():
    model = nn.ModuleList([nn.Linear(1, 1, bias=False).to(dtype) for dtype in (torch.bfloat16, torch.float64)])
    for layer in model:
        nn.init.ones_(layer.weight)
    _, optimizer = naught.shard(model, torch.optim.SGD(model.parameters(), lr=2**-12))
    for _ in range(16):
        sum(layer(torch.ones(1, dtype=layer.weight.dtype)).double() for layer in model).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [(p.dtype, p.item()) for p in model.parameters()] == [
        (torch.bfloat16, 1 - 2**-8),
        (torch.float64, 1 - 2**-8),
    ]


@every_backend
@every_stage
@pytest.mark.parametrize(("precision", "poison"), [("fp32", math.nan), ("fp16", math.inf)])
def test_a_non_finite_gradient_on_one_rank_makes_all_skip_the_step_and_say_so(ranks, stage, backend, precision, poison):
    def task(rank, spoiled):
        torch.manual_seed(0)
        model = mlp()
        optimizers = [torch.optim.AdamW(model[:3].parameters()), torch.optim.Adafactor(model[3:].parameters())]
        scale = {"loss_scale": LossScale(initial=64)} if precision == "fp16" else {}
        naught.shard(model, optimizers, stage=stage, precision=precision, transport=transport_of(backend), **scale)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", NaughtWarning)
            for step in [0, 9, 1] if spoiled else [0, 1]:
                extra = model[0].bias[0].float() * poison if (step, rank) == (9, 1) else 0
                naught.backward(model, regression(model, draw(rank, step)) + extra)
                assert naught.clip_grad_norm_(model, 1).isfinite() == (step != 9)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        return naught.full_state_dict(model), naught.report(model).skipped, [str(each.message) for each in caught]

    (clean, *_), _ = ranks(2).run(task, False, backend=backend)
    for weights, skipped, (message,) in ranks(2).run(task, True, backend=backend):
        torch.testing.assert_close(weights, clean)
        assert (
            skipped == 1 and "0.bias is not finite" in message and ("falls to 32" in message) == (precision == "fp16")
        )


def test_dynamic_scaling_finds_a_scale_that_keeps_tiny_gradients():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    rule = LossScale(initial=2.0**50, factor=16)
    _, optimizer = naught.shard(model, torch.optim.SGD(model.parameters(), lr=1), precision="fp16", loss_scale=rule)
    with pytest.warns(NaughtWarning, match="skipped"):
        for _ in range(3):
            naught.backward(model, model(torch.ones(1)).float().sum() * 2**-30)  # zero in fp16, unless scaled
            optimizer.step()
            optimizer.zero_grad()
    assert naught.report(model).skipped == 2
    assert naught.full_state_dict(model)["weight"].item() == -(2**-30)


def test_the_scale_falls_after_its_hysteresis_and_grows_after_its_window():
    rule = LossScale(initial=8, window=2, hysteresis=2, minimum=2)
    scaler, seen = LossScaler(naught.Config(precision="fp16", loss_scale=rule)), []
    for overflow in [1, 1, 1, 1, 0, 0, 1, 0, 0]:
        scaler.update(overflow)
        seen.append(scaler.value)
    assert seen == [8, 4, 2, 2, 2, 4, 4, 4, 8]


def test_fp16_refuses_a_bare_backward():
    model, _ = naught.shard(Stack(), precision="fp16")
    with pytest.raises(UsageError, match=r"naught.backward\(model, loss\)"):
        regression(model, draw(0, 0)).backward()


def test_a_loss_may_pass_through_a_model_with_another_scale():
    plain = [nn.Linear(7, 7), Stack(depth=1)]
    first, second = copy.deepcopy(plain)
    naught.shard(first, precision="fp16", loss_scale=128)
    naught.shard(second, precision="fp16", loss_scale=4)
    naught.backward(first, second(first(torch.ones(1, 7))).sum())
    plain[1](plain[0](torch.ones(1, 7))).sum().backward()
    for ours, theirs in (first.bias, plain[0].bias), (second.first.bias, plain[1].first.bias):
        torch.testing.assert_close(naught.full_grad(ours), theirs.grad, rtol=0.01, atol=1e-3)


def test_bf16_without_instructions_for_it_is_warned_of(monkeypatch):
    monkeypatch.setattr("naught.engine.engine.has_native_bf16", lambda device: False)
    model = mlp()
    with pytest.warns(NaughtWarning, match="no bf16 instructions"):
        naught.shard(model, sgd(model), precision="bf16")
