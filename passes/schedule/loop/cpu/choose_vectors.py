"""Chooses how a CPU steps through a nest: strips, lanes, tails and pairing.

The lanes along a reduced axis fix the order of additions. They depend on that axis and on the
target, and never on the number of rows.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fxmlir.dialects import kernel
from fxmlir.dialects.core import expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BF16, F32
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.fx import traits
from fxmlir.dialects.fx.program import typical
from fxmlir.dialects.kernel import stages
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.vectors import (
    MOST_INTERLEAVED,
    TRANSPOSED,
    Piece,
    Tail,
    VectorLoop,
    Vectors,
)
from fxmlir.dialects.kernel.views import ScalarOp, Style
from fxmlir.passes.schedule import functions
from fxmlir.passes.schedule.loop.cpu import cache_values, unroll_and_jam


class _Interval(NamedTuple):
    start: Size
    stop: Size

    @property
    def length(self) -> Size:
        return self.stop - self.start


def _intervals(nest: NestAnalysis, axis: str, among: Iterable[ir.Operation]) -> list[_Interval]:
    """Those of an axis within which no concatenation `among` these ops changes arm."""
    cuts = nest.breakpoints(axis, among)
    fixed = sorted(cut for cut in cuts if isinstance(cut, int))
    ends = [0, *(fixed or cuts[:1]), nest.extents[axis]]
    return [_Interval(start, stop) for start, stop in itertools.pairwise(ends)]


def _divides(lanes: int, lengths: Iterable[Size]) -> bool:
    return all(expr.exact_quotient(length, lanes) is not None for length in lengths)


def _is_far_apart(nest: NestAnalysis, access: ir.Operation) -> bool:
    step = nest.lane_stride(access)
    return step is not None and not (isinstance(step, int) and abs(step) <= MOST_INTERLEAVED)


def _lanes(nest: NestAnalysis, axis: str, target: Target) -> int:
    """Several registers, so that their chains of instructions hide each other's latency."""
    most = nest.sizes.upper(nest.extents[axis])
    register = target.vector_bits // F32.bits
    if nest.style is Style.TILED and len(nest.writes) >= TRANSPOSED:  # its rows are those chains
        return TRANSPOSED if most and most <= TRANSPOSED else max(register, TRANSPOSED)
    if unroll_and_jam.shares_loads(nest):  # so are its windows, whose loads need the registers
        is_paired = all(kernel.dtype_moved(op) is BF16 for op in nest.accesses)
        return 2 * register if is_paired and nest.style is Style.FLAT else register
    lengths = [interval.length for interval in _intervals(nest, axis, nest.body)]
    if most and nest.is_chunked(nest.extents[axis]):
        lengths = [most]  # all but the last are whole
    for lanes in (4 * register, 2 * register, register):
        if _divides(lanes, lengths):
            return lanes
    if axis == nest.across and most is None and any(_is_far_apart(nest, x) for x in nest.accesses):
        return TRANSPOSED  # a tail of unknown length moves every lane, one by one
    is_long = all(isinstance(length, int) and length >= 32 * register for length in lengths)
    if nest.style is Style.FLAT and most is None:  # long, unless a size is 0
        is_long = all(
            typical(x, dict.fromkeys(expr.symbols(x), 1)) >= 4 * register for x in lengths
        )
    lanes = 4 * register if is_long else 2 * register
    return lanes if most is None else min(lanes, 1 << max(most - 1, 1).bit_length())


def _can_pair(nest: NestAnalysis, axis: str, lanes: int, among: Iterable[ir.Operation]) -> bool:
    """Whether the lanes along the last axis may be out of order.

    Every vector must be a contiguous run of bfloat16, and no value may depend on its lane. A tail's
    mask is in the order of memory, so only loads and stores can take it.
    """
    tasks = list(among)
    if nest.style not in (Style.ROWS, Style.FLAT) or nest.scans:
        return False
    if not {nest.domain(op)[-1:] for op in tasks} <= {(), (axis,)}:
        return False
    intervals = _intervals(nest, axis, nest.body)

    def is_pairable(op: ir.Operation) -> bool:
        if op.name == "kernel.when":
            narrowed = (nest.ranges.narrowed(axis, *interval) for interval in intervals)
            return not any(kernel.open_conditions(kernel.conditions(op), r) for r in narrowed)
        indices = nest.sources(op)[op.name == "kernel.store" :]
        is_direct = not any(axis in nest.axes[index] for index in indices)
        is_run = is_direct and expr.stride_of(kernel.offset(op), axis) == 1
        return is_run and kernel.dtype_moved(op) is BF16

    along = (op for op in nest.body if axis in nest.axes[op] and kernel.expressions(op))
    only_stores = all(task.name == "kernel.store" for task in tasks) and not nest.inner
    has_no_tail = _divides(lanes, (each.length for each in intervals))
    return (only_stores or has_no_tail) and all(map(is_pairable, along))


def _loop(
    nest: NestAnalysis, axis: str, tasks: Sequence[ir.Operation], vectors: Vectors
) -> VectorLoop:
    lanes = vectors.lanes[axis]
    in_strips = axis == nest.across and not nest.fits_in_strip(vectors.strip)
    can_repeat = (
        nest.style is not Style.COLUMNS
        and not nest.scans_in(axis, tasks)
        and all(
            traits.of(task.name).safe_to_repeat and not nest.is_in_place(task) for task in tasks
        )
    )

    def tail(interval: _Interval) -> Tail:
        if _divides(lanes, (interval.start, interval.stop) if in_strips else (interval.length,)):
            return Tail.NONE
        # A last vector that overlaps the one before it is faster than a masked one.
        has_room = can_repeat and nest.sizes.nonnegative(interval.length - lanes)
        return Tail.OVERLAPPED if has_room else Tail.MASKED

    among = nest.body if vectors.paired else nest.cone(tasks, stop="kernel.reduce")
    pieces = (Piece(each.start, each.stop, tail(each)) for each in _intervals(nest, axis, among))
    return VectorLoop(axis, tuple(pieces))


def _choose(nest: NestAnalysis, target: Target) -> Vectors:
    outermost = stages.of(nest)
    looped = stages.vector_stages(nest, outermost)
    lanes = {axis: _lanes(nest, axis, target) for axis in dict.fromkeys(looped.values())}
    cached = (op for op in nest.body if ScalarOp(op).cached_by is not None)
    strip = cache_values.strip_for(nest, cached) if nest.across else 0
    last = next(reversed(nest.axis_names), "")
    paired = (
        last in lanes
        and _can_pair(nest, last, lanes[last], stages.tasks_in(outermost))
        and not any(ScalarOp(op).hoisted for op in nest.body)
    )
    vectors = Vectors(lanes, (), strip, paired)
    loops = (_loop(nest, axis, stage.tasks, vectors) for stage, axis in looped.items())
    return replace(vectors, loops=tuple(loops))


def run(module: ir.Operation) -> None:
    for function in functions.in_kernel_form(module, "cpu"):
        target = functions.target_of(function)
        for nest in functions.open_nests(function):
            nest.vectors = _choose(nest, target)
