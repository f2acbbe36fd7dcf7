"""Writes a run's metrics: as JSON Lines, as a plot of the loss, and to the trackers."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

from naught.train.job import Job
from naught.train.output import Output
from naught.train.plot import loss_plot
from naught.train.trackers import open_trackers

INITIAL_LOSS = "initial_held_out_loss"  # On the first step's line, so that every line is a step's.
_PLOTTED = {"loss": "training loss", "held_out_loss": "held-out loss"}


def _by_step(line: Mapping[str, float]) -> Iterator[tuple[int, dict[str, float]]]:
    if line.get(INITIAL_LOSS) is not None:
        yield 0, {"held_out_loss": line[INITIAL_LOSS]}
    values = {
        name: float(value) for name, value in line.items() if name not in ("step", INITIAL_LOSS) and value is not None
    }
    yield int(line["step"]), values


class Metrics:
    def __init__(self, job: Job, output: Output) -> None:
        self._output, self._trackers = output, open_trackers(job, output)

    def add(self, line: Mapping[str, float]) -> None:
        self._output.append_metrics(line)
        for tracker in self._trackers:
            for step, values in _by_step(line):
                tracker.add(step, values)

    def flush(self) -> None:
        """Bring the plot and the trackers up to date."""
        for tracker in self._trackers:
            tracker.flush()
        series: dict[str, list[tuple[float, float]]] = {label: [] for label in _PLOTTED.values()}
        with self._output.metrics.open() as file:
            for step, values in (each for line in file for each in _by_step(json.loads(line))):
                for name in _PLOTTED.keys() & values.keys():
                    series[_PLOTTED[name]].append((step, values[name]))
        if any(series.values()):
            self._output.plot.write_text(loss_plot(series))

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()
