"""Builds a `kernel.grid`: its axes, its loops, and the scalar ops of prologues and epilogues."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import DType
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel import blocks
from fxmlir.dialects.kernel.blocks import Axis
from fxmlir.passes.schedule import scalars
from fxmlir.passes.schedule.points import LoweringContext, PointLowering
from fxmlir.passes.space import Point, Space
from fxmlir.passes.space.epilogues import Epilogue

ROWS = "m"
COLUMNS = "n"

Places = Mapping[str, Size]  # for each axis of a space, an expression of the grid's axes


class RowGroup(NamedTuple):
    """The rows of a grouped product that take one matrix."""

    number: Size
    start: Size
    length: Size


class BlockLowering(PointLowering):
    """Emits the points of a space that are asked for. `values` must already have its products."""

    def __init__(self, builder: GridBuilder, space: Space, places: Places) -> None:
        super().__init__(space, {}, builder.context)
        self.builder = builder
        self.places = places

    def renamed(self, e: Size) -> Size:
        return self.builder.ranges.substitute(super().renamed(e), self.places)

    def of(self, root: Point) -> ir.Value:
        pending = [root]
        while pending:
            point = pending[-1]
            if point not in self.values:
                if missing := [x for x in self.space.sources(point) if x not in self.values]:
                    pending += reversed(missing)
                    continue
                with point.definition.op.location:
                    self.values[point] = self.value(point)
            pending.pop()
        return self.values[root]

    def converted(self, point: Point, dtype: DType) -> ir.Value:
        return scalars.cast(self.of(point), point.definition.type.dtype, dtype)


class GridBuilder:
    """Ops are made at the current insertion point, which `building` moves into the grid."""

    def __init__(self, epilogue: Epilogue, context: LoweringContext) -> None:
        self.epilogue = epilogue
        self.context = context
        self.ranges = epilogue.space.subgraph.sizes.with_indices({})
        self.extents: dict[str, Size] = {}
        self.block_axes: dict[str, Axis] = {}
        self.places: dict[str, Size] = {}  # of the epilogue's axes
        self.attributes: dict[str, Any] = {}
        self.choose_group: Callable[[GridBuilder], RowGroup] | None = None  # for a grouped product
        self._group: RowGroup | None = None
        self._open_loops = contextlib.ExitStack()
        self._serials = itertools.count()
        for axis in epilogue.batch:
            self.places[axis] = self.add_grid_axis(epilogue.space.extents[axis])

    # Axes

    def fresh(self, letter: str) -> str:
        return f"{letter}{next(self._serials)}"

    def add_grid_axis(self, extent: Size) -> Size:
        if extent == 1:
            return 0
        name = f"i{len(self.extents)}"
        self.extents[name] = extent
        self.ranges.add_index(name, extent)
        return expr.symbol(name)

    def add_block_axis(self, axis: Axis) -> Size:
        self.block_axes[axis.name] = axis
        self.ranges.add_index(axis.name, axis.size)
        return 0 if axis.size == 1 else expr.symbol(axis.name)

    def count_blocks(self, extent: Size, size: int) -> Size:
        is_one = self.ranges.nonnegative(size - extent) and self.ranges.nonnegative(extent - 1)
        return 1 if is_one else expr.ceildiv(extent, size)

    def block_of(self, name: str, extent: Size, size: int, number: Size) -> Size:
        """Adds a block axis over the block with this number. Returns the position in the whole."""
        if expr.exact_quotient(extent, size) is not None:
            inside: Size = size
        else:
            inside = self.ranges.minimum(extent - size * number, size)
        return size * number + self.add_block_axis(Axis(name, inside, size))

    def tile(self, sizes: Mapping[str, int]) -> None:
        """Cuts `ROWS` and `COLUMNS` into blocks of these sizes. The first is outermost."""
        space = self.epilogue.space
        own = {ROWS: self.epilogue.rows, COLUMNS: self.epilogue.columns}
        extents = {name: space.volume(own[name]) for name in sizes}
        cut = [name for name in sizes if name == COLUMNS or self.choose_group is None]
        numbers = {n: self.add_grid_axis(self.count_blocks(extents[n], sizes[n])) for n in cut}
        starts: dict[str, Size] = dict.fromkeys(sizes, 0)
        if self.choose_group is not None:
            self._group = self.choose_group(self)
            starts[ROWS] = self._group.start
            extents[ROWS] = self._group.length
            numbers[ROWS] = self._repeat_the_rest(expr.ceildiv(extents[ROWS], sizes[ROWS]))
        for name in (ROWS, COLUMNS):
            position = starts[name] + self.block_of(name, extents[name], sizes[name], numbers[name])
            self.places |= self.epilogue.places(own[name], position)

    def index_of(self, point: Point, places: Places) -> list[Size]:
        """Of a product. A grouped one has its group in the place of the batch."""
        batch, *rest = (self.ranges.substitute(index, places) for index in point.index)
        return [batch if self._group is None else self._group.number, *rest]

    # Ops

    @contextlib.contextmanager
    def building(self) -> Iterator[ir.Operation]:
        """Its axes are written down at the end, since its products add some."""
        op = ops.create(blocks.GRID, attrs={"phase": 0}, regions=1)
        with ir.InsertionPoint(op.regions[0].blocks.append()), self._open_loops:
            yield op
        names, extents, sizes = zip(*self.block_axes.values(), strict=True)
        found = {"axes": list(self.extents), "extents": list(self.extents.values())}
        found |= {"block_axes": list(names), "block_extents": list(extents)}
        for name, value in {**found, "block_sizes": sizes, **self.attributes}.items():
            attributes.put(op, name, value)
        ops.erase_unused(blocks.Grid(op).body, _only_computes)

    def loop(
        self,
        axis: str,
        extent: Size,
        carried: Sequence[tuple[ir.Value, Sequence[str]]],
        step: Callable[..., Sequence[ir.Value]],
    ) -> list[ir.Value]:
        """`carried` has each block's first value and its axes. `step` gives the next ones."""
        starts = [value for value, _ in carried]
        types = [value.type for value in starts]
        attrs = {"axis": axis, "extent": extent, "carries": [axes for _, axes in carried]}
        op = ops.create(blocks.FOR, types, starts, attrs, regions=1)
        body = op.regions[0].blocks.append(*types)
        with ir.InsertionPoint(body):
            ops.create(blocks.YIELD, [], step(*body.arguments))
        return list(op.results)

    def _repeat_the_rest(self, extent: Size) -> Size:
        """Opens a loop that lasts to the end of the grid. Returns its axis."""
        axis = self.fresh("r")
        self.ranges.add_index(axis, extent)
        op = ops.create(
            blocks.FOR, attrs={"axis": axis, "extent": extent, "carries": []}, regions=1
        )
        self._open_loops.enter_context(ir.InsertionPoint(op.regions[0].blocks.append()))
        self._open_loops.callback(ops.create, blocks.YIELD)
        return expr.symbol(axis)

    def bind(self, value: ir.Value, most: Size) -> Size:
        """A name by which expressions can use an integer from 0 to `most`."""
        name = self.fresh("c")
        self.ranges.add_index(name, most + 1)
        ops.create(blocks.BIND, [], [value], {"name": name, "most": most})
        return expr.symbol(name)

    def store(self, products: Mapping[Point, ir.Value]) -> None:
        """Emits the epilogue."""
        lowering = BlockLowering(self, self.epilogue.space, self.places)
        lowering.values.update(products)
        for store in self.epilogue.space.stores:
            lowering.of(store.point)
        for store in self.epilogue.space.stores:
            lowering.store(store, owners=1)


def _only_computes(op: ir.Operation) -> bool:
    return bool(op.results) and not op.regions


def stage(x: ir.Value, axes: Sequence[str]) -> ir.Value:
    return ops.create(blocks.STAGE, [x.type], [x], {"axes": list(axes)}).result


def reduce(x: ir.Value, kind: str, axes: Sequence[str]) -> ir.Value:
    return ops.create(blocks.REDUCE, [x.type], [x], {"kind": kind, "axes": list(axes)}).result


def dot(
    left: ir.Value, right: ir.Value, total: ir.Value, *per_group: ir.Value | None, **attrs: Any
) -> ir.Value:
    operands = [left, right, total, *filter(None, per_group)]
    given = {name: value for name, value in attrs.items() if value}
    return ops.create(blocks.DOT, [total.type], operands, given).result
