"""A view of a weight that the program keeps follows the weight, or gets a warning. See Note [Kept views]."""

import contextlib
import gc
import warnings
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from harness import device, every_backend, every_stage, sharding_stages
from harness.models import Block, Stack, regression, sgd
from harness.oracle import draw, training
from harness.ranks import transport_of
from torch import nn

import naught
from naught.engine.lookup import engine_of


def strict(loop):
    def without_warnings(run):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*view", naught.NaughtWarning)
            loop(run)

    return without_warnings


class Viewing(Block):
    def __init__(self):
        super().__init__(7)
        self.early, self.cached = self.up.weight.detach()[2], None

    def forward(self, x):
        self.cached = self.cached or [self.down.weight.detach().t()]
        return super().forward(x * self.early) + self.cached[0][1]


@every_backend
@sharding_stages
def test_views_that_a_module_keeps_follow_the_weights(ranks, stage, backend):
    def build():
        with torch.device(device()):
            return nn.Sequential(Viewing(), Viewing(), nn.Linear(7, 1))

    ranks(2).runs_like_one_process(strict(training(build, sgd, regression)), stage=stage, backend=backend)


def views_from_anywhere(run):
    model = Stack().to(device())
    model.last.weight.data = model.last.weight.new_tensor([[0.1, 0.2, 0.3, 0.4, 0.5, 0.6]])
    row, data, state = model.first.weight[0], model.blocks[0].up.weight.data, model.state_dict()
    holder, cache = SimpleNamespace(column=model.last.weight.detach().t()[1:]), {}

    def remember(layer, _):
        cache.setdefault("once", layer.weight.detach()[1])
        cache.setdefault("tracked", layer.weight.t()[2])
        cache["always"] = layer.bias.data

    model.blocks[1].up.register_forward_pre_hook(remember)
    run.shard(model, optimizer := sgd(model))
    for step in range(3):
        for rank in run.ranks:
            loss = regression(model, draw(rank, step)) + row.square().sum()
            run.backward(model, loss + cache["tracked"].sin().sum() if step else loss)
        run.note_gradients(model)
        optimizer.step()
        for name, view in {**cache, "row": row, "column": holder.column, "state": state["blocks.2.norm.bias"]}.items():
            run.note(name, view)
        optimizer.zero_grad()
        data.mul_(0.9)
        holder.column.add_(0.01)
    run.note_weights(model)


@every_backend
@every_stage
def test_views_in_variables_closures_and_other_objects_follow_the_weights(ranks, stage, backend):
    ranks(2).runs_like_one_process(strict(views_from_anywhere), stage=stage, backend=backend)


@pytest.mark.parametrize(
    ("size", "fields"),
    [(1, {}), (2, {"stage": 1, "backend": "late"}), (1, {"stage": 2, "offload_optimizer": "cpu", "backend": "cuda"})],
)
def test_so_they_do_on_one_rank_and_while_the_weights_are_in_transit(ranks, size, fields):
    ranks(size).runs_like_one_process(strict(views_from_anywhere), **fields)


@every_backend
def test_a_view_from_before_shard_has_the_masters_precision_in_bf16(ranks, backend):
    def task(rank):
        torch.manual_seed(0)
        model = Stack().to(device())
        view, row = model.first.weight.data[1:], model.first.weight[0]
        _, optimizer = naught.shard(model, sgd(model), precision="bf16", transport=transport_of(backend))
        row.sum().backward()
        assert model.first.weight.grad[:2].tolist() == [[1] * 7, [0] * 7]
        optimizer.step()
        assert torch.equal(view.cpu(), naught.full_state_dict(model)["first.weight"][1:])
        naught.close(model)

    ranks(2).run(task, backend=backend)


def test_a_view_follows_a_weight_that_its_forward_pass_writes(ranks):
    def loop(run):
        model, cache = Stack(), []

        def shrink(layer, _):
            layer.weight.data.mul_(0.9)
            cache.append(layer.weight.detach())

        model.first.register_forward_pre_hook(shrink)
        run.shard(model, optimizer := sgd(model))
        for micro in range(2):
            regression(model, draw(0, 0, micro)).backward()
        optimizer.step()
        run.note("views", torch.stack(cache))

    for backend in "collective", "shared":
        ranks(2).runs_like_one_process(strict(loop), backend)


@every_backend
@sharding_stages
def test_a_tensor_that_is_set_as_data_follows_until_another_is_set(ranks, stage, backend):
    def loop(run):
        model, source = Stack().to(device()), Stack().to(device())
        twin = nn.Parameter(model.last.weight.data)
        run.shard(model, optimizer := sgd(model))
        model.first.weight.data = source.first.weight.data
        own = model.first.bias.data
        model.first.bias.data = source.first.bias.data
        model.first.bias.data = own
        for step in range(2):
            regression(model, draw(0, step)).backward()
            optimizer.step()
            for each in source.first.weight, source.first.bias, own, twin:
                run.note("follows", each)
            model.first.weight.data = torch.zeros_like(model.first.weight)

    ranks(2).runs_like_one_process(strict(loop), stage=stage, backend=backend)


