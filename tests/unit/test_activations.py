"""Recomputation and its checkpoints on unsharded models, against the same models without it."""

import copy
import gc
import random
import weakref

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

import naught
from naught.activations.recompute import Recompute, chosen
from naught.activations.store import ActivationStore
from naught.memory.tiers import open_store

CPU = torch.device("cpu")


@pytest.fixture(params=[None, "disk"])
def checkpoints(request, tmp_path):
    kept = ActivationStore(lambda: open_store(request.param, CPU, tmp_path), CPU)
    yield kept
    kept.close()


def same_with_recompute(checkpoints, model, units_of, run):
    """Check that gradients, buffers and the random state are equal bit for bit, and return the recomputed model."""
    twin, results = copy.deepcopy(model), []
    Recompute([twin], units_of(twin), checkpoints, CPU)
    for each in (model, twin):
        torch.manual_seed(1)
        returned = [run(each), run(each)]
        results.append([returned, [p.grad for p in each.parameters()], list(each.buffers()), torch.get_rng_state()])
    assert checkpoints.store.reserved > 0
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
    return twin


def stack(block, layers=3):
    torch.manual_seed(0)
    return nn.Sequential(*(block() for _ in range(layers)))


def mlp():
    return nn.Sequential(nn.Linear(6, 24), nn.GELU(), nn.Dropout(0.3), nn.Linear(24, 6))


def step(model, shape=(5, 6)):
    model(torch.randn(shape)).square().mean().backward()


def test_dropout_is_replayed_and_an_input_needs_no_gradient(checkpoints):
    same_with_recompute(checkpoints, stack(mlp), list, step)


def test_autocast_is_replayed(checkpoints):
    def run(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.randn(5, 6)).float().sum()
        loss.backward()

    same_with_recompute(checkpoints, stack(mlp), list, run)


def test_batch_norm_counts_each_batch_once_and_channels_stay_last(checkpoints):
    def run(model):
        model(torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)).square().mean().backward()

    model = stack(lambda: nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)))
    assert same_with_recompute(checkpoints, model, list, run)[0][1].num_batches_tracked == 2


class Drifting(nn.Linear):
    """Its output depends on a buffer that each call changes."""

    def __init__(self, numel, rebinds):
        super().__init__(6, 6)
        self.register_buffer("drift", torch.ones(numel))
        self.rebinds = rebinds

    def forward(self, x):
        if self.rebinds:
            self.drift = self.drift + 1
        else:
            self.drift.add_(1)
        return torch.sin(super().forward(x) * self.drift.mean())


@pytest.mark.parametrize("numel", [1, 2**17])
@pytest.mark.parametrize("rebinds", [False, True])
def test_a_replay_sees_the_buffers_that_the_first_run_saw(checkpoints, numel, rebinds):
    def two_forwards(model):
        (model(torch.randn(5, 6)) + model(torch.randn(5, 6))).sum().backward()

    same_with_recompute(checkpoints, stack(lambda: Drifting(numel, rebinds)), list, two_forwards)


def test_a_unit_may_overwrite_its_input(checkpoints):
    model = stack(lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(6, 6)))
    same_with_recompute(checkpoints, model, list, step)


def test_eval_between_forward_and_backward_changes_nothing(checkpoints):
    def run(model):
        loss = model.train()(torch.randn(5, 6)).sum()
        model.eval()
        loss.backward()
        assert not any(module.training for module in model.modules())

    same_with_recompute(checkpoints, stack(mlp), list, run)


def test_a_gradient_penalty_and_a_retained_graph_work(checkpoints):
    def run(model):
        x = torch.randn(5, 6, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward(retain_graph=True)
        slope.sum().backward()

    same_with_recompute(checkpoints, stack(mlp), list, run)


class Dense(nn.Linear):
    """Takes keywords, and appends to a list that later units read."""

    def forward(self, *, features, options):
        features.append(torch.tanh(super().forward(sum(features))) * options["gain"][0])
        return {"last": features[-1]}


def test_keywords_and_arguments_that_the_unit_changes_are_replayed_as_they_were(checkpoints):
    def run(model):
        features, gain = [torch.randn(5, 6)], torch.randn(5, 60)[:, ::10]
        for unit in model:
            output = unit(features=features, options={"gain": (gain, None)})
        output["last"].sum().backward()
        return len(features)

    same_with_recompute(checkpoints, stack(lambda: Dense(6, 6)), list, run)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, attention_dropout=0.2, **sizes))


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_key_value_cache_is_filled_once_and_its_past_is_replayed(checkpoints):
    def run(model):
        tokens = torch.randint(50, (2, 9))
        cache = model(tokens[:, :4], use_cache=True).past_key_values
        model(tokens[:, 4:], past_key_values=cache, labels=tokens[:, 4:]).loss.backward()
        return [cache.get_seq_length(), cache.layers[2].keys]

    same_with_recompute(checkpoints, llama(), lambda model: list(model.model.layers), run)


