"""The `matmul` kind on a GPU, for few rows.

A program takes all the rows and a few columns, and steps through the depth a block at a time. The
depth of a block does not depend on the rows, so neither does the order of a sum.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import program
from fxmlir.passes.schedule import grids, scalars
from fxmlir.passes.schedule.example_sizes import ExampleSizes
from fxmlir.passes.schedule.grids import COLUMNS, ROWS, GridBuilder
from fxmlir.passes.schedule.matmul.depth import Depth
from fxmlir.passes.schedule.matmul.dequantise import OperandLowering
from fxmlir.passes.schedule.matmul.operands import BATCH, COLUMN, ROW, Operands
from fxmlir.passes.space import Point

_WARPS = 4
_HELD = 4096  # products in one step, which is 32 registers of each thread
_ROWS = (1, 2, 4, 8)
_LONG_DEPTH = 256  # of a block, where a weight's rows are contiguous
_SHORT_DEPTH = 16  # where its columns are


def power_of_two(count: int) -> int:
    """The least that is not below the count."""
    return 1 << max(count - 1, 0).bit_length()


def _block_depth(operands: Operands) -> int:
    return _SHORT_DEPTH if operands.has_columns_in_lanes(2) else _LONG_DEPTH


def _emit(builder: GridBuilder, point: Point, operands: Operands) -> ir.Value:
    depth = Depth(builder, operands)
    loops, inside = depth.take(list(depth.extents), _block_depth(operands))
    depth.declare(loops, {axis: power_of_two(depth.size(axis) or 1) for axis in inside})
    index = builder.index_of(point, builder.places)
    places = dict(zip((BATCH, ROW, COLUMN), index, strict=True)) | depth.places

    def add(loops: Sequence[str], total: ir.Value) -> list[ir.Value]:
        if loops:
            step = functools.partial(add, loops[1:])
            carried = [(total, (ROWS, COLUMNS))]
            return builder.loop(loops[0], depth.extents[loops[0]], carried, step)
        lowering = OperandLowering(builder, operands, places)
        left, right = map(lowering.of, (operands.left, operands.right))
        return [grids.dot(left, right, total, None, rows=ROWS, columns=COLUMNS, depth=inside)]

    return add(loops, scalars.constant(0, point.definition.type.dtype))[0]


def build(builder: GridBuilder, sizes: ExampleSizes) -> None:
    epilogue = builder.epilogue
    space = epilogue.space
    extent = space.volume(epilogue.rows)
    rows = next((n for n in _ROWS[:-1] if sizes.is_at_most(extent, n)), _ROWS[-1])
    found = {point: Operands.of(point.definition, space.subgraph) for point in space.products}
    columns = _HELD // rows // max(map(_block_depth, found.values()))
    columns = min(columns, power_of_two(program.typical(space.volume(epilogue.columns), {})))
    builder.tile({COLUMNS: columns, ROWS: rows})
    builder.attributes["warps"] = _WARPS
    products = {}
    for point, operands in found.items():
        with point.definition.op.location:
            products[point] = _emit(builder, point, operands)
    builder.store(products)
