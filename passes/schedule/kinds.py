"""Hands a space that has products to the schedule of its kind, which makes it a `kernel.grid`."""

from collections.abc import Callable

from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.kernel import blocks
from fxmlir.dialects.kernel.blocks import BlockAxes, Grid
from fxmlir.passes.schedule import attention
from fxmlir.passes.schedule.example_sizes import ExampleSizes
from fxmlir.passes.schedule.grids import GridBuilder
from fxmlir.passes.schedule.matmul import cpu, gpu
from fxmlir.passes.schedule.points import LoweringContext
from fxmlir.passes.space import Space
from fxmlir.passes.space.epilogues import Epilogue

# By the op that makes the kind, and the target's processor.
_SCHEDULES: dict[tuple[str, str], Callable[[GridBuilder, ExampleSizes], None]] = {
    ("fx.contract", "cpu"): cpu.build,
    ("fx.contract", "gpu"): gpu.build,
    ("fx.attend", "cpu"): attention.build,
    ("fx.attend", "gpu"): attention.build,
}
_FEWEST_LANES = 4


def lower(space: Space, context: LoweringContext, lengths: ExampleSizes) -> ir.Operation:
    """The checks in its prologues must have been made."""
    name, *others = dict.fromkeys(point.definition.name for point in space.products)
    if others:
        where = ops.source_line(space.products[0].definition.op.location)
        raise CompileError(f"'{name}' and '{others[0]}' cannot share an epilogue", where=where)
    builder = GridBuilder(Epilogue.of(space), context)
    with builder.building() as op:
        _SCHEDULES[name, context.target.processor](builder, lengths)
    if context.target.processor == "cpu":
        _narrow_vectors(Grid(op))
    return op


def _are_runs(accesses: list[ir.Operation], axis: str, lanes: int, ranges: Ranges) -> bool:
    """Whether no vector of them would cross a place where the stride changes."""
    ranges = ranges.with_indices({"<lane>": lanes})
    place = {axis: lanes * expr.symbol("<vector>") + expr.symbol("<lane>")}
    offsets = (ranges.substitute(blocks.expressions(op)[0], place) for op in accesses)
    return all(expr.stride_of(offset, "<lane>") is not None for offset in offsets)


def _narrow_vectors(grid: Grid) -> None:
    """A store into heads of 40 elements, say, takes 8 lanes at a time and not 16."""
    varies = BlockAxes(grid)
    ranges = grid.ranges
    for op in (op for op in grid.body if op.name in (blocks.STAGE, "kernel.store")):
        axes = blocks.Sweep(op).axes if op.name == blocks.STAGE else varies.read_by(op)
        sources = map(ops.producer, blocks.cone(blocks.scalar_operands(op)))
        accesses = [x for x in (op, *sources) if x and x.name in ("kernel.load", "kernel.store")]
        lanes = grid.lanes
        while axes and lanes >= _FEWEST_LANES and not _are_runs(accesses, axes[-1], lanes, ranges):
            lanes //= 2
        if _FEWEST_LANES <= lanes < grid.lanes:
            blocks.Sweep(op).own_lanes = lanes