@contextlib.contextmanager
def training_steps(rank, model, **fields):
    """Shard the model and train it for two steps, with the block between the first backward pass and its step."""
    _, optimizer = naught.shard(model, sgd(model), **{"transport": "collective"} | fields)
    regression(model, draw(rank, 0)).backward()
    yield
    optimizer.step()
    regression(model, draw(rank, 1)).backward()
    optimizer.step()
    naught.close(model)


def test_what_cannot_follow_is_named_and_keeps_its_old_values(ranks):
    def task(rank):
        for keep in (
            lambda weight: weight.detach().numpy(),
            lambda weight: weight.detach().view(torch.int32),
            lambda weight: torch.ones(1, 7, requires_grad=True) @ weight.t(),
        ):
            model = Stack()
            before = (kept := keep(model.first.weight)).tolist()
            with pytest.warns(naught.NaughtWarning, match="that first.weight had before"), training_steps(rank, model):
                pass
            assert kept.tolist() == before
        model, arrays = Stack(), []
        before = model.first.weight.tolist()
        model.first.register_forward_pre_hook(lambda layer, _: arrays.append(layer.weight.detach().numpy()))
        with pytest.warns(naught.NaughtWarning, match="first.weight had in a forward"), training_steps(rank, model):
            pass
        assert rank or arrays[0].tolist() == before

    ranks(2).run(task)


def test_a_buffer_or_another_sharded_weight_in_a_weights_memory_is_named(ranks):
    def task(rank):
        model = Stack()
        model.register_buffer("row", model.first.weight.detach()[0])
        with pytest.warns(naught.NaughtWarning, match="buffer.*first.weight had before"), training_steps(rank, model):
            pass
        model, other = Stack(), Stack()
        other.last.weight.data = model.last.weight.data
        with pytest.warns(naught.NaughtWarning, match="first.bias was set as the other's"), training_steps(rank, model):
            with pytest.warns(naught.NaughtWarning, match="last.weight shared its memory with last.weight"):
                naught.shard(other, transport="collective")
            assert torch.equal(other.last.weight, model.last.weight)
            other.first.bias.data = model.first.bias.data
        naught.close(other)

    ranks(2).run(task)


def test_a_copy_that_one_process_would_have_as_a_view_is_named_once_it_is_old(ranks):
    def task(rank):
        model = Stack()
        _, optimizer = naught.shard(model, sgd(model), transport="collective")
        regression(model, draw(rank, 0)).backward()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            state = model.state_dict()
            with naught.gathered(model):
                view, old = model.last.weight.detach()[0], state["last.weight"].clone()
        with pytest.warns(naught.NaughtWarning, match="last.weight that was taken inside naught.gathered"):
            optimizer.step()
        with pytest.warns(naught.NaughtWarning, match="state dict has the weights of the time"):
            assert torch.equal(state["last.weight"], old) and torch.equal(view, old[0])
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert state["last.weight"].shape == old.shape
            with naught.gathered(model):
                model.last.weight.detach().sum()
            optimizer.step()
        naught.close(model)

    ranks(2).run(task)


def test_a_view_on_the_cpu_of_a_weight_that_moves_to_a_gpu_is_named(ranks):
    def task(rank):
        model = Stack()
        view = model.first.weight.detach()[0]
        with pytest.warns(naught.NaughtWarning, match="first.weight had before"), training_steps(rank, model):
            assert view.is_cpu

    ranks(2).run(task, backend="cuda")


@pytest.mark.parametrize("stage", [1, 3])
def test_a_write_through_a_view_of_the_gathered_copy_is_named(ranks, stage):
    def task(rank):
        for take in torch.Tensor.detach, lambda weight: weight.data[0], lambda weight: weight.data.detach():
            model, cache = Stack(), []
            model.first.register_forward_pre_hook(lambda layer, _: cache.append(take(layer.weight)))  # noqa: B023
            warns = pytest.warns(naught.NaughtWarning, match="first.weight was written through a view")
            with warns, training_steps(rank, model, stage=stage):
                cache.pop().zero_()

    ranks(2).run(task)


def test_a_detached_view_from_the_first_or_latest_of_many_passes_is_watched(ranks):
    def task(rank):
        for kept in 0, -1:
            model, cache = Stack(), []
            model.first.register_forward_pre_hook(lambda layer, _: cache.append(layer.weight.data.detach()))  # noqa: B023
            with pytest.warns(naught.NaughtWarning, match="written through a view"), training_steps(rank, model):
                with torch.no_grad():
                    for _ in range(100):
                        regression(model, draw(rank, 0))
                assert len(engine_of(model).states.infos[id(model.first.weight)].aliases) == 64
                cache[kept].zero_()

    ranks(2).run(task)


