"""Renders a plan as text for a terminal."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator, Sequence

from naught.config import MESH_FIELDS
from naught.planning.memory import KINDS, MARGIN, SLACK, Memory
from naught.planning.result import PlanResult
from naught.planning.search import Estimate
from naught.sizes import bytes_cell, in_parameters, in_seconds

_BAR = 48
_WIDTH = 100
_MARKS = dict(zip(KINDS, "pgoalbr", strict=True))
_BLOCKS = dict(zip(KINDS, "█▓▒░░··", strict=True))


def _table(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index in left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _shown(plan: PlanResult) -> dict[int, Estimate]:
    """One device has nothing to shard among, so one stage stands for all."""
    stage = plan.space.fixed.get("stage", 3)
    return dict(plan.stages) if plan.space.machine.devices > 1 else {stage: plan.stages[stage]}


def _stages(plan: PlanResult) -> list[str]:
    shown = _shown(plan)
    stages = list(shown.values())

    def sizes(name: str, label: str = "") -> list[str]:
        return [label or name, *(bytes_cell(getattr(each.memory, name)) for each in stages)]

    rows = [["Per device", *(f"stage {stage}" for stage in shown)]]
    rows += [sizes(kind, f"  {kind}") for kind in KINDS[:3]] + [sizes("model_states", "model states")]
    rows += [sizes(kind, f"  {kind}") for kind in KINDS[3:]] + [sizes("peak")]
    if plan.space.machine.memory is not None:
        rows.append(["fits", *("yes" if each.fits else "no" for each in stages)])
        most = map(plan.max_parameters, shown)
        rows.append(["states fit up to", *(in_parameters(each) if each else "any" for each in most)])
    rows += [sizes("host", "host memory")] * plan.space.machine.gpu + [sizes("disk")]
    rows.append(["sent a step", *(bytes_cell(each.sent) for each in stages)])
    return _table([*rows, ["step", *(in_seconds(each.seconds) for each in stages)]])


def _bar(memory: Memory, scale: float, marks: dict[str, str]) -> str:
    ends = [0, *(round(total / scale) for total in itertools.accumulate(getattr(memory, kind) for kind in KINDS))]
    return (
        "".join(marks[kind] * (stop - start) for kind, start, stop in zip(KINDS, ends, ends[1:], strict=False))
        or marks[KINDS[-1]]
    )


def _bars(plan: PlanResult, marks: dict[str, str]) -> list[str]:
    limit = plan.space.machine.memory
    scale = max(limit or 0, *(each.memory.peak for each in _shown(plan).values())) / _BAR
    rows = [
        [f"stage {stage}", _bar(each.memory, scale, marks), bytes_cell(each.memory.peak)]
        for stage, each in _shown(plan).items()
    ]
    rows += [["device", "=" * max(1, round(limit / scale)), bytes_cell(limit)]] if limit else []
    legend = (f"{mark} {', '.join(kinds)}" for mark, kinds in itertools.groupby(KINDS, marks.__getitem__))
    return [*_table(rows, left=(0, 1)), "  ".join(legend)]


def _savings(each: Estimate) -> str:
    config = each.config
    words = [] if not config.recompute else ["recompute" + ("" if config.recompute is True else f" {config.recompute}")]
    words += ["partition"] * config.partition_activations
    words += ["tiles"] * (config.sequence_tile is not None)
    words += [f"rounds of {config.round_size}"] * (config.round_size is not None)
    tiers = {name: getattr(config, f"offload_{name}") for name in ("optimizer", "parameters", "activations")}
    return ", ".join(words + [f"{name} on {tier}" for name, tier in tiers.items() if tier]) or "-"


def _speed(plan: PlanResult, each: Estimate) -> dict[str, str]:
    """The cells for a configuration's throughput, by their headings."""
    figures = plan.throughput(each)
    speed, mfu = figures["tokens_per_second"], figures["mfu"]
    return ({"tokens/s": f"{speed:,.0f}"} if speed else {}) | ({"MFU": f"{mfu:.0%}"} if mfu else {})


def _long(seconds: float) -> str:
    unit, name = next(
        (each for each in ((86400, "days"), (3600, "hours"), (60, "minutes")) if seconds >= 2 * each[0]), (1, "s")
    )
    return f"{seconds / unit:,.1f} {name}"


