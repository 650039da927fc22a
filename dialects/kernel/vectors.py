"""The attribute `vectors` of a `kernel.nest`: how a CPU steps through it.

For `cat([-x[:, 64:], x[:, :64]], 1)` on rows of 164 elements, it might be

    {lanes = {i1 = 32}, strip = 4096, loops = [{axis = "i1", pieces = [
        {start = 0, stop = 100, tail = "overlapped"}, {start = 100, stop = 164, tail = "none"}]}]}
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.declared import one_of
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require

MOST_INTERLEAVED = 4  # elements: up to this stride, a vector is moved whole and then shuffled
TRANSPOSED = 8  # so many loads of neighbouring elements, with lanes far apart, are taken together
LEAST_REPEATED = 16  # lanes: if so many in a row load each element, a register needs only two
CACHE_LINE = 64  # bytes
# The bytes of last-level cache that a kernel can count on: in all, or else for each of its threads.
CACHE, CACHE_PER_THREAD = 32 << 20, 4 << 20


class Tail(enum.StrEnum):
    """What becomes of the elements that do not fill a last vector."""

    NONE = "none"  # there are none
    OVERLAPPED = "overlapped"  # the last vector is moved back, and overlaps the one before
    MASKED = "masked"  # its surplus lanes are masked off


@dataclass(frozen=True)
class Piece:
    """A range of an axis within which no concatenation changes arm."""

    start: Size
    stop: Size
    tail: Tail


@dataclass(frozen=True)
class VectorLoop:
    axis: str
    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class Vectors:
    lanes: Mapping[str, int]  # for each axis that a vector loop runs along
    loops: tuple[VectorLoop, ...]  # in the order of `stages.vector_stages`
    strip: int = 0  # how much of the last parallel axis a thread takes at a time, if lanes cross it
    paired: bool = False  # whether a vector of bfloat16 holds its even elements before its odd ones

    @classmethod
    def read(cls, attribute: Mapping[str, Any]) -> Vectors:
        def piece(entry: Mapping[str, Any]) -> Piece:
            tail = one_of(Tail, "tails")(entry["tail"])
            return Piece(expr.parse(entry["start"]), expr.parse(entry["stop"]), tail)

        loops = (VectorLoop(x["axis"], tuple(map(piece, x["pieces"]))) for x in attribute["loops"])
        strip, paired = attribute.get("strip", 0), attribute.get("paired", False)
        return cls(attribute["lanes"], tuple(loops), strip, paired)

    def as_attribute(self) -> dict[str, Any]:
        loops = [{"axis": x.axis, "pieces": list(map(vars, x.pieces))} for x in self.loops]
        optional = {"strip": self.strip, "paired": self.paired}
        given = {name: value for name, value in optional.items() if value}
        return {"lanes": dict(self.lanes), "loops": loops, **given}

    @property
    def bounds(self) -> list[Size]:
        return [end for loop in self.loops for p in loop.pieces for end in (p.start, p.stop)]

    def verify(self, extents: Mapping[str, Size], *, in_strips: bool, only_stores: bool) -> None:
        require(self.strip > 0 or not in_strips, "needs a strip along its last parallel axis")
        for axis, lanes in self.lanes.items():
            require(axis in extents, f"has lanes along {axis!r:.80}, which is not one of its axes")
            require(lanes > 0 and lanes.bit_count() == 1, "needs a power of two of lanes")
            require(self.strip % lanes == 0, "needs strips of whole vectors")
        for loop in self.loops:
            require(loop.axis in self.lanes, f"needs the number of lanes along {loop.axis!r:.80}")
            starts, stops = [p.start for p in loop.pieces], [p.stop for p in loop.pieces]
            covers = [0, *stops] == [*starts, extents[loop.axis]]
            require(covers, f"needs pieces that cover {loop.axis} once, in order")
            is_masked = any(piece.tail is Tail.MASKED for piece in loop.pieces)
            is_fine = only_stores or not (self.paired and is_masked)
            require(is_fine, "cannot pair the lanes of a masked tail, unless it only stores")
