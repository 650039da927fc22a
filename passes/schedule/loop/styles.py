"""Chooses a nest's style, and the order of its parallel axes.

Example sizes may choose only where the choice cannot change a bit of the result: in a nest that
does not reduce, under `numerics="eager"`. Elsewhere a symbol counts as `program.UNKNOWN_SIZE`, so
that the order of additions, and what contracts into an FMA, follow from the kernel's text alone.

A choice for a long axis is fair at any length. One for a short axis is slow on a long one, so
`Lengths` notes each such finding, and the runtime schedules again for a call that outgrows it.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.fx.program import typical
from fxmlir.passes.schedule.loop import order_scatters
from fxmlir.passes.space import Space

_WORTH_TILING = 16  # elements along each of two axes
_SHORT_FOR_VECTORS = 8


@dataclass
class Lengths:
    """Judges the extents of one kernel by its examples."""

    examples: Mapping[str, int]
    suits: dict[Size, None] = field(default_factory=dict)  # each at least 0 while they stay short

    def is_long(self, extent: Size, least: int) -> bool:
        if typical(extent, {}) < least:
            return False
        if is_short := typical(extent, self.examples) < least:
            self.suits[least - 1 - extent] = None
        return not is_short

    def is_at_most(self, extent: Size, most: int) -> bool:
        """For a choice that is slow on either side, and so is noted on both."""
        is_short = typical(extent, self.examples) <= most
        if not isinstance(extent, int):
            self.suits[most - extent if is_short else extent - most - 1] = None
        return is_short


def _turns_columns_into_rows(space: Space) -> bool:
    """Whether it stores whole rows. Lanes across those would write to a cache line each."""
    rows = (store for store in space.stores if store.axes.issuperset(space.extents))
    return any(expr.stride_of(store.offset, space.inner[-1]) == 1 for store in rows)


def _for_reductions(space: Space, target: Target, parallel: list[str], inner: list[str]) -> str:
    length = space.volume(inner)
    if not parallel and not isinstance(length, int):
        return "rows"  # it may be long and be split, and vectors cannot run across uneven chunks
    across = parallel and space.stride(space.parallel[-1]) < space.stride(inner[-1])
    if target.processor != "cpu":
        return "columns" if across else "rows"
    is_short = typical(length, {}) < _SHORT_FOR_VECTORS
    return "columns" if is_short or (across and not _turns_columns_into_rows(space)) else "rows"


def _with_long_axis_last(space: Space, parallel: list[str], lengths: Lengths) -> list[str] | None:
    """If the last is too short for vectors, even with those that it will be merged with."""

    def long(axes: Sequence[str], least: int) -> bool:
        return lengths.is_long(space.volume(space.run_of(axes)), least)

    if len(parallel) < 2 or long(parallel, _SHORT_FOR_VECTORS // 2):
        return None
    starts = (parallel[:end] for end in range(len(parallel) - 1, 0, -1))
    best = next((space.run_of(axes) for axes in starts if long(axes, _SHORT_FOR_VECTORS)), ())
    return sorted(parallel, key=best.__contains__)


def _for_columns(space: Space, parallel: list[str], lengths: Lengths) -> list[str]:
    """A column adds up alike, whichever axis the lanes cross."""
    order = _with_long_axis_last(space, parallel, lengths) or parallel
    is_near = order and space.stride(order[-1]) <= max(space.stride(space.inner[-1]), 1)
    order = order if is_near else parallel
    whole = [store.offset for store in space.stores if store.axes.issuperset(space.extents)]
    stored = next((a for a in order if any(expr.stride_of(at, a) == 1 for at in whole)), None)
    if stored and stored != order[-1] and lengths.is_long(space.extents[stored], _WORTH_TILING):
        return sorted(order, key=lambda axis: axis == stored)
    return order


def choose(
    space: Space, target: Target, lengths: Lengths, unrolled: Container[str]
) -> tuple[str, list[str]]:
    """The style, and the parallel axes that are not unrolled, in the order that it needs."""
    parallel, inner = ([a for a in x if a not in unrolled] for x in (space.parallel, space.inner))
    is_cpu = target.processor == "cpu"

    def long(axis: str, least: int) -> bool:
        run = space.run_of(parallel[: parallel.index(axis) + 1])
        return lengths.is_long(space.volume(run), least)

    if inner and space.accumulates:
        return order_scatters.style(space), parallel
    if inner:
        style = _for_reductions(space, target, parallel, inner)
        has_choice = is_cpu and style == "columns"
        return style, _for_columns(space, parallel, lengths) if has_choice else parallel
    if len(parallel) < 2:
        return "flat", parallel
    if is_cpu and (order := _with_long_axis_last(space, parallel, lengths)):
        return "flat", order
    last = space.run_of(parallel)
    outer = parallel[: -len(last)]
    for access in (access for access in space.accesses() if parallel[-1] in access.axes):
        unit = (axis for axis in outer if expr.stride_of(access.offset, axis) == 1)
        first = next((axis for axis in unit if long(axis, _WORTH_TILING)), None)
        if first is not None and long(parallel[-1], _WORTH_TILING):
            return "tiled", [*(a for a in outer if a != first), first, *last]
    return "flat", parallel
