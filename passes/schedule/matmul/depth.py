"""Cuts the axes of a product's depth into those of loops and those of a block.

Taking at most 384 steps from the axes `[3, 3, 1024]` splits the last one, and gives the outer axes
`[3, 3, 4]` and the inner axis `[256]`. A length with no good divisor gets a shorter last piece.
"""

from __future__ import annotations

from collections.abc import Sequence

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel.blocks import Axis
from fxmlir.passes.schedule.grids import GridBuilder
from fxmlir.passes.schedule.matmul.operands import Operands

_WHOLE_VECTORS = 32  # a piece of the innermost axis is a multiple of this


def _piece(extent: Size, most: int, multiple: int) -> int:
    """The length of the pieces of an axis. It divides the axis, if one near `most` does."""
    if most < multiple:
        multiple = 1
    most -= most % multiple
    if not isinstance(extent, int):
        return 1 << most.bit_length() - 1
    lengths = range(most, (most - 1) // 2, -multiple)
    even = -(-extent // -(-extent // most))
    return next((n for n in lengths if extent % n == 0), even + -even % multiple)


class Depth:
    """`places` has each axis of the operands' depth in terms of the axes in `extents`."""

    def __init__(self, builder: GridBuilder, operands: Operands) -> None:
        self.builder = builder
        self.names = {axis: builder.fresh("k") for axis in operands.depth}
        self.extents = {self.names[axis]: operands.space.extents[axis] for axis in operands.depth}
        self.places: dict[str, Size] = {old: expr.symbol(new) for old, new in self.names.items()}

    def size(self, axis: str) -> int | None:
        """The most that its extent can be."""
        return self.builder.ranges.upper(self.extents[axis])

    def split(self, axis: str, length: int) -> str:
        """The axis keeps its name within a piece. Returns the new axis, which counts the pieces."""
        outer = self.builder.fresh("k")
        extent = self.extents[axis]
        start = length * expr.symbol(outer)
        is_even = expr.exact_quotient(extent, length) is not None
        moved = {axis: start + expr.symbol(axis)}
        self.places = {old: expr.substitute(at, moved) for old, at in self.places.items()}
        extents: dict[str, Size] = {}
        for name, old in self.extents.items():
            if name == axis:
                extents[outer] = expr.ceildiv(extent, length)
                extents[axis] = length if is_even else expr.minimum(extent - start, length)
            else:
                extents[name] = expr.substitute(old, moved)
        self.extents = extents
        return outer

    def take(
        self, axes: Sequence[str], most: int, *, in_vectors: bool = False
    ) -> tuple[list[str], list[str]]:
        """The outer axes, and inner ones with at most so many points between them."""
        outer = list(axes)
        inner: list[str] = []
        while outer and (size := self.size(outer[-1])) is not None and size <= most:
            most //= max(size, 1)
            inner.insert(0, outer.pop())
        if outer and most > 1:
            multiple = _WHOLE_VECTORS if in_vectors and most >= 2 * _WHOLE_VECTORS else 1
            if (length := _piece(self.extents[outer[-1]], most, multiple)) > 1:
                inner.insert(0, outer[-1])
                outer[-1] = self.split(outer[-1], length)
        return outer, inner

    def declare(self, loops: Sequence[str], sizes: dict[str, int]) -> None:
        """Makes block axes of those with `sizes`, in their order."""
        for axis in loops:
            self.builder.ranges.add_index(axis, self.extents[axis])
        for axis, size in sizes.items():
            self.builder.add_block_axis(Axis(axis, self.extents[axis], size))

    def in_order(self, axes: Sequence[str]) -> list[str]:
        """As they are in the depth itself, which is how the left operand most likely lies."""
        return [axis for axis in self.extents if axis in axes]
