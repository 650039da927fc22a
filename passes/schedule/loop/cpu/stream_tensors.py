"""Chooses how a CPU moves the tensors that a nest streams through, by how many bytes they have.

The hardware's prefetcher stops at the end of each page, and a stream does not. An ordinary store
first reads its cache line, which is wasted if the line leaves the cache before its next use.

A norm reads memory only in its first pass over a row. All its passes ask for the next row, so that
memory is not idle during the others.
"""

from collections.abc import Sequence

from fxmlir.dialects import kernel
from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import traits
from fxmlir.dialects.kernel import stages, vectors
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.views import AddressedOp, Style
from fxmlir.passes.schedule import functions
from fxmlir.passes.schedule.loop.cpu.unroll_and_jam import shares_loads

_AHEAD = 1024  # bytes
_NEAR_CACHE = 1 << 20  # bytes; with no more than these, a prefetch only takes a load's turn
_LONG_RUN = 4096  # bytes
_LITTLE_WORK = 8  # additions for each element


def _traffic_for(nest: NestAnalysis, op: ir.Operation, traffic: Size) -> Size:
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
    length = nest.for_each_row(points)[0]
    size = kernel.dtype_moved(op).bytes
    ends = (length, *nest.breakpoints(nest.lane_axis, nest.body))
    if all(expr.exact_quotient(end * size, vectors.CACHE_LINE) is not None for end in ends):
        return traffic
    return expr.minimum(traffic, length * size * (vectors.CACHE // _LONG_RUN))


def _runs_ahead(nest: NestAnalysis) -> bool:
    """Whether it computes so little that the processor reaches later loads early by itself."""
    steps = (op for op in nest.body if nest.axes[op] and op not in nest.accesses)
    return not nest.inner and sum(traits.of(op.name).cost for op in steps) <= _LITTLE_WORK


def _next_row(nest: NestAnalysis, op: ir.Operation) -> Size:
    """In bytes, for a load of long, contiguous rows that have several passes. Otherwise 0."""
    if op.name != "kernel.load" or nest.style is not Style.ROWS or not nest.parallel:
        return 0
    at, axes = kernel.offset(op), nest.domain(op)
    passes = stages.vector_stages(nest, stages.of(nest))
    if kernel.index_operands(op) or sum(nest.domain(x.tasks[0]) == axes for x in passes) < 2:
        return 0
    strides = types.contiguous_strides([nest.extents[axis] for axis in axes])
    step = expr.stride_of(at, nest.parallel[-1])
    if step is None or [expr.stride_of(at, axis) for axis in axes] != list(strides):
        return 0
    size = kernel.dtype_moved(op).bytes
    most = nest.sizes.upper(nest.volume(axes))
    is_fit = most is not None and _AHEAD < most * size <= _NEAR_CACHE // 8
    return step * size if is_fit and expr.symbols(step).isdisjoint(nest.extents) else 0


def _streams(nest: NestAnalysis) -> list[ir.Operation]:
    return [op for op in nest.accesses if nest.axes[op].issuperset(nest.parallel)]


def _traffic(nest: NestAnalysis) -> Size:
    """A buffer counts once, however many accesses it has."""
    each = {op.operands[0]: nest.reach(op) * kernel.dtype_moved(op).bytes for op in _streams(nest)}
    return sum(nest.for_each_row(sum(each.values())))


def _mark_phase(nests: Sequence[NestAnalysis]) -> None:
    traffic = sum(map(_traffic, nests))
    for nest in nests:
        if nest.sizes.nonnegative(_NEAR_CACHE - traffic):
            continue
        prefetched = [] if _runs_ahead(nest) or shares_loads(nest) else _streams(nest)
        stores = [(op, _traffic_for(nest, op, traffic)) for op in nest.named("kernel.store")]
        distances = [(op, _next_row(nest, op)) for op in prefetched]
        for op, distance in distances:
            AddressedOp(op).prefetch = _AHEAD
            AddressedOp(op).next_row = distance
        for op, counted in stores:
            if not nest.sizes.nonnegative(vectors.CACHE - 1 - counted):
                AddressedOp(op).traffic = counted


def run(module: ir.Operation) -> None:
    for function in functions.in_kernel_form(module, "cpu"):
        for nests in functions.open_nests_by_phase(function):
            _mark_phase(nests)
