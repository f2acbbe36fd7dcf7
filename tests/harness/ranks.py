"""A job of real processes, which runs a test's function or training loop on each rank, on one of the backends."""

from harness.oracle import OneProcess, OneRank, assert_same, play, training
from harness.workers import Workers


def transport_of(backend):
    return "collective" if backend in ("late", "cuda") else backend


def oracle_of(size, backend, fields):
    """The virtual GPU computes with the CPU's kernels, so its oracle is the CPU's."""
    return OneProcess(size, "cpu" if backend == "cuda" else fields.get("device", "cpu"))


def _play(rank, size, loop, fields):
    return play(loop, OneRank(rank, size, fields))


class Ranks:
    """On the backend "cuda", rank r has set the virtual GPU r, or with `one_visible_gpu` sees no other."""

    def __init__(self, size, group_backend=None, one_visible_gpu=False):
        self.size, self.group_backend = size, group_backend or "gloo"
        self._on_cpus = Workers(size, self.group_backend)
        self._on_gpus = Workers(size, group_backend or "cpu:gloo,cuda:nccl", True, one_visible_gpu)

    def stop(self):
        self._on_cpus.stop()
        self._on_gpus.stop()

    def run(self, function, *args, backend=None, may_die=()):
        """Return what `function(rank, *args)` gives on each rank. Any fault on a virtual GPU fails it."""
        return (self._on_gpus if backend == "cuda" else self._on_cpus).run(function, args, backend, may_die)

    def play(self, loop, backend="collective", **fields):
        """Return what each rank notes in `loop`, sharded with the fields of Config."""
        return self.run(_play, self.size, loop, {"transport": transport_of(backend)} | fields, backend=backend)

    def runs_like_one_process(self, loop, backend="collective", tolerance=1e-5, **fields):
        expected = play(loop, oracle_of(self.size, backend, fields))
        assert_same(self.play(loop, backend, **fields), expected, tolerance)

    def trains_like_one_process(self, build, optimizer, loss, steps=3, micro_batches=1, clip=None, **fields):
        self.runs_like_one_process(training(build, optimizer, loss, steps, micro_batches, clip), **fields)
