"""Chooses the vectors with which a CPU stages, reduces or stores a block.

They are as wide as they can be while each access stays a run of memory. A store into heads of 40
elements takes 8 lanes and not 16. A last axis of 2, for the halves of a word, is merged with the
one before it.
"""

from collections.abc import Mapping, Sequence

from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.kernel import blocks
from fxmlir.dialects.kernel.blocks import Axis, BlockAxes, Grid, Sweep

_FEWEST_LANES = 4
_LANE = expr.symbol("<lane>")
_VECTOR = expr.symbol("<vector>")


def _are_runs(offsets: Sequence[Size], places: Mapping[str, Size], ranges: Ranges) -> bool:
    """Whether no vector would cross a place where the stride changes."""
    resolved = (ranges.substitute(offset, places) for offset in offsets)
    return all(expr.stride_of(offset, str(_LANE)) is not None for offset in resolved)


def _can_merge(axes: Sequence[Axis], offsets: Sequence[Size], lanes: int, ranges: Ranges) -> bool:
    if len(axes) < 3:  # the first is the rows, which are padded apart
        return False
    high, low = axes[-2:]
    if not (low.extent == low.size < lanes and low.size.bit_count() == 1):
        return False
    ranges = ranges.with_indices({str(_LANE): lanes})
    index = ranges.divmod(lanes * _VECTOR + _LANE, low.size)
    return _are_runs(offsets, dict(zip((high.name, low.name), index, strict=True)), ranges)


def _choose(op: ir.Operation, axes: Sequence[Axis], grid: Grid, ranges: Ranges) -> None:
    sources = [x for x in map(ops.producer, blocks.cone(blocks.scalar_operands(op))) if x]
    accesses = (x for x in (op, *sources) if x.name in ("kernel.load", "kernel.store"))
    offsets = [blocks.expressions(access)[0] for access in accesses]
    if op.name == blocks.REDUCE:  # of a staged block, it steps as the stage did
        Sweep(op).merged = any(x.name == blocks.STAGE and Sweep(x).merged for x in sources)
        return
    if op.name == blocks.STAGE and _can_merge(axes, offsets, grid.lanes, ranges):
        Sweep(op).merged = True
        return
    lanes = grid.lanes
    while lanes >= _FEWEST_LANES:
        narrowed = ranges.with_indices({str(_LANE): lanes})
        if _are_runs(offsets, {axes[-1].name: lanes * _VECTOR + _LANE}, narrowed):
            Sweep(op).own_lanes = lanes if lanes < grid.lanes else None
            return
        lanes //= 2


def choose_lanes(grid: Grid) -> None:
    varies = BlockAxes(grid)
    ranges = grid.ranges
    known = grid.block_axes
    for op in grid.body:
        if op.name in (blocks.STAGE, blocks.REDUCE, "kernel.store"):
            names = varies.read_by(op) if op.name == "kernel.store" else Sweep(op).axes
            if names:
                _choose(op, [known[name] for name in names], grid, ranges)
