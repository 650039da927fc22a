"""The `attention` kind: a block of queries passes over the keys, with an online softmax.

The keys come in *chunks* of 512, and those in blocks. Each chunk is summed up from nothing, and the
chunks' states are merged in order:

    many queries                                  few queries, as in decoding
    state = empty                                 phase 0, a program for each chunk c:
    for each chunk:                                 partial[c] = over_chunk(c)
      state = merge(state, over_chunk(chunk))     phase 1:
    epilogue(state.mixed / state.total)             merge those in order, and then the epilogue

Both do the same arithmetic, so a row's bits depend on neither the other rows nor the threads.
`keys` has the loop over a chunk, `softmax` its arithmetic, and `masks` the blocks that it skips.

A backward pass has its shares from the saved log-sum-exp, so its loop is a plain sum over blocks.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import program
from fxmlir.passes.schedule import partials, scalars
from fxmlir.passes.schedule.attention import softmax
from fxmlir.passes.schedule.attention.keys import CHUNK, GPU_SIDE, Attention, mix_given_shares
from fxmlir.passes.schedule.attention.softmax import State
from fxmlir.passes.schedule.example_sizes import ExampleSizes
from fxmlir.passes.schedule.grids import COLUMNS, ROWS, GridBuilder
from fxmlir.passes.schedule.matmul import cpu, tiles
from fxmlir.passes.schedule.matmul.gpu_tiles import power_of_two
from fxmlir.passes.schedule.matmul.tiles import Tile
from fxmlir.passes.space import Point, Space

_MOST_COLUMNS = 256
_FEW_ROWS = 16
_SPARSE_ROWS = 96  # under flex_attention's masks, a block reads each key that any of its rows sees
_GPU_ROWS = 64
_GPU_QUERY_BYTES = 8 << 10  # of a block's queries
_TURNS = 4  # with so many programs for each thread, it hardly matters that some have one more


def _owners(space: Space) -> dict[Point, Point]:
    """For each product, the one whose loop computes it. A statistic can use that of a result."""
    found: dict[Point, Point] = {}
    for point in sorted(space.products, key=lambda x: x.is_statistic):
        operands = point.definition.operands
        alike = (
            x for x in found if (x.definition.operands, x.index[:2]) == (operands, point.index[:2])
        )
        found[point] = next(alike, point) if point.is_statistic else point
    return found


def _cpu_block(builder: GridBuilder, found: Sequence[Attention], batch: int) -> Tile:
    """All the columns are in one block, since each block computes the scores."""
    rows = math.lcm(*(tile.rows for x in found for tile in (x.score_tile, x.mix_tile)))
    step = math.lcm(*(x.mix_tile.columns for x in found))
    columns = found[0].columns
    keys = max(program.typical(x.keys, {}) for x in found)
    width = sum(x.dtype.bytes for x in found)
    work = tiles.Work(
        batch,
        found[0].rows,
        columns,
        depth=max(keys, 1),
        block_depth=max(x.keys_in_block for x in found),
        operand_bytes=4 * width,  # scores come in several forms
        sum_bytes=width,
        copies_left=False,
        copies_right=True,
    )
    block = tiles.block(builder.context.target, Tile(rows, columns + -columns % step), work)
    if any(x.conditions and "recomputes" in x.point.definition.attrs for x in found):
        return Tile(min(block.rows, _SPARSE_ROWS + -_SPARSE_ROWS % rows), block.columns)
    return block


def _gpu_block(found: Sequence[Attention]) -> Tile:
    fitting = _GPU_QUERY_BYTES // sum(x.key_bytes for x in found)
    rows = min(power_of_two(found[0].rows), power_of_two(fitting), _GPU_ROWS)
    return Tile(max(rows, GPU_SIDE), max(power_of_two(found[0].columns), GPU_SIDE))


def _tile(attention: Attention, block: Tile) -> None:
    builder = attention.builder
    target = attention.target
    builder.tile({ROWS: block.rows, COLUMNS: block.columns})
    if target.processor == "cpu":
        builder.attributes["lanes"] = 2 * target.vector_bits // 32
    else:  # with no tensor core, a thread holds its operands in registers too
        builder.attributes["warps"] = 4 if attention.mix_type.bits == 16 else 8


def _gains_by_splitting(attention: Attention, batch: int, sizes: ExampleSizes) -> bool:
    """Whether one program for each KV head would leave much of the machine idle."""
    target = attention.target
    if attention.is_on_cpu:
        is_even = batch % target.threads == 0 or batch >= _TURNS * target.threads
    else:
        is_even = batch >= _TURNS * target.workers
    return attention.rows <= _FEW_ROWS and not is_even and sizes.is_long(attention.keys, 2 * CHUNK)


def _partial_offsets(builder: GridBuilder, chunk: Size) -> list[Size]:
    """Where this program's part of each field of a chunk's state lies."""
    epilogue = builder.epilogue
    found = []
    for axes in softmax.AXES:
        offset = chunk
        for axis in (
            *epilogue.batch,
            *epilogue.rows,
            *(epilogue.columns if COLUMNS in axes else ()),
        ):
            offset = offset * epilogue.space.extents[axis] + expr.symbol(axis)
        found.append(builder.ranges.substitute(offset, builder.places))
    return found


def _split_keys(attention: Attention, block: Tile) -> State:
    """Sums up each chunk in an earlier grid, and merges their states in this one."""
    builder = attention.builder
    epilogue = builder.epilogue
    dtype = attention.dtype
    rows = attention.chunks * epilogue.space.volume((*epilogue.batch, *epilogue.rows))
    lengths = rows, rows, rows * epilogue.space.volume(epilogue.columns)
    buffers = [partials.scratch(length, dtype) for length in lengths]
    with partials.earlier_grid(builder) as first:
        chunk = first.add_grid_axis(attention.chunks)
        own = Attention(first, attention.point, attention.rows, attention.columns)
        _tile(own, block)
        state = own.over_chunk(own.hold_queries({}), chunk)
        for buffer, field, at in zip(buffers, state, _partial_offsets(first, chunk), strict=True):
            scalars.store(buffer, field, at)

    def add_chunk(chunk: Size, state: State) -> State:
        places = zip(buffers, _partial_offsets(builder, chunk), strict=True)
        fields = (scalars.addressed("kernel.load", dtype, [x], {}, at) for x, at in places)
        return softmax.merge(state, State(*fields))

    return softmax.fold(builder, dtype, attention.chunks, add_chunk)


def _loop_of(attention: Attention) -> Hashable:
    """Those with no softmax can share a loop if this is equal, as the gradients of K and V do."""
    conditions = ((x.point.definition.op, x.point.index, x.hiding) for x in attention.conditions)
    places = {product.index for product in attention.scoring}
    loop = attention.point.index[:2], attention.keys, attention.keys_in_block
    return (*loop, *places, *conditions) if len(places) == 1 else attention


def build(builder: GridBuilder, sizes: ExampleSizes) -> None:
    epilogue = builder.epilogue
    space = epilogue.space
    rows = cpu.count_rows(space.volume(epilogue.rows), sizes)
    batch = cpu.count_matrices(epilogue, rows, sizes)
    columns = min(max(program.typical(space.volume(epilogue.columns), {}), 1), _MOST_COLUMNS)
    owners = _owners(space)
    loops = {x: Attention(builder, x, rows, columns) for x in dict.fromkeys(owners.values())}
    found = list(loops.values())
    block = _cpu_block(builder, found, batch) if found[0].is_on_cpu else _gpu_block(found)
    _tile(found[0], block)
    states = {}
    sums: dict[Hashable, list[Attention]] = {}
    for point, attention in loops.items():
        if not attention.has_softmax:
            sums.setdefault(_loop_of(attention), []).append(attention)
            continue
        with point.definition.op.location:
            splits = _gains_by_splitting(attention, batch, sizes)
            states[point] = _split_keys(attention, block) if splits else attention.over_all_chunks()
    results: dict[Point, ir.Value] = {}
    for alike in sums.values():
        with alike[0].point.definition.op.location:
            results.update(zip((x.point for x in alike), mix_given_shares(alike), strict=True))
    for point, owner in owners.items():
        if owner in states:
            with point.definition.op.location:
                results[point] = loops[owner].result(point, states[owner])
    builder.store(results)
