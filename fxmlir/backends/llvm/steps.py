"""How a vector loop steps along an axis: in what pieces, how many lanes wide, in what order."""

import itertools
from collections.abc import Iterable, Sequence

from fxmlir.backends import stages
from fxmlir.backends.llvm import host
from fxmlir.dialects import attributes, expr, kernel
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.dtypes import BF16
from fxmlir.dialects.expr import Size
from fxmlir.dialects.kernel import Nest


def pieces(nest: Nest, axis: str, among: Iterable[ir.Operation]) -> list[tuple[Size, Size]]:
    """The ranges of an axis within which no concat changes arm."""
    cuts = nest.breakpoints(axis, among)
    fixed = sorted(cut for cut in cuts if isinstance(cut, int))
    return list(itertools.pairwise([0, *(fixed or cuts[:1]), nest.extents[axis]]))


def _divides(lanes: int, lengths: Iterable[Size]) -> bool:
    return all(expr.exact_quotient(length, lanes) is not None for length in lengths)


def width(nest: Nest, axis: str) -> int:
    """Several registers, so that their chains of instructions hide each other's latency."""
    most, register = nest.sizes.upper(nest.extents[axis]), host.register_bits() // 32
    lengths = [high - low for low, high in pieces(nest, axis, nest.body)]
    if most and nest.is_chunked(nest.extents[axis]):
        lengths = [most]  # all but the last are whole
    for lanes in (4 * register, 2 * register, register):
        if _divides(lanes, lengths):
            return lanes
    is_long = all(isinstance(length, int) and length >= 32 * register for length in lengths)
    lanes = 4 * register if is_long else 2 * register
    return lanes if most is None else min(lanes, 1 << max(most - 1, 1).bit_length())


def can_pair(nest: Nest, plan: Sequence[stages.Stage]) -> bool:
    """Whether lanes may be out of order, as `narrow.from_pairs` leaves them.

    Every vector must be a whole, contiguous run of bfloat16, and no value may depend on its lane.
    """
    if not nest.extents or nest.style not in ("rows", "flat"):
        return False
    axis = list(nest.extents)[-1]
    ranges = pieces(nest, axis, nest.body)
    if not {nest.domain(op)[-1:] for op in stages.tasks_in(plan)} <= {(), (axis,)}:
        return False

    def suits(op: ir.Operation) -> bool:
        if op.name == "kernel.when":
            narrowed = (nest.ranges.narrowed(axis, *ends) for ends in ranges)
            return not any(kernel.open_conditions(kernel.conditions(op), r) for r in narrowed)
        moved = op.operands[1] if op.name == "kernel.store" else op.result
        is_run = expr.stride_of(kernel.offset(op), axis) == 1 and not kernel.index_operands(op)
        return is_run and attributes.dtype_of(moved.type) is BF16

    along = (op for op in nest.body if axis in nest.axes[op] and kernel.expressions(op))
    return _divides(width(nest, axis), (b - a for a, b in ranges)) and all(map(suits, along))
