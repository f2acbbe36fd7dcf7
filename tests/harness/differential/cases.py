"""Draws a case from a seed, plays it on real ranks and in one plain process, and compares what they observe."""

import tempfile
from random import Random

import torch

import harness
from harness.differential.operations import FullGrad, FullStateDict, draw_program
from harness.differential.players import PlainPlayer, ShardedPlayer
from harness.differential.specs import INPUTS, Model, Spec
from harness.ranks import transport_of


class Case(Spec):
    size: int = 1
    models: tuple = (Model(),)
    program: tuple = ()

    @classmethod
    def draw(cls, seed):
        random = Random(seed)
        size = random.choice([1, 2, 2, 2, 2, 3, 3, 4])
        models = tuple(Model.draw(random, size) for _ in range(random.choice([1, 1, 2])))
        return cls(size, models, draw_program(random, size))


class Session:
    """One process's way through a program. `ranks` are those that it stands for."""

    def __init__(self, case, kind, ranks, folder=None, fields=None, device="cpu"):
        self.size, self.ranks, self.folder, self.fields, self.device = case.size, ranks, folder, fields, device
        self.clock = 0  # operations begun, which seeds the data
        self.uneven = False  # whether ranks have made unequal numbers of passes since they last met
        self.notes = {}  # by clock and data rank (None for all): (label, tolerance, scale, tensors)
        self.players = [kind(spec, seed, self) for seed, spec in enumerate(case.models)]
        self._operation = None

    def player(self, index):
        return self.players[index % len(self.players)]

    def batch(self, rank, micro=0):
        generator = torch.Generator().manual_seed((self.clock * 100 + rank) * 100 + micro)
        return torch.randn(2, 4, INPUTS, generator=generator).to(self.device).unbind()

    def note(self, player, label, values, rank=None, scale=0.05):
        """Keep a tensor, or tensors and Nones by name, to be compared. They stay on their device: a copy would wait.

        `scale` is the least that the tolerance is taken of, since small values are rounded as their larger terms were.
        """
        values = values if isinstance(values, dict) else {"": values}
        kept = {name: None if value is None else value.detach().clone() for name, value in values.items()}
        label = f"{label} in operation {self.clock}, {self._operation}"
        self.notes.setdefault((self.clock, rank), []).append((label, player.tolerance, scale, kept))

    def run(self, operations):
        for self._operation in operations:
            self.clock += 1
            player = self.player(self._operation.model)
            if operation := self._operation.in_pipeline() if player.pipelined else self._operation:
                operation.run(self, player)

    def play(self, program):
        self.run(program)
        self.run([check(index) for index in range(len(self.players)) for check in (FullGrad, FullStateDict)])
        for notes in self.notes.values():
            for *_, values in notes:
                values |= {name: value.cpu() for name, value in values.items() if value is not None}
        for player in self.players:
            player.close()
        return self.notes


def _play(rank, case, folder, transport):
    return Session(case, ShardedPlayer, [rank], folder, {"transport": transport}, harness.device()).play(case.program)


class Mismatch(AssertionError):
    pass


def in_one_process(case):
    return Session(case, PlainPlayer, range(case.size)).play(case.program)


def check(case, ranks, backend):
    """Raise unless every rank of `ranks(case.size)` observes what the plain process does."""
    expected = in_one_process(case)
    with tempfile.TemporaryDirectory(prefix="naught-differential-") as folder:
        compare(ranks(case.size).run(_play, case, folder, transport_of(backend), backend=backend), expected)


def compare(results, expected):
    assert {key for notes in results for key in notes} == set(expected)
    for rank, notes in enumerate(results):
        assert {key for key in expected if key[1] is None} <= set(notes)
        for key, seen in notes.items():
            for (*_, values), (label, tolerance, scale, wanted) in zip(seen, expected[key], strict=True):
                _compare(values, wanted, tolerance, scale, f"rank {rank}, {label}")


def _compare(values, wanted, tolerance, scale, where):
    scale = max([scale, *(each.abs().max().item() for each in wanted.values() if each is not None)])
    for name, other in wanted.items():
        value = values[name]
        if value is None or other is None:
            if value is not other:
                raise Mismatch(f"{where}: {name} is {value}, but in one process {other}")
        elif value.shape != other.shape or not (value - other).abs().max() <= tolerance * scale:
            raise Mismatch(f"{where}: {name} is\n{value}\nbut in one process, to {tolerance * scale:.2g},\n{other}")
