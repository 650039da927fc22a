"""Emits one iteration space as a `kernel.nest`, in the style and the order that suit its memory."""

from collections.abc import Sequence

from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.views import NestOp, Style
from fxmlir.passes.schedule.example_sizes import ExampleSizes
from fxmlir.passes.schedule.loop import choose_chunks, merge_axes, order_scatters, styles
from fxmlir.passes.schedule.loop.order_scatters import OWNER
from fxmlir.passes.schedule.points import LoweringContext, PointLowering
from fxmlir.passes.space import Space


def _axis_names(space: Space, parallel: Sequence[str]) -> dict[str, str]:
    names = {axis: f"i{n}" for n, axis in enumerate(parallel)}
    return names | {axis: f"r{n}" for n, axis in enumerate(space.inner)}


def _emit(
    space: Space, style: Style, names: dict[str, str], context: LoweringContext, phase: int
) -> NestOp:
    """`names` has the space's axes in the order that the nest is to have them."""
    owners = order_scatters.owners(space, context.target)
    extents: dict[str, Size] = {OWNER: owners} if owners > 1 else {}
    extents |= {name: space.extents[axis] for axis, name in names.items()}
    nest = NestOp.create(extents, len(extents) - len(space.inner), style, phase)
    lowering = PointLowering(space, names, context)
    with ir.InsertionPoint(ops.body(nest.op)):
        for point in space.unique_points():
            with point.definition.op.location:
                lowering.values[point] = lowering.value(point)
        for store in space.stores:
            if store.output.is_stored:
                lowering.store(store, owners)
    return nest


def _emit_as_groups(space: Space, context: LoweringContext, phase: int) -> bool:
    """Emits it in rows, if `split_reductions` will then make columns of the channels in each."""
    nest = _emit(space, Style.ROWS, _axis_names(space, space.parallel), context, phase)
    merged = NestAnalysis(merge_axes.merge(NestAnalysis(nest.op)).op)
    if choose_chunks.channel_of_groups(merged):
        return True
    merged.op.erase()
    return False


def lower(space: Space, context: LoweringContext, sizes: ExampleSizes, phase: int) -> None:
    short = styles.short_axes(space, context.target)
    may_be_groups = len(space.inner) > 1 and short == space.inner[-1:]
    if may_be_groups and _emit_as_groups(space, context, phase):
        return
    style, parallel = styles.choose(space, context.target, sizes, short)
    names = _axis_names(space, [*parallel, *(axis for axis in short if axis in space.parallel)])
    nest = _emit(space, style, names, context, phase)
    nest.unroll = tuple(names[axis] for axis in short)
