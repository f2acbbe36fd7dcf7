"""Gives the virtual GPU to a command and to every Python process that it starts, and collects what they report."""

import atexit
import contextlib
import dataclasses
import os
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path

from virtual_gpu import build, library, records

COUNT, DRY, REPORTS = "VIRTUAL_GPU_COUNT", "VIRTUAL_GPU_DRY", "VIRTUAL_GPU_REPORTS"


@dataclasses.dataclass
class Report(records.Recording):
    """What one process did. `records` lacks what the process has drained itself."""

    rank: int | None = None
    faults: list[records.Record] = dataclasses.field(default_factory=list)
    contexts: dict[int, records.Place] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Session:
    environment: dict[str, str]  # os.environ, and what brings the virtual GPU
    reports: list[Report] = dataclasses.field(default_factory=list)  # of the processes that used a GPU, by rank


def environment(gpus: int = 8, dry: bool = False) -> dict[str, str]:
    """The variables to add for a process that is to have the virtual GPU."""
    build.built()  # here, and not within some rank's timeout
    package = Path(__file__).resolve().parent
    path = [str(package / "site"), str(package.parent), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path)), COUNT: str(gpus), DRY: str(int(dry))}


@contextlib.contextmanager
def session(gpus: int = 8, dry: bool = False) -> Iterator[Session]:
    """Start processes with `.environment` in this block. Its end fills in `.reports`, and raises for any fault."""
    with tempfile.TemporaryDirectory(prefix="virtual-gpu-") as folder:
        result = Session(os.environ | environment(gpus, dry) | {REPORTS: folder})
        yield result
        reports = [pickle.loads(path.read_bytes()) for path in Path(folder).glob("*.pickle")]
    result.reports = sorted(reports, key=lambda report: report.rank or 0)
    if faults := [f"rank {report.rank}: {fault}" for report in result.reports for fault in report.faults]:
        raise AssertionError("The virtual GPU found faults:\n" + "\n".join(faults))


def _report() -> None:
    log = records.drain()
    if REPORTS in os.environ and (contexts := records.contexts()):
        rank = int(os.environ["RANK"]) if "RANK" in os.environ else None
        report = Report(log, library.peak(), rank, records.take_faults(), contexts)
        path = Path(os.environ[REPORTS], str(os.getpid()))
        path.write_bytes(pickle.dumps(report))
        path.rename(path.with_suffix(".pickle"))


def report_at_exit() -> None:
    """Also at `os._exit`, by which failing ranks and forked processes leave."""
    exit_now = os._exit

    def report_and_exit(status: int) -> None:
        try:
            _report()
        finally:
            exit_now(status)

    atexit.register(_report)
    os._exit = report_and_exit
