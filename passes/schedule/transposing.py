"""Writes out several rows of a tile in one body, so that a CPU can transpose them in registers.

    for i, j:                       for i in steps of 8, j:
      y[i, j] = x[j, i]               y[i, j] = x[j, i];  ...  y[i + 7, j] = x[j, i + 7]

Each lane's eight elements are then one load. The last step overlaps the one before it or, if there
might be none before it, the rows that are left get a nest of their own.
"""

from fxmlir.dialects import expr, kernel, ops, traits
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.kernel import Nest
from fxmlir.dialects.vectors import TRANSPOSED
from fxmlir.passes.schedule.reshaping import Copier, rebuilt

_MOST_OPS = 24  # in a body; a longer one waits for its arithmetic, and not for its loads


def _gains(nest: Nest, axis: str) -> bool:
    loads = (op for op in nest.named("kernel.load") if nest.across in nest.axes[op])
    is_direct = not any(kernel.conditions(op) or kernel.index_operands(op) for op in nest.body)
    can_repeat = all(
        traits.of(task.name).safe_to_repeat and not nest.is_in_place(task) for task in nest.writes
    )
    is_transposed = any(expr.stride_of(kernel.offset(op), axis) == 1 for op in loads)
    return is_transposed and is_direct and can_repeat and len(nest.body) <= _MOST_OPS


def in_blocks(nest: Nest) -> list[Nest]:
    """Returns the nests that take this one's place."""
    if nest.style != "tiled" or not _gains(nest, axis := nest.parallel[-2]):
        return [nest]
    extent, first, made = nest.extents[axis], TRANSPOSED * expr.symbol(axis), []
    steps = expr.floordiv(extent, TRANSPOSED)
    if (left := extent - steps * TRANSPOSED) != 0 and nest.sizes.nonnegative(extent - TRANSPOSED):
        steps, first = expr.ceildiv(extent, TRANSPOSED), expr.minimum(first, extent - TRANSPOSED)
    elif left != 0:
        start = {axis: steps * TRANSPOSED + expr.symbol(axis)}
        made.append(rebuilt(nest, start, {**nest.extents, axis: expr.mod(extent, TRANSPOSED)}))
    extents = {**nest.extents, axis: steps}
    made.append(kernel.create_nest(extents, len(extents), nest.style, nest.phase))
    with ir.InsertionPoint(ops.body(made[-1])):
        for row in range(TRANSPOSED):
            copier = Copier(nest, {axis: first + row}, extents)
            for task in nest.writes:
                copier.value(task)
    nest.op.erase()
    return list(map(Nest, made))
