"""A sharded parameter never passes for an empty or a stale one: a use of it is right, or refused by name."""

import copy
import gc
import io

import pytest
import torch
import torch.nn.functional as F
from harness import device, every_backend, every_stage, on_device, sharding_stages
from harness.models import Stack, adamw, gpt2, mlp, regression, sgd
from harness.oracle import OneRank, draw
from harness.ranks import transport_of
from torch import nn

import naught
from naught import UsageError


def on_ranks(ranks, check, backend, build=Stack, size=2, **fields):
    """Run `check(rank, model, optimizer, plain)`, where `plain` is an unsharded copy."""

    def task(rank):
        torch.manual_seed(0)
        model = build()
        plain, optimizer = copy.deepcopy(model), sgd(model)
        naught.shard(model, optimizer, transport=transport_of(backend), **fields)
        check(rank, model, optimizer, plain)
        naught.close(model)

    ranks(size).run(task, backend=backend)


class Readers(nn.Module):
    """Modules that read weights which are not their own, or not through forward."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.positions = nn.ParameterList([nn.Parameter(torch.randn(9, 8))])
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.lstm = nn.LSTM(8, 8, num_layers=2, batch_first=True)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, ids):
        x = self.embed(ids) + self.positions[0][: ids.shape[1]]
        self.lstm.flatten_parameters()
        x = self.normed(self.lstm(self.attention(x, x, x)[0])[0])
        return (F.linear(x, self.embed.weight) + x @ self.embed.weight.T) * self.temperature


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum().reshape(())


@every_backend
@sharding_stages
def test_a_weight_read_outside_its_forward_gives_the_right_value_and_gradient(ranks, stage, backend):
    def loss(model, generator, rank, step):
        ids = on_device(torch.randint(11, (2, 5), generator=generator))
        logits = Scale.apply(model(ids), model.temperature)
        penalty = model.lstm.weight_hh_l1.norm() + torch.stack([p.abs().mean() for p in model.parameters()]).sum()
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten()) + 0.1 * penalty * rank

    ranks(2).trains_like_one_process(Readers, sgd, loss, stage=stage, backend=backend)


@every_backend
@every_stage
def test_shapes_names_ties_and_identities_are_the_true_ones(ranks, stage, backend):
    def task(rank):
        model = gpt2()
        before = [(name, id(p), p.shape, p.numel(), p.stride()) for name, p in model.named_parameters()]
        optimizer = sgd(model)
        state = torch.get_rng_state()
        assert naught.shard(model, optimizer, stage=stage, transport=transport_of(backend)) == (model, optimizer)
        assert torch.equal(torch.get_rng_state(), state)
        assert [(name, id(p), p.shape, p.numel(), p.stride()) for name, p in model.named_parameters()] == before
        assert model.lm_head.weight is model.transformer.wte.weight
        assert all(
            isinstance(p, nn.Parameter) and not vars(p).keys() - {"_is_hf_initialized"} for p in model.parameters()
        )
        assert (model.device, model.dtype) == (on_device(torch.ones(())).device, torch.float32)
        assert (naught.data_rank(model), naught.data_size(model)) == (rank, 2)
        assert "transformer.wte.weight" in str(model.lm_head.weight) and "(37, 16)" in f"{model.lm_head.weight}"
        assert naught.report(model).sent == 0
        naught.close(model)

    ranks(2).run(task, backend=backend)


@every_backend
@every_stage
def test_rank_zeros_weights_and_buffers_win(ranks, stage, backend):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1d(5))
        model(torch.randn(4, 7))
        return model

    def task(rank):
        model, _ = naught.shard(build(rank), stage=stage, transport=transport_of(backend))
        first = build(0).eval()
        torch.testing.assert_close(model.eval()(on_device(torch.ones(2, 7))).cpu(), first(torch.ones(2, 7)))
        model[1].running_mean.add_(rank)
        torch.testing.assert_close(naught.full_state_dict(model), first.state_dict(), rtol=0, atol=0)
        assert bool(naught.full_state_dict(model, rank=1)) == (rank == 1)
        naught.close(model)

    ranks(3).run(task, backend=backend)


@every_backend
@every_stage
def test_gathered_and_load_state_dict_write_weights_that_training_goes_on_from(ranks, stage, backend):
    def loop(run):
        model, other = Stack(), Stack().state_dict()
        optimizer = adamw(model)
        run.shard(model, optimizer)
        sharded = isinstance(run, OneRank)
        for step in range(4):
            for rank in run.ranks:
                run.backward(model, regression(model, draw(rank, step)))
            optimizer.step()
            optimizer.zero_grad()
            if step == 0:
                with naught.gathered(model.blocks) if sharded else torch.no_grad():
                    run.note("read", model.blocks[1].up.weight)
                    run.note("forward", model(on_device(torch.ones(1, 7))))
                    model.blocks[1].up.weight.data.mul_(0.5)
                    if 1 in run.ranks:
                        nn.init.constant_(model.blocks[2].down.bias, 0.25)
            if step == 1:
                model.load_state_dict(other)
            if step == 2:
                model.last.load_state_dict({"bias": torch.ones(1)}, strict=False)
            run.note("forward", model(on_device(torch.ones(1, 7))))
        run.note_weights(model)

    ranks(3).runs_like_one_process(loop, stage=stage, backend=backend)


@every_backend
@sharding_stages
def test_writes_reach_the_master_and_reads_leave_its_precision_alone(ranks, stage, backend):
    def check(rank, model, optimizer, plain):
        expected = plain.state_dict()
        with naught.gathered(model), torch.no_grad():
            assert model.state_dict()["last.weight"].dtype == torch.bfloat16
            model.first.weight[0] = expected["first.weight"][0] = 3
        with pytest.raises(KeyError), naught.gathered(model), torch.no_grad():
            model.first.weight.zero_()
            raise KeyError
        torch.testing.assert_close(naught.full_state_dict(model), expected, rtol=0, atol=0)
        expected = {name: value + 1e-4 for name, value in expected.items()}
        model.load_state_dict(expected)
        torch.testing.assert_close(naught.full_state_dict(model), expected, rtol=0, atol=0)

    on_ranks(ranks, check, backend, stage=stage, precision="bf16")


def _in_gathered(model, action):
    with naught.gathered(model):
        action()


REFUSED = {
    "first.weight cannot be (given another shape|converted)": [
        lambda model, _: setattr(model.first.weight, "data", on_device(torch.ones(7, 7))),
        lambda model, _: model.first.double(),
    ],
    "memory of first.weight": [lambda model, _: model.first.weight.data.resize_(3)],
    "memory of the gradient of first.weight": [lambda model, _: model.first.weight.grad.data_ptr()],
    "cannot be converted.*naught.shard": [lambda model, _: model.half(), lambda model, _: model.to("meta")],
    "assign=True.*first.weight": [lambda model, _: model.load_state_dict(Stack().state_dict(), assign=True)],
    "its new gradient": [lambda model, _: setattr(model.first.weight, "grad", on_device(torch.ones(6)))],
    "never run.*first.weight": [lambda model, _: model.first.weight.register_post_accumulate_grad_hook(print)],
    "first.weight is not its memory": [lambda model, _: model.first.weight.data_ptr()],
    "last.bias was given another shape": [
        lambda model, _: _in_gathered(model, lambda: setattr(model.last.bias, "data", on_device(torch.ones(3))))
    ],
    "inside naught.gathered": [lambda model, optimizer: _in_gathered(model, optimizer.step)],
}


@every_backend
@sharding_stages
def test_what_would_go_wrong_in_silence_is_refused_by_name_and_changes_nothing(ranks, stage, backend):
    def check(rank, model, optimizer, plain):
        assert model.first.weight.grad is None
        regression(model, draw(rank, 0)).backward()
        assert model.first.weight.grad.shape == (6, 7) and "first.weight" in repr(model.first.weight.grad)
        for message, actions in REFUSED.items():
            for action in actions:
                with pytest.raises(UsageError, match=message):
                    action(model, optimizer)
        torch.testing.assert_close(naught.full_state_dict(model), plain.state_dict(), rtol=0, atol=0)

    on_ranks(ranks, check, backend, stage=stage)


@every_backend
@every_stage
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_state_dict_is_whole_and_exact(ranks, stage, backend, precision):
    def check(rank, model, optimizer, plain):
        if rank == 0:
            torch.save(model.state_dict(), file := io.BytesIO())
            loaded = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
            torch.testing.assert_close(loaded, plain.state_dict(), rtol=0, atol=0)

    on_ranks(ranks, check, backend, stage=stage, precision=precision)


@every_backend
@sharding_stages
def test_a_view_that_outlives_its_gather_is_right_or_refused(ranks, stage, backend):
    def check(rank, model, optimizer, plain):
        assert model.to(device()).float() is model and model.first.to(torch.float32) is model.first
        escaped = []
        model.blocks[0].up.register_forward_pre_hook(lambda module, _: escaped.append(module.weight.detach().t()))
        view, array = model.first.weight.detach()[1:], model.last.weight.detach().cpu().numpy()
        for step in range(2):
            regression(model, draw(rank, step)).backward()
        torch.testing.assert_close(escaped[0].cpu(), plain.blocks[0].up.weight.t())
        torch.testing.assert_close(view.clone().cpu(), plain.first.weight[1:])
        assert array.tolist() == plain.last.weight.tolist() == model.last.weight.tolist()
        optimizer.step()
        stepped = naught.full_state_dict(model)["first.weight"][1:]
        torch.testing.assert_close(view.clone().cpu(), stepped)

    on_ranks(ranks, check, backend, stage=stage)


@every_backend
@sharding_stages
def test_backward_through_changed_weights_or_activations_fails_as_in_plain_torch(ranks, stage, backend):
    def check(rank, model, optimizer, plain):
        regression(model, draw(rank, 0)).backward()
        loss = regression(model, draw(rank, 1))
        optimizer.step()
        with pytest.raises(RuntimeError, match="inplace operation|has changed it"):
            loss.backward()
        model[1].register_forward_hook(lambda _, __, output: output.mul_(2))
        with pytest.raises(RuntimeError, match="inplace operation"):
            regression(model, draw(rank, 1)).backward()

    on_ranks(ranks, check, backend, build=mlp, stage=stage)


@every_backend
@sharding_stages
def test_integer_and_eight_bit_parameters_stay_uncast(ranks, stage, backend):
    class Quantized(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.Parameter(torch.arange(21, dtype=torch.int8).view(3, 7), requires_grad=False)
            self.tiny = nn.Parameter(torch.ones(3).to(torch.float8_e4m3fn), requires_grad=False)
            self.scale, self.empty = nn.Parameter(torch.ones(3)), nn.Parameter(torch.empty(0, 3))

        def forward(self, x):
            return F.linear(x, self.codes.to(self.scale.dtype)) * self.scale * self.tiny.to(self.scale.dtype)

    def check(rank, model, optimizer, plain):
        model(on_device(torch.ones(1, 7))).sum().backward()
        assert naught.full_grad(model.scale).tolist() == [21, 70, 119]
        optimizer.step()
        weights = naught.full_state_dict(model)
        assert (model.codes.dtype, weights["tiny"].dtype) == (torch.int8, torch.float8_e4m3fn)
        assert torch.equal(weights["codes"], plain.codes) and weights["empty"].shape == (0, 3)

    on_ranks(ranks, check, backend, build=Quantized, size=3, stage=stage, precision="bf16")


@every_backend
def test_a_closed_or_deleted_model_says_so(ranks, backend):
    def check(rank, model, optimizer, plain):
        naught.close(model)
        for action in (
            lambda: model(on_device(torch.ones(1, 7))),
            model.first.weight.sum,
            optimizer.step,
            optimizer.zero_grad,
        ):
            with pytest.raises(UsageError, match="naught.close has freed"):
                action()
        weight = naught.shard(mlp(), transport=transport_of(backend))[0][0].weight
        gc.collect()
        with pytest.raises(UsageError, match="model was deleted"):
            weight.sum()

    on_ranks(ranks, check, backend)


@every_backend
def test_a_parameter_goes_on_training_after_a_change_of_dtype_and_back_inside_gathered(ranks, backend):
    def check(rank, model, optimizer, plain):
        with naught.gathered(model):
            model.last.double().float()
        for each in model, plain:
            regression(each, draw(0, 0)).backward()
        torch.testing.assert_close(naught.full_grad(model.last.weight).cpu(), plain.last.weight.grad)

    on_ranks(ranks, check, backend)
