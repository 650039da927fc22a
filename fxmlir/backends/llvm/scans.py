"""Emits `kernel.scan`. Its running value is kept as a reduction's total is.

Where lanes run along the scanned axis, each register is scanned in steps of 1, 2, 4, ... lanes, and
then takes in the last lane of the register before it.
"""

import math

from fxmlir.backends.llvm import control, processor
from fxmlir.backends.llvm.instructions import Instructions
from fxmlir.backends.llvm.lanes import Lanes, apply, constant, joined, shuffle, where
from fxmlir.backends.llvm.position import Position
from fxmlir.backends.llvm.reductions import Reductions
from fxmlir.dialects import fx, kernel
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.kernel.views import ScanOp, Style


class Scans:
    def __init__(self, reductions: Reductions, instructions: Instructions) -> None:
        self.reductions, self.instructions, self.nest = reductions, instructions, reductions.nest

    def _lanes_in_register(self, op: ir.Operation) -> int:
        most = processor.vector_bits() // kernel.dtype_moved(op).bits
        return min(self.nest.vectors.lanes[ScanOp(op).axis], most)

    def start(self, op: ir.Operation, here: Position) -> None:
        nest = self.nest
        width = self._lanes_in_register(op) if nest.style is Style.ROWS else 0
        self.reductions.start(op, here, nest.vectors.lanes[nest.across] if nest.across else width)

    def _combine(self, kind: str, a: Lanes, b: Lanes) -> Lanes:
        if kind != "logsumexp":
            return apply(fx.POINTWISE[fx.REDUCTIONS[kind]].name, a, b)
        low, high, call = apply("min", a, b), apply("max", a, b), self.instructions.library
        total = high + call("math.log1p", [call("math.exp", [low - high])])
        return where(apply("eq", apply("abs", high), math.inf), high, total)

    def advance(self, op: ir.Operation, here: Position, x: Lanes) -> Lanes:
        kind = ScanOp(op).kind
        access = self.reductions.locate(op, here)
        running = control.load(access.address, x.dtype, access.width)
        identity = fx.identity(kind, x.dtype)
        x = x.spread(here.width) if here.mask is None else where(here.mask, x, identity)
        if self.nest.style is not Style.ROWS:
            control.store(access.address, running := self._combine(kind, running, x))
            return running
        count, pieces = access.width, []
        nothing = constant(identity, x.dtype, count)
        used = here.mask.count if here.mask and isinstance(here.mask.count, int) else x.width
        for start in range(0, x.width, count):
            piece = shuffle(x, x, range(start, start + count))
            # Further steps would change only the lanes past a tail, after which the row ends.
            reach = count if self.nest.named("kernel.when") else min(max(used - start, 1), count)
            for gap in (1 << level for level in range((reach - 1).bit_length())):
                earlier = shuffle(nothing, piece, range(count - gap, 2 * count - gap))
                piece = self._combine(kind, earlier, piece)
            pieces.append(self._combine(kind, running, piece))
            # Not the last lane of that, whose shuffle the next register would have to wait for.
            running = self._combine(kind, running, shuffle(piece, piece, [count - 1] * count))
        control.store(access.address, running)
        return joined(pieces)
