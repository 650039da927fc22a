"""Unrolls the loop outside a CPU's lanes into the body, where that has too little to do at once.

    for i, j:                       for i in steps of 8, j:
      y[i, j] = x[j, i]               y[i, j] = x[j, i];  ...  y[i + 7, j] = x[j, i + 7]

In a tile, each lane's eight elements are then one load, and are transposed in registers. In a sum
of a few columns, each addition no longer waits for the one before. No bit of a result changes.
"""

from fxmlir.dialects import kernel
from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import traits
from fxmlir.dialects.kernel.analysis import Nest
from fxmlir.dialects.kernel.vectors import TRANSPOSED
from fxmlir.passes.schedule.loop.reshape_nests import Copier, rebuilt

_MOST_OPS = 24  # in a body; a longer one has work enough of its own
_FEW_COLUMNS, _SUMS_AT_ONCE = 4, 4


def _copies(nest: Nest) -> int:
    """How many steps of its last outer axis to take at once."""
    if nest.across is None or len(nest.parallel) < 2 or len(nest.body) > _MOST_OPS:
        return 1
    is_direct = not any(kernel.conditions(op) or kernel.index_operands(op) for op in nest.body)
    can_repeat = all(
        traits.of(task.name).safe_to_repeat and not nest.is_in_place(task) for task in nest.writes
    )
    if not (is_direct and can_repeat) or nest.table or nest.scans:
        return 1
    axis = nest.parallel[-2]
    if nest.style == "tiled":
        loads = (op for op in nest.named("kernel.load") if nest.across in nest.axes[op])
        is_transposed = any(expr.stride_of(kernel.offset(op), axis) == 1 for op in loads)
        return TRANSPOSED if is_transposed else 1
    is_narrow = nest.sizes.nonnegative(_FEW_COLUMNS - nest.extents[nest.across])
    are_alike = axis not in expr.symbols_of(nest.extents.values())
    has_enough = not nest.sizes.nonnegative(_SUMS_AT_ONCE - 1 - nest.extents[axis])
    return _SUMS_AT_ONCE if nest.reductions and is_narrow and are_alike and has_enough else 1


def jam(nest: Nest) -> list[Nest]:
    """Returns the nests that take this one's place.

    The last step overlaps the one before it. If there might be none, what is left gets a nest.
    """
    if (count := _copies(nest)) == 1:
        return [nest]
    extent = nest.extents[axis := nest.parallel[-2]]
    first, steps, made = count * expr.symbol(axis), expr.floordiv(extent, count), []
    if (left := extent - steps * count) != 0 and nest.sizes.nonnegative(extent - count):
        steps, first = expr.ceildiv(extent, count), expr.minimum(first, extent - count)
    elif left != 0:
        start = {axis: steps * count + expr.symbol(axis)}
        made.append(rebuilt(nest, start, {**nest.extents, axis: expr.mod(extent, count)}))
    extents = {**nest.extents, axis: steps}
    made.append(kernel.create_nest(extents, len(nest.parallel), nest.style, nest.phase))
    with ir.InsertionPoint(ops.body(made[-1])):
        for step in range(count):
            copier = Copier(nest, {axis: first + step}, extents)
            for task in nest.writes:
                copier.value(task)
    nest.op.erase()
    return list(map(Nest, made))
