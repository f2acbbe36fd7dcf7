"""Holds the record of a case against what docs/faults.md promises."""

import re

DEAD_PEER_SECONDS = 10
NAMING_SECONDS = 3  # After a wait has timed out, the ranks ask each other who is missing.
_FULL = "No space left|File too large"
_TOLERANCE = 1e-4  # for a job that has lost ranks, whose sums are rounded in another order


def judge(case, record, undisturbed, timeout):
    """Return the outcome of each fault, and the job's problems."""
    fired = [each for each in record.events if each["event"] == "fault"]
    outcomes = []
    for event, following in zip(fired, [*fired[1:], {"time": float("inf"), "log": None}], strict=False):
        after = [each for each in record.events if event["time"] <= each["time"] < following["time"]]
        log = record.log[event["log"] : following["log"]].decode(errors="replace")
        outcomes.append(_outcome(case, case.faults[event["index"]], after, log, record, timeout))
    problems = [f"left behind: {each}" for each in record.left + undisturbed.left]
    if len(fired) != len(case.faults):
        problems.append(f"{len(fired)} of {len(case.faults)} faults were set off")
    if set(record.statuses + undisturbed.statuses) != {0}:
        problems.append(f"exit statuses {record.statuses}, and undisturbed {undisturbed.statuses}")
    starts = [each for each in record.events if each["event"] == "start"]
    if starts and (starts[-1]["ranks"] < case.ranks) != case.shrinks:
        problems.append(f"the job ended on {starts[-1]['ranks']} of {case.ranks} ranks")
    difference = _difference(case, record.metrics, undisturbed.metrics)
    if not difference <= _TOLERANCE * case.shrinks:
        problems.append(f"the loss differs from the undisturbed run's by {difference}")
    audits = [each for each in record.events if each["event"] == "audit"]
    problems += sorted({problem for audit in audits for problem in _exposed(case, audit)})
    files = [name for audit in audits for name in audit["files"]]
    seen = {
        "shared memory": sum("memfd:" in name for name in files),
        "offload files": sum("/run/offload/" in name for name in files),
        "listening sockets": sum(audit["rank_listens"][0] + audit["launcher_listens"][0] for audit in audits),
    }
    return {"faults": outcomes, "problems": problems, "difference": difference, "seen": seen}


def _outcome(case, fault, events, log, record, timeout):
    start, ranks = events[0]["time"], events[0]["ranks"]
    start = next((each["time"] for each in events if each["event"] == "cut"), start)
    errors = {each["rank"]: each for each in reversed(events) if each["event"] == "error"}
    outcome = {"kind": fault.kind, "phase": fault.phase, "rank": fault.rank, "step": fault.step, "problems": []}
    problems = outcome["problems"]
    if fault.kind in ("nan", "inf", "sigterm", "preempt"):
        problems += [f"rank {rank} failed: {error['message']}" for rank, error in errors.items()]
    if fault.kind in ("nan", "inf"):
        if not any(row["step"] == fault.step and row.get("skipped") for row in record.metrics):
            problems.append("the metrics do not show a skipped step")
    elif fault.kind in ("sigterm", "preempt"):
        resumed = next((each["step"] for each in events if each["event"] == "start"), None)
        if resumed is None or resumed < fault.step:
            problems.append(f"the job went on from step {resumed}")
    else:
        for rank in sorted(set(range(ranks)) - {fault.rank if fault.kind in ("kill", "freeze") else None}):
            if rank not in errors or not _names_the_cause(fault, rank, ranks, errors[rank]["message"]):
                problems.append(f"rank {rank} said: {errors.get(rank, {}).get('message')}")
        outcome["seconds"] = max((error["time"] - start for error in errors.values()), default=0)
        outcome["limit"] = timeout + NAMING_SECONDS if fault.kind in ("freeze", "cut") else DEAD_PEER_SECONDS
    if not re.search(_announcement(case, fault), log):
        problems.append(f"the output does not say {_announcement(case, fault)!r}")
    return outcome


def _names_the_cause(fault, rank, ranks, message):
    clause = re.search(r"ranks? ([\d, ]+) did not answer", message)
    missing = set(map(int, clause[1].split(","))) if clause else set()
    if fault.kind == "disk":  # Rank 0 alone writes the metrics, and leaves if it cannot.
        return bool(re.search(_FULL, message)) or 0 in missing
    if fault.kind == "cut":
        return {other for other in range(ranks) if (2 * other < ranks) != (2 * rank < ranks)} <= missing
    return fault.rank in missing and (fault.kind == "freeze" or "connection was lost" in message)


def _announcement(case, fault):
    """What the user must be told."""
    told = {
        **dict.fromkeys(("nan", "inf"), "is not finite, so all ranks skipped this step"),
        **dict.fromkeys(("sigterm", "preempt"), "Stopped. To go on"),
        "kill": f"Rank {fault.rank} was killed" if case.launcher == "naught" else "error: .*did not answer",
        "freeze": f"Rank {fault.rank} stopped answering",
        "cut": "error: No answer in",
        "disk": _FULL,
    }
    return told[fault.kind]


def _difference(case, metrics, expected):
    """The largest difference in the loss of any step, or in the held-out loss at the end."""
    steps = list(range(1, case.steps + 1))
    if not [row["step"] for row in metrics] == [row["step"] for row in expected] == steps:
        return float("inf")
    differences = [abs(row["loss"] - other["loss"]) for row, other in zip(metrics, expected, strict=True)]
    return max(*differences, abs(metrics[-1]["held_out_loss"] - expected[-1]["held_out_loss"]))


def _exposed(case, audit):
    yield from (f"{name} has mode {mode:o}" for name, mode in audit["files"].items() if mode & 0o077)
    yield from (f"{name} is shared memory with a name, which would outlive a kill" for name in audit["named"])
    if case.launcher in ("naught", "torchrun"):
        yield from (f"a rank listens on {address}" for address in audit["rank_listens"][1])
    if case.launcher == "naught":
        yield from (f"the launcher listens on {address}" for address in audit["launcher_listens"][1])