def _verdict(plan: PlanResult) -> Iterator[str]:
    if (best := plan.best) is None:
        yield "Nothing fits."
        yield from (f"  {line}" for line in plan.remedies)
        return
    peak, limit = bytes_cell(best.memory.peak), plan.space.machine.memory
    yield f"It fits, with a peak of {peak} of {bytes_cell(limit)}." if limit else f"The fastest needs {peak} a device."
    speed = "".join(f", {value} {name}" for name, value in _speed(plan, best).items())
    seconds = plan.throughput(best)["run_seconds"]
    run = f" {in_parameters(plan.tokens)} tokens take {_long(seconds)}." if plan.tokens and seconds else ""
    yield f"A step takes {in_seconds(best.seconds)}{speed}.{run}"
    yield from ["", plan.command(best), plan.call(best)]
    memory, local = best.memory, plan.space.machine.local
    if any(getattr(plan.config, f"offload_{name}") for name in ("optimizer", "parameters", "activations")):
        needs = [
            f"{bytes_cell(n * local)} of {what}" for n, what in ((memory.host, "memory"), (memory.disk, "disk")) if n
        ]
        yield f"Each host needs {' and '.join(needs)}."
    if plan.config.pipeline_parallel > 1:
        yield "A pipeline takes its micro-batches through naught.forward_backward."
    elif plan.config.round_size:
        yield "Rounds take their micro-batches through naught.forward_backward, or from the Trainer."


def _fastest(plan: PlanResult) -> Iterator[str]:
    if plan.best is None:
        return
    yield (
        "The fastest that fit"
        if plan.best.fits
        else "The fastest, whatever their memory: give the device's to see which fit"
    )
    # The first three always have a column, and the others where a configuration uses them.
    axes = [*MESH_FIELDS[:3], *(n for n in MESH_FIELDS[3:] if any(getattr(e.config, n) > 1 for e in plan.fastest))]
    headings = ["stage", *(name.removesuffix("_parallel") for name in axes), "micro-batch", "peak", "sent", "step"]
    rows = [[*headings, *_speed(plan, plan.best), "savings"]]
    for each in plan.fastest:
        degrees = [getattr(each.config, name) for name in ("stage", *axes)]
        costs = bytes_cell(each.memory.peak), bytes_cell(each.sent), in_seconds(each.seconds)
        batches = f"{each.micro_batches} x {each.micro_batch}"
        rows.append([*map(str, degrees), batches, *costs, *_speed(plan, each).values(), _savings(each)])
    yield from _table(rows, left=(len(rows[0]) - 1,))
    yield ""


def render(plan: PlanResult, blocks: bool = True) -> str:
    """Without `blocks` the text is ASCII."""
    space, machine, first = plan.space, plan.space.machine, plan.stages[3]
    trained = space.workload.trained
    devices = f"{machine.devices:,} x {machine.name}" + (
        f" with {bytes_cell(machine.memory)}" if machine.memory else ""
    )
    devices += f", {machine.per_host} on each host" * (machine.devices > machine.per_host)
    devices += f", host memory {bytes_cell(machine.host_memory)}" if machine.host_memory and machine.gpu else ""
    tokens = f" x {space.workload.logits.sequence:,} tokens" if space.workload.logits else " rows"
    speeds = "speeds that were calibrated here" if machine.calibrated else "assumed speeds"
    note = f"Times are simulated from {speeds}. "
    note += f"A run fits if there is room for its peak, {MARGIN:.0%} more and {bytes_cell(SLACK)}."
    if space.workload.paper_accounting:
        note += " Model states are counted as in the ZeRO paper. Leave out --paper for what naught holds."
    return "\n".join(
        [
            *_verdict(plan),
            "",
            f"Model    {plan.title}, {in_parameters(space.workload.size)} parameters"
            + f", {in_parameters(trained)} trained" * (trained < space.workload.size),
            f"Devices  {devices}",
            f"Step     {space.batch_size:,}{tokens}, in {first.config.precision or 'the precision of the weights'}",
            "",
            *_fastest(plan),
            "Before the search, with only the settings that were given",
            *_stages(plan),
            "",
            *_bars(plan, _BLOCKS if blocks else _MARKS),
            "",
            f"Activations at micro-batch {first.micro_batch}: "
            + ", ".join(f"{bytes_cell(nbytes)} {way}" for way, nbytes in plan.activations.items()),
            "",
            *textwrap.wrap(note + " No figure for a GPU has been checked on one." * machine.gpu, _WIDTH),
        ]
    )
