"""Draws a simulated step as SVG. Pure."""

from __future__ import annotations

from html import escape

from naught.pipeline.schedule import Do
from naught.pipeline.simulator import Price

_WIDTH, _LEFT, _TOP, _PASS, _TRANSFER, _ROW = 1000, 50, 26, 18, 6, 32  # pixels
_HUES = {Do.FORWARD: 210, Do.BACKWARD: 140, Do.GATHER: 35, Do.REDUCE: 350}


def draw(price: Price, title: str, span: float | None = None) -> str:
    """A row for each rank: its passes, darker for later chunks, over its gathers and reductions.

    `span` is the time that the picture's width stands for, so that several can share a scale.
    """
    schedule = price.schedule
    scale, bottom = (_WIDTH - _LEFT - 10) / (span or price.time), _TOP + _ROW * schedule.ranks
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 20}" font-family="sans-serif" '
        'font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT}" y="16" font-weight="bold">{escape(title)}</text>',
    ]
    for rank, timeline in enumerate(price.ranks):
        top = _TOP + _ROW * rank
        lines.append(f'<text x="4" y="{top + 14}">rank {rank}</text>')
        for action, start, stop in timeline.events:
            x, width = _LEFT + start * scale, (stop - start) * scale
            y, height = (top, _PASS) if action.computes else (top + _PASS + 1, _TRANSFER)
            light = 78 - 40 * (action.chunk // schedule.ranks) // schedule.chunks if action.computes else 55
            lines.append(
                f'<rect x="{x:.1f}" y="{y}" width="{max(width - 0.4, 0.3):.1f}" height="{height}" '
                f'fill="hsl({_HUES[action.do]},65%,{light}%)"/>'
            )
            if action.computes and width >= 6 * len(label := str(action.micro_batch)):
                lines.append(
                    f'<text x="{x + width / 2:.1f}" y="{y + 12}" font-size="9" text-anchor="middle">{label}</text>'
                )
    for index, (do, hue) in enumerate(_HUES.items()):
        x = _LEFT + 90 * index
        lines.append(f'<rect x="{x}" y="{bottom + 2}" width="10" height="10" fill="hsl({hue},65%,60%)"/>')
        lines.append(f'<text x="{x + 14}" y="{bottom + 11}">{do.value}</text>')
    return "\n".join([*lines, "</svg>", ""])
