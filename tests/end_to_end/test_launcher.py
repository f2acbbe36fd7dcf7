"""The launcher runs any script as the ranks of a job."""

import io

import pytest

from naught import RankError
from naught.console.progress import Progress
from naught.launcher import processes
from naught.launcher.restarts import Launch
from naught.launcher.supervisor import Program, supervise

START = "import os, pathlib, sys, time\nrank, folder = int(os.environ['RANK']), pathlib.Path(sys.argv[1])\n"


def run(folder, code, **launch):
    """Return the exit status and what the launcher has said."""
    (script := folder / "script.py").write_text(START + code)
    screen = io.StringIO()
    return supervise(Program([str(script), str(folder)]), Launch(**launch), Progress(screen)), screen.getvalue()


def test_a_rank_may_go_on_long_after_the_others_have_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_STOP_SECONDS", 0)
    monkeypatch.setattr(processes, "_GRACE_SECONDS", 0)
    code = "time.sleep(rank == 0); (folder / f'{rank} of {os.environ[\"WORLD_SIZE\"]}').touch()"
    assert run(tmp_path, code, ranks=2) == (0, "")
    assert sorted(path.name for path in tmp_path.glob("* of *")) == ["0 of 2", "1 of 2"]


def test_one_failing_rank_ends_the_others_and_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_GRACE_SECONDS", 0)
    with pytest.raises(RankError, match=r"^Rank 1 ended with exit status 3\."):
        run(tmp_path, "sys.exit(3) if rank == 1 else time.sleep(600)", ranks=3)


def test_a_job_restarts_and_then_drops_the_rank_that_keeps_failing(tmp_path, capsys):
    status, said = run(tmp_path, "sys.exit(rank == 2)", ranks=3, max_restarts=5)
    assert status == 0 and capsys.readouterr().err.count("warning: Rank 2 ended") == 2
    assert said.splitlines() == [
        "Restart 1 of 5, from the start, on 3 ranks.",
        "Restart 2 of 5, from the start, on 2 ranks, in 1 s.",
    ]
