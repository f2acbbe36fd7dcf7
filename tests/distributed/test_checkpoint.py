"""What a checkpoint restores, and between which layouts."""

import copy
import random
import warnings
from collections import Counter, OrderedDict, deque
from functools import partial

import numpy as np
import pytest
import torch
from harness import device, models
from harness.oracle import draw
from harness.ranks import transport_of
from torch import nn

import naught
from naught import CheckpointError, NaughtWarning, UsageError

PLAIN = None  # a layout: no naught.shard at all


class Awkward(nn.Module):
    """Ties, a scalar, an empty, a frozen and an unused parameter, four dimensions, and blocks."""

    def __init__(self):
        super().__init__()
        self.stack = models.Stack(depth=2)
        self.mix, self.again = nn.Linear(7, 7), nn.Linear(7, 7)
        self.again.weight = self.mix.weight
        self.mix.bias.requires_grad_(False)
        self.gain, self.nothing = nn.Parameter(torch.rand(())), nn.Parameter(torch.empty(0, 3))
        self.kernel, self.unused = nn.Parameter(torch.randn(3, 2, 5, 7)), nn.Parameter(torch.randn(4))
        self.register_buffer("offset", torch.randn(7))

    def forward(self, x):
        x = x.to(self.kernel.dtype)
        return self.stack(self.again(self.mix(x * self.gain + self.offset.to(x.dtype))) + self.kernel.mean((0, 1, 2)))


def muon_and_adamw(model):
    matrices, rest = ([p for p in model.parameters() if (p.ndim == 2 and p.numel() > 0) == two] for two in (1, 0))
    return [torch.optim.Muon(matrices, lr=0.01), torch.optim.AdamW(rest, lr=0.01, eps=1e-2)]


def of_class(kind, **options):
    return lambda model: kind(model.parameters(), **{"lr": 0.01} | options)


def listed(optimizer):
    return optimizer if isinstance(optimizer, list) else [optimizer]


def start(seed, make_optimizer, fields, build=Awkward):
    torch.manual_seed(seed)
    model = build()
    optimizer = make_optimizer(model)
    if fields is not PLAIN:
        naught.shard(model, optimizer, **fields)
    return model, optimizer


def train(model, optimizer, steps):
    """Every rank has the same batch, so any number of ranks trains alike."""
    for step in steps:
        models.regression(model, draw(0, step)).backward()
        for each in listed(optimizer):
            each.step()
            each.zero_grad()


def final(model, fields):
    if fields is PLAIN:
        return copy.deepcopy(model.state_dict())
    weights = naught.full_state_dict(model)
    naught.close(model)
    return weights


def leg(rank, folder, make_optimizer, fields, number):
    """Go on from the folder's checkpoint for two steps, and save over it."""
    model, optimizer = start(number, make_optimizer, fields)
    if number:
        for each in listed(optimizer):
            each.param_groups[0]["lr"] = 0.5
        train(model, optimizer, range(number % 2))  # state that the load has to replace
        assert naught.load(folder, model, optimizer) == {"leg": number - 1}
    train(model, optimizer, [2 * number, 2 * number + 1])
    naught.save(folder, model, optimizer, extra={"leg": number})
    return final(model, fields)


def relay(ranks, folder, make_optimizer, layouts, tolerance=1e-5):
    """Hand one run from layout to layout. After each it must equal plain PyTorch that never stopped."""
    oracle, optimizer = start(0, make_optimizer, PLAIN)
    for number, (size, fields) in enumerate(layouts):
        train(oracle, optimizer, [2 * number, 2 * number + 1])
        if fields is PLAIN:
            results = [leg(0, folder, make_optimizer, PLAIN, number)]
        else:
            backend = fields.get("transport", "collective")
            fields = fields | {"transport": transport_of(backend)}
            results = ranks(size).run(leg, folder, make_optimizer, fields, number, backend=backend)
        for weights in results:
            where = f"after leg {number}, {size} ranks with {fields}"
            torch.testing.assert_close(
                weights, oracle.state_dict(), rtol=tolerance, atol=tolerance, msg=partial("{}: {}".format, where)
            )


