"""One attention's pass over its keys, for the block of queries that a grid's program has."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from fxmlir.dialects.core import expr, multiplies, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BF16, BOOL, F16, DType
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel.blocks import Axis, Placement
from fxmlir.dialects.kernel.views import AddressedOp
from fxmlir.passes.schedule import grids, scalars
from fxmlir.passes.schedule.attention import masks, softmax
from fxmlir.passes.schedule.attention.softmax import State
from fxmlir.passes.schedule.grids import COLUMNS, ROWS, BlockLowering, GridBuilder
from fxmlir.passes.schedule.matmul import gpu_tiles, placement, tiles
from fxmlir.passes.schedule.matmul.gpu_tiles import power_of_two
from fxmlir.passes.schedule.matmul.operands import BATCH, COLUMN, ROW, Operands
from fxmlir.passes.schedule.matmul.tiles import Tile
from fxmlir.passes.space import Point

CHUNK = 512  # keys
GPU_SIDE = 16  # the least of a block that a tensor core multiplies
_CPU_KEYS = 128  # in a block
_MASKED_KEYS = 64  # smaller blocks follow the edge of a mask more closely
_GPU_KEYS = 64
_GPU_KEY_BYTES = 8 << 10  # of a block's keys, or of its values
_KEYS_AHEAD = 32

# For each product in the scores: its left operand, and the axis of its depth.
Queries = dict[ir.Operation, tuple[ir.Value, str]]


def _depth(operands: Operands) -> int:
    return expr.evaluate(operands.space.extents[operands.depth[0]], {})


def _sum_type(operands: Operands) -> DType:
    return operands.left.definition.type.dtype


class Attention:
    """`rows` and `columns` are how many to plan for."""

    def __init__(self, builder: GridBuilder, point: Point, rows: int, columns: int) -> None:
        self.builder = builder
        self.point = point
        self.rows = rows
        self.columns = columns
        self.target = builder.context.target
        self.is_on_cpu = self.target.processor == "cpu"
        self.dtype = point.definition.type.dtype
        self.lanes = self.target.vector_bits // self.dtype.bits
        subgraph = builder.epilogue.space.subgraph
        self.mixing = Operands.of(point.definition, subgraph, factored=False)
        products = self.mixing.space.products
        self.scoring = {x: Operands.of(x.definition, subgraph, factored=False) for x in products}
        self.keys = self.mixing.space.extents[self.mixing.depth[0]]
        self.has_softmax = "given_shares" not in point.definition.attrs
        find = masks.in_scores if self.has_softmax else masks.in_shares
        self.conditions = find(self.mixing.space, self.mixing.left)
        self.keys_in_block = self.count_keys_in_block()
        self.chunks = builder.count_blocks(self.keys, CHUNK)
        self.score_tile = self.choose_tile(self.keys_in_block, divides=True)
        self.mix_tile = self.choose_tile(columns)

    # Choices

    def score_type(self, operands: Operands) -> DType:
        """In which queries are multiplied by keys."""
        found = gpu_tiles.operand_type(operands.left, operands.right)
        return found if found in (BF16, F16) and not self.is_on_cpu else _sum_type(operands)

    @property
    def mix_type(self) -> DType:
        """In which shares are multiplied by values."""
        found = gpu_tiles.before_widening(self.mixing.right).definition.type.dtype
        may_round = "rounds_shares" in self.point.definition.attrs and not self.is_on_cpu
        return found if may_round and found in (BF16, F16) else self.dtype

    @property
    def key_bytes(self) -> int:
        """Of one key or one value, whichever is larger, as a GPU holds it."""
        keys = (_depth(x) * self.score_type(x).bytes for x in self.scoring.values())
        return power_of_two(max([*keys, self.columns * self.mix_type.bytes]))

    def count_keys_in_block(self) -> int:
        """It fixes the order of the sums, so the rows have no say in it."""
        if self.is_on_cpu:
            count = _MASKED_KEYS if self.conditions else _CPU_KEYS
        else:
            count = min(_GPU_KEY_BYTES // self.key_bytes, _GPU_KEYS)
        if isinstance(self.keys, int):
            count = min(count, power_of_two(self.keys))
        return max(count, self.lanes if self.is_on_cpu else GPU_SIDE)

    def choose_tile(self, columns: int, *, divides: bool = False) -> Tile:
        if not self.is_on_cpu:
            return Tile(1, 1)
        return tiles.outer_product(self.target, self.rows, columns, self.lanes, 0, divides=divides)

    def how_to_multiply(self, operands: Operands, tile: Tile, columns: str) -> dict[str, Any]:
        """The attributes of a dot that are for a CPU."""
        if not self.is_on_cpu:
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

    def prefetch(self, lowering: BlockLowering, operands: Operands, key_axis: str) -> None:
        """With few queries, a cache is read once, from memory, and not in its own order."""
        load = operands.weight
        step = load and expr.stride_of(load.offset, key_axis)
        is_streamed = self.is_on_cpu and self.rows <= self.score_tile.rows
        if load and is_streamed and isinstance(step, int) and step > 1:
            op = ops.producer(lowering.of(load), "kernel.load")
            if op is not None:
                AddressedOp(op).prefetch = _KEYS_AHEAD * step * load.definition.type.dtype.bytes

    # One block of keys

    def lowering(self, operands: Operands, column: Size | None, step: Size) -> BlockLowering:
        """At this program's rows, and at its own columns unless others are given."""
        index = self.builder.index_of(self.point, self.builder.places)
        places = dict(zip((BATCH, ROW, COLUMN), index, strict=True))
        places[operands.depth[0]] = step
        if column is not None:
            places[COLUMN] = column
        return BlockLowering(self.builder, operands.space, places)

    def hold_queries(self, held: Queries) -> Queries:
        """Adds those that are not held yet."""
        held = dict(held)
        for product, operands in self.scoring.items():
            if product.definition.op in held:
                continue
            depth = _depth(operands)
            axis = self.builder.fresh("d")
            size = depth if self.is_on_cpu else max(power_of_two(depth), GPU_SIDE)
            step = self.builder.add_block_axis(Axis(axis, depth, size))
            lowering = self.lowering(operands, 0, step)
            queries = _operand(lowering, operands.left, self.score_type(operands))
            held[product.definition.op] = grids.stage(queries, [ROWS, axis]), axis
        return held

    def open_block(self, number: Size) -> tuple[str, Size]:
        """Skips a block that is hidden. Gives its axis, and the position among all the keys."""
        keys = self.builder.fresh("j")
        key = self.builder.block_of(keys, self.keys, self.keys_in_block, number)
        lowering = self.lowering(self.mixing, None, key)
        for condition in self.conditions:
            masks.skip_unless_any(condition.is_visible(lowering), [ROWS, keys])
        return keys, key

    def score(
        self, queries: Queries, keys: str, key: Size, products: dict[ir.Operation, ir.Value]
    ) -> BlockLowering:
        """Adds the block's products to `products`, and gives a lowering that knows them."""
        lowering = self.lowering(self.mixing, None, key)
        for product, operands in self.scoring.items():
            op = product.definition.op
            if op not in products:
                left, depth = queries[op]
                of_keys = self.lowering(operands, key, expr.symbol(depth))
                right = _operand(of_keys, operands.right, self.score_type(operands))
                self.prefetch(of_keys, operands, COLUMN)
                zero = scalars.constant(0, _sum_type(operands))
                how = self.how_to_multiply(operands, self.score_tile, keys)
                with op.location:
                    products[op] = grids.dot(
                        left, right, zero, None, rows=ROWS, columns=keys, depth=[depth], **how
                    )
            lowering.values[product] = products[op]
        return lowering

    def add_block(self, queries: Queries, number: Size, state: State) -> State:
        keys, key = self.open_block(number)
        lowering = self.score(queries, keys, key, {})
        mix = functools.partial(self.mix, lowering, keys)
        return softmax.advance(state, lowering.of(self.mixing.left), keys, mix)

    def mix(
        self, lowering: BlockLowering, keys: str, shares: ir.Value, earlier: ir.Value
    ) -> ir.Value:
        shares = scalars.cast(shares, self.dtype, self.mix_type)
        values = _operand(lowering, self.mixing.right, self.mix_type)
        self.prefetch(lowering, self.mixing, self.mixing.depth[0])
        how = self.how_to_multiply(self.mixing, self.mix_tile, COLUMNS)
        return grids.dot(
            shares, values, earlier, None, rows=ROWS, columns=COLUMNS, depth=[keys], **how
        )

    # Chunks

    def over_chunk(self, queries: Queries, chunk: Size) -> State:
        builder = self.builder
        most = CHUNK // self.keys_in_block
        left = builder.count_blocks(self.keys, self.keys_in_block) - most * chunk

        def add_block(number: Size, state: State) -> State:
            return self.add_block(queries, most * chunk + number, state)

        return softmax.fold(builder, self.dtype, builder.ranges.minimum(left, most), add_block)

    def over_all_chunks(self) -> State:
        queries = self.hold_queries({})
        if self.chunks == 1:
            return self.over_chunk(queries, 0)

        def add_chunk(chunk: Size, state: State) -> State:
            new = self.over_chunk(queries, chunk)
            if self.conditions:
                masks.skip_unless_any(scalars.apply("ne", new.total, 0), [ROWS])
            return softmax.merge(state, new)

        return softmax.fold(self.builder, self.dtype, self.chunks, add_chunk)

    def result(self, point: Point, state: State) -> ir.Value:
        """Of its own point, or of a statistic of the same scores."""
        if point.is_statistic:
            return softmax.statistic(state, point.definition.attrs["statistic"])
        total = state.total
        one = scalars.constant(1, self.dtype)
        if point.definition.attrs["masked"] == "zero":
            total = scalars.select(scalars.apply("eq", total, 0), one, total)
        elif not self.builder.ranges.nonnegative(self.keys - 1):  # a sum over no keys is 0
            has_keys = scalars.addressed("kernel.when", BOOL, [], {}, when=[self.keys - 1])
            total = scalars.select(has_keys, total, one)
        return scalars.apply("div", state.mixed, total)


