"""Unrolls the loop outside a CPU's lanes into the body, where that has too little to do at once.

    for i, j:                       for i in steps of 8, j:
      y[i, j] = x[j, i]               y[i, j] = x[j, i];  ...  y[i + 7, j] = x[j, i + 7]

In a tile, each lane's eight elements are then one load, and are transposed in registers. In a sum
of a few columns, each addition no longer waits for the one before. Neighbouring windows of a
depthwise convolution share their weights and most of their inputs. Of two short rows, one is
computed while the other waits for its sum or its square root. Dot products with a common operand
load and convert it once. No bit of a result changes.
"""

from fxmlir.dialects import kernel
from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import traits
from fxmlir.dialects.fx.program import typical
from fxmlir.dialects.kernel import stages
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.vectors import TRANSPOSED
from fxmlir.dialects.kernel.views import NestOp, Style
from fxmlir.passes.schedule import functions
from fxmlir.passes.schedule.loop import copy_nests

_MOST_OPS = 24  # in a body; a longer one has work enough of its own
_FEW_COLUMNS = 4
_SUMS_AT_ONCE = 4
_ROWS_AT_ONCE = 2
_SHORT_ROW = 256  # elements
_MANY_ROWS = 512  # fewer do not pay for compiling more code
_WINDOWS_AT_ONCE = (4, 5, 3)  # the first that leaves the least to compute twice
_MOST_OPS_OF_A_COPY = 128
_REGISTERS_OF_A_ROW = 8  # half of them for its sums
_LEAST_SHARED = 2  # ops; a load alone is free


def _places(nest: NestAnalysis) -> list[tuple[ir.Value, Size]]:
    """Where it loads whole vectors."""
    loads = (op for op in nest.named("kernel.load") if nest.lane_stride(op) == 1)
    return [(op.operands[0], kernel.offset(op)) for op in loads]


def _windows_at_once(nest: NestAnalysis) -> int:
    """1 unless the next step along its last outer axis loads some of the same vectors."""
    axis = nest.parallel[-2]
    extent = nest.extents[axis]
    places = set(_places(nest))
    steps = ((buffer, at, expr.stride_of(at, axis)) for buffer, at in places)
    slides = any(step and (buffer, at + step) in places for buffer, at, step in steps)
    if not slides or len(nest.body) > _MOST_OPS_OF_A_COPY:
        return 1
    if not isinstance(extent, int):
        return 1 if axis in expr.symbols_of(nest.extents.values()) else _WINDOWS_AT_ONCE[0]
    fitting = (count for count in _WINDOWS_AT_ONCE if count <= extent)
    return min(fitting, key=lambda count: -extent % count, default=1)


def shares_loads(nest: NestAnalysis) -> bool:
    """Whether it computes several windows at once."""
    places = _places(nest) if nest.across and len(nest.writes) >= min(_WINDOWS_AT_ONCE) else []
    return len(set(places)) < len(places)


def _rows_at_once(nest: NestAnalysis) -> int:
    """1 unless it has many short rows, whose later passes wait for a reduction."""
    if not nest.parallel or not nest.sizes.nonnegative(_SHORT_ROW - nest.volume(nest.inner)):
        return 1
    axis = nest.parallel[-1]
    extent = nest.extents[axis]
    varying = [*nest.extents.values(), *(c for op in nest.body for c in kernel.conditions(op))]
    if axis in expr.symbols_of(varying) or len(nest.body) > _MOST_OPS_OF_A_COPY:
        return 1
    if nest.function.has_fast_numerics:  # what contracts into an FMA could differ between copies
        return 1
    waits = len(stages.loops_in(stages.of(nest))) > 1
    are_many = typical(nest.volume(nest.parallel), {}) >= _MANY_ROWS
    is_even = expr.exact_quotient(extent, _ROWS_AT_ONCE) is not None
    repeats_little = is_even or nest.sizes.nonnegative(extent - 8 * _ROWS_AT_ONCE)
    return _ROWS_AT_ONCE if waits and are_many and repeats_little else 1


