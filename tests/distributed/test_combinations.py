"""A mixture of experts gives one process's result on any mesh and hosts, and resumes on any other.

`NAUGHT_SEEDS=100:200 pytest tests/distributed/test_combinations.py` runs other and more seeds.
"""

import os
import random

import pytest
from harness import BACKENDS
from harness.hosts import pretending
from harness.mixtures import mixture
from harness.pipelines import language_loss, tokens, train_beside_the_oracle

import naught
from naught.mesh import Mesh

SEEDS = range(*map(int, os.environ.get("NAUGHT_SEEDS", "0:3").split(":")))
RANKS = 4
FIELDS = {  # each field's chance to be set, and its values
    "expert_parallel": (0.6, [2, 2, 4]),
    "sequence_parallel": (0.4, [2, 2, 4]),
    "tensor_parallel": (0.2, [2]),
    "pipeline_parallel": (0.2, [2]),
    "replicas": (0.2, [2]),
    "stage": (0.4, [0, 1, 2]),
    "sequence_tile": (0.2, [4]),
    "round_size": (0.3, [2, 3]),
    "recompute": (0.3, [True]),
    "host_copy": (0.3, [True]),
    "keep_gathered": (0.2, [10**4, 10**6]),
    "offload_optimizer": (0.25, ["cpu", "disk"]),
    "offload_parameters": (0.25, ["cpu", "disk"]),
    "offload_activations": (0.25, ["cpu", "disk"]),
}


def draw_fields(draws, folder):
    while True:
        fields = {name: draws.choice(values) for name, (chance, values) in FIELDS.items() if draws.random() < chance}
        fields |= {"offload_folder": folder} if "disk" in fields.values() else {}
        try:
            Mesh.configured(RANKS, naught.Config(**fields))
        except naught.ConfigError:
            continue
        return fields


@pytest.mark.parametrize("seed", SEEDS)
def test_random_fields_and_hosts_give_the_result_of_one_process(ranks, tmp_path, seed):
    draws, backend = random.Random(seed), BACKENDS[seed % len(BACKENDS)]
    transport = {"transport": "auto" if backend == "shared" else "collective"}
    fields, later = (draw_fields(draws, tmp_path) | transport for _ in range(2))
    hosts, counts = draws.choice(["aaaa", "aabb", "aabb", "abcd"]), [draws.randint(1, 3) for _ in range(RANKS)]
    print(backend, hosts, counts, fields, later, sep="\n")

    def task(rank):
        with pretending(hosts):
            resume = tmp_path / "checkpoint", later
            train_beside_the_oracle(mixture, language_loss, tokens, counts, steps=3, resume=resume, **fields)

    ranks(RANKS).run(task, backend=backend)
