"""A job of real processes, which runs a test's function or training loop on each rank, on one of the backends."""

import copy

from harness.oracle import OneProcess, OneRank, assert_same, play, training
from harness.workers import Workers

GPU_ORACLE = Workers(1, group_backend=None, gpu=True)


def transport_of(backend):
    return "collective" if backend in ("late", "cuda") else backend


def _play_oracle(size, loop, device):
    return play(loop, OneProcess(size, device))


def _play(rank, size, loop, fields):
    return play(loop, OneRank(rank, size, fields))


class Ranks:
    """On the backend "cuda", rank r has set the virtual GPU r, or with `one_visible_gpu` sees no other."""

    def __init__(self, size, group_backend=None, one_visible_gpu=False):
        self.size, self.group_backend = size, group_backend or "gloo"
        self._on_cpus = Workers(size, self.group_backend)
        self._on_gpus = Workers(size, group_backend or "cpu:gloo,cuda:nccl", True, one_visible_gpu)
        self.device = "cpu"

    def on(self, device):
        """This job, but if `device` is "cuda" on virtual GPUs whatever the backend."""
        job = copy.copy(self)
        job.device = device
        return job

    def stop(self):
        self._on_cpus.stop()
        self._on_gpus.stop()

    def run(self, function, *args, backend=None, may_die=()):
        """Return what `function(rank, *args)` gives on each rank. Any fault on a virtual GPU fails it."""
        return (self._on_gpus if "cuda" in (backend, self.device) else self._on_cpus).run(
            function, args, backend, may_die
        )

    def alone(self, function, *args, backend=None):
        """Return `function(*args)` from one plain process with a device like the ranks'. This is for oracles."""
        if "cuda" not in (backend, self.device):
            return function(*args)
        return GPU_ORACLE.run(lambda _: function(*args), (), None, ())[0]

    def expected(self, loop, size, backend, fields):
        """What plain PyTorch notes in `loop`, on the batches of `size` data ranks."""
        return self.alone(_play_oracle, size, loop, fields.get("device"), backend=backend)

    def play(self, loop, backend="collective", **fields):
        """Return what each rank notes in `loop`, sharded with the fields of Config."""
        return self.run(_play, self.size, loop, {"transport": transport_of(backend)} | fields, backend=backend)

    def runs_like_one_process(self, loop, backend="collective", tolerance=1e-5, **fields):
        expected = self.expected(loop, self.size, backend, fields)
        assert_same(self.play(loop, backend, **fields), expected, tolerance)

    def trains_like_one_process(self, build, optimizer, loss, steps=3, micro_batches=1, clip=None, **fields):
        self.runs_like_one_process(training(build, optimizer, loss, steps, micro_batches, clip), **fields)
