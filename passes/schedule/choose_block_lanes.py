"""Chooses the vectors with which a CPU stages, reduces or stores a block.

They are as wide as they can be while each access stays a run of memory. A store into heads of 40
elements takes 8 lanes and not 16. Short last axes, such as those for the fields of a word, are
merged with the one before them. A block that lies the other way round in memory, as the left
operand of `grad.T @ x` does, is loaded along its rows and transposed in registers.
"""

from collections.abc import Mapping, Sequence

from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.kernel import blocks
from fxmlir.dialects.kernel.blocks import Axis, BlockAxes, Grid, Sweep
from fxmlir.dialects.kernel.vectors import TRANSPOSED
from fxmlir.passes.schedule import functions

_FEWEST_LANES = 4
_LANE = expr.symbol("<lane>")
_VECTOR = expr.symbol("<vector>")


def _are_runs(offsets: Sequence[Size], places: Mapping[str, Size], ranges: Ranges) -> bool:
    """Whether no vector would cross a place where the stride changes."""
    resolved = (ranges.substitute(offset, places) for offset in offsets)
    return all(expr.stride_of(offset, str(_LANE)) is not None for offset in resolved)


def _count_merged(axes: Sequence[Axis], lanes: int) -> int:
    """How many of the last axes it takes to fill a vector, or as many as can be merged."""
    count = 1
    while count < len(axes):
        low = axes[-count]
        lanes //= low.size
        if not (low.extent == low.size and low.size.bit_count() == 1 and lanes > 1):
            break
        count += 1
    return count


def _fits(axes: Sequence[Axis], offsets: Sequence[Size], lanes: int, ranges: Ranges) -> bool:
    """Whether vectors can run along these axes as one."""
    ranges = ranges.with_indices({str(_LANE): lanes})
    index = ranges.unravel(lanes * _VECTOR + _LANE, [axis.size for axis in axes])
    return _are_runs(offsets, {x.name: at for x, at in zip(axes, index, strict=True)}, ranges)


def _axes_of_array(value: ir.Value, varies: BlockAxes) -> tuple[str, ...]:
    stage = ops.producer(value, blocks.STAGE)
    return tuple(Sweep(stage).axes) if stage else varies[value]


def _lies_transposed(offsets: Sequence[Size], axes: Sequence[Axis]) -> bool:
    steps = [[expr.stride_of(at, axes[end].name) for end in (0, -1)] for at in offsets]
    are_runs = all(first in (0, 1) for first, _ in steps)
    are_far_apart = any(first == 1 and last not in (0, 1) for first, last in steps)
    return are_runs and are_far_apart and axes[0].size >= TRANSPOSED // 2


def _choose(
    op: ir.Operation, axes: Sequence[Axis], grid: Grid, ranges: Ranges, varies: BlockAxes
) -> None:
    sources = [x for x in map(ops.producer, blocks.cone(blocks.scalar_operands(op))) if x]
    accesses = (x for x in (op, *sources) if x.name in ("kernel.load", "kernel.store"))
    offsets = [blocks.expressions(access)[0] for access in accesses]
    # A stage's first axis is the rows, which are padded apart.
    mergeable = {blocks.STAGE: axes[1:], blocks.REDUCE: axes}.get(op.name, ())
    held = filter(blocks.is_held, blocks.cone(blocks.scalar_operands(op)))
    arrays = [_axes_of_array(value, varies) for value in held]
    if op.name == blocks.STAGE and not arrays and _lies_transposed(offsets, axes):
        count = _count_merged(mergeable, TRANSPOSED)
        if blocks.can_transpose(axes, count, grid):
            Sweep(op).merged = count
            Sweep(op).transposes = True
            return
    widths = [grid.lanes >> n for n in range(grid.lanes.bit_length())]
    widths = [lanes for lanes in widths if lanes >= _FEWEST_LANES]
    for lanes in widths:
        count = _count_merged(mergeable, lanes)
        names = tuple(axis.name for axis in axes[-count:])
        lie_alike = all(x[-count:] == names or set(x).isdisjoint(names) for x in arrays)
        if count > 1 and lie_alike and _fits(axes[-count:], offsets, lanes, ranges):
            Sweep(op).merged = count
            Sweep(op).own_lanes = lanes if lanes < grid.lanes else None
            return
    if op.name != blocks.REDUCE:  # whose lanes set the order of a sum
        lanes = next((n for n in widths if _fits(axes[-1:], offsets, n, ranges)), grid.lanes)
        Sweep(op).own_lanes = lanes if lanes < grid.lanes else None


def _choose_all(grid: Grid) -> None:
    varies = BlockAxes(grid)
    ranges = grid.ranges
    known = grid.block_axes
    for op in grid.body:
        if op.name in (blocks.STAGE, blocks.REDUCE, "kernel.store"):
            names = varies.read_by(op) if op.name == "kernel.store" else Sweep(op).axes
            if names:
                _choose(op, [known[name] for name in names], grid, ranges, varies)


def run(module: ir.Operation) -> None:
    for function in functions.in_kernel_form(module, "cpu"):
        for grid in blocks.grids(function.op):
            _choose_all(grid)
