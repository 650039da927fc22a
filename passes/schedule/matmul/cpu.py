"""The `matmul` kind on a CPU.

`sums` chooses the instruction and the order of each sum, whatever the number of rows.
The number of rows decides only what is copied. With many, a block of the left operand and a panel
of the right are converted once, and used many times. With few, the weights stream past the rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import I8, I32
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import program
from fxmlir.dialects.fx.products import PANEL
from fxmlir.dialects.kernel.blocks import Placement
from fxmlir.dialects.kernel.views import AddressedOp
from fxmlir.passes.schedule import grids, scalars
from fxmlir.passes.schedule.example_sizes import ExampleSizes
from fxmlir.passes.schedule.grids import COLUMNS, ROWS, GridBuilder
from fxmlir.passes.schedule.matmul import fixed_point, grouped, placement, sums, tiles
from fxmlir.passes.schedule.matmul.dequantise import OperandLowering
from fxmlir.passes.schedule.matmul.operands import BATCH, COLUMN, ROW, Operands
from fxmlir.passes.schedule.matmul.tiles import Tile
from fxmlir.passes.space import Point
from fxmlir.passes.space.epilogues import Epilogue

_STREAMED_DEPTH = 8192  # the most in one block of few rows
_FEW_ROWS = (1, 2, 4, 8)  # a dynamic number gets code of its own up to each of these
_DYNAMIC_ROWS = 96  # in a block, for any more
_STREAM_AHEAD = 1024  # bytes
_SCALES_AHEAD = 256
_CACHE_WAY = 4096  # bytes: rows so far apart share a set of the nearest cache
_ROWS_IN_A_SET = 6


def count_rows(extent: Size, sizes: ExampleSizes) -> int:
    """How many to plan for."""
    if isinstance(extent, int):
        return extent
    return next((n for n in _FEW_ROWS if sizes.is_at_most(extent, n)), _DYNAMIC_ROWS)


def count_matrices(epilogue: Epilogue, rows: int, sizes: ExampleSizes) -> int:
    """How many products of so many rows there are to share among threads, in the example."""
    every_row = epilogue.space.volume([*epilogue.batch, *epilogue.rows])
    return max(program.typical(every_row, sizes.examples) // rows, 1)


class _Product:
    """One product of a grid."""

    def __init__(
        self, builder: GridBuilder, point: Point, rows: int, columns: int, threads: int
    ) -> None:
        self.builder = builder
        self.point = point
        operands = Operands.of(point.definition, builder.epilogue.space.subgraph)
        self.sum = sums.choose(builder, operands)
        self.tile = self.choose_tile(rows, columns, unpacking=0)
        self.placement = self.choose_placement(-(-rows // self.tile.rows))
        if self.placement is Placement.IN_PLACE:
            if rows <= self.tile.rows:  # each thread then takes one long run of the columns
                share = -(-columns // threads)
                columns = min(share + -share % PANEL, columns)
            self.tile = self.choose_tile(rows, columns, self.sum.unpacking)
        self.row_tiles = -(-rows // self.tile.rows)
        self.streams = self.row_tiles == 1
        terms = math.prod(map(self.sum.size, self.sum.terms))
        self.loops, self.groups = self.sum.depth.take(self.sum.groups, self.most_depth // terms)
        self.block_depth = terms * math.prod(map(self.sum.size, self.groups))

    def choose_tile(self, rows: int, columns: int, unpacking: int) -> Tile:
        target = self.builder.context.target
        if self.sum.lane_axis == COLUMNS:
            return tiles.outer_product(target, rows, columns, self.sum.lanes, unpacking)
        spare = self.sum.instruction.temporaries
        return tiles.inner_product(target, rows, columns, self.sum.lanes, unpacking + spare)

    def choose_placement(self, row_tiles: int) -> Placement:
        order = self.sum
        if order.lane_axis != COLUMNS:
            is_worth = order.unpacking and row_tiles >= placement.WORTH_A_PANEL
            return Placement.COPIED if is_worth else Placement.IN_PLACE
        is_plain = order.instruction.depth == 1 and not order.unrolled
        return placement.choose(
            order.operands, order.lanes, row_tiles, converts=order.unpacking > 0, is_plain=is_plain
        )

    @property
    def most_depth(self) -> int:
        """Of a block. A tile's weights stay in the nearest cache for as long as rows need them."""
        if self.sum.lane_axis != COLUMNS:
            return sums.DEPTH_IN_LANES
        if self.streams:
            return _STREAMED_DEPTH // self.tile.rows
        stay_narrow = self.placement is Placement.IN_PLACE and self.sum.unpacking
        return 2 * sums.GROUP if stay_narrow else sums.GROUP

    @property
    def depth(self) -> int:
        operands = self.sum.operands
        return max(program.typical(operands.space.volume(operands.depth), {}), 1)

    @property
    def copies_left(self) -> bool:
        """A plain load is read where it lies, unless a tile's rows would evict each other."""
        order = self.sum
        left = order.left
        steps = [expr.stride_of(left.offset, axis) for axis in order.operands.depth]
        is_plain_load = left.buffer is not None and not left.may_be_out_of_range
        is_contiguous = steps[-1] == 1 and None not in steps
        is_converted = left.definition.type.dtype is not order.instruction.operand
        # A vector along the depth, or a word of several steps, must be one run of memory.
        needs_a_run = len(steps) > 1 if order.lane_axis != COLUMNS else order.instruction.depth > 1
        if not (is_plain_load and is_contiguous) or is_converted or needs_a_run:
            return True
        apart = (expr.stride_of(left.offset, ROW) or 1) * left.definition.type.dtype.bytes
        return self.tile.rows > _ROWS_IN_A_SET and expr.mod(apart, _CACHE_WAY) == 0

    @property
    def run(self) -> int | None:
        """A core reads several long streams fastest, so few rows take columns far apart."""
        if self.sum.lane_axis != COLUMNS:
            return 1 if self.row_tiles <= tiles.WAITS_FOR_MEMORY else None
        has_panels = self.tile.columns % PANEL == 0
        is_packed = placement.is_in_panels(self.sum.operands, self.sum.lanes)
        return (
            PANEL
            if self.streams and self.placement is Placement.IN_PLACE and has_panels and is_packed
            else None
        )

    def in_left_order(self, axes: Sequence[str]) -> list[str]:
        return sorted(self.sum.depth.in_order(axes), key=lambda axis: axis == self.sum.lane_axis)

    def bytes_ahead(self, lowering: OperandLowering, weight: Point) -> Size:
        """To the weights of the next tile of columns, or to those later in each stream."""
        element = weight.definition.type.dtype.bytes
        if self.sum.lane_axis != COLUMNS:
            return _STREAM_AHEAD if self.run and element > 1 else 0  # bytes would ask too often
        if not placement.is_in_panels(self.sum.operands, self.sum.lanes):
            return 0
        if self.streams:
            return _STREAM_AHEAD
        offset = lowering.renamed(weight.offset)
        step = self.tile.columns + -self.tile.columns % PANEL
        later = expr.substitute(offset, {COLUMNS: expr.symbol(COLUMNS) + step})
        return (later - offset) * element

    def prefetch(self, lowering: OperandLowering) -> None:
        """A streamed weight's scales and zero points are streams too, though slower ones."""
        operands = self.sum.operands
        if operands.weight is None:
            return
        ahead = self.bytes_ahead(lowering, operands.weight)
        if not isinstance(ahead, int) or ahead <= 0:
            return
        distances = {operands.weight: ahead}
        if self.streams and self.sum.lane_axis == COLUMNS:
            loads = (point for point in operands.cone(operands.right) if point.buffer is not None)
            in_panels = (x for x in loads if COLUMN in x.axes and len(x.axes) > 1)
            distances = dict.fromkeys(in_panels, _SCALES_AHEAD) | distances
        for point, distance in distances.items():
            if load := ops.producer(lowering.of(point), "kernel.load"):
                AddressedOp(load).prefetch = distance

    def without_sign(
        self, left: ir.Value, right: ir.Value, total: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        """`x * w` is `x * (w + 128) - 128 * x`, in which the weight is an unsigned byte."""
        axes = self.in_left_order([*self.groups, *self.sum.terms])
        excess = scalars.apply("mul", grids.reduce(scalars.cast(left, I8, I32), "sum", axes), 128)
        unsigned = scalars.build("arith.xori", I8, right, scalars.constant(-128, I8))
        return unsigned, scalars.apply("sub", total, excess)

    def dot_operands(self, lowering: OperandLowering) -> fixed_point.DotOperands:
        order = self.sum
        axes = self.in_left_order([*self.groups, *order.terms])
        if order.is_fixed_point:
            x = lowering.of(order.left)
            return fixed_point.operands(lowering, x, order.weight, axes, order.terms)
        left = lowering.converted(order.left, order.instruction.operand)
        if self.copies_left:
            left = grids.stage(left, [ROWS, *axes])
        right = lowering.converted(order.weight.codes, order.instruction.operand)
        scales = [lowering.converted(x, order.operands.dtype) for x in order.weight.scales]
        return fixed_point.DotOperands(left, right, [scalars.product(scales)] if scales else [])

    def add_block(self, total: ir.Value) -> ir.Value:
        order = self.sum
        index = self.builder.index_of(self.point, self.builder.places)
        places = dict(zip((BATCH, ROW, COLUMN), index, strict=True)) | order.depth.places
        lowering = OperandLowering(self.builder, order.operands, places)
        left, right, per_group = self.dot_operands(lowering)
        self.prefetch(lowering)
        if order.instruction.has_unsigned_right:
            right, total = self.without_sign(left, right, total)
        return grids.dot(
            left,
            right,
            total,
            *per_group,
            rows=ROWS,
            columns=COLUMNS,
            groups=self.groups,
            depth=order.terms,
            instruction=order.instruction.name,
            lane_axis=order.lane_axis,
            lanes=order.lanes,
            tile=[self.tile.rows, self.tile.columns],
            run=self.run,
            unrolled=[axis for axis in order.unrolled if axis not in self.loops],
            placement=None if self.placement is Placement.IN_PLACE else str(self.placement),
        )

    def add_loops(self, loops: Sequence[str], total: ir.Value) -> list[ir.Value]:
        if not loops:
            return [self.add_block(total)]
        extent = self.sum.depth.extents[loops[0]]
        carried = [(total, (ROWS, COLUMNS))]
        step = functools.partial(self.add_loops, loops[1:])
        return self.builder.loop(loops[0], extent, carried, step)

    def emit(self) -> ir.Value:
        order = self.sum
        inside = order.depth.in_order([*self.groups, *order.terms])
        order.depth.declare(self.loops, {axis: order.size(axis) for axis in inside})
        with self.point.definition.op.location:
            zero = scalars.constant(0, order.operands.dtype)
            return self.add_loops(self.loops, zero)[0]


def build(builder: GridBuilder, sizes: ExampleSizes) -> None:
    epilogue = builder.epilogue
    space = epilogue.space
    target = builder.context.target
    rows = count_rows(grouped.likely_rows(builder), sizes)
    batch = count_matrices(epilogue, rows, sizes) if builder.choose_group is None else 1
    columns = max(program.typical(space.volume(epilogue.columns), sizes.examples), 1)
    threads = -(-target.threads // batch)  # for each matrix
    products = [_Product(builder, point, rows, columns, threads) for point in space.products]
    unit = Tile(
        math.lcm(*(product.tile.rows for product in products)),
        math.lcm(*(product.tile.columns for product in products)),
    )
    work = tiles.Work(
        batch,
        rows,
        columns,
        depth=max(product.depth for product in products),
        block_depth=max(product.block_depth for product in products),
        operand_bytes=sum(product.sum.instruction.operand.bytes for product in products),
        sum_bytes=sum(product.sum.instruction.accumulator.bytes for product in products),
        copies_left=any(product.copies_left for product in products),
        copies_right=any(product.placement is not Placement.IN_PLACE for product in products),
        streams=all(product.streams for product in products),
    )
    block = tiles.block(target, unit, work)
    cuts = {ROWS: block.rows, COLUMNS: block.columns}
    builder.tile(dict(reversed(cuts.items())) if work.has_columns_outside else cuts)
    builder.attributes["lanes"] = 2 * target.vector_bits // 32
    builder.store({product.point: product.emit() for product in products})
