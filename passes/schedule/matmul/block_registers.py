"""Blocks a nest of products in registers, by unrolling its loops and jamming the copies together.

For two rows and two columns at a time, each step loads four vectors and uses each twice:

    for m, n:                                for n < N/2, m < M/2:
      y[m, n] = sum_k x[m, k] * w[n, k]        y[2m, 2n] = sum_k x[2m, k] * w[2n, k]
                                               y[2m, 2n+1] = ...     four sums, in one loop over k

A last block that would reach past the end repeats the last row or column instead. No sum changes
its order, so a row's bits do not depend on how many others there are.

With few rows, the columns of a block lie far apart and not side by side. Each is then a stream of
its own through memory, and a core reads four of those half as fast again as one.

The depth is unrolled too, and its copies are added up before they meet the accumulator. That takes
both halves of a byte of int4 from one load, and multiplies by a group's scale once.
"""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from fxmlir.dialects import kernel
from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.fx import products
from fxmlir.dialects.kernel.analysis import Nest
from fxmlir.dialects.kernel.vectors import CACHE_LINE
from fxmlir.passes.schedule import scalars
from fxmlir.passes.schedule.loop import reshape_nests
from fxmlir.passes.schedule.loop.styles import Lengths
from fxmlir.passes.schedule.matmul.dots import Dot, Dots

_MOST_ROWS = 4
_STREAMS = 4  # of weights, for one row
_UNROLLED = 4  # vectors of the depth in one step, where that is worth unrolling
_LANE, _REST = "l", "t"  # new inner axes: within a vector, and after the last whole step

Places = dict[str, Size]  # an expression for each axis that is replaced


@dataclass
class _Depth:
    """The inner loops of the blocked nest, and the old axes' places in each copy of a step."""

    extents: dict[str, Size]
    copies: list[Places]
    unrolled: set[str]  # the old axes that differ among the copies, or along a vector
    rest: Places = field(default_factory=dict)  # for the terms that fill no whole step


