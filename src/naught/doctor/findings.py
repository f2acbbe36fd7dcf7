"""What the checks find, and how the findings of all ranks become a few lines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from naught.comm.control import name_ranks

Verdict = Literal["ok", "warning", "FAILED"]


class Finding(NamedTuple):
    verdict: Verdict
    text: str


class Line(NamedTuple):
    """A finding with the ranks that made it."""

    topic: str
    verdict: Verdict
    text: str
    ranks: list[int]

    def shown(self, hosts: Sequence[str]) -> str:
        """`hosts` has each rank's host. A line names its hosts or ranks unless it holds for all."""
        named = list(dict.fromkeys(hosts[rank] for rank in self.ranks))
        if len(self.ranks) == len(hosts):
            where = ""
        elif len(self.ranks) == sum(host in named for host in hosts):
            where = ", ".join(named[:4]) + (f", ... ({len(named)} in all)" if len(named) > 4 else "") + ": "
        else:
            where = f"{name_ranks(self.ranks)}: "
        return f"{self.verdict:<8} {self.topic:<9} {where}{self.text}"


def merged(topic: str, by_rank: Sequence[Sequence[Finding]]) -> list[Line]:
    ranks: dict[Finding, list[int]] = {}
    for rank, findings in enumerate(by_rank):
        for finding in findings:
            ranks.setdefault(Finding(*finding), []).append(rank)
    return [Line(topic, *finding, those) for finding, those in ranks.items()]