@pytest.mark.parametrize("optimizer", [models.sgd, models.adamw])
def test_a_run_goes_on_under_any_ranks_stage_transport_and_offload_and_in_a_plain_process(ranks, tmp_path, optimizer):
    disk = {"offload_optimizer": "disk", "offload_folder": tmp_path / "offload"}
    layouts = [
        (2, {"stage": 3, "transport": "shared"}),
        (3, {"stage": 0}),
        (1, PLAIN),
        (3, {"stage": 3, "transport": "cuda"}),
        (2, {"stage": 1, "transport": "cuda", "elementwise": False}),
        (3, {"stage": 2, "transport": "shared"}),
        (2, {"stage": 3, "offload_parameters": "disk", **disk}),
        (2, {"stage": 0, "elementwise": False, "transport": "shared"}),
        (3, {"stage": 2, "elementwise": False, **disk}),
        (2, {"stage": 1, "offload_optimizer": "cpu"}),
    ]
    relay(ranks, tmp_path / "checkpoint", optimizer, layouts)


@pytest.mark.halved
@pytest.mark.parametrize(
    "optimizer",
    [
        of_class(torch.optim.Adagrad, initial_accumulator_value=0.1, lr_decay=0.1),
        of_class(torch.optim.Adam, amsgrad=True, eps=1e-2),
        of_class(torch.optim.NAdam, eps=1e-2),
        of_class(torch.optim.ASGD, t0=1),
        of_class(torch.optim.RMSprop, centered=True, momentum=0.5, eps=1e-2),
    ],
    ids=["Adagrad", "amsgrad", "NAdam", "ASGD", "RMSprop"],
)
def test_state_moves_between_pieces_whole_tensors_and_a_plain_optimizer(ranks, tmp_path, optimizer):
    pieces, tensors = (3, {"stage": 2}), (2, {"elementwise": False})
    relay(ranks, tmp_path, optimizer, [pieces, tensors, (1, PLAIN), pieces, (1, PLAIN), tensors, pieces])


def test_optimizers_that_need_whole_tensors_move_between_layouts(ranks, tmp_path):
    def adafactor(model):
        return torch.optim.Adafactor([p for p in model.parameters() if p.numel()], lr=0.01)

    disk = {"offload_optimizer": "disk", "offload_folder": tmp_path / "offload"}
    layouts = [(2, {"stage": 3}), (3, {"stage": 0}), (1, PLAIN), (3, {"stage": 1, **disk}), (2, {"stage": 2})]
    relay(ranks, tmp_path / "adafactor", adafactor, layouts)
    # Muon works in bf16, which turns the rounding of a mean over three ranks into whole steps of its own.
    relay(ranks, tmp_path / "muon", muon_and_adamw, [(2, {"stage": 3}), (1, PLAIN), (2, {"stage": 0})], 1e-4)


@pytest.mark.filterwarnings("ignore::naught.NaughtWarning")
def test_master_weights_and_state_cross_precisions_unrounded(ranks, tmp_path):
    def first(rank):
        model, optimizer = start(0, models.adamw, {"precision": "bf16", "stage": 2})
        train(model, optimizer, range(2))
        naught.save(tmp_path / "bf16", model, optimizer)
        return final(model, {})

    def second(rank):
        model, optimizer = start(1, models.adamw, {"precision": "fp16", "stage": 1, "transport": "collective"})
        naught.load(tmp_path / "bf16", model, optimizer)
        naught.save(tmp_path / "fp16", model, optimizer)
        with naught.gathered(model):
            computed_with = model.kernel.detach().clone()
        return final(model, {}), computed_with

    saved = ranks(2).run(first)[0]
    assert not torch.equal(saved["kernel"], saved["kernel"].bfloat16().float())
    for weights, computed_with in ranks(3).run(second):
        assert torch.equal(weights["kernel"], saved["kernel"])
        assert torch.equal(computed_with, saved["kernel"].half())
    states = []
    for name in "bf16", "fp16":
        model, optimizer = start(2, models.adamw, PLAIN)
        naught.load(tmp_path / name, model, optimizer)
        states.append(optimizer.state_dict()["state"])
        assert torch.equal(model.kernel, saved["kernel"])
    assert states[0]
    torch.testing.assert_close(states[0], states[1], rtol=0, atol=0)
    model, optimizer = start(2, models.adamw, PLAIN, lambda: Awkward().bfloat16())
    naught.load(tmp_path / "bf16", model, optimizer)
    assert optimizer.state[model.kernel]["exp_avg"].dtype is torch.bfloat16
    train(model, optimizer, [0])


def noisy():
    layers = nn.Linear(7, 13), nn.BatchNorm1d(13), nn.Dropout(0.3), nn.Tanh(), nn.Linear(13, 9), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(9, 1))


