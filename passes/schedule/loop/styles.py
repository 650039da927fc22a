"""Chooses a nest's style, the order of its parallel axes, and which short axes are to be unrolled.

Example sizes may choose only where the choice cannot change a bit of the result: in a nest that
does not reduce, under `numerics="eager"`. Elsewhere a symbol counts as `program.UNKNOWN_SIZE`, so
that the order of additions, and what contracts into an FMA, follow from the kernel's text alone,
or from each call's own strides.
"""

import math
from collections.abc import Container, Sequence

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.fx.program import typical
from fxmlir.dialects.kernel.vectors import MOST_INTERLEAVED, TRANSPOSED
from fxmlir.dialects.kernel.views import Style
from fxmlir.passes.schedule.example_sizes import ExampleSizes
from fxmlir.passes.schedule.loop import order_scatters
from fxmlir.passes.space import Space

_WORTH_TILING = 16  # elements along each of two axes
_SHORT_FOR_VECTORS = 8
# On a GPU, columns of these lengths would be read twice. As rows, enough of them fit in registers.
_HELD_AS_ROWS = range(257, 2049)
_MOST_POINTS = 1024  # in all the copies of an unrolled body


def short_axes(space: Space, target: Target) -> list[str]:
    """Those along which some access is contiguous for too few elements to fill a vector."""
    if target.processor != "cpu" or space.in_order:
        return []
    accesses = space.accesses()
    found: list[str] = []
    whole = [access for access in accesses if len(access.axes) == len(accesses[0].axes)]
    for axis, extent in space.extents.items():
        if not isinstance(extent, int) or extent > MOST_INTERLEAVED:
            continue
        steps = [[expr.stride_of(x.offset, a) for a in x.axes] for x in whole]
        is_short = any(
            expr.stride_of(x.offset, axis) == 1 and extent in others
            for x, others in zip(whole, steps, strict=True)
        )
        # An axis that every access walks on from is merged with its neighbour instead.
        merges = any(space.walks_on(axis, other) for other in space.extents if other != axis)
        if is_short and not merges:
            found.append(axis)
    if inner := [axis for axis in space.inner if axis not in found]:
        # Lanes must still cross the columns, so that each adds up as it does among many.
        others = (space.stride(axis) for axis in space.parallel if axis not in found)
        if min(others, default=math.inf) >= space.stride(inner[-1]):
            found = [axis for axis in found if axis in space.inner]
    copies = math.prod(expr.evaluate(space.extents[axis], {}) for axis in found)
    is_worth = (
        len(found) < len(space.extents) and copies * len(space.unique_points()) <= _MOST_POINTS
    )
    return found if is_worth else []


def _turns_columns_into_rows(space: Space) -> bool:
    """Whether it stores whole rows. Lanes across those would write to a cache line each."""
    rows = (store for store in space.stores if store.axes.issuperset(space.extents))
    return any(expr.stride_of(store.offset, space.inner[-1]) == 1 for store in rows)


def _is_transposed(space: Space, parallel: list[str], sizes: ExampleSizes) -> bool:
    """Whether some access has room for a vector of rows side by side. Only strides decide."""
    for at in (x.offset for x in space.accesses() if x.axes.issuperset(space.extents)):
        step = expr.stride_of(at, space.inner[-1])
        has_neighbours = any(expr.stride_of(at, axis) == 1 for axis in parallel)
        if has_neighbours and step is not None:
            return not sizes.is_at_most(step, _SHORT_FOR_VECTORS - 1)
    return False


def _stores_planes(space: Space) -> bool:
    """Whether it reduces the channels of images, and stores each channel's pixels together.

    Lanes along the channels would write to a cache line each, all in one set if a plane's size is
    a power of two. Only images count, whose planes do not grow with the number of rows.
    """
    images = (store for store in space.stores if len(store.output.type.shape) >= 4)
    return any(
        expr.stride_of(store.offset, space.inner[-1])
        == expr.product(store.output.type.shape[2:])
        == store.output.type.strides[1]
        for store in images
    )


