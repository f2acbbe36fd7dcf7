"""Real launches of the command. Each costs seconds, so each checks several things."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import virtual_gpu
from harness.forking import need_virtual_gpu, run_python
from train_cases import as_arguments, assert_matches_plain_run, metrics, prepare, tiny

from naught.launcher.processes import loopback_store, rank_environment

NAUGHT = [sys.executable, "-m", "naught", "train"]
ENDLESS = 10**6


@contextlib.contextmanager
def training(given, steps=2):
    """Start the command, and yield it and its ranks once it has taken some steps."""
    process = psutil.Popen([*NAUGHT, *as_arguments(given)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    file, deadline, ranks = Path(given["output"]) / "metrics.jsonl", time.monotonic() + 120, []
    try:
        while not file.exists() or file.read_text().count("\n") < steps:
            assert process.poll() is None, process.communicate()
            assert time.monotonic() < deadline
            time.sleep(0.02)
        ranks = sorted(process.children(), key=lambda rank: rank.environ()["RANK"])
        assert len(ranks) == given["ranks"]
        yield process, ranks
    finally:
        for each in filter(alive, [*ranks, process]):
            each.kill()
        process.communicate()


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def join(given, ranks):
    """Run the command as torchrun would, which itself listens on every interface. Return statuses, output, errors."""
    store, pipes = loopback_store(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environments = [os.environ | rank_environment(rank, ranks, store.port) for rank in range(ranks)]
    processes = [subprocess.Popen([*NAUGHT, *as_arguments(given)], env=env, **pipes) for env in environments]
    try:
        outputs, errors = zip(*(process.communicate(timeout=120) for process in processes), strict=True)
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], "".join(outputs), "".join(errors)


def test_ctrl_c_saves_and_another_launcher_resumes_on_fewer_ranks_to_the_plain_result(tmp_path):
    flags = {"micro_batch": 1, "lr": 3e-4, "lr_schedule": "constant", "warmup": 0, "eval_every": 0}
    given = tiny(tmp_path, ranks=3, steps=ENDLESS, **flags)
    with training(given) as (process, ranks):
        sockets = [each for member in (process, *ranks) for each in member.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=60)
        assert (process.returncode, errors) == (130, "") and not any(map(alive, ranks))
    stopped = len(metrics(given))
    assert f"step-{stopped:06}" in output and output.count("naught train --resume") == 1

    steps = stopped + 3
    resume = {"resume": True, "output": given["output"], "steps": steps, "transport": "collective", "stage": 2}
    statuses, output, errors = join(resume, ranks=2)
    assert (statuses, errors) == ([0, 0], "") and output.count("Sample:") == 1
    assert_matches_plain_run(given, prepare(tiny(tmp_path, steps=steps, output=str(tmp_path / "plain"), **flags)))


def test_the_command_takes_a_rank_for_each_gpu_and_gives_the_plain_result(tmp_path):
    need_virtual_gpu()
    with virtual_gpu.session(gpus=2) as session:
        given = tiny(tmp_path, device=None, steps=3)
        result = run_python(*NAUGHT[1:], *as_arguments(given), env=session.environment)
        assert result.returncode == 0, result.stderr
    ranks = [report for report in session.reports if report.rank is not None]
    assert [list(report.contexts) for report in ranks] == [[0], [1]]
    assert {each.op.split()[0] for report in ranks for each in report.collectives} == {"nccl"}
    assert_matches_plain_run(given, prepare(tiny(tmp_path, steps=3, output=str(tmp_path / "plain"))))


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_with_advice_on_memory(tmp_path):
    with training(tiny(tmp_path, ranks=2, steps=ENDLESS)) as (process, ranks):
        ranks[1].kill()
        _, errors = process.communicate(timeout=20)
        assert process.returncode == 1 and not any(map(alive, ranks))
    assert errors.startswith("error: Rank 1 was killed") and "--recompute" in errors and "Traceback" not in errors


@pytest.mark.slow
def test_even_a_frozen_rank_does_not_outlive_a_killed_launcher(tmp_path):
    with training(tiny(tmp_path, ranks=1, steps=ENDLESS)) as (process, ranks):
        if sys.platform == "linux":
            ranks[0].suspend()
        process.kill()
        process.communicate(timeout=10)  # The pipes close when the ranks have gone too.
        time.sleep(0.2)
        assert not any(map(alive, ranks))


def test_an_error_on_every_rank_is_printed_once(tmp_path):
    (tmp_path / "file").touch()
    given = tiny(tmp_path, ranks=2, offload_optimizer="disk", offload_folder=tmp_path / "file/offload")
    result = run_python(*NAUGHT[1:], *as_arguments(given))
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "file/offload" in result.stderr


@pytest.mark.slow
def test_under_another_launcher_bad_data_is_reported_once(tmp_path):
    statuses, _, errors = join(tiny(tmp_path, data=[tmp_path / "missing.txt"]), ranks=2)
    assert all(statuses) and errors.count("\n") == 1 and "missing.txt does not exist" in errors