def noisy_run(rank, folder, fields, resume, background):
    """Six steps that draw on every generator, with a checkpoint after the third. Returns all that the rest saw."""
    warnings.simplefilter("ignore", NaughtWarning)
    model, optimizer = start(resume, models.adamw, fields, noisy)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(100 * resume + rank)
    if resume:
        naught.backward(
            model, model(torch.randn(5, 7, device=device())).float().sum()
        )  # a gradient that the load has to drop
        scheduler.load_state_dict(naught.load(folder, model, optimizer))
    seen = []
    for step in range(3 * resume, 6):
        for _ in range(3):
            x = torch.randn(5, 7, device=device()) * random.gauss(1, 0.1) + np.random.randn()
            loss = model(x).float().square().mean()
            naught.backward(model, loss * (torch.inf if step == 1 else 1))
            seen += [loss.detach()] * (step >= 3)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step == 2:
            naught.save(folder, model, optimizer, scheduler.state_dict(), background)
    own_buffers = [buffer.clone() for buffer in model.buffers()]
    return seen, own_buffers, naught.report(model).skipped, final(model, fields)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("backend", "fields"),
    [
        ("collective", {"stage": 0}),
        ("late", {"stage": 1}),
        ("shared", {"stage": 1, "precision": "bf16"}),
        ("collective", {"stage": 2, "elementwise": False}),
        ("shared", {"stage": 3}),
        (
            "cuda",
            {
                "stage": 3,
                "precision": "fp16",
                "loss_scale": naught.LossScale(initial=2.0**-8, minimum=2.0**-12, window=3),
            },
        ),
    ],
)
def test_a_resumed_run_is_bit_for_bit_the_run_that_never_stopped(ranks, tmp_path, backend, fields):
    fields, background = fields | {"transport": transport_of(backend)}, fields["stage"] % 2 == 1
    unbroken, resumed = (ranks(3).run(noisy_run, tmp_path, fields, at, background, backend=backend) for at in (0, 1))
    assert not torch.equal(unbroken[0][1][0], unbroken[1][1][0]), "the ranks' buffers should differ"
    assert unbroken[0][2] == 1
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_under_other_ranks_the_first_ranks_buffers_and_extra_count_and_random_states_stay(ranks, tmp_path):
    def save(rank):
        model, _ = naught.shard(noisy())
        model(torch.full((2, 7), float(rank)))
        naught.save(tmp_path, model, extra=[{"from": 0}, {"from": 1}, None][rank])
        return naught.load(tmp_path, model), model[1].running_mean

    def load(rank):
        model, _ = naught.shard(noisy())
        before = torch.get_rng_state()
        return naught.load(tmp_path, model), model[1].running_mean, torch.equal(before, torch.get_rng_state())

    saved = ranks(3).run(save)
    assert [extra for extra, _ in saved] == [{"from": 0}, {"from": 1}, {"from": 0}]
    for extra, mean, random_state_stayed in ranks(2).run(load):
        assert extra == {"from": 0} and torch.equal(mean, saved[0][1]) and random_state_stayed


def test_lists_of_models_sharded_together_apart_or_not_at_all(ranks, tmp_path):
    def build(seed, sharded):
        torch.manual_seed(seed)
        trained, other, teacher = [models.mlp(), models.mlp()], models.mlp(), models.mlp()
        optimizers = [models.sgd(nn.ModuleList(trained)), models.adamw(other)]
        if sharded:
            naught.shard(trained, optimizers[0], transport="collective")
            naught.shard(other, optimizers[1], stage=1)
        return [*trained, other, teacher], optimizers

    def step(everything, optimizers):
        sum(models.regression(model, draw(0, 0)) for model in everything[:3]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def run(rank):
        everything, optimizers = build(0, True)
        step(everything, optimizers)
        naught.save(tmp_path, everything, optimizers)
        everything, optimizers = build(1, True)
        naught.load(tmp_path, everything, optimizers)
        step(everything, optimizers)
        return [*naught.full_state_dict(everything[:3]), everything[3].state_dict()]

    oracle, optimizers = build(0, False)
    step(oracle, optimizers)
    step(oracle, optimizers)
    for weights in ranks(2).run(run):
        torch.testing.assert_close(weights, [model.state_dict() for model in oracle])


def test_parameters_may_be_frozen_or_unfrozen_between_save_and_load(tmp_path):
    def trainable(frozen):
        def make(model):
            model[frozen].requires_grad_(False)
            return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1, momentum=0.9)

        return make

    model, optimizer = start(0, trainable(0), {}, models.mlp)
    train(model, optimizer, range(2))
    naught.save(tmp_path, model, optimizer)
    model, optimizer = start(1, trainable(2), {}, models.mlp)
    with pytest.warns(NaughtWarning) as notes:
        naught.load(tmp_path, model, optimizer)
    assert "did not train 0.weight, 0.bias" in str(notes[0].message)
    assert "no longer trains 2.weight, 2.bias" in str(notes[1].message)
    train(model, optimizer, [2])

    oracle, optimizer = start(0, models.sgd, PLAIN, models.mlp)
    optimizer.param_groups[0].update(lr=0.1, weight_decay=0)
    for frozen, steps in (0, range(2)), (2, [2]):
        oracle.requires_grad_(True)[frozen].requires_grad_(False)
        train(oracle, optimizer, steps)
    torch.testing.assert_close(final(model, {}), oracle.state_dict())


