"""`naught doctor` passes a sound job, and fails each thing that is wrong by name."""

import json
import os
import re
import resource
import subprocess
import sys
from unittest import mock

import pytest
import torch
from harness.forking import run_python
from two_hosts import ADDRESSES, INTERFACE, Unavailable, two_hosts

import naught
from naught.cli import main
from naught.comm.groups import join
from naught.doctor import runner
from naught.doctor.context import Context
from naught.doctor.findings import merged

DOCTOR = [sys.executable, "-m", "naught", "doctor", "--device=cpu"]


def test_a_sound_machine_passes_every_check_and_is_left_as_it_was(tmp_path):
    done = run_python(*DOCTOR[1:], "--json", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(done.stdout)
    assert report["ok"] and len(report["hosts"]) == 2 and not any(tmp_path.iterdir())
    assert {each["topic"] for each in report["findings"] if each["verdict"] == "ok"} == set(runner.CHECKS)
    assert sum("match plain PyTorch" in each["text"] for each in report["findings"]) == 1 + (sys.platform == "linux")


@pytest.mark.slow
def test_a_job_on_two_hosts_shows_its_slow_link_and_a_folder_that_is_not_shared(tmp_path):
    rate, job = 20e6, {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
    job |= {"GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1"}
    try:
        with two_hosts() as hosts:
            hosts.limit(rate)
            ranks = []
            for host in "01":
                (tmp_path / host).mkdir()
                env = os.environ | job | {"RANK": host}
                command = hosts.on(int(host), *DOCTOR, f"--folder={tmp_path / host}")
                ranks.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
            first, second = (rank.communicate(timeout=300)[0] for rank in ranks)
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert [rank.returncode for rank in ranks] == [1, 1] and second == ""
    measured, unit = re.search(r"([\d.]+) ([kMG])B/s between hosts", first).groups()
    assert float(measured) * {"k": 1e3, "M": 1e6, "G": 1e9}[unit] < 2 * rate
    assert re.findall(r"FAILED +(\w+)", first) == ["saving"] and "file system that all hosts share" in first
    assert re.search(r"1 failure and \d warnings? on 2 ranks of 2 hosts", first)


def findings(topic, folder):
    """On a rank: the lines of one check that are not ok, as if each rank had a host of its own."""
    groups, hosts = join(120), ["first", "second"]
    context = Context(groups, hosts, torch.device("cpu"), folder, 120)
    lines = merged(topic, groups.control.all_gather_object(list(runner.CHECKS[topic](context))))
    return "\n".join(line.shown(hosts) for line in lines if line.verdict != "ok")


def test_a_rank_that_computes_wrongly_fails_the_run_against_plain_pytorch(ranks, tmp_path):
    def task(rank):
        real = naught.clip_grad_norm_
        with mock.patch.object(naught, "clip_grad_norm_", lambda model, most: real(model, most * (1 - rank / 100))):
            return findings("training", tmp_path)

    assert re.match("FAILED .* differ from plain PyTorch by .* at stage 1, .* at stage 3", ranks(2).run(task)[0])


def test_what_is_wrong_on_one_host_is_named(ranks, tmp_path):
    def task(rank):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**9, before[1]) if rank else before)
        try:
            with mock.patch.object(naught, "__version__", f"1.{rank}"):
                folder = tmp_path / "missing" if rank else tmp_path
                return [findings(topic, folder) for topic in ("versions", "memory", "disk", "saving")]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    versions, memory, disk, saving = ranks(2).run(task)[0]
    assert re.match("FAILED .* differ in their version of naught", versions)
    assert re.search("warning +memory +second: `ulimit -f` .* 1 GB", memory)
    assert re.search("FAILED +disk +second: .*missing is not a folder", disk)
    assert "Not every rank can write" in saving and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--ranks=0", "--ranks must be"),
        ("--timeout=0", "timeout must be"),
        ("--folder=no/such", "no/such is not a folder"),
        ("--device=gpu", "is not a device"),
    ],
)
def test_a_bad_flag_is_refused_before_any_rank_starts(capsys, flag, message):
    assert main(["doctor", flag]) == 2 and message in capsys.readouterr().err
