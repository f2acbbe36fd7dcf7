"""Draws the losses of a run as an SVG plot."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 720, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 696, 40, 352
_COLOURS = ("#0072b2", "#d55e00")
_MOST_POINTS = 600
_MOST_DOTS = 60


def _ticks(low: float, high: float, least_gap: float) -> list[float]:
    """Return a few round numbers, the first at or below `low` and the last at or above `high`."""
    rough = max((high - low) / 6, least_gap)
    gap = next(gap for factor in (1, 2, 5, 10) if (gap := factor * 10 ** math.floor(math.log10(rough))) >= rough)
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def _downsampled(points: Points) -> Points:
    """Return the means of neighbours, where there are more points than pixels."""
    size = math.ceil(len(points) / _MOST_POINTS)
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(statistics.fmean(x for x, _ in run), statistics.fmean(y for _, y in run)) for run in runs]


def loss_plot(series: Mapping[str, Points]) -> str:
    """Return a plot of up to two named series of steps and finite losses. One at least has a point."""
    lines = {name: _downsampled(points) for name, points in series.items() if points}
    losses = [loss for points in lines.values() for _, loss in points]
    steps = _ticks(0, max(points[-1][0] for points in series.values() if points), 1)
    levels = _ticks(min(losses), max(losses), max(1e-3 * max(losses), 1e-6))

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / steps[-1]:.1f}"

    def y(loss: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (loss - levels[0]) / (levels[-1] - levels[0]):.1f}"

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" '
        f'height="{_HEIGHT}" font-family="sans-serif" font-size="13">',
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_BOTTOM + 38}" text-anchor="middle">step</text>',
    ]
    for level in levels:
        parts.append(f'<path d="M{_LEFT} {y(level)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(level)}" dy="4" text-anchor="end">{level:.5g}</text>')
    parts += [f'<text x="{x(step)}" y="{_BOTTOM + 20}" text-anchor="middle">{step:,.0f}</text>' for step in steps]
    for index, (name, points) in enumerate(lines.items()):
        colour, path = _COLOURS[index], " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
        parts.append(f'<text x="{_LEFT + 130 * index}" y="{_TOP - 16}" fill="{colour}">{name}</text>')
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        if len(points) <= _MOST_DOTS:
            parts += [f'<circle cx="{x(step)}" cy="{y(loss)}" r="2.5" fill="{colour}"/>' for step, loss in points]
    return "\n".join([*parts, "</svg>\n"])
