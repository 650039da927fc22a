"""Chooses a CPU's tile of registers, and the block that one thread takes at a time.

Neither changes the order of any sum. Both come from counting cycles on a core that starts two
multiplies and two loads in each, and whose multiplies take four.
"""

from __future__ import annotations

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
_MOST_ROWS = 12  # each may need a pointer
_VECTORS = (1, 2, 3, 4, 6, 8)
_STREAMS = 4  # rows of a weight that are read along their depth together
# What a block pays to bring in a row of its left operand, as so many more columns, and to bring in
# a column of weights, as so many more rows.
_ROW_COST = 4
_COLUMN_COST = 8
_MOST_BLOCK_ROWS = 256
_MOST_BLOCK_COLUMNS = 512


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
    shapes = (s for s in shapes if not divides or count % s[1] == 0)
    tile_rows, vectors = min(shapes, key=cycles)
    return Tile(tile_rows, vectors * lanes)


def inner_product(target: Target, rows: int, columns: int, unpacking: int) -> Tile:
    """For lanes along the depth."""

    def cycles(shape: tuple[int, int]) -> float:
        tiles = -(-rows // shape[0]) * -(-columns // shape[1])
        return tiles * _step_cycles(*shape, unpacking)

    shapes = (s for s in _fitting(target, rows, min(unpacking, 2)) if s[1] <= _STREAMS)
    return Tile(*min(shapes, key=cycles))


def block(
    target: Target, tile: Tile, shape: tuple[int, int, int], row_bytes: int, cell_bytes: int
) -> Tile:
    """The block with which the busiest thread is done soonest.

    `shape` is the batch, the rows and the columns. The left operand's `row_bytes` for each row, and
    the sums' `cell_bytes` for each element, must fit in half of a core's own cache.
    """
    batch, rows, columns = shape

    def sizes(extent: int, step: int, most: int) -> list[int]:
        counts = range(-(-extent // most), -(-extent // step) + 1)
        even = (_rounded_up(-(-extent // count), step) for count in counts[:64])
        return list(dict.fromkeys([*even, step]))

    def time(size: tuple[int, int]) -> float:
        row_blocks = -(-rows // size[0])
        column_blocks = -(-columns // size[1])
        items = batch * row_blocks * column_blocks
        each = (size[0] + _COLUMN_COST) * (size[1] + _ROW_COST)
        filled = (rows * columns / (row_blocks * size[0] * column_blocks * size[1]) + 1) / 2
        return -(-items // target.threads) * each * (filled if items > target.threads else 1)

    candidates = itertools.product(
        sizes(rows, tile.rows, _MOST_BLOCK_ROWS), sizes(columns, tile.columns, _MOST_BLOCK_COLUMNS)
    )
    room = target.cache_bytes // 2
    fitting = (s for s in candidates if s[0] * (row_bytes + s[1] * cell_bytes) <= room)
    return Tile(*min(fitting, key=time, default=(tile.rows, tile.columns)))
