"""The `matmul` kind on a GPU. A program takes a block of the result, and steps through the depth.

With few columns, one block of rows would leave most of a GPU idle. So the depth is cut into
*pieces*, each summed from zero, and their sums are added in order. For 4 pieces:

    few rows (split-K)                              more rows
    phase 0, a program for each piece p:            total = 0
      partial[p] = the sum over piece p             for each piece p:
    phase 1:                                          total += the sum over piece p
      epilogue(0 + partial[0] + ... + partial[3])   epilogue(total)

Both make the same additions, so a row's bits do not depend on the number of rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.target import GPU_DOTS
from fxmlir.dialects.fx import program
from fxmlir.dialects.kernel.blocks import Axis
from fxmlir.passes.schedule import grids, partials, scalars
from fxmlir.passes.schedule.example_sizes import ExampleSizes
from fxmlir.passes.schedule.grids import COLUMNS, ROWS, BlockLowering, GridBuilder, Places
from fxmlir.passes.schedule.matmul import gpu_tiles, grouped
from fxmlir.passes.schedule.matmul.depth import Depth
from fxmlir.passes.schedule.matmul.gpu_tiles import ROW_COUNTS, Block, power_of_two
from fxmlir.passes.schedule.matmul.operands import BATCH, COLUMN, ROW, Operands
from fxmlir.passes.space import Point

_MOST_FIELDS = 16  # codes in one word of a weight


class _Product:
    """One contraction in one grid. Its depth is a number of steps, of one block each."""

    def __init__(self, builder: GridBuilder, point: Point, operands: Operands) -> None:
        self.builder = builder
        self.point = point
        self.operands = operands
        self.sum_type = point.definition.type.dtype
        self.dtype = gpu_tiles.operand_type(operands.left, operands.right)
        self.depth = depth = Depth(builder, operands)
        most = gpu_tiles.step_depth(self.dtype, is_quantised=operands.is_quantised)
        self.loops, inside = self.cut_depth(most)
        self.sizes = {axis: power_of_two(depth.size(axis) or 1) for axis in depth.in_order(inside)}
        self.pad_depth()
        self.steps = expr.product(depth.extents[axis] for axis in self.loops)

    def fields_last(self) -> list[str]:
        """The axes of the depth. A step takes all the codes of a word, so as to load it once."""

        def is_field(axis: str) -> bool:
            size = self.depth.size(self.depth.names[axis])
            return self.operands.stride(axis) == 0 and size is not None and size <= _MOST_FIELDS

        return [self.depth.names[axis] for axis in sorted(self.operands.depth, key=is_field)]

    def cut_depth(self, most: int) -> tuple[list[str], list[str]]:
        """The axes that count steps, and those in a step. Powers of two keep its loads aligned."""
        outer = self.fields_last()
        inner: list[str] = []
        while outer and most > 1:
            inner.append(outer.pop())
            size = self.depth.size(inner[-1])
            if size is None or size > most:
                outer.append(self.depth.split(inner[-1], most))
                break
            most //= power_of_two(size)
        return outer, inner

    @property
    def step_depth(self) -> int:
        return expr.evaluate(expr.product(self.sizes.values()), {})

    def pad_depth(self) -> None:
        if not self.sizes:
            axis = self.builder.fresh("k")
            self.depth.extents[axis] = self.sizes[axis] = 1
        _, least = GPU_DOTS.get(self.dtype, (None, 1))
        self.sizes[next(iter(self.sizes))] *= max(least // self.step_depth, 1)

    def operand(self, point: Point, places: Places) -> ir.Value:
        lowering = BlockLowering(self.builder, self.operands.space, places)
        is_narrow = self.dtype is not self.sum_type
        return lowering.converted(
            gpu_tiles.before_widening(point) if is_narrow else point, self.dtype
        )

    def flatten(self, axes: Sequence[Axis]) -> Axis | None:
        """One axis for the left operand, whose loads then run across the fields and the groups."""
        first, *rest = axes
        if not rest or self.dtype not in GPU_DOTS or any(x.extent != x.size for x in rest):
            return None
        inside = self.step_depth // first.size
        flat = Axis(self.builder.fresh("k"), first.extent * inside, self.step_depth)
        self.builder.add_block_axis(flat)
        return flat

    def add_step(self, step: Size, total: ir.Value) -> ir.Value:
        builder = self.builder
        ranges = builder.ranges
        extents = self.depth.extents
        position = ranges.unravel(step, [extents[axis] for axis in self.loops])
        at_step = dict(zip(self.loops, position, strict=True))
        axes = [Axis(a, expr.substitute(extents[a], at_step), n) for a, n in self.sizes.items()]
        for axis in axes:
            builder.add_block_axis(axis)
        index = builder.index_of(self.point, builder.places)
        places = dict(zip((BATCH, ROW, COLUMN), index, strict=True))
        places |= {name: expr.substitute(at, at_step) for name, at in self.depth.places.items()}
        right = self.operand(self.operands.right, places)
        if flat := self.flatten(axes):
            position = ranges.unravel(expr.symbol(flat.name), list(self.sizes.values()))
            in_step = dict(zip(self.sizes, position, strict=True))
            places = {name: ranges.substitute(at, in_step) for name, at in places.items()}
        left = self.operand(self.operands.left, places)
        how: dict[str, Any] = {"depth": list(self.sizes), "flat_depth": flat and flat.name}
        how |= {"rows": ROWS, "columns": COLUMNS}
        if self.dtype.bits < 32 or not self.dtype.is_float:
            return grids.dot(left, right, total, None, **how)
        # One chain of additions over the whole depth would lose digits that these operands have.
        # Triton would turn a plain addition back into that.
        of_step = grids.dot(left, right, scalars.constant(0, self.sum_type), None, **how)
        return scalars.apply("fma", of_step, 1, total)

    def sum_of_piece(self, piece: Size, pieces: int) -> ir.Value:
        steps = expr.floordiv(self.steps, pieces)
        return _accumulate(self, steps, lambda k, total: self.add_step(steps * piece + k, total))

    def sum_of_all(self, pieces: int) -> ir.Value:
        if pieces == 1:
            return self.sum_of_piece(0, 1)

        def add_piece(piece: Size, total: ir.Value) -> ir.Value:
            return scalars.apply("add", total, self.sum_of_piece(piece, pieces))

        return _accumulate(self, pieces, add_piece)


def _accumulate(
    product: _Product, count: Size, add: Callable[[Size, ir.Value], ir.Value]
) -> ir.Value:
    """A loop that carries a block of sums, from zero."""
    builder = product.builder
    axis = builder.fresh("k")
    builder.ranges.add_index(axis, count)
    carried = [(scalars.constant(0, product.sum_type), (ROWS, COLUMNS))]
    return builder.loop(axis, count, carried, lambda total: [add(expr.symbol(axis), total)])[0]


def _tile(builder: GridBuilder, block: Block) -> None:
    """Neighbouring programs share their columns, and so find the weight in the cache."""
    builder.tile({COLUMNS: block.columns, ROWS: block.rows})
    builder.attributes |= {"warps": block.warps, "stages": block.stages}


def _partial_offset(builder: GridBuilder, piece: Size) -> Size:
    """Where this program's block of one piece's sums lies."""
    epilogue = builder.epilogue
    offset = piece
    for axis in (*epilogue.batch, *epilogue.rows, *epilogue.columns):
        offset = offset * epilogue.space.extents[axis] + expr.symbol(axis)
    return builder.ranges.substitute(offset, builder.places)


def _split_depth(
    builder: GridBuilder, products: Sequence[_Product], block: Block, pieces: int
) -> list[ir.Value]:
    """Sums each piece in a grid of its own. Returns the totals, in the builder's grid."""
    epilogue = builder.epilogue
    length = pieces * epilogue.space.volume((*epilogue.batch, *epilogue.rows, *epilogue.columns))
    buffers = [partials.scratch(length, product.sum_type) for product in products]
    with partials.earlier_grid(builder) as first:
        _tile(first, block)
        piece = first.add_grid_axis(pieces)
        for product, buffer in zip(products, buffers, strict=True):
            with product.point.definition.op.location:
                own = _Product(first, product.point, product.operands)
                scalars.store(
                    buffer, own.sum_of_piece(piece, pieces), _partial_offset(first, piece)
                )
    _tile(builder, replace(block, stages=1))
    totals = []
    for product, buffer in zip(products, buffers, strict=True):
        total = scalars.constant(0, product.sum_type)
        for number in range(pieces):
            at = _partial_offset(builder, number)
            partial = scalars.addressed("kernel.load", product.sum_type, [buffer], {}, at)
            total = scalars.apply("add", total, partial)
        totals.append(total)
    return totals