def test_a_cache_that_nobody_asked_for_is_left_out_in_training_alone(checkpoints):
    def run(model):
        tokens = torch.randint(50, (2, 9))
        cache = None if "forward" in vars(model.model.layers[0]) else False  # a cache changes the last bit
        output = model(tokens, attention_mask=tokens > 5, labels=tokens, output_hidden_states=True, use_cache=cache)
        output.loss.backward()
        return output.hidden_states

    model = same_with_recompute(checkpoints, llama(), lambda model: list(model.model.layers), run)
    tokens = torch.zeros(1, 3, dtype=torch.int64)
    assert model(tokens).past_key_values is None
    assert model.eval()(tokens).past_key_values.get_seq_length() == 3


def test_an_input_that_is_not_copied_and_then_changed_is_an_error(checkpoints):
    model, strided = stack(mlp), torch.randn(5, 60)[:, ::10]
    Recompute([model], list(model), checkpoints, CPU)
    loss = model(strided).sum()
    strided.zero_()
    with pytest.raises(naught.UsageError, match="changed in place"):
        loss.backward()


def test_a_weight_that_changed_before_backward_is_an_error(checkpoints):
    model = stack(mlp)
    Recompute([model], list(model), checkpoints, CPU)
    loss = model(torch.randn(5, 6)).sum()
    nn.init.zeros_(model[1][3].weight)
    with pytest.raises(naught.UsageError, match=r"needs 3\.weight"):
        loss.backward()


def test_no_activation_outlives_forward_and_no_checkpoint_outlives_its_graph(checkpoints):
    model, seen = stack(mlp, 4), []
    Recompute([model], list(model), checkpoints, CPU)
    for unit in model:
        for module in (unit, unit[1]):
            module.register_forward_pre_hook(lambda _, args: seen.append(weakref.ref(args[0].untyped_storage())))
    gc.disable()
    try:
        loss = model(torch.randn(512, 6)).sum()
        assert [reference() for reference in seen] == [None] * 8
        assert checkpoints.used == 4 * 512 * 6 * 4
        loss.backward()
        assert checkpoints.used == 0
        model(torch.randn(512, 6))
        assert checkpoints.used == 0
    finally:
        gc.enable()


def test_after_the_first_step_the_arena_is_one_piece_that_is_reused(checkpoints):
    model = stack(mlp, 4)
    Recompute([model], list(model), checkpoints, CPU)
    for _ in range(2):
        step(model, (512, 6))
    (segment,) = checkpoints._segments
    for rows in (512, 100, 512):
        step(model, (rows, 6))
    assert checkpoints._segments == [segment]
    assert checkpoints.store.reserved == 4 * 512 * 6 * 4


def test_checkpoints_that_are_freed_in_any_order_never_overlap(checkpoints):
    chance, live = random.Random(0), []
    for _ in range(150):
        if live and chance.random() < 0.5:
            tensor, kept = live.pop(chance.randrange(len(live)))
            (fetched,) = checkpoints.fetch([kept], [each for _, each in live[-1:]])
            assert torch.equal(fetched, tensor)
            assert fetched.stride() == tensor.stride()
        else:
            tensor = torch.randn(chance.randint(1, 900), 3).to(
                chance.choice([torch.float32, torch.bfloat16, torch.bool])
            )
            tensor = chance.choice([tensor, tensor.T, tensor[:, 1:], tensor.expand(4, -1, -1), tensor[0, 0]])
            live.append((tensor, checkpoints.keep(tensor)))


def test_a_checkpoint_larger_than_a_window_comes_back_whole_and_is_kept_once(checkpoints):
    tensor = torch.randn(2**21 + 5)
    kept = checkpoints.keep(tensor)
    assert checkpoints.keep(tensor) is kept
    assert torch.equal(checkpoints.fetch([kept], [])[0], tensor)
    assert checkpoints.keep(tensor.add_(1)) is not kept


