"""Hands a space that has products to the schedule of its kind, which makes it a `kernel.grid`."""

from collections.abc import Callable

from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError
from fxmlir.passes.schedule import attention
from fxmlir.passes.schedule.example_sizes import ExampleSizes
from fxmlir.passes.schedule.grids import GridBuilder
from fxmlir.passes.schedule.matmul import cpu, gpu, grouped
from fxmlir.passes.schedule.points import LoweringContext
from fxmlir.passes.space import Space
from fxmlir.passes.space.epilogues import Epilogue

# By the op that makes the kind, and the target's processor.
_SCHEDULES: dict[tuple[str, str], Callable[[GridBuilder, ExampleSizes], None]] = {
    ("fx.contract", "cpu"): cpu.build,
    ("fx.contract", "gpu"): gpu.build,
    ("fx.grouped_contract", "cpu"): cpu.build,
    ("fx.grouped_contract", "gpu"): gpu.build,
    ("fx.attend", "cpu"): attention.build,
    ("fx.attend", "gpu"): attention.build,
}


def lower(space: Space, context: LoweringContext, sizes: ExampleSizes) -> ir.Operation:
    """The checks in its prologues must have been made."""
    name, *others = dict.fromkeys(point.definition.name for point in space.products)
    if others:
        where = ops.source_line(space.products[0].definition.op.location)
        raise CompileError(f"'{name}' and '{others[0]}' cannot share an epilogue", where=where)
    builder = GridBuilder(Epilogue.of(space), context)
    if name == "fx.grouped_contract":
        if not builder.epilogue.follows_groups():
            where = ops.source_line(space.products[0].definition.op.location)
            raise CompileError(f"'{name}' must be stored with all its rows in order", where=where)
        builder.choose_group = grouped.choose_group
    with builder.building() as op:
        _SCHEDULES[name, context.target.processor](builder, sizes)
    return op
