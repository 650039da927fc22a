"""Chooses a CPU's tile of registers, and the block that one thread takes at a time.

Neither changes the order of any sum. Both come from counting cycles on a core that starts two
multiplies and two loads in each, and whose multiplies take four.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from fxmlir.dialects.core.target import Target
from fxmlir.dialects.fx.products import PANEL

_LATENCY = 4
_LOOP_OVERHEAD = 0.25  # cycles, in each step of a tile
_WEIGHT_CYCLES = (
    0.25  # for each vector of weights, which a wide tile pushes out of the nearest cache
)
_MOST_ROWS = 8  # each may need a pointer
_VECTORS = (1, 2, 3, 4, 6, 8)
_MOST_UNPACKED = 6  # vectors: more leave no registers for the fields of a word, or for scaled sums
_STREAMS = 4  # rows of a weight that are read along their depth together
WAITS_FOR_MEMORY = 8  # tiles of rows; with more, the multiplies take the time
# What a block pays besides its multiplies, as so many more of them: for each element of its left
# operand, of its weights and of its sums, and once.
_ROW, _COPIED_ROW = 2, 4
_CACHED_COLUMN, _COLUMN, _COPIED_COLUMN = 0.3, 4, 3
_NEAR_SUM, _FAR_SUM = 1, 5
_BLOCK = 3000
_STREAM_START = 100_000  # until the prefetches for a new run of weights are far enough ahead
_NEAREST_CACHE = 32 << 10  # bytes
_CUTS_TRIED = 32
_MOST_BLOCK_ROWS = 256
_MOST_BLOCK_COLUMNS = 512
_MOST_STREAMED_COLUMNS = 2048


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int


def _rounded_up(count: int, step: int) -> int:
    return count + -count % step


def _step_cycles(rows: int, vectors: int, unpacking: int) -> float:
    """`unpacking` is the other vector instructions that each vector of weights takes."""
    multiplies = rows * vectors
    limits = multiplies / 2, (rows + vectors) / 2, (multiplies + unpacking * vectors) / 3, _LATENCY
    return max(limits) + _LOOP_OVERHEAD


def _fitting(target: Target, rows: int, spare: int) -> Iterator[tuple[int, int]]:
    """Rows and vectors whose sums fit in the registers, with the operands that wait there."""
    for tile_rows, vectors in itertools.product(range(1, min(rows, _MOST_ROWS) + 1), _VECTORS):
        if tile_rows * vectors + min(tile_rows, vectors) + 1 + spare <= target.registers:
            yield tile_rows, vectors


def outer_product(
    target: Target, rows: int, columns: int, lanes: int, unpacking: int, *, divides: bool = False
) -> Tile:
    """For lanes along the columns.

    What is left after whole tiles goes a vector at a time. With `divides`, nothing may be left.
    """
    count = -(-columns // lanes)

    def cycles(shape: tuple[int, int]) -> float:
        tile_rows, vectors = shape
        whole, rest = divmod(count, vectors)
        one_pass = whole * _step_cycles(tile_rows, vectors, unpacking)
        one_pass += rest * _step_cycles(tile_rows, 1, unpacking)
        return -(-rows // tile_rows) * (one_pass + count * _WEIGHT_CYCLES)

    shapes = (s for s in _fitting(target, rows, min(unpacking, 2)) if s[1] <= count)
    shapes = (s for s in shapes if s[1] == count or s[1] * lanes % PANEL == 0 or s[1] == 1)
    shapes = (s for s in shapes if not unpacking or s[1] <= _MOST_UNPACKED)
    shapes = (s for s in shapes if not divides or count % s[1] == 0)
    tile_rows, vectors = min(shapes, key=cycles)
    return Tile(tile_rows, vectors * lanes)


def inner_product(target: Target, rows: int, columns: int, lanes: int, unpacking: int) -> Tile:
    """For lanes along the depth."""

    def cycles(shape: tuple[int, int]) -> float:
        tiles = -(-rows // shape[0]) * -(-columns // shape[1])
        return tiles * (_step_cycles(*shape, min(unpacking, 2)) + sum(shape) * _WEIGHT_CYCLES)

    def is_usable(shape: tuple[int, int]) -> bool:
        """Neighbouring columns are stored as one vector."""
        is_stored = shape[1].bit_count() == 1 or rows <= shape[0] * WAITS_FOR_MEMORY
        return is_stored and shape[1] <= min(_STREAMS, lanes)

    shapes = filter(is_usable, _fitting(target, rows, unpacking))
    return Tile(*min(shapes, key=cycles))


@dataclass(frozen=True)
class Work:
    """Some products of one shape, and what a block of them holds."""

    matrices: int
    rows: int
    columns: int
    depth: int
    block_depth: int
    operand_bytes: int  # of an element of the left operand or of a weight, over all the products
    sum_bytes: int  # likewise
    copies_left: bool
    copies_right: bool
    streams: bool = False  # whether the rows are one tile, so that each weight is used once

    @property
    def has_columns_outside(self) -> bool:
        """A thread takes a range of the grid, so it reads only its share of the larger operand."""
        return self.columns > self.rows


def _sizes(extent: int, step: int, most: int) -> list[int]:
    """Multiples of `step` that cut an extent evenly."""
    counts = range(-(-extent // most), -(-extent // step) + 1)
    even = (_rounded_up(-(-extent // count), step) for count in counts[:_CUTS_TRIED])
    return list(
        dict.fromkeys([*even, *(step * n for n in (8, 4, 2, 1) if step * n < extent), step])
    )


def _keeps_weights(target: Target, work: Work, block: Tile) -> bool:
    """Whether a block's weights are still in the cache when the next block of rows needs them."""
    between = block.columns if work.has_columns_outside else work.columns
    return work.depth * between * work.operand_bytes <= target.cache_bytes // 2


def _time(target: Target, work: Work, block: Tile) -> float:
    """Of the busiest thread, in multiplies for each step of the depth."""
    column_cost = _CACHED_COLUMN if _keeps_weights(target, work, block) else _COLUMN
    column_cost += _COPIED_COLUMN if work.copies_right else 0
    row_cost = _COPIED_ROW if work.copies_left else _ROW
    is_near = block.rows * block.columns * work.sum_bytes <= _NEAREST_CACHE // 2
    sum_cost = (_NEAR_SUM if is_near else _FAR_SUM) / work.block_depth
    row_blocks = -(-work.rows // block.rows)
    column_blocks = -(-work.columns // block.columns)
    items = work.matrices * row_blocks * column_blocks
    each = block.rows * block.columns * (1 + sum_cost) + _BLOCK / work.depth
    each += block.rows * row_cost + block.columns * column_cost
    each += _STREAM_START / work.depth if work.streams else 0
    filled = work.rows * work.columns / (row_blocks * block.rows * column_blocks * block.columns)
    turns = -(-items // target.threads)
    return each * max(turns * filled, (turns - 1) * filled + 1)


def block(target: Target, tile: Tile, work: Work) -> Tile:
    """The block, of whole tiles, with which the busiest thread is done soonest."""
    row_counts = _sizes(work.rows, tile.rows, _MOST_BLOCK_ROWS)
    most = _MOST_STREAMED_COLUMNS if work.streams else _MOST_BLOCK_COLUMNS
    column_counts = _sizes(work.columns, tile.columns, most)
    row_bytes = work.block_depth * work.operand_bytes
    fitting = (
        Tile(rows, columns)
        for rows, columns in itertools.product(row_counts, column_counts)
        if rows * (row_bytes + columns * work.sum_bytes) <= target.cache_bytes // 2
    )
    return min(fitting, key=functools.partial(_time, target, work), default=tile)