@pytest.mark.filterwarnings("ignore::naught.NaughtWarning")
def test_a_parameter_that_was_unfrozen_in_the_run_gets_its_master_back(tmp_path):
    def build():
        model = models.mlp()
        model[0].requires_grad_(False)
        return model

    model, optimizer = start(0, models.sgd, {"precision": "bf16"}, build)
    train(model.requires_grad_(True), optimizer, range(2))
    naught.save(tmp_path, model, optimizer)
    resumed, other = start(1, models.sgd, {"precision": "bf16"}, build)
    naught.load(tmp_path, resumed, other)
    train(model, optimizer, [2])
    train(resumed.requires_grad_(True), other, [2])
    torch.testing.assert_close(final(resumed, {}), final(model, {}), rtol=0, atol=0)


class Counting(torch.optim.Optimizer):
    """Counts in itself, in its groups and in state that is no parameter's, and nests its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": torch.tensor(0.1), "calls": 0, "shape": lambda x: x})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            group["calls"] += 1
            for parameter in (each for each in group["params"] if each.grad is not None):
                history = self.state[parameter].setdefault("history", [])
                history.append(parameter.grad.clone())
                parameter -= group["lr"] * sum(history) / (self.calls * group["calls"] * self.state["calls"])


def test_an_optimizer_of_the_users_own_gets_its_counters_and_nested_state_back(tmp_path):
    oracle, optimizer = start(0, lambda model: Counting(model.parameters()), PLAIN, models.mlp)
    train(oracle, optimizer, range(2))
    naught.save(tmp_path, oracle, optimizer)
    train(oracle, optimizer, [2])
    model, optimizer = start(1, lambda model: Counting(model.parameters()), {}, models.mlp)
    rate = optimizer.param_groups[0]["lr"].fill_(5)
    naught.load(tmp_path, model, optimizer)
    assert optimizer.param_groups[0]["lr"] is rate
    train(model, optimizer, [2])
    torch.testing.assert_close(final(model, {}), oracle.state_dict())
    model, optimizer = start(1, lambda model: Counting(model.parameters()), {"elementwise": True}, models.mlp)
    with pytest.raises(CheckpointError, match="Leave elementwise out"):
        naught.load(tmp_path, model, optimizer)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.codes = nn.Parameter(torch.randint(100, (5,), dtype=torch.int8), requires_grad=False)
        self.register_buffer("graph", torch.randn(3, 3).relu().to_sparse())
        self.register_buffer("turned", torch.randn(2, 5).T)
        self.register_buffer("flags", torch.rand(3) > 0.5)
        self.notes = {"drawn": torch.rand(()).item()}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_extra_state_odd_buffers_and_strides_come_back_and_compiling_changes_no_name(tmp_path):
    torch.manual_seed(0)
    saved, loaded = nn.Sequential(Stateful()), nn.Sequential(Stateful())
    naught.save(tmp_path, saved)
    naught.load(tmp_path, torch.compile(loaded))
    assert loaded[0].notes == saved[0].notes
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert loaded[0].conv.weight.is_contiguous(memory_format=torch.channels_last)


def test_extra_comes_back_exactly(tmp_path):
    plain = {
        "numbers": [1, -0.0, 0.1, float("inf"), float("-inf"), float("nan"), True, None, 2**64, -(2**63), 1 + 2j],
        "keys": {1: "int", "1": "str", (1, 2.5): "tuple", None: "none", "tensor": "no tag"},
        "containers": [(), (1, [2, (3,)]), {4}, frozenset([5]), range(1, 9, 2), deque([1], 3), torch.Size([2, 3])],
        "mappings": [Counter({30: 1, 80: 2}), OrderedDict(b=1, a=2), {"float": "nan"}],
        "text": ["é\n\ud800😀", b"\x00\xff", b""],
        "torch": [torch.bfloat16, torch.device("cuda:1")],
        "numpy": [np.float64(0.1), np.float32("nan"), np.int16(-3), np.bool_(True), np.str_("ab"), np.str_("")],
        "arrays": [np.arange(6, dtype=">u2").reshape(2, 3).T, np.zeros((0, 2)), np.array(1.5)],
    }
    tensors = [
        *(torch.randn(3, 4).T, torch.tensor(7), torch.empty(2, 0), torch.tensor([True]), torch.ones(1).expand(3)),
        *(torch.randn(3).bfloat16(), torch.randn(2, dtype=torch.complex64).conj(), torch.randn(2).to(torch.complex128)),
        *(
            torch.randn(2, requires_grad=True) * 2,
            torch.eye(2).to_sparse(),
            torch.arange(9.0)[::4],
            torch.ones(2, 2)[:1, 0],
        ),
    ]
    model = nn.Linear(1, 1)
    naught.save(tmp_path, model, extra=(plain, tensors))
    loaded_plain, loaded_tensors = naught.load(tmp_path, model)
    assert repr(loaded_plain) == repr(plain)
    assert [type(each) for each in loaded_plain["numpy"]] == [type(each) for each in plain["numpy"]]
    torch.testing.assert_close(loaded_tensors, tensors, rtol=0, atol=0)


def test_extra_that_is_not_plain_data_is_refused_by_name_on_all_ranks_before_anything_is_written(ranks, tmp_path):
    def run(rank):
        model, optimizer = start(0, models.sgd, {}, models.mlp)
        circle = []
        circle += [circle, circle]
        for extra, message in [
            ({"a": [0, optimizer if rank == 1 else 0]}, r"extra\['a'\]\[1\] is a SGD.*state_dict"),
            ({"f": lambda: 0}, r"extra\['f'\] is a function"),
            ({object(): 0}, "A key of extra is a object"),
            (np.array([None]), "extra is a ndarray of object"),
            ({"w": model[0].weight}, r"extra\['w'\] is a sharded"),
            (circle, "holds itself"),
        ]:
            with pytest.raises(CheckpointError, match=message):
                naught.save(tmp_path / "new", model, optimizer, extra)
        train(model, optimizer, [0])

    ranks(2).run(run)
    assert not (tmp_path / "new").exists()


def test_calls_that_cannot_be_right_are_refused(tmp_path):
    model, optimizer = start(0, models.sgd, {}, models.mlp)
    naught.save(tmp_path, model, optimizer)
    with pytest.raises(UsageError, match=r"inside naught\.gathered"), naught.gathered(model):
        naught.save(tmp_path, model, optimizer)
    with pytest.raises(UsageError, match="SGD holds a parameter that is not in the model"):
        naught.save(tmp_path, model[0], optimizer)
    with pytest.raises(UsageError, match="must be the path of a folder, not a Sequential"):
        naught.save(model, tmp_path)
    with naught.deferred():
        unborn = models.mlp()
    with pytest.raises(UsageError, match=r"naught\.shard"):
        naught.load(tmp_path, unborn)
    naught.close(model)
    with pytest.raises(UsageError, match=r"naught\.close has freed"):
        naught.save(tmp_path, model, optimizer)


def test_ranks_that_disagree_on_the_call_or_the_folder_are_told(ranks, tmp_path):
    def run(rank):
        model, optimizer = start(0, models.sgd, {}, models.mlp)
        with pytest.raises(naught.RankError, match=r"rank 0 in naught\.save\(\).*rank 1 in naught\.load\(\)"):
            (naught.load if rank else naught.save)(tmp_path, model, optimizer)
        with pytest.raises(CheckpointError, match="Give every rank the same folder"):
            naught.save(tmp_path / str(rank), model, optimizer)
        for name in "01":
            naught.save(tmp_path / name, model, optimizer)
        with pytest.raises(CheckpointError, match="see different checkpoints"):
            naught.load(tmp_path / str(rank), model, optimizer)

    ranks(2).run(run)
