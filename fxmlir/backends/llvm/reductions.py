"""Emits `kernel.reduce`: starting one, taking in a term, and reading its result.

Where lanes run along the reduced axis, its accumulator is one vector, which is folded at the end.
Where they run across rows, it is a strip with an element for each row.
"""

import functools
from collections.abc import Callable

from fxmlir.backends.llvm import control, narrow
from fxmlir.backends.llvm.accumulators import Accumulator, CascadingSum
from fxmlir.backends.llvm.lanes import Lanes, apply, constant, shuffle, where
from fxmlir.backends.llvm.online_softmax import References
from fxmlir.backends.llvm.position import STRIP, Access, Position
from fxmlir.backends.llvm.workspace import Workspace
from fxmlir.dialects import fx, kernel
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import F32
from fxmlir.dialects.kernel import sum_exp
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.vectors import Vectors
from fxmlir.dialects.kernel.views import FoldOp, ReduceOp


def _larger_magnitude(a: Lanes, b: Lanes) -> Lanes:
    """Without their signs, floats order as their bits do, and NaN comes last. One instruction."""
    return apply("max", a.bits(), b.bits()).as_float()


class Reductions:
    def __init__(self, nest: NestAnalysis, vectors: Vectors, workspace: Workspace) -> None:
        self.nest, self.vectors, self.workspace = nest, vectors, workspace
        self.accumulators: dict[ir.Operation, Accumulator] = {}
        self.references: dict[ir.Operation, References] = {}  # of each `sum_exp`

    def start(self, op: ir.Operation, here: Position, width: int) -> None:
        """`width` is that of the loop in which it takes in its terms."""
        nest, strip, room, used = self.nest, self.vectors.strip, 0, None
        if nest.across is not None:
            room = nest.strip_length(strip)
            used = apply("min", here.index(nest.extents[nest.across]), room)
        dtype = kernel.dtype_moved(op)
        run = ReduceOp(op).cascade_every if op.name == "kernel.reduce" else None
        identity = constant(fx.identity(FoldOp(op).combiner, dtype), dtype, width)
        self.accumulators[op] = (
            Accumulator(self.workspace, identity, room, used)
            if run is None
            else CascadingSum(self.workspace, identity, room, used, run)
        )
        if FoldOp(op).kind == sum_exp.KIND:
            self.references[op] = References(self.accumulators[op])

    def accumulate(self, op: ir.Operation, here: Position, x: Lanes) -> None:
        if op in self.references:
            x = self.references[op].term(x, here.mask)
        access = self.locate(op, here)
        so_far = control.load(access.address, self.accumulators[op].dtype, access.width)
        so_far = so_far if self.nest.across is None else control.for_update(so_far)
        total = self._combiner(op)(so_far, x)
        control.store(
            access.address, total if here.mask is None else where(here.mask, total, so_far)
        )

    def result(self, op: ir.Operation, here: Position) -> Lanes:
        access = self.locate(op, here)
        total = control.load(access.address, self.accumulators[op].dtype, access.width)
        if op in self.references:
            total *= self.references[op].correction()
        if total.width and self.vectors.paired:  # so that pairing changes no order of additions
            order = narrow.paired_order(total.width)
            total = shuffle(total, total, sorted(range(total.width), key=order.__getitem__))
        return total.fold(self._combiner(op)) if self.nest.across is None else total

    def locate(self, op: ir.Operation, here: Position) -> Access:
        running, across = self.accumulators[op], self.nest.across
        if across is None:
            return Access(running.address, running.width)
        in_strip = here.names[across] - here.names[STRIP]
        return Access(control.element(running.address, running.dtype, in_strip), here.width)

    def _combiner(self, op: ir.Operation) -> Callable[[Lanes, Lanes], Lanes]:
        kind = FoldOp(op).combiner
        (source,) = self.nest.sources(op)
        if (kind, source.name) == ("max", "math.absf") and kernel.dtype_moved(op) is F32:
            return _larger_magnitude
        return functools.partial(apply, fx.POINTWISE[fx.REDUCTIONS[kind]].name)