def _rows_with_common_terms(nest: NestAnalysis) -> tuple[str, int] | None:
    """For long sums in one pass: the axis whose rows have the most in common, and how many."""
    is_one_pass = len(nest.reductions) == 1 and len(stages.loops_in(stages.of(nest))) == 1
    if not is_one_pass or len(nest.body) > _MOST_OPS or nest.function.has_fast_numerics:
        return None
    if any(map(kernel.conditions, nest.body)):
        return None
    count = functions.target_of(nest.function).registers // _REGISTERS_OF_A_ROW
    terms = [op for op in nest.body if nest.lane_axis in nest.axes[op]]

    def shared(axis: str) -> int:
        is_fit = nest.sizes.nonnegative(nest.extents[axis] - count)
        if not is_fit or axis in expr.symbols_of(nest.extents.values()):
            return 0
        return sum(axis not in nest.axes[op] for op in terms)

    axis = max(nest.parallel, key=shared, default=None)
    return (axis, count) if axis and shared(axis) >= _LEAST_SHARED else None


def _unrolling(nest: NestAnalysis) -> tuple[str, int] | None:
    """An outer axis, and how many of its steps to take at once."""
    can_repeat = all(
        traits.of(task.name).safe_to_repeat and not nest.is_in_place(task) for task in nest.writes
    )
    if not can_repeat or nest.table or nest.scans or any(map(kernel.index_operands, nest.body)):
        return None
    if nest.style is Style.ROWS and (found := _rows_with_common_terms(nest)):
        return found
    factor = _rows_at_once(nest) if nest.style is Style.ROWS else _strips_at_once(nest)
    return (nest.parallel[-1 if nest.across is None else -2], factor) if factor > 1 else None


def _strips_at_once(nest: NestAnalysis) -> int:
    """For lanes along the last parallel axis: how many steps of the one before it to take."""
    if nest.across is None or len(nest.parallel) < 2 or any(map(kernel.conditions, nest.body)):
        return 1
    if nest.style is not Style.TILED and (windows := _windows_at_once(nest)) > 1:
        return windows
    if nest.style is Style.FLAT or len(nest.body) > _MOST_OPS:
        return 1
    axis = nest.parallel[-2]
    if nest.style is Style.TILED:
        loads = (op for op in nest.named("kernel.load") if nest.across in nest.axes[op])
        is_transposed = any(expr.stride_of(kernel.offset(op), axis) == 1 for op in loads)
        return TRANSPOSED if is_transposed else 1
    is_narrow = nest.sizes.nonnegative(_FEW_COLUMNS - nest.extents[nest.across])
    are_alike = axis not in expr.symbols_of(nest.extents.values())
    has_enough = not nest.sizes.nonnegative(_SUMS_AT_ONCE - 1 - nest.extents[axis])
    return _SUMS_AT_ONCE if nest.reductions and is_narrow and are_alike and has_enough else 1


def _unroll_and_jam(nest: NestAnalysis, axis: str, factor: int) -> None:
    """The last step overlaps the one before it. If there might be none, the rest gets a nest."""
    extent = nest.extents[axis]
    first = factor * expr.symbol(axis)
    steps = expr.floordiv(extent, factor)
    has_remainder = extent - steps * factor != 0
    with functions.replacing(nest):
        if has_remainder and nest.sizes.nonnegative(extent - factor):
            steps = expr.ceildiv(extent, factor)
            first = expr.minimum(first, extent - factor)
        elif has_remainder:
            shifted = {axis: steps * factor + expr.symbol(axis)}
            copy_nests.copy(nest, shifted, nest.extents | {axis: expr.mod(extent, factor)})
        extents = nest.extents | {axis: steps}
        unrolled = NestOp.create(extents, len(nest.parallel), nest.style, nest.phase)
        with ir.InsertionPoint(ops.body(unrolled.op)):
            for step in range(factor):
                copier = copy_nests.Copier(nest, {axis: first + step}, extents)
                for task in nest.writes:
                    copier.value(task)


def run(module: ir.Operation) -> None:
    for nest in functions.all_open_nests(module, "cpu"):
        if unrolling := _unrolling(nest):
            _unroll_and_jam(nest, *unrolling)
