"""Plays a training loop on a mesh, against the oracle of its data ranks."""

from harness.oracle import OneRank, assert_same, play, training
from harness.ranks import transport_of
from naught.config import MESH_FIELDS, Config
from naught.mesh import Mesh


def play_on_mesh(job, loop, backend="collective", **fields):
    """Return the number of data ranks, and what each process notes as its data rank."""
    mesh = Mesh.configured(job.size, Config(**{name: fields.get(name, 1) for name in MESH_FIELDS}))
    fields = {"transport": transport_of(backend)} | fields

    def one(rank):
        return play(loop, OneRank(mesh.reader(mesh.position(rank)), mesh.readers, fields))

    return mesh.readers, job.run(one, backend=backend)


def runs_like_one_process(job, loop, backend="collective", tolerance=1e-5, **fields):
    size, results = play_on_mesh(job, loop, backend, **fields)
    assert_same(results, job.expected(loop, size, backend, fields), tolerance)


def trains_like_one_process(job, build, optimizer, loss, steps=2, micro_batches=1, clip=0.5, **fields):
    runs_like_one_process(job, training(build, optimizer, loss, steps, micro_batches, clip), **fields)