USES = {
    "forward": lambda model, rank: regression(model, draw(rank, 0)),
    "read": lambda model, rank: model.first.weight.clone(),
    "state_dict": lambda model, rank: model.state_dict(),
    "full_state_dict": lambda model, rank: naught.full_state_dict(model),
    "write": lambda model, rank: model.first.weight.data.mul_(2),
    "set": lambda model, rank: setattr(model.first.weight, "data", torch.ones_like(model.first.weight)),
}


@every_backend
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_write_to_a_tensor_that_was_set_as_data_is_named_at_the_weights_next_use(ranks, backend, precision):
    def task(rank):
        model = Stack().to(device())
        naught.shard(model, sgd(model), precision=precision, transport=transport_of(backend))
        for use in USES.values():
            vector = torch.ones(sum(each.numel() for each in model.first.parameters()), device=device())
            nn.utils.vector_to_parameters(vector, model.first.parameters())
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                regression(model, draw(rank, 0))
            vector[:7].add_(1)
            del vector
            with pytest.warns(naught.NaughtWarning, match="set as the `.data` of first.weight has been written"):
                use(model, rank)
        naught.close(model)

    ranks(2).run(task, backend=backend)


def test_setting_the_data_of_every_weight_keeps_no_more_than_one_temporary_tensor(ranks):
    def task(rank):
        model, storages = Stack(), []
        naught.shard(model, sgd(model), transport="collective")
        for each in model.parameters():
            value = torch.ones(each.shape)
            each.data = value
            storages.append(weakref.ref(value.untyped_storage()))
        assert sum(storage() is not None for storage in storages) == 1
        naught.close(model)

    ranks(2).run(task)


@every_backend
@sharding_stages
def test_a_tensor_that_a_forward_pass_sets_as_data_follows_from_the_next_step(ranks, stage, backend):
    def loop(run):
        model, kept = Stack().to(device()), []

        def initialize(layer, _):
            if not kept:
                kept.append(layer.weight.detach().sign() / 7)
                layer.weight.data = kept[0]

        model.first.register_forward_pre_hook(initialize)
        run.shard(model, optimizer := sgd(model))
        for step in range(2):
            regression(model, draw(0, step)).backward()
            optimizer.step()
            run.note("follows", kept[0])
            kept[0].mul_(0.9)
        run.note_weights(model)

    ranks(2).runs_like_one_process(strict(loop), stage=stage, backend=backend)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_tensor_or_weight_that_a_forward_pass_sets_as_data_is_named_if_it_cannot_follow(ranks, stage):
    def task(rank):
        model = Stack()
        value = torch.ones_like(model.first.weight)
        hook = model.first.register_forward_pre_hook(lambda layer, _: setattr(layer.weight, "data", value))
        warns = pytest.warns(naught.NaughtWarning, match="set as the `.data` of first.weight has been written")
        with warns, training_steps(rank, model, stage=stage):
            hook.remove()
            value.zero_()
        model = Stack()
        norm = model.blocks[0].norm
        norm.register_forward_pre_hook(lambda layer, _: setattr(layer.bias, "data", layer.weight.data))
        warns = pytest.warns(naught.NaughtWarning, match="norm.* was set as the other's")
        with warns, training_steps(rank, model, stage=stage):
            pass

    ranks(2).run(task)


class InItsState(torch.optim.Optimizer):
    """SGD on a tensor of its state, which is the weight's memory from the first step on."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            if not (state := self.state[each]):
                each.data = state["weight"] = each.detach().clone()
            state["weight"].sub_(each.grad, alpha=0.1)


@every_backend
@every_stage
def test_optimizer_state_that_a_step_sets_as_data_is_the_weight(ranks, stage, backend):
    loop = training(Stack, lambda model: InItsState(model.parameters()), regression)
    ranks(2).runs_like_one_process(strict(loop), stage=stage, backend=backend)


def test_a_gradient_that_is_set_as_data_is_named(ranks):
    def task(rank):
        model = Stack()
        warns = pytest.warns(naught.NaughtWarning, match="gradient of first.bias was set as the `.data` of first.bias")
        with warns, training_steps(rank, model):
            model.first.bias.data = model.first.bias.grad

    ranks(2).run(task)


@every_backend
@sharding_stages
def test_a_program_that_keeps_no_view_is_never_searched_and_never_waits(ranks, stage, backend):
    def loop(run):
        model = Stack()
        with mock.patch.object(gc, "get_objects", side_effect=AssertionError):
            run.shard(model, optimizer := sgd(model))
            for step in range(3):
                regression(model, draw(0, step)).backward()
                optimizer.step()
        if stage < 3 and backend != "shared":
            assert all(flat.in_transit for flat in engine_of(model).states.flats)

    ranks(2).play(strict(loop), backend, stage=stage)
