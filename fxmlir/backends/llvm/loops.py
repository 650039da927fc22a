"""The loops that `vectors` asks for. Each gives its body the position that it has.

Threads share out *items*: the points of the parallel axes, with the last one cut into strips when
vectors run along it. The innermost loop is always the vector loop.
"""

import contextlib
from collections.abc import Callable, Iterator

from fxmlir.backends.llvm import control
from fxmlir.backends.llvm.lanes import Lanes, apply, constant, elementwise
from fxmlir.backends.llvm.position import STRIP, Position
from fxmlir.dialects.core import expr
from fxmlir.dialects.core.dtypes import I64
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.vectors import Tail, VectorLoop, Vectors
from fxmlir.dialects.kernel.views import Style


def _counts(nest: NestAnalysis) -> dict[str, Size]:
    counts = {axis: nest.extents[axis] for axis in nest.parallel if axis != nest.across}
    if nest.across is not None:
        # In a tile, neighbouring items use the rest of each transposed cache line.
        tile = dict([counts.popitem()]) if nest.style is Style.TILED else {}
        counts |= {STRIP: expr.ceildiv(nest.extents[nest.across], nest.vectors.strip), **tile}
    return counts


def items(nest: NestAnalysis) -> Size:
    return expr.product(_counts(nest).values())


def share(count: Lanes, thread: Lanes, threads: Lanes) -> list[Lanes]:
    """Where one thread's items begin and end. A single item goes to the first, which is awake."""
    ends = (count * t + (threads - 1) for t in (thread, thread + 1))
    return [elementwise("arith.divui", None, end, threads) for end in ends]


@contextlib.contextmanager
def over_items(nest: NestAnalysis, here: Position, begin: Lanes, end: Lanes) -> Iterator[Position]:
    counts, strip = _counts(nest), nest.vectors.strip
    with control.loop(begin, end) as item:
        names = {}
        for depth, axis in reversed(list(enumerate(counts))):
            count = here.index(counts[axis])
            names[axis] = elementwise("arith.remui", None, item, count) if depth else item
            item = elementwise("arith.divui", None, item, count)
        if nest.across is not None:
            names[STRIP] *= 0 if nest.fits_in_strip(strip) else strip
        yield here.inside(names)


@contextlib.contextmanager
def over_axis(nest: NestAnalysis, axis: str, here: Position) -> Iterator[Position]:
    """One element at a time."""
    stop = here.index(nest.extents[axis])
    with control.loop(constant(0, I64), stop) as at:
        yield here.inside({axis: at})


def in_vectors(
    nest: NestAnalysis,
    vectors: Vectors,
    loop: VectorLoop,
    here: Position,
    body: Callable[[Position], None],
) -> None:
    """Along an axis, or along its current strip. Each piece and each masked tail has its `body`."""
    axis, width = loop.axis, vectors.lanes[loop.axis]
    in_strips = axis == nest.across and not nest.fits_in_strip(vectors.strip)
    for piece in loop.pieces:
        ranges = here.ranges.narrowed(axis, piece.start, piece.stop)
        start, stop = here.index(piece.start), here.index(piece.stop)
        length = piece.stop - piece.start
        if in_strips:
            start = apply("max", start, here.names[STRIP])
            stop = apply("max", start, apply("min", stop, here.names[STRIP] + vectors.strip))
        whole = start + ((stop - start) & -width) if piece.tail is Tail.MASKED else stop
        if length == width and not in_strips:  # with no loop, LLVM shares work among pieces
            body(here.in_vector(axis, start, width, ranges))
        elif not nest.sizes.nonnegative(width - 1 - length):
            with control.loop(start, whole, width) as at:
                if piece.tail is Tail.OVERLAPPED:
                    at = apply("min", at, here.index(piece.stop - width))
                body(here.in_vector(axis, at, width, ranges))
        if piece.tail is Tail.MASKED:
            with control.only_if(whole < stop):
                is_aligned = not in_strips or expr.exact_quotient(piece.start, width) is not None
                known = length % width if is_aligned and isinstance(length, int) else 0
                mask = control.FirstLanes(known or stop - whole, width)
                body(here.in_vector(axis, whole, width, ranges, mask))
