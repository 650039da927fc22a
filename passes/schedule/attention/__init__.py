"""The `attention` kind: a block of queries passes over the keys, with an online softmax.

    for each block of keys:
      if the mask hides all of it from all these queries: continue
      scores = the user's ops on queries @ keys
      top'   = max(top, the largest score of the row)
      shares = exp(scores - top')
      total' = total * exp(top - top') + sum(shares)
      mixed' = mixed * exp(top - top') + shares @ values
    result = mixed / total

A block that is hidden from one query changes no bit of its row, so skipping it changes none either.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from fxmlir.dialects.core import expr, multiplies, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, I32
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import program
from fxmlir.dialects.kernel import blocks
from fxmlir.dialects.kernel.blocks import Axis, Placement
from fxmlir.dialects.kernel.views import AddressedOp, ExpOp
from fxmlir.passes.schedule import grids, scalars
from fxmlir.passes.schedule.attention.masks import Mask
from fxmlir.passes.schedule.example_sizes import ExampleSizes
from fxmlir.passes.schedule.grids import COLUMNS, ROWS, BlockLowering, GridBuilder
from fxmlir.passes.schedule.matmul import cpu, placement, tiles
from fxmlir.passes.schedule.matmul.gpu_tiles import power_of_two
from fxmlir.passes.schedule.matmul.operands import BATCH, COLUMN, ROW, Operands
from fxmlir.passes.schedule.matmul.tiles import Tile
from fxmlir.passes.space import Point

_KEYS = {"cpu": 128, "gpu": 32}  # in a block
_MASKED_KEYS = 64  # smaller blocks follow the edge of a mask more closely
_KEYS_AHEAD = 16
_GPU_ROWS = 8
_MOST_COLUMNS = 256


class _Attention:
    def __init__(self, builder: GridBuilder, point: Point, rows: int, columns: int) -> None:
        self.builder = builder
        self.point = point
        self.rows = rows
        self.target = builder.context.target
        self.dtype = point.definition.type.dtype
        self.lanes = self.target.vector_bits // self.dtype.bits
        subgraph = builder.epilogue.space.subgraph
        self.mixing = Operands.of(point.definition, subgraph, factored=False)
        products = self.mixing.space.products
        self.scoring = {x: Operands.of(x.definition, subgraph, factored=False) for x in products}
        self.keys = self.mixing.space.extents[self.mixing.depth[0]]
        self.mask = Mask(self.mixing.space, self.mixing.left)
        self.keys_in_block = _KEYS[self.target.processor]
        if self.mask.conditions:
            self.keys_in_block = min(self.keys_in_block, _MASKED_KEYS)
        if isinstance(self.keys, int):
            self.keys_in_block = min(self.keys_in_block, max(power_of_two(self.keys), self.lanes))
        self.key_axis = builder.fresh("j")
        self.score_tile = self.choose_tile(self.keys_in_block, divides=True)
        self.mix_tile = self.choose_tile(columns)

    def choose_tile(self, columns: int, *, divides: bool = False) -> Tile:
        if self.target.processor != "cpu":
            return Tile(1, 1)
        return tiles.outer_product(self.target, self.rows, columns, self.lanes, 0, divides=divides)

    def how_to_multiply(self, operands: Operands, tile: Tile, columns: str) -> dict[str, Any]:
        """The attributes of a dot that are for a CPU."""
        if self.target.processor != "cpu":
            return {}
        row_tiles = -(-self.rows // tile.rows)
        converts = operands.right.buffer is None
        right = placement.choose(operands, self.lanes, row_tiles, converts=converts)
        return {
            "instruction": next(row.name for row in multiplies.TABLE if row.operand is self.dtype),
            "lane_axis": columns,
            "lanes": self.lanes,
            "tile": [tile.rows, tile.columns],
            "placement": None if right is Placement.IN_PLACE else str(right),
        }

    def lowering(self, operands: Operands, *index: Size) -> BlockLowering:
        """At a batch, a row, a column and a step of the depth."""
        names = BATCH, ROW, COLUMN, *operands.depth
        return BlockLowering(self.builder, operands.space, dict(zip(names, index, strict=True)))

    def hold_queries(self, operands: Operands, batch: Size, row: Size) -> tuple[ir.Value, str]:
        """Returns them, and the axis of their depth."""
        depth = expr.evaluate(operands.space.extents[operands.depth[0]], {})
        axis = self.builder.fresh("d")
        size = depth if self.target.processor == "cpu" else power_of_two(depth)
        step = self.builder.add_block_axis(Axis(axis, depth, size))
        queries = self.lowering(operands, batch, row, 0, step).of(operands.left)
        return grids.stage(queries, [ROWS, axis]), axis

    def skip_if_hidden(self, lowering: BlockLowering) -> None:
        visible = self.mask.visible(lowering)
        if visible is not None:
            any_visible = grids.reduce(
                scalars.cast(visible, BOOL, I32), "max", [ROWS, self.key_axis]
            )
            ops.create(blocks.CONTINUE_IF, [], [scalars.apply("le", any_visible, 0)])

    def prefetch(self, lowering: BlockLowering, operands: Operands, key_axis: str) -> None:
        """With few queries, a cache is read once, from memory, and not in its own order."""
        load = operands.weight
        step = load and expr.stride_of(load.offset, key_axis)
        is_streamed = self.target.processor == "cpu" and self.rows <= self.score_tile.rows
        if load and is_streamed and isinstance(step, int) and step > 1:
            op = ops.producer(lowering.of(load), "kernel.load")
            if op is not None:
                AddressedOp(op).prefetch = _KEYS_AHEAD * step * load.definition.type.dtype.bytes

    def exponential(self, x: ir.Value) -> ir.Value:
        result = scalars.apply("exp", x)
        ExpOp(result.owner.operation).is_share = True
        return result

    def step(
        self,
        index: list[Size],
        queries: dict[Point, tuple[ir.Value, str]],
        top: ir.Value,
        total: ir.Value,
        mixed: ir.Value,
    ) -> list[ir.Value]:
        """One block of keys. `index` is the batch, the row, the column and the key."""
        batch, row, _, key = index
        keys = self.key_axis
        zero = scalars.constant(0, self.dtype)
        lowering = self.lowering(self.mixing, *index)
        self.skip_if_hidden(lowering)
        for product, operands in self.scoring.items():
            left, depth = queries[product]
            of_keys = self.lowering(operands, batch, row, key, expr.symbol(depth))
            right = of_keys.of(operands.right)
            self.prefetch(of_keys, operands, COLUMN)
            how = self.how_to_multiply(operands, self.score_tile, keys)
            with product.definition.op.location:
                lowering.values[product] = grids.dot(
                    left, right, zero, None, rows=ROWS, columns=keys, depth=[depth], **how
                )
        scores = grids.stage(lowering.of(self.mixing.left), [ROWS, keys])
        new_top = grids.stage(
            scalars.apply("max", top, grids.reduce(scores, "max", [keys])), [ROWS]
        )
        is_empty = scalars.apply("eq", new_top, -math.inf)
        shift = grids.stage(scalars.select(is_empty, zero, new_top), [ROWS])
        shares = grids.stage(self.exponential(scalars.apply("sub", scores, shift)), [ROWS, keys])
        decay = grids.stage(self.exponential(scalars.apply("sub", top, shift)), [ROWS])
        new_total = scalars.apply("fma", total, decay, grids.reduce(shares, "sum", [keys]))
        values = lowering.of(self.mixing.right)
        self.prefetch(lowering, self.mixing, self.mixing.depth[0])
        earlier = scalars.apply("mul", mixed, decay)
        how = self.how_to_multiply(self.mixing, self.mix_tile, COLUMNS)
        new_mixed = grids.dot(
            shares, values, earlier, None, rows=ROWS, columns=COLUMNS, depth=[keys], **how
        )
        return [new_top, new_total, new_mixed]

    def emit(self) -> ir.Value:
        builder = self.builder
        batch, row, column = builder.index_of(self.point, builder.places)
        queries = {
            x: self.hold_queries(operands, batch, row) for x, operands in self.scoring.items()
        }
        axis = builder.fresh("k")
        count = builder.count_blocks(self.keys, self.keys_in_block)
        builder.ranges.add_index(axis, count)
        number = 0 if count == 1 else expr.symbol(axis)
        key = builder.block_of(self.key_axis, self.keys, self.keys_in_block, number)
        zero = scalars.constant(0, self.dtype)
        lowest = scalars.constant(-math.inf, self.dtype)
        carried = [(lowest, [ROWS]), (zero, [ROWS]), (zero, [ROWS, COLUMNS])]
        step = functools.partial(self.step, [batch, row, column, key], queries)
        _, total, mixed = builder.loop(axis, count, carried, step)
        one = scalars.constant(1, self.dtype)
        if self.point.definition.attrs["masked"] == "zero":
            total = scalars.select(scalars.apply("eq", total, 0), one, total)
        elif not builder.ranges.nonnegative(self.keys - 1):  # a sum over no keys is 0
            has_keys = scalars.addressed("kernel.when", BOOL, [], {}, when=[self.keys - 1])
            total = scalars.select(has_keys, total, one)
        return scalars.apply("div", mixed, total)


def _cpu_block(builder: GridBuilder, found: list[_Attention], shape: tuple[int, int, int]) -> Tile:
    """All the columns are in one block, since each block computes the scores."""
    rows = math.lcm(*(tile.rows for x in found for tile in (x.score_tile, x.mix_tile)))
    step = math.lcm(*(x.mix_tile.columns for x in found))
    columns = shape[2] + -shape[2] % step
    keys = max(program.typical(x.keys, {}) for x in found)
    width = sum(x.dtype.bytes for x in found)
    work = tiles.Work(
        *shape,
        depth=max(keys, 1),
        block_depth=max(x.keys_in_block for x in found),
        operand_bytes=4 * width,  # scores come in several forms
        sum_bytes=width,
        copies_left=False,
        copies_right=True,
    )
    return tiles.block(builder.context.target, Tile(rows, columns), work)


def build(builder: GridBuilder, sizes: ExampleSizes) -> None:
    epilogue = builder.epilogue
    space = epilogue.space
    target = builder.context.target
    rows = cpu.count_rows(space.volume(epilogue.rows), sizes)
    batch = cpu.count_matrices(epilogue, rows, sizes)
    columns = min(max(program.typical(space.volume(epilogue.columns), {}), 1), _MOST_COLUMNS)
    found = [_Attention(builder, point, rows, columns) for point in space.products]
    if target.processor == "cpu":
        block = _cpu_block(builder, found, (batch, rows, columns))
        builder.attributes["lanes"] = 2 * target.vector_bits // 32
    else:
        block = Tile(min(power_of_two(rows), _GPU_ROWS), power_of_two(columns))
        builder.attributes["warps"] = 4
    builder.tile({ROWS: block.rows, COLUMNS: block.columns})
    products = {}
    for attention in found:
        with attention.point.definition.op.location:
            products[attention.point] = attention.emit()
    builder.store(products)
