"""A steady step asks no more of a GPU than FSDP2's does, as benchmarks/gpu_counts.py counts it on the virtual GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from harness.forking import need_virtual_gpu

BENCHMARK = Path(__file__).parents[2] / "benchmarks/gpu_counts.py"
every_size = pytest.mark.parametrize("ranks", [8, 512])


def counted(folder, *models):
    need_virtual_gpu()
    file = folder / "counts.json"
    options = ["--models", *models, "--systems", "fsdp2", "naught", "--timed", "0", "--plan", "--json", file]
    done = subprocess.run([sys.executable, BENCHMARK, *options], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(file.read_text())


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    return {(cell["system"], cell["ranks"]): cell for cell in counted(tmp_path_factory.mktemp("counts"), "small")}


@every_size
def test_a_step_takes_no_more_launches_than_fsdp2s(counts, ranks):
    naught, fsdp2 = counts["naught", ranks], counts["fsdp2", ranks]
    assert sum(naught["launches"].values()) <= sum(fsdp2["launches"].values()), naught["where"]


def test_a_step_on_many_ranks_takes_no_more_memory_than_fsdp2s(counts):
    assert counts["naught", 512]["peak"] <= counts["fsdp2", 512]["peak"]


@pytest.mark.slow
def test_a_step_of_the_real_models_takes_no_more_memory_than_fsdp2s(tmp_path):
    cells = counted(tmp_path, "1b", "8b")
    peaks = {(cell["model"], cell["ranks"], cell["system"]): cell["peak"] for cell in cells}
    assert [key for key, peak in peaks.items() if peak > peaks[key[0], key[1], "fsdp2"]] == []


@every_size
def test_a_block_is_one_all_gather_in_each_pass_and_one_reduce_scatter(counts, ranks):
    assert counts["naught", ranks]["per_block"] == {"forward_gathers": 1, "backward_gathers": 1, "reduce_scatters": 1}


@every_size
def test_a_step_has_at_most_one_host_wait_and_three_control_exchanges(counts, ranks):
    naught = counts["naught", ranks]
    assert naught["host_waits"] <= 1, naught["where"]
    assert 1 <= naught["exchanges"] <= 3


@every_size
def test_the_planner_predicts_the_peak(counts, ranks):
    assert counts["naught", ranks]["planned_peak"] == pytest.approx(counts["naught", ranks]["peak"], rel=0.1)