def mix_given_shares(found: Sequence[Attention]) -> list[ir.Value]:
    """The results of some that have no softmax, from one loop that computes each product once."""
    first = found[0]
    builder = first.builder
    queries: Queries = {}
    for attention in found:
        queries = attention.hold_queries(queries)
    count = builder.count_blocks(first.keys, first.keys_in_block)
    axis = builder.fresh("k")
    builder.ranges.add_index(axis, count)

    def add_block(*totals: ir.Value) -> list[ir.Value]:
        keys, key = first.open_block(0 if count == 1 else expr.symbol(axis))
        products: dict[ir.Operation, ir.Value] = {}
        results = []
        for attention, total in zip(found, totals, strict=True):
            lowering = attention.score(queries, keys, key, products)
            shares = grids.stage(lowering.of(attention.mixing.left), [ROWS, keys])
            results.append(attention.mix(lowering, keys, shares, total))
        return results

    zeros = [(scalars.constant(0, attention.dtype), (ROWS, COLUMNS)) for attention in found]
    return builder.loop(axis, count, zeros, add_block)


def _operand(lowering: BlockLowering, point: Point, dtype: DType) -> ir.Value:
    is_narrow = dtype is not point.definition.type.dtype
    return lowering.converted(gpu_tiles.before_widening(point) if is_narrow else point, dtype)
