"""Chooses how a CPU moves the tensors that a nest streams through, by how many bytes they have.

The hardware's prefetcher stops at the end of each page, and a stream does not. An ordinary store
first reads its cache line, which is wasted if the line leaves the cache before its next use.
"""

from collections.abc import Sequence

from fxmlir.dialects import kernel
from fxmlir.dialects.core import attributes, expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import traits
from fxmlir.dialects.kernel import vectors
from fxmlir.dialects.kernel.analysis import Nest

_AHEAD = 1024  # bytes
_NEAR_CACHE = 1 << 20  # bytes; with no more than these, a prefetch only takes a load's turn
_LONG_RUN = 4096  # bytes
_LITTLE_WORK = 8  # additions for each element


def _traffic_for(nest: Nest, op: ir.Operation, traffic: Size) -> Size:
    """What counts towards a store's going past the caches. It must write whole lines to gain.

    Where its runs may end within a line, that line gets both kinds of store, which is slow. So the
    traffic then counts only as far as a run is long.
    """
    is_plain = not (kernel.index_operands(op) or kernel.conditions(op) or nest.is_in_place(op))
    is_run = nest.axes[op] == set(nest.extents) and nest.lane_stride(op) == 1
    if not (is_plain and is_run):
        return 0
    extent = nest.extents[nest.lane_axis]
    points = (nest.sizes.upper(extent) or 0) if nest.is_chunked(extent) else extent
    length, size = nest.for_each_row(points)[0], kernel.dtype_moved(op).bytes
    ends = (length, *nest.breakpoints(nest.lane_axis, nest.body))
    if all(expr.exact_quotient(end * size, vectors.CACHE_LINE) is not None for end in ends):
        return traffic
    return expr.minimum(traffic, length * size * (vectors.CACHE // _LONG_RUN))


def _runs_ahead(nest: Nest) -> bool:
    """Whether it computes so little that the processor reaches later loads early by itself."""
    steps = (op for op in nest.body if nest.axes[op] and op not in nest.accesses)
    return not nest.inner and sum(traits.of(op.name).cost for op in steps) <= _LITTLE_WORK


def _streams(nest: Nest) -> list[ir.Operation]:
    return [op for op in nest.accesses if nest.axes[op].issuperset(nest.parallel)]


def _traffic(nest: Nest) -> Size:
    """A buffer counts once, however many accesses it has."""
    each = {op.operands[0]: nest.reach(op) * kernel.dtype_moved(op).bytes for op in _streams(nest)}
    return sum(nest.for_each_row(sum(each.values())))


def _mark_phase(nests: Sequence[Nest]) -> set[Nest]:
    """Returns those that it changed."""
    traffic, marks = sum(map(_traffic, nests)), list[tuple[ir.Operation, str, Size]]()
    large = [nest for nest in nests if not nest.sizes.nonnegative(_NEAR_CACHE - traffic)]
    for nest in large:
        if not _runs_ahead(nest):
            marks += [(op, kernel.PREFETCH, _AHEAD) for op in _streams(nest)]
        for op in nest.named("kernel.store"):
            counted = _traffic_for(nest, op, traffic)
            if not nest.sizes.nonnegative(vectors.CACHE - 1 - counted):
                marks.append((op, kernel.TRAFFIC, counted))
    for each in marks:
        attributes.put(*each)
    return set(large)


def marked(nests: Sequence[Nest]) -> list[Nest]:
    """With `prefetch` and `traffic` on their accesses."""
    phases = ([nest for nest in nests if nest.phase == n] for n in {nest.phase for nest in nests})
    stale = set[Nest]().union(*map(_mark_phase, phases))
    return [Nest(nest.op) if nest in stale else nest for nest in nests]