@pytest.mark.parametrize("checkpoints", ["disk"], indirect=True)
def test_backward_reads_each_checkpoint_before_its_unit_needs_it(checkpoints):
    model, reads = stack(mlp, 4), []
    Recompute([model], list(model), checkpoints, CPU)
    loss = model(torch.randn(512, 6)).sum()

    def note(*_):
        checkpoints._ahead[0].wait()
        reads.append(checkpoints.store.moved["read"] // (512 * 6 * 4))

    for unit in model:
        unit[0].register_forward_pre_hook(note)
    loss.backward()
    assert reads == [2, 3, 4, 4]


def test_hooks_run_once_and_close_gives_the_forward_back(checkpoints):
    model, calls = stack(mlp), []
    recompute = Recompute([model], list(model), checkpoints, CPU)
    model[0].register_forward_hook(lambda *_: calls.append("unit"))
    model[0][0].register_forward_hook(lambda *_: calls.append("inner"))
    step(model)
    recompute.close()
    step(model)
    assert calls == ["inner", "unit", "inner", "inner", "unit"]
    assert "forward" not in vars(model[0])


@pytest.mark.parametrize(("fraction", "count"), [(True, 10), (False, 0), (0.01, 1), (0.3, 3), (0.7, 7), (1, 10)])
def test_a_fraction_takes_the_first_units(fraction, count):
    assert chosen(range(10), fraction) == list(range(count))


GENERATORS = {
    "python": (lambda: None, lambda _: random.random()),
    "numpy": (lambda: None, lambda _: np.random.rand()),
    "own torch": (torch.Generator, lambda own: torch.rand(6, generator=own)),
    "own python": (random.Random, lambda own: own.gauss(0, 1)),
    "own numpy": (np.random.default_rng, lambda own: own.random()),
    "own legacy numpy": (np.random.RandomState, lambda own: own.randn()),
}


class Noisy(nn.Linear):
    def __init__(self, make, draw):
        super().__init__(6, 6)
        self.generator, self.draw = make(), draw

    def forward(self, x, generator=None):
        return torch.tanh(super().forward(x * (1 + self.draw(generator or self.generator))))


@pytest.mark.parametrize("checkpoints", [None], indirect=True)
@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("as_argument", [False, True])
def test_every_kind_of_generator_is_replayed_and_advances_once(checkpoints, kind, as_argument):
    make, draw = GENERATORS[kind]
    given = make() if as_argument else None

    def run(model):
        random.seed(1), np.random.seed(1)
        x, generator = torch.randn(5, 6), copy.deepcopy(given)
        for unit in model:
            x = unit(x, generator)
        x.sum().backward()
        return [draw(generator or unit.generator) for unit in model]

    same_with_recompute(checkpoints, stack(lambda: Noisy(make, draw)), list, run)


@pytest.mark.parametrize("checkpoints", [None], indirect=True)
def test_the_adapter_of_the_first_run_is_replayed(checkpoints):
    def config():
        return peft.LoraConfig(r=2, target_modules=["0", "3"], init_lora_weights=False)

    model = peft.get_peft_model(nn.ModuleDict({"units": nn.ModuleDict({"a": mlp(), "b": mlp()})}), config())
    model.add_adapter("second", config())

    def run(model):
        losses = []
        for adapter in "default", "second":
            model.set_adapter(adapter)
            losses.append(model.units.b(model.units.a(torch.randn(5, 6))).square().sum())
        with model.disable_adapter():
            for name, parameter in model.named_parameters():
                parameter.requires_grad_("lora" in name)
            sum(losses).backward()
        assert model.units.a[0].active_adapters == ["second"]

    same_with_recompute(checkpoints, model, lambda model: list(model.units.values()), run)


@pytest.mark.parametrize("checkpoints", [None], indirect=True)
@pytest.mark.parametrize("where", ["first", "in a branch", "last"])
def test_a_second_run_that_differs_is_an_error(checkpoints, where):
    hidden = torch.Generator()

    class Unit(nn.Linear):
        def forward(self, x):
            noise, layer = torch.randint(2, x.shape, generator=hidden) * 2.0 - 1, super().forward
            if where == "in a branch":
                return layer(x * noise) + layer(x).tanh()
            return layer(x * noise) if where == "first" else layer(x) * noise

    model = stack(lambda: Unit(6, 6))
    Recompute([model], list(model), checkpoints, CPU)
    with pytest.raises(naught.UsageError, match="ran a Unit again, but got other activations"):
        step(model)
