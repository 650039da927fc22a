"""Emits one iteration space as a `kernel.nest`."""

from collections.abc import Sequence

from fxmlir.dialects import kernel
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.passes.schedule.loop import order_scatters
from fxmlir.passes.schedule.loop.order_scatters import OWNER
from fxmlir.passes.schedule.points import LoweringContext, PointLowering
from fxmlir.passes.space import Space


def axis_names(space: Space, parallel: Sequence[str]) -> dict[str, str]:
    names = {axis: f"i{n}" for n, axis in enumerate(parallel)}
    return names | {axis: f"r{n}" for n, axis in enumerate(space.inner)}


def lower(
    space: Space, style: str, parallel: Sequence[str], context: LoweringContext
) -> ir.Operation:
    """`parallel` has the space's parallel axes, in the order that the nest is to have them."""
    names, owners = axis_names(space, parallel), order_scatters.owners(space, context.target)
    extents: dict[str, Size] = {OWNER: owners} if owners > 1 else {}
    extents |= {name: space.extents[axis] for axis, name in names.items()}
    nest = kernel.create_nest(extents, len(extents) - len(space.inner), style, phase=0)
    lowering = PointLowering(space, names, context)
    with ir.InsertionPoint(ops.body(nest)):
        for point in space.unique_points():
            with point.definition.op.location:
                lowering.values[point] = lowering.value(point)
        for store in space.stores:
            if store.output.is_stored:
                lowering.store(store, owners)
    return nest
