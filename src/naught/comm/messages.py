"""What a rank says in a negotiation. See Note [Negotiation]."""

from __future__ import annotations

import array
import enum
import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

_HEADER = struct.Struct("<B?qI?q?II")


class Status(enum.IntEnum):
    WORKING = 0
    DRAINING = 1  # goes on as soon as no rank is working
    OPTIONAL_BARRIER = 2  # in a call that it can skip if the others turn out not to make it
    BARRIER = 3  # goes on when all ranks are in the same call


class RankMessage(NamedTuple):
    status: Status
    call: str = ""
    flag: bool = False
    number: int = 0
    operations: Sequence[int] = ()
    deferred: int = 0  # barriers that the rank has passed without waiting
    steady: bool = False  # whether its last step was a repeat
    note: int = 0
    request: bytes = b""  # for the service of the model `number`. With `flag`, for all the ranks of the job
    stuck: bool = False  # whether it cannot go on before its partners join it in an all-to-all

    def encode(self) -> bytes:
        call = self.call.encode()
        fields = self.status, self.flag, self.number, self.deferred, self.steady, self.note, self.stuck
        header = _HEADER.pack(*fields, len(call), len(self.request))
        return header + call + self.request + array.array("i", self.operations).tobytes()

    @staticmethod
    def decode(data: bytes) -> RankMessage:
        status, flag, number, deferred, steady, note, stuck, *lengths = _HEADER.unpack_from(data)
        first, second, third = itertools.accumulate(lengths, initial=_HEADER.size)
        call, request, operations = data[first:second].decode(), data[second:third], array.array("i", data[third:])
        return RankMessage(Status(status), call, flag, number, operations, deferred, steady, note, request, stuck)