def _count_pieces(builder: GridBuilder, products: Sequence[_Product]) -> int:
    epilogue = builder.epilogue
    columns = epilogue.space.volume(epilogue.columns)
    steps = [product.steps for product in products]
    if not all(isinstance(size, int) for size in (columns, *steps)):
        return 1
    common = math.gcd(*(expr.evaluate(count, {}) for count in steps))
    return gpu_tiles.count_pieces(builder.context.target, expr.evaluate(columns, {}), common)


def build(builder: GridBuilder, sizes: ExampleSizes) -> None:
    epilogue = builder.epilogue
    space = epilogue.space
    products = [
        _Product(builder, point, Operands.of(point.definition, space.subgraph))
        for point in space.products
    ]
    extent = grouped.likely_rows(builder)
    rows = next((n for n in ROW_COUNTS[:-1] if sizes.is_at_most(extent, n)), ROW_COUNTS[-1])
    pieces = _count_pieces(builder, products)
    is_split = pieces > 1 and rows == ROW_COUNTS[0]
    block = gpu_tiles.block(
        builder.context.target,
        rows,
        program.typical(space.volume(epilogue.columns), {}),
        max((product.dtype for product in products), key=lambda dtype: dtype.bits),
        max(product.step_depth for product in products),
        sums=len(products) + (pieces > 1 and not is_split),
    )
    if is_split:
        totals = _split_depth(builder, products, block, pieces)
    else:
        _tile(builder, block)
        totals = []
        for product in products:
            with product.point.definition.op.location:
                totals.append(product.sum_of_all(pieces))
    builder.store(dict(zip(space.products, totals, strict=True)))