def _unroll_depth(dots: Dots, target: Target) -> _Depth:
    nest, within = dots.nest, dots.within_element
    extents = {axis: nest.extents[axis] for axis in nest.inner if axis not in within}
    counts = (range(expr.evaluate(nest.extents[axis], {})) for axis in within)
    copies: list[Places] = [dict(zip(within, at, strict=True)) for at in itertools.product(*counts)]
    last, length = nest.inner[-1], nest.extents[nest.inner[-1]]
    found, step = _Depth(extents, copies, {*within, last}), expr.symbol(last)
    most = max(_UNROLLED // len(copies), 1)
    if target.processor != "cpu":
        return found
    if nest.style == "columns":
        extents[last] = expr.floordiv(length, most)
        found.copies = [c | {last: most * step + u} for u in range(most) for c in copies]
        if (left_over := expr.mod(length, most)) != 0:
            extents[_REST] = left_over
            found.rest = {last: most * expr.floordiv(length, most) + expr.symbol(_REST)}
    elif isinstance(length, int) and (dots.is_quantised or dots.is_one_row):
        lanes = target.vector_bits // kernel.dtype_moved(dots.all[0].op).bits
        if count := next((n for n in range(most, 0, -1) if length % (n * lanes) == 0), 0):
            extents[last], extents[_LANE] = length // (count * lanes), lanes
            if extents[last] == 1:
                del extents[last]
            start = count * lanes * step * (last in extents) + expr.symbol(_LANE)
            found.copies = [c | {last: start + u * lanes} for u in range(count) for c in copies]
    return found


def _rows_at_a_time(rows: Size, target: Target, lengths: Lengths) -> int:
    most = _MOST_ROWS if target.processor == "cpu" else products.FEW_ROWS_ON_GPU
    if isinstance(rows, int):
        return -(-rows // -(-rows // most))  # in the fewest blocks, and those even
    return next((n for n in (1, 2) if lengths.is_at_most(rows, n)), _MOST_ROWS)


def _columns_at_a_time(dots: Dots, depth: _Depth, rows: int, target: Target) -> int:
    """As many as the registers hold. The weights of a step stay in them while each row passes."""
    if target.processor != "cpu" or dots.nest.style != "rows" or not dots.columns:
        return 1
    registers = 32 if target.vector_bits == 512 else 16
    is_split = dots.are_bfloat16 and products.BFLOAT16_DOT not in target.features
    held = len(depth.copies) * (1 + is_split)  # registers for one operand's share of a step
    most = _STREAMS if rows == 1 else (registers - held - is_split) // (rows + held)
    most, extent = max(most // len(dots.all), 1), dots.nest.extents[dots.columns[-1]]
    return min(most, extent) if isinstance(extent, int) else most


class _Copier(reshape_nests.Copier):
    """Shares equal ops with the other copies of the body."""

    def __init__(self, block: "_Block", places: Places) -> None:
        super().__init__(block.nest, places, block.extents)
        self.made = block.made

    def copy(self, op: ir.Operation, operands: Sequence[ir.Value]) -> ir.Value:
        places = (self.ranges.substitute(e, self.axes) for e in kernel.expressions(op))
        if (key := (op, *operands, *places)) not in self.made:
            self.made[key] = super().copy(op, operands)
        return self.made[key]


class _Block:
    def __init__(self, dots: Dots, target: Target, lengths: Lengths) -> None:
        self.nest, self.dots, self.target = dots.nest, dots, target
        nest, self.depth = self.nest, _unroll_depth(dots, target)
        self.made: dict[Hashable, ir.Value] = {}
        rows = nest.volume(dots.rows)
        self.rows = _rows_at_a_time(rows, target, lengths)
        self.columns = _columns_at_a_time(dots, self.depth, self.rows, target)
        # Rows go inside columns, so that later blocks of them find the weights in the cache.
        outer = {a: nest.extents[a] for a in nest.parallel if a not in (*dots.rows, nest.across)}
        self.column = dots.columns[-1] if self.columns > 1 else None
        if self.column is not None:
            outer[self.column] = expr.ceildiv(outer[self.column], self.columns)
        self.row_blocks = expr.ceildiv(rows, self.rows)
        self.row_block: Size = 0
        is_in_place = any(
            map(nest.is_in_place, nest.writes)
        )  # then no two items may share a column
        self.is_spread = not is_in_place and (self.row_blocks == 1 or self.rows == 1)
        if self.row_blocks != 1:
            outer[dots.rows[0]], self.row_block = self.row_blocks, expr.symbol(dots.rows[0])
        if nest.across is not None:
            outer[nest.across] = nest.extents[nest.across]
        self.parallel, self.extents = len(outer), outer | self.depth.extents
        self.ranges = nest.sizes.with_indices(self.extents)

    def places(self, row: int, column: int) -> Places:
        nest, axes = self.nest, self.dots.rows
        at = self.ranges.minimum(self.rows * self.row_block + row, nest.volume(axes) - 1)
        index = self.ranges.unravel(at, [nest.extents[axis] for axis in axes])
        found: Places = dict(zip(axes, index, strict=True))
        if self.column is not None:
            block, blocks = expr.symbol(self.column), self.extents[self.column]
            at = column * blocks + block if self.is_spread else self.columns * block + column
            found[self.column] = self.ranges.minimum(at, nest.extents[self.column] - 1)
        return found

    def factors(self, dot: Dot) -> tuple[ir.Operation, ir.Operation | None]:
        """Of the right operand: one that varies within a step, and a scale that does not."""
        if dot.right.name == "arith.mulf" and len(self.depth.copies) > 1:
            for varying, scale in itertools.permutations(self.nest.sources(dot.right)):
                if self.nest.axes[scale].isdisjoint(self.depth.unrolled):
                    return varying, scale
        return dot.right, None

    def sum(self, dot: Dot, copiers: Sequence[_Copier], axes: Sequence[str]) -> ir.Value:
        (varying, scale), total = self.factors(dot), None
        for copier in copiers:
            left, right = copier.value(dot.left), copier.value(varying)
            if total is None:
                total = scalars.apply("mul", left, right)
            elif kernel.dtype_moved(dot.op).is_float:
                total = scalars.apply("fma", left, right, total)
            else:
                total = scalars.apply("add", scalars.apply("mul", left, right), total)
        assert total is not None
        if scale is not None:
            total = scalars.apply("mul", total, copiers[0].value(scale))
        elif len(copiers) > 1:  # a dot takes a product, and LLVM drops the factor
            total = scalars.apply("mul", total, 1)
        return scalars.reduce(total, "sum", axes, dot="single")

    def add_copy(self, places: Places) -> _Copier:
        """Of the sums, for one row and column. Returns what will copy the ops that follow them."""
        depth, after = self.depth, _Copier(self, places)
        steps = [_Copier(self, places | copy) for copy in depth.copies]
        last = self.nest.inner[-1]
        within = dict.fromkeys(
            tuple((a, i) for a, i in c.items() if a != last) for c in depth.copies
        )
        rest = [_Copier(self, places | dict(c) | depth.rest) for c in within if depth.rest]
        for dot in self.dots.all:
            with dot.op.location:
                total = self.sum(dot, steps, [a for a in depth.extents if a != _REST])
                if rest:
                    more = self.sum(dot, rest, [a for a in depth.extents if a != last])
                    total = scalars.apply("add", total, more)
                after.copies[dot.op] = total
        return after

    def ahead(self) -> tuple[Size | None, int]:
        """How many bytes ahead to ask for weights, and for how many of a block's columns.

        The processor's own prefetcher does better for one row, and for one pass whose every load
        takes a whole cache line. Where a block of columns takes several passes, each asks for its
        share of the next block, so that memory is never idle.
        """
        dots, passes = self.dots, self.row_blocks
        if self.nest.style == "columns":
            stride = dots.weight_stride(self.nest.inner[-1])
            return stride and 2 * len(self.depth.copies) * stride, 1
        if self.rows == 1 or self.column is None or not (stride := dots.weight_stride(self.column)):
            return None, 0
        if self.is_spread:
            takes_lines = self.target.vector_bits == 8 * CACHE_LINE and not dots.is_quantised
            return (None, 0) if takes_lines and not dots.are_bytes else (stride, self.columns)
        if not isinstance(passes, int) or passes == 1:
            return self.columns * stride, self.columns
        share = math.ceil(self.columns / passes)
        return (self.columns + share * self.row_block) * stride, share

    def prefetches(self) -> Mapping[ir.Value, Size]:
        dots, (ahead, share), found = self.dots, self.ahead(), dict[ir.Value, Size]()
        weights = dict.fromkeys(dot.weight for dot in dots.all if dot.weight is not None and ahead)
        for weight, column in itertools.product(weights, range(share)):
            asked: list[Size] = []
            for copy in self.depth.copies:
                copier = _Copier(self, self.places(0, column) | copy)
                at = copier.offset(weight) * kernel.dtype_moved(weight).bytes
                gaps = (at - other for other in asked)
                if not any(isinstance(gap, int) and abs(gap) < CACHE_LINE for gap in gaps):
                    asked.append(at)
                    found[copier.value(weight)] = ahead or 0
        return found

    def emit(self) -> Nest:
        nest = self.nest
        op = kernel.create_nest(self.extents, self.parallel, nest.style, nest.phase)
        with ir.InsertionPoint(ops.body(op)):
            block = itertools.product(range(self.rows), range(self.columns))
            copiers = [self.add_copy(self.places(row, column)) for row, column in block]
            for copier, task in itertools.product(copiers, nest.writes):
                copier.value(task)
            prefetches = self.prefetches() if self.target.processor == "cpu" else {}
        for value, ahead in prefetches.items():
            if ops.producer(value, "kernel.load") and self.ranges.nonnegative(ahead):
                attributes.put(value.owner.operation, kernel.PREFETCH, ahead)
        nest.op.erase()
        return Nest(op)


def block(nest: Nest, target: Target, lengths: Lengths) -> Nest:
    """Replaces a nest whose reductions are all dots over all its inner axes."""
    return _Block(Dots(nest), target, lengths).emit()
