"""A job that fails says why, and with --max-restarts goes on to the result of one that did not."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from train_cases import prepare, run_job, tiny

from naught import ConfigError, RankError
from naught.comm import rendezvous
from naught.console.progress import Progress
from naught.launcher import restarts
from naught.launcher.failures import Failure, Fault, diagnose
from naught.launcher.restarts import RestartPolicy
from naught.train.launch import TrainProgram, launch_of
from naught.train.output import Output
from naught.train.rank import prepared_or_restarted

FAULT_RUN = Path(__file__).parents[2] / "benchmarks/faults/run.py"
QUICK = "quick-shared", "quick-collective", "quick-hosts"
KILLED, ABORTED = -signal.SIGKILL, -signal.SIGABRT


@pytest.fixture(scope="module")
def fault_run(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the fault run needs Linux")
    results = tmp_path_factory.mktemp("faults") / "results.json"
    command = [sys.executable, FAULT_RUN, "--cases", *QUICK, "--results", results]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert results.exists(), done.stdout + done.stderr
    return json.loads(results.read_text())


@pytest.mark.parametrize("case", QUICK)
def test_a_job_with_faults_names_each_and_ends_with_the_undisturbed_loss(fault_run, case):
    result = fault_run[f"{case}, seed 0"]
    if "skipped" in result:
        pytest.skip(result["skipped"])
    assert result["problems"] == [] and result["faults"]
    assert [fault for fault in result["faults"] if fault["problems"]] == []
    assert result["seen"]["listening sockets"]
    assert case != "quick-shared" or (result["seen"]["shared memory"] and result["seen"]["offload files"])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return prepare(tiny(tmp_path_factory.mktemp("job"), ranks=3, batch_size=6, max_restarts=9))


def echo(rank):
    return Failure(rank, "peer", "No answer.")


@pytest.mark.parametrize(
    ("statuses", "failures", "message", "suspects"),
    [
        ([1, KILLED, None], [echo(0)], "Rank 1 was killed", {1}),
        ([ABORTED, 1, -signal.SIGSEGV], [echo(1)], "Rank 2 died of signal 11", {2}),
        ([1, 1, ABORTED], [echo(0), Failure(1, "rank", "CUDA error")], "CUDA error", {1}),
        ([1, 1, 1], [Failure(rank, "rank", f"bug {rank}") for rank in (2, 0, 1)], "bug 2", set()),
        ([1, 1, 1], [echo(1), Failure(0, "job", "Disk full"), echo(2)], "Disk full", set()),
        ([1, None, 1], [echo(0), echo(2)], "Rank 1 stopped answering", {1}),
        ([0, None, 0], [], "Rank 1 stopped answering", {1}),
        ([1, 1, 1], [], "Rank 0 ended with exit status 1", set()),
        ([1, 3, 1], [echo(0), echo(2)], "Rank 1 ended with exit status 3", {1}),
        ([1, 1, 1], [echo(0), echo(1), echo(2)], "No answer", set()),
    ],
)
def test_the_cause_is_told_and_not_its_echoes(statuses, failures, message, suspects):
    fault = diagnose(statuses, failures, oom_kill=False, gpu=False, advise=str)
    assert fault.message.startswith(message) and fault.suspects == suspects


def test_after_a_kill_for_memory_any_cpu_rank_may_go():
    fault = diagnose([1, KILLED, 1], [echo(0), echo(2)], oom_kill=True, gpu=False, advise=str)
    assert fault.message.startswith("The system ran out of memory and killed rank 1") and fault.suspects == {0, 1, 2}


def restarted(job, *failures):
    """Return the job after each failure, which is its suspects and the last checkpoint."""
    policy, program, jobs = RestartPolicy(launch_of(job)), TrainProgram(job), []
    for suspects, saved in failures:
        with mock.patch.object(Output, "saved_steps", return_value=[saved]):
            policy.restart(Fault("It failed.", frozenset(suspects)), program.progressed())
            program.prepare_restart(policy.ranks)
        jobs.append(program.job)
    return policy, jobs


def with_options(job, **changes):
    return dataclasses.replace(job, options=dataclasses.replace(job.options, **changes))


@pytest.mark.parametrize(
    ("failures", "ranks"),
    [
        ([({1}, 2), ({1}, 4), ({1}, 6)], [3, 3, 3]),
        ([({1}, 2), ({0}, 2), ((), 2), ((), 2)], [3, 3, 3, 3]),
        ([({0}, 2)] * 7, [3, 2, 2, 1, 1, 1, 1]),
    ],
)
def test_a_rank_is_dropped_only_if_it_fails_twice_without_a_checkpoint(job, failures, ranks):
    _, jobs = restarted(job, *failures)
    assert [each.ranks for each in jobs] == [each.data_ranks for each in jobs] == ranks
    assert [each.resumed for each in jobs] == [saved for _, saved in failures]
    assert {each.micro_batch for each in jobs} == {job.micro_batch}


def test_a_mesh_loses_a_whole_data_rank(job):
    meshed = dataclasses.replace(with_options(job, sharding={"tensor_parallel": 2}), ranks=4, data_ranks=2)
    _, jobs = restarted(meshed, *[({1}, 0)] * 4)
    assert [(each.ranks, each.data_ranks) for each in jobs] == [(4, 2), (2, 1), (2, 1), (2, 1)]


def test_gpus_that_are_lost_or_keep_failing_are_left_out(job, monkeypatch):
    working = {"4", "6", "7"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr(restarts, "gpu_works", lambda gpu: gpu in working)
    on_gpus = dataclasses.replace(job, gpu=True)
    policy, jobs = restarted(on_gpus, ({1}, 2))
    assert (jobs[-1].ranks, policy.environment) == (3, {"CUDA_VISIBLE_DEVICES": "4,6,7"})
    policy, jobs = restarted(on_gpus, ({1}, 2), ({1}, 2))  # The spare has moved up, so rank 1 is on another GPU.
    assert (jobs[-1].ranks, policy.environment) == (3, {"CUDA_VISIBLE_DEVICES": "4,6,7"})
    policy, jobs = restarted(on_gpus, ({1}, 2), ({1}, 2), ({1}, 2))
    assert (jobs[-1].ranks, policy.environment) == (2, {"CUDA_VISIBLE_DEVICES": "4,7"})
    working.clear()
    with pytest.raises(RankError, match="It failed.\nA restart needs 1 GPU in working order, and there are 0"):
        restarted(on_gpus, ({1}, 2))


def test_restarts_slow_down_without_progress_and_run_out(job):
    pauses = [restarted(job, *[((), 0)] * count)[0].pause for count in (1, 2, 3, 9)]
    assert pauses == [0, 1, 3, 60] and restarted(job, ((), 0), ((), 0), ((), 2))[0].pause == 0
    with pytest.raises(RankError, match="It failed.\nThe job has used up --max-restarts 9"):
        restarted(job, *[((), 0)] * 10)


def test_refused_flags_end_the_job_unless_they_have_worked_before(job):
    refusal = Fault("No room.", refused=True)
    with pytest.raises(RankError, match=r"^No room\.$"):
        RestartPolicy(launch_of(job)).restart(refusal, progressed=False)
    policy, _ = restarted(job, ((), 2))
    policy.restart(refusal, progressed=False)
    assert policy.used == 2


@pytest.fixture
def under_torchrun(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "2")
    store = dist.HashStore()

    def start(given):
        with prepared_or_restarted(given, store, Progress(silent=True)) as job:
            return job

    return start


def test_a_command_that_torchrun_restarts_resumes_in_the_folder_that_it_chose(under_torchrun, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = tiny(tmp_path, output=None, max_restarts=2)
    first = under_torchrun(given)
    run_job(first, stop_after=2)
    second = under_torchrun(given)
    assert (second.output, second.resumed) == (first.output, 2)
    for _ in range(2):  # A restart does not adopt a run that was refused.
        with pytest.raises(ConfigError, match="holds an earlier run"):
            under_torchrun(tiny(tmp_path, output=first.output))


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"max_restarts": 3}, "torchrun --max-restarts 3"), ({"overwrite": True}, "--overwrite could then delete")],
)
def test_flags_that_torchrun_would_defeat_are_refused(under_torchrun, tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        under_torchrun(tiny(tmp_path, **flags))


def test_each_start_gets_an_empty_part_of_the_store_that_all_ranks_share(ranks, tmp_path):
    def task(rank):
        store, heard = dist.FileStore(str(tmp_path / "store"), 2), []
        for start in range(3):
            with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE="2"):
                part = rendezvous.unused_part(store, 60)
            assert not part.check([f"address/{rank}"])
            part.set(f"address/{rank}", str(start))
            heard.append(int(part.get(f"address/{1 - rank}")))
        dist.barrier()
        return heard

    assert ranks(2).run(task) == [[0, 1, 2]] * 2


def test_the_question_of_a_dead_rank_does_not_count_as_its_arrival(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, message in ("1", "did not join the job in 0.1 s"), ("0", "rank 1 did not join"):
        monkeypatch.setenv("RANK", rank)
        with pytest.raises(RankError, match=message):
            rendezvous.unused_part(store, 0.1)
