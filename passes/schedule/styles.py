"""Chooses a nest's style, and the order of its parallel axes.

Example sizes may choose only where the choice cannot change a bit of the result: in a nest that
does not reduce, under `numerics="eager"`. Elsewhere a symbol counts as `program.UNKNOWN_SIZE`, so
that the order of additions, and what contracts into an FMA, follow from the kernel's text alone.

A choice for a long axis is fair at any length. One for a short axis is slow on a long one, so
`Lengths` notes each such finding, and the runtime schedules again for a call that outgrows it.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from fxmlir.dialects import expr
from fxmlir.dialects.expr import Size
from fxmlir.dialects.program import typical
from fxmlir.dialects.target import Target
from fxmlir.passes.schedule import scattering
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


def _for_reductions(space: Space, target: Target, parallel: list[str], inner: list[str]) -> str:
    length = space.volume(inner)
    if not parallel and not isinstance(length, int):
        return "rows"  # it may be long and be split, and vectors cannot run across uneven chunks
    across = parallel and space.stride(parallel[-1]) < space.stride(inner[-1])
    short = target.processor == "cpu" and typical(length, {}) < _SHORT_FOR_VECTORS
    return "columns" if across or short else "rows"


def choose(
    space: Space, target: Target, lengths: Lengths, unrolled: Container[str]
) -> tuple[str, list[str]]:
    """The style, and the parallel axes that are not unrolled, in the order that it needs."""
    parallel, inner = ([a for a in x if a not in unrolled] for x in (space.parallel, space.inner))

    def long(axis: str, least: int) -> bool:
        return lengths.is_long(space.extents[axis], least)

    if inner and space.accumulates:
        return scattering.style(space), parallel
    if inner:
        return _for_reductions(space, target, parallel, inner), parallel
    if len(parallel) < 2:
        return "flat", parallel
    if target.processor == "cpu" and not long(parallel[-1], _SHORT_FOR_VECTORS // 2):
        best = next((a for a in reversed(parallel[:-1]) if long(a, _SHORT_FOR_VECTORS)), None)
        return "flat", sorted(parallel, key=lambda axis: axis == best)
    for access in (access for access in space.accesses() if parallel[-1] in access.axes):
        unit = (axis for axis in parallel[:-1] if expr.stride_of(access.offset, axis) == 1)
        first = next((axis for axis in unit if long(axis, _WORTH_TILING)), None)
        if first is not None and long(parallel[-1], _WORTH_TILING):
            return "tiled", [*(a for a in parallel[:-1] if a != first), first, parallel[-1]]
    return "flat", parallel
