"""The space that follows some products, as their batch, rows and columns.

For `(x @ w.T).view(8, 128, 12, 32).transpose(1, 2) + bias`, the product is needed at
`[0, 128*a1 + a3, 32*a2 + a4]`. So the rows are `a1` and `a3`, and the columns `a2` and `a4`.
"""

from __future__ import annotations

from dataclasses import dataclass

from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.expr import Size
from fxmlir.passes.space.spaces import Illegal, Space


@dataclass(frozen=True)
class Epilogue:
    """Each list has its axes outermost first. The batch has all that are not rows or columns."""

    space: Space
    batch: list[str]
    rows: list[str]
    columns: list[str]

    @classmethod
    def of(cls, space: Space) -> Epilogue:
        """Raises unless it can be computed on each block of the products."""
        if space.reductions or space.in_order or any(store.place for store in space.stores):
            raise Illegal("a matrix product has loops of its own")
        indices = zip(*(point.index for point in space.products), strict=True)
        in_batch, in_rows, in_columns = map(space.axes_of, indices)
        _, row, column = min(space.products, key=lambda point: point.is_statistic).index

        def ordered(axes: frozenset[str], index: Size) -> list[str]:
            def stride(axis: str) -> int:
                return space.subgraph.typical(expr.stride_of(index, axis) or 0)

            return sorted((a for a in space.extents if a in axes), key=stride, reverse=True)

        rows = ordered(in_rows - in_batch - in_columns, row)
        columns = ordered(in_columns - in_batch - in_rows, column)
        batch = [axis for axis in space.extents if axis not in (*rows, *columns)]
        return cls(space, batch, rows, columns)

    def places(self, axes: list[str], position: Size) -> dict[str, Size]:
        """Where some of its axes are, at a row-major position among them."""
        index = self.space.subgraph.sizes.unravel(position, [self.space.extents[a] for a in axes])
        return dict(zip(axes, index, strict=True))

    def mixes_dimensions(self) -> bool:
        """Whether an axis of the batch also moves along the rows or the columns."""
        within = (index for point in self.space.products for index in point.index[1:])
        return not self.space.axes_of(within).isdisjoint(self.batch)

    def position(self, axes: list[str]) -> Size:
        """The row-major position among some of its axes."""
        strides = types.contiguous_strides([self.space.extents[axis] for axis in axes])
        return expr.dot([expr.symbol(axis) for axis in axes], strides)

    def follows_groups(self) -> bool:
        """Whether its rows are those of any grouped products, which must have the same groups."""
        grouped = [p for p in self.space.products if p.definition.name == "fx.grouped_contract"]
        rows = self.position(self.rows), self.space.volume(self.rows)
        are_whole = all((p.index[1], p.definition.type.shape[1]) == rows for p in grouped)
        return are_whole and len({point.definition.operands[2] for point in grouped}) <= 1

    def first_columns(self) -> list[Size] | None:
        """Where each product's columns start, if they are all taken in order from there."""
        position = self.position(self.columns)
        starts = [p.index[2] - position for p in self.space.products if not p.is_statistic]
        return None if self.space.axes_of(starts).intersection(self.columns) else starts
