"""Sets off seeded faults in jobs of `naught train`, and checks how each one ends. Linux only.

    python benchmarks/faults/run.py
    python benchmarks/faults/run.py --cases shared-3 hosts-auto --results faults.json    # batches add up in the file

The exit status is 1 if a fault or a job ended wrongly. Errors that were right but late are counted apart, since a busy
machine makes them so. Faults that need namespaces are skipped, with the reason, where there are none.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from cases import CASES, QUICK, dealt

_OWN_MOUNTS = "NAUGHT_FAULTS_OWN_MOUNTS"


def take_own_mounts():
    """Start again in a mount namespace, where a small disk can be made and filled. Return whether this is one."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if _OWN_MOUNTS not in os.environ and shutil.which("unshare"):
        trial = subprocess.run([*unshare, "mount", "-t", "tmpfs", "none", tempfile.gettempdir()], capture_output=True)
        if trial.returncode == 0:
            os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], os.environ | {_OWN_MOUNTS: "1"})
    return _OWN_MOUNTS in os.environ


def import_all():
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.path.append(str(Path(__file__).parents[2] / "tools"))
    import forking
    import torch._dynamo  # the first optimizer imports it
    import torch.distributed.run  # noqa: F401
    import trial  # noqa: F401

    import naught.api
    import naught.cli
    import naught.train.launch
    import naught.train.rank  # noqa: F401

    forking.fork_ranks()


def run_case(case, folder, timeout, small_disk):
    from forking import adopt_orphans
    from trial import Trial
    from two_hosts import Unavailable
    from verdict import judge

    adopt_orphans()
    patient = max(timeout, 60)
    timeout = timeout if {"freeze", "cut"} & set(case.kinds.split()) else patient
    try:
        undisturbed = Trial(case, folder / "undisturbed", patient, small_disk, undisturbed=True).run()
        record = Trial(case, folder / "disturbed", timeout, small_disk, undisturbed=False).run()
    except Unavailable as error:
        return {"skipped": str(error), "faults": [], "problems": []}
    return judge(case, record, undisturbed, timeout) | {"timeout": timeout, "shrinks": case.shrinks}


def summarize(results):
    """Print a table, and return whether all went as it should."""
    faults = [fault | {"case": name} for name, result in results.items() for fault in result["faults"]]
    print(f"{'fault':<8} {'count':>5} {'wrong':>5} {'late':>5}  seconds to the last rank's error: median, most, limit")
    for kind in dict.fromkeys(fault["kind"] for fault in faults):
        some = [fault for fault in faults if fault["kind"] == kind]
        timed = [fault for fault in some if "seconds" in fault]
        wrong, late = sum(bool(fault["problems"]) for fault in some), sum(f["seconds"] > f["limit"] for f in timed)
        seconds = [fault["seconds"] for fault in timed]
        times = f"{statistics.median(seconds):5.1f} {max(seconds):5.1f} {timed[0]['limit']:5g}" if timed else ""
        print(f"{kind:<8} {len(some):>5} {wrong:>5} {late:>5}  {times}")
    ran = [result for result in results.values() if "skipped" not in result]
    print(f"Faults: {len(faults)}. Jobs: {len(ran)}.")
    for shrinks, label in (False, "on the same ranks"), (True, "on fewer ranks"):
        if differences := [result["difference"] for result in ran if result["shrinks"] == shrinks]:
            print(f"Largest difference from the undisturbed loss, {label}: {max(differences):.2g}")
    if ran:
        print("Inspected:", ", ".join(f"{sum(each['seen'][what] for each in ran)} {what}" for what in ran[0]["seen"]))
    for name, result in results.items():
        if "skipped" in result:
            print(f"{name} was skipped: {result['skipped']}")
    problems = [f"{name}: {problem}" for name, result in results.items() for problem in result["problems"]]
    where = "{case}: {kind} in {phase} of step {step} on rank {rank}"
    problems += [f"{where.format(**fault)}: {problem}" for fault in faults for problem in fault["problems"]]
    print(*problems or ["No problems."], sep="\n")
    return not problems


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="*", choices=[*CASES, *QUICK], default=list(CASES), metavar="CASE")
    parser.add_argument("--seed", type=int, default=0, help="decides the rank and the phase of each fault")
    parser.add_argument("--timeout", type=float, default=5, help="the --timeout of jobs that must wait it out")
    parser.add_argument("--parallel", type=int, default=3, help="jobs at a time; most of their time is waiting")
    parser.add_argument("--results", type=Path, help="a JSON file that this batch is added to")
    parser.add_argument("--logs", type=Path, help="a new folder in which to keep the jobs' output")
    parser.add_argument("--no-small-disk", action="store_true", help="limit the size of files, as without namespaces")
    options = parser.parse_args()
    small_disk = not options.no_small_disk and take_own_mounts()
    import_all()
    cases = dealt(options.seed)
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    with (
        tempfile.TemporaryDirectory(prefix="naught-faults-") as scratch,
        ProcessPoolExecutor(options.parallel, multiprocessing.get_context("fork")) as pool,
    ):
        folder = (options.logs or Path(scratch)).absolute()
        jobs = {name: (cases[name], folder / name, options.timeout, small_disk) for name in options.cases}
        for name, future in {name: pool.submit(run_case, *job) for name, job in jobs.items()}.items():
            results[f"{name}, seed {options.seed}"] = future.result()
            print(f"{name} has ended", flush=True)
            if options.results:
                options.results.write_text(json.dumps(results, indent=1))
    return 0 if summarize(results) else 1


if __name__ == "__main__":
    sys.exit(main())
