"""A training loop is written once, against a `run`, and played both by plain PyTorch and by naught's ranks."""

import torch

import harness
import naught


class Run:
    """What a loop is given. `ranks` are the ranks whose batches this process works through."""

    def __init__(self, ranks, size):
        self.ranks, self.size = ranks, size
        self.seen = []  # (label, value) that must be the same everywhere
        self.own = {}  # rank: the values that belong to that rank

    def note(self, label, value):
        self.seen.append((label, None if value is None else torch.as_tensor(value).detach().cpu().clone()))

    def note_own(self, rank, value):
        self.own.setdefault(rank, []).append(value.detach().cpu().clone())

    def note_gradients(self, model):
        for name, parameter in model.named_parameters():
            self.note(f"gradient of {name}", self.gradient(parameter))

    def note_weights(self, model):
        weights = self.weights(model)
        for name, _ in model.named_parameters():
            self.note(f"weights of {name}", weights[name])


class OneProcess(Run):
    """The oracle: every rank's micro-batches in turn, and the mean over ranks."""

    def __init__(self, size, device=None):
        super().__init__(range(size), size)
        self.device = device or harness.device()

    def shard(self, model, optimizer=None, **fields):
        for each in model if isinstance(model, list) else [model]:
            each.to(self.device)
        for each in optimizer if isinstance(optimizer, list) else [optimizer]:
            if each is not None and each.state and self.device != "cpu":  # Adagrad makes its state when it is built
                each.load_state_dict(each.state_dict())

    def backward(self, model, loss, **options):
        (loss / self.size).backward(**options)

    def clip(self, model, max_norm):
        models = model if isinstance(model, list) else [model]
        return torch.nn.utils.clip_grad_norm_([p for each in models for p in each.parameters()], max_norm)

    def gradient(self, parameter):
        return None if parameter.grad is None else parameter.grad.to_dense()

    def weights(self, model):
        return model.state_dict()


class OneRank(Run):
    def __init__(self, rank, size, fields):
        super().__init__([rank], size)
        self.fields, self.models = fields, []
        self.device = fields.get("device", harness.device())

    def shard(self, model, optimizer=None, **fields):
        self.models.append(naught.shard(model, optimizer, **{"device": self.device} | self.fields | fields)[0])

    backward = staticmethod(naught.backward)
    clip = staticmethod(naught.clip_grad_norm_)
    gradient = staticmethod(naught.full_grad)
    weights = staticmethod(naught.full_state_dict)


def play(loop, run):
    torch.manual_seed(0)
    loop(run)
    for model in getattr(run, "models", []):
        naught.close(model)
    return run.seen, run.own


def training(build, optimizer, loss, steps=3, micro_batches=1, clip=None):
    """The ordinary loop.

    `optimizer(model)` gives one or a list. `loss(model, generator, rank, step)` draws its batch from the generator.
    `micro_batches` is a number, or a function of rank and step.
    """

    def loop(run):
        model = build()
        optimizers = optimizer(model)
        run.shard(model, optimizers)
        for step in range(steps):
            for rank in run.ranks:
                for micro in range(micro_batches(rank, step) if callable(micro_batches) else micro_batches):
                    value = loss(model, draw(rank, step, micro), rank, step)
                    run.backward(model, value)
                    run.note_own(rank, value)
            if clip is not None:
                run.note("norm", run.clip(model, clip))
            if step != 1:  # one step goes without the extra meetings, which could hide a missing wait
                run.note_gradients(model)
            for each in optimizers if isinstance(optimizers, list) else [optimizers]:
                each.step()
                each.zero_grad()
        run.note_weights(model)

    return loop


def draw(rank, step, micro=0):
    return torch.Generator().manual_seed(rank * 1_000_000 + step * 100 + micro)


def assert_same(results, expected, tolerance=1e-5):
    """Check what each rank has seen against what the oracle has."""
    wanted, wanted_own = expected
    assert wanted or wanted_own, "the loop noted nothing to compare"
    for rank, (seen, own) in enumerate(results):
        assert [label for label, _ in seen] == [label for label, _ in wanted]
        pairs = [(label, value, other) for (label, value), (_, other) in zip(seen, wanted, strict=True)]
        for key, values in own.items():
            pairs += [(f"own value {i}", *pair) for i, pair in enumerate(zip(values, wanted_own[key], strict=True))]
        for label, value, other in pairs:
            where = f"{label}, on rank {rank}"
            assert (value is None) == (other is None), f"{where}: {value} against the oracle's {other}"
            if value is not None:
                torch.testing.assert_close(
                    value, other, rtol=tolerance, atol=tolerance, msg=lambda text, where=where: f"{where}: {text}"
                )
    assert {key for _, own in results for key in own} == set(wanted_own)