def _for_reductions(
    space: Space, target: Target, sizes: ExampleSizes, parallel: list[str], inner: list[str]
) -> Style:
    length = space.volume(inner)
    if not parallel and not isinstance(length, int):
        return (
            Style.ROWS
        )  # it may be long and be split, and vectors cannot run across uneven chunks
    across = parallel and space.stride(space.parallel[-1]) < space.stride(inner[-1])
    if target.processor != "cpu":
        is_held = isinstance(length, int) and length in _HELD_AS_ROWS
        is_turned = is_held and _turns_columns_into_rows(space)
        return Style.COLUMNS if across and not is_turned else Style.ROWS
    if typical(length, {}) < _SHORT_FOR_VECTORS:
        return Style.COLUMNS
    if across and not _turns_columns_into_rows(space):
        return Style.COLUMNS
    # Where either style must gather or scatter, short rows would also leave lanes empty.
    is_short = typical(length, {}) < _WORTH_TILING
    suits_columns = is_short or (_stores_planes(space) and not _turns_columns_into_rows(space))
    return Style.COLUMNS if suits_columns and _is_transposed(space, parallel, sizes) else Style.ROWS


def _with_long_axis_last(
    space: Space, parallel: list[str], sizes: ExampleSizes
) -> list[str] | None:
    """If the last is too short for vectors, even with those that it will be merged with."""

    def long(axes: Sequence[str], least: int) -> bool:
        return sizes.is_long(space.volume(space.run_of(axes)), least)

    if len(parallel) < 2 or long(parallel, _SHORT_FOR_VECTORS // 2):
        return None
    starts = (parallel[:end] for end in range(len(parallel) - 1, 0, -1))
    best = next((space.run_of(axes) for axes in starts if long(axes, _SHORT_FOR_VECTORS)), ())
    return sorted(parallel, key=best.__contains__)


def _for_columns(space: Space, parallel: list[str], sizes: ExampleSizes) -> list[str]:
    """A column adds up alike, whichever axis the lanes cross."""
    order = _with_long_axis_last(space, parallel, sizes) or parallel
    is_near = order and space.stride(order[-1]) <= max(space.stride(space.inner[-1]), 1)
    order = order if is_near else parallel
    whole = [store.offset for store in space.stores if store.axes.issuperset(space.extents)]
    stored = next((a for a in order if any(expr.stride_of(at, a) == 1 for at in whole)), None)
    if stored and stored != order[-1] and sizes.is_long(space.extents[stored], _WORTH_TILING):
        return sorted(order, key=lambda axis: axis == stored)
    return order


def _with_transposed_axis_last(space: Space, parallel: list[str]) -> list[str]:
    """A GPU's program then takes rows that are neighbours for an access which crosses them."""
    whole = [x.offset for x in space.accesses() if x.axes.issuperset(space.extents)]
    return sorted(parallel, key=lambda axis: any(expr.stride_of(at, axis) == 1 for at in whole))


def choose(
    space: Space, target: Target, sizes: ExampleSizes, unrolled: Container[str]
) -> tuple[Style, list[str]]:
    """The style, and the parallel axes that are not unrolled, in the order that it needs."""
    parallel, inner = ([a for a in x if a not in unrolled] for x in (space.parallel, space.inner))
    is_cpu = target.processor == "cpu"

    def long(axis: str, least: int) -> bool:
        run = space.run_of(parallel[: parallel.index(axis) + 1])
        return sizes.is_long(space.volume(run), least)

    if inner and space.accumulates:
        return order_scatters.style(space), parallel
    if inner:
        style = _for_reductions(space, target, sizes, parallel, inner)
        if not is_cpu and style is Style.ROWS:
            return style, _with_transposed_axis_last(space, parallel)
        has_choice = is_cpu and style is Style.COLUMNS
        return style, _for_columns(space, parallel, sizes) if has_choice else parallel
    if len(parallel) < 2:
        return Style.FLAT, parallel
    if is_cpu and (order := _with_long_axis_last(space, parallel, sizes)):
        return Style.FLAT, order
    last = space.run_of(parallel)
    outer = parallel[: -len(last)]
    # A CPU transposes 8 elements of each lane at once, which pays even if some lanes are empty.
    rows, lanes = (TRANSPOSED, MOST_INTERLEAVED + 1) if is_cpu else (_WORTH_TILING,) * 2
    for access in (access for access in space.accesses() if parallel[-1] in access.axes):
        unit = (axis for axis in outer if expr.stride_of(access.offset, axis) == 1)
        first = next((axis for axis in unit if long(axis, rows)), None)
        if first is not None and long(parallel[-1], lanes):
            return Style.TILED, [*(a for a in outer if a != first), first, *last]
    return Style.FLAT, parallel
