"""Writes a run's metrics: as JSON Lines, as a plot of the loss, and for TensorBoard."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from naught.errors import require
from naught.train.output import Output
from naught.train.plot import loss_plot

_PLOTTED = {"loss": "training loss", "held_out_loss": "held-out loss"}


def summary_writer() -> Any:
    require("tensorboard", "tensorboard", "--tensorboard")
    return require("torch.utils.tensorboard", "tensorboard", "--tensorboard").SummaryWriter


class Metrics:
    def __init__(self, output: Output, tensorboard: bool, resumed: int) -> None:
        self._output = output
        # TensorBoard then hides what an earlier attempt wrote after its last checkpoint.
        self._board = summary_writer()(str(output.tensorboard), purge_step=resumed + 1) if tensorboard else None

    def add(self, values: Mapping[str, float]) -> None:
        self._output.append_metrics(values)
        for name in values.keys() - {"step"} if self._board else ():
            self._board.add_scalar(name, float(values[name]), values["step"])  # type: ignore[union-attr]

    def flush(self) -> None:
        """Bring the plot and TensorBoard's files up to date."""
        if self._board:
            self._board.flush()
        series: dict[str, list[tuple[float, float]]] = {label: [] for label in _PLOTTED.values()}
        with self._output.metrics.open() as file:
            for row in map(json.loads, file):
                for name, label in _PLOTTED.items():
                    if row.get(name) is not None:
                        series[label].append((row["step"], row[name]))
        if any(series.values()):
            self._output.plot.write_text(loss_plot(series))

    def close(self) -> None:
        if self._board:
            self._board.close()
