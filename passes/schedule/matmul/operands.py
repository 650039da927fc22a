"""Follows a product's operands back to their loads, and finds how its weight lies in memory.

The depth is factored wherever a prologue divides it. A 3 by 3 convolution of 64 channels has three
axes, of 3, 3 and 64. Weights of 4 bits in groups of 32 have an axis for the group, one for the half
of a byte, and one for the byte.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.dtypes import DType
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.locks import cached_property
from fxmlir.dialects.fx import program
from fxmlir.passes.space import Definition, Point, Space, Subgraph, Walk
from fxmlir.passes.space.indices import AxisFactored

# The axes that stand for the index of the product's result.
BATCH = "batch"
ROW = "row"
COLUMN = "column"


@dataclass(frozen=True)
class Operands:
    space: Space
    left: Point
    right: Point
    depth: list[str]  # its axes, outermost first

    @classmethod
    def of(cls, product: Definition, subgraph: Subgraph, *, factored: bool = True) -> Operands:
        left, right = product.operands[:2]
        length = subgraph.definitions[left].type.shape[2]
        # For a grouped product, the batch is that of the right operand alone.
        shape = subgraph.definitions[right].type.shape[0], *product.type.shape[1:]
        factors: dict[str, Size] = {}
        while True:
            walk = Walk(subgraph, factors, None)
            names = BATCH, ROW, COLUMN
            batch, row, column = map(walk.whole_index, names, shape)
            step = walk.new_index(length) if factored else walk.whole_index("step", length)
            depth = [axis for axis in walk.space.extents if axis not in names]
            with contextlib.suppress(AxisFactored):
                rows = walk.visit(left, (0 if product.type.shape[0] == 1 else batch, row, step))
                walk.depth_axes = frozenset(depth)
                return cls(walk.space, rows, walk.visit(right, (batch, column, step)), depth)

    def cone(self, root: Point) -> Iterator[Point]:
        """A point and all that it is computed from, each after its operands."""
        needed = {root}
        for point in reversed(self.space.unique_points()):
            if point in needed:
                needed.update(self.space.sources(point))
        return (point for point in self.space.unique_points() if point in needed)

    def largest_load(self, root: Point) -> Point | None:
        def elements(point: Point) -> int:
            """A small table is read for each element, and is no weight."""
            counts = self.space.volume(point.axes), point.definition.type.numel
            return min(program.typical(count, {}) for count in counts)

        loads = (point for point in self.cone(root) if point.buffer is not None)
        return max(loads, key=elements, default=None)

    @property
    def dtype(self) -> DType:
        """That of the product."""
        return self.left.definition.type.dtype

    @cached_property
    def weight(self) -> Point | None:
        """The load that brings most of the right operand's elements."""
        return self.largest_load(self.right)

    @cached_property
    def from_weight(self) -> set[Point]:
        """The weight's loads, and the points of the right operand that are computed from them."""
        found: set[Point] = set()
        buffers = {self.weight.buffer} if self.weight else set()
        for point in self.cone(self.right):
            if point.buffer in buffers or not found.isdisjoint(self.space.sources(point)):
                found.add(point)
        return found

    @property
    def is_quantised(self) -> bool:
        """Whether floats are multiplied by weights that have to be unpacked from codes."""
        if self.weight is None or not self.dtype.is_float:
            return False
        return self.weight.definition.type.dtype.is_quantised

    def stride(self, axis: str) -> Size | None:
        """Of the weight along an axis of the depth. None if it is uneven."""
        return expr.stride_of(self.weight.offset, axis) if self.weight else None

    def has_columns_in_lanes(self, lanes: int) -> bool:
        """Whether one load brings the weights of so many neighbouring columns."""
        if self.weight is None:
            return True
        ranges = self.space.ranges.with_indices({"lane": lanes})
        column = lanes * expr.symbol("vector") + expr.symbol("lane")
        return expr.stride_of(ranges.substitute(self.weight.offset, {COLUMN: column}), "lane") == 1
