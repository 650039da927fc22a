"""Emits a `kernel.dot`, a tile of registers at a time.

With lanes along the columns, a tile of 6 rows by 2 vectors takes in an outer product at each step:

    for each tile of columns:
      copy its part of the right operand to a panel, unless that is read in place
      for each tile of rows:
        for k:  sums[r][v] += broadcast(left[r, k]) * right[k, vector v]
        result[r, vector v] = total[r, vector v] + sums[r][v]

With lanes along the depth, each sum is a vector that is folded at the end. Either way an element is
summed in the same order whatever the tile, so its bits do not depend on the other rows.

A last tile of rows is filled with zeros, or with the last row again, and stores those sums past the
block's extent.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from fxmlir.backends.llvm import control, narrow
from fxmlir.backends.llvm.blocks import multiplies, places
from fxmlir.backends.llvm.blocks.places import Array, Place
from fxmlir.backends.llvm.blocks.values import Values
from fxmlir.backends.llvm.control import FirstLanes
from fxmlir.backends.llvm.lanes import Lanes, constant, fma, make, shuffle, transposed, where
from fxmlir.backends.llvm.lookups import PairTable
from fxmlir.backends.llvm.workspace import Workspace
from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import I16, I32, DType
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.multiplies import BY_NAME
from fxmlir.dialects.kernel.blocks import LOOK_UP, TABLE_ENTRIES, Axis, Dot, Placement
from fxmlir.dialects.kernel.vectors import TRANSPOSED

Step = Callable[[Place, Size], None]  # is given the place of a step, and its number in the panel
Locate = Callable[[Place], Place]  # adds one of a tile's columns, or vectors of them, to a place


class Register:
    """A variable, which LLVM keeps in a register."""

    def __init__(self, workspace: Workspace, start: Lanes) -> None:
        self.dtype = start.dtype
        self.width = start.width
        self.address = control.allocate(workspace.function, start.dtype, 1, start.width)
        self.set(start)

    def get(self) -> Lanes:
        return control.load(self.address, self.dtype, self.width)

    def set(self, x: Lanes) -> None:
        control.store(self.address, x)


def _fold_together(vectors: Sequence[Lanes]) -> Lanes:
    """The sum of each, as a lane. It adds halves as `Lanes.fold` does, in fewer instructions."""
    while len(vectors).bit_count() > 1:
        vectors = [*vectors, vectors[0]]
    length = vectors[0].width  # of what is left of each, in the vectors that hold several
    while length > 1:
        half = length // 2
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        lanes = vectors[0].width * min(len(vectors), 2)
        low = [lane for lane in range(lanes) if lane % length < half]
        high = [lane + half for lane in low]
        vectors = [shuffle(a, b, low) + shuffle(a, b, high) for a, b in pairs]
        length = half
    return vectors[0]


class DotEmitter:
    def __init__(
        self, dot: Dot, axes: Mapping[str, Axis], values: Values, workspace: Workspace
    ) -> None:
        self.dot = dot
        self.values = values
        self.workspace = workspace
        self.instruction = BY_NAME[dot.instruction]
        self.multiply = multiplies.BY_NAME[dot.instruction]
        self.rows = axes[dot.rows]
        self.columns = axes[dot.columns]
        self.tile_rows, self.tile_columns = dot.tile
        self.lanes = dot.lanes
        self.lane_axis = axes[dot.lane_axis]
        self.is_outer_product = dot.lane_axis == dot.columns
        self.unrolled = dot.unrolled
        self.groups = [axes[name] for name in dot.groups]
        self.depth = [axes[name] for name in dot.depth]
        takes_words = self.instruction.depth > 1
        # The axis whose elements the instruction takes together, in one lane.
        self.word = self.depth.pop() if takes_words and self.is_outer_product else None
        self.operand_dtype: DType = I32 if takes_words else self.instruction.operand
        self.total_dtype = attributes.dtype_of(dot.total.type)
        self.vectors = self.tile_columns // (self.lanes if self.is_outer_product else 1)
        held = values.held.get(dot.left)
        self.padded_left = held if held is not None and held.axes[:1] == [self.rows] else None
        self.look_up = ops.producer(dot.right, LOOK_UP)
        self.table: PairTable | None = None
        if self.look_up is not None:
            entries = values.held[self.look_up.operands[0]].base
            self.table = PairTable(control.load(entries, I16, TABLE_ENTRIES))
        self.panel: ir.Value | None = None
        if dot.placement is not Placement.IN_PLACE:
            steps = math.prod(map(self.steps_along, (*self.groups, *self.depth)))
            self.panel = workspace.array(self.operand_dtype, steps * self.vectors * self.lanes)

    # Loops

    def steps_along(self, axis: Axis) -> int:
        if axis == self.lane_axis:
            return -(-axis.size // (self.lanes * self.instruction.depth))
        is_padded = self.dot.placement is Placement.TRANSPOSED and axis == self.depth[-1]
        return axis.size + (-axis.size % TRANSPOSED if is_padded else 0)

    def over(self, axes: Sequence[Axis], place: Place, number: Size, body: Step) -> None:
        """Calls `body` for each step along these axes. `number` counts the steps outside them."""
        if not axes:
            body(place, number)
            return
        axis, *inner = axes
        first = number * self.steps_along(axis)
        if axis == self.lane_axis:
            width = self.lanes * self.instruction.depth
            place.in_vectors(axis, width, lambda at, n: self.over(inner, at, first + n, body))
        elif axis.name in self.unrolled:
            for count, point in enumerate(places.unrolled(place, [axis])):
                self.over(inner, point, first + count, body)
        else:
            with place.along([axis]) as inside:
                self.over(inner, inside, first + inside.axes[axis.name], body)

    def emit(self, place: Place, result: Array) -> None:
        extent = place.resolve(self.rows.extent)
        if self.padded_left is not None and places.remainders(extent, self.tile_rows) != {0}:
            end = self.tile_rows * expr.ceildiv(extent, self.tile_rows)
            self.padded_left.clear(place, extent, end)  # what was there may be slow to multiply
        if self.is_outer_product:
            self.over_vectors_of_columns(place, result)
        else:
            self.over_single_columns(place, result)

    def over_vectors_of_columns(self, place: Place, result: Array) -> None:
        """Whole tiles, and then what is left of the columns a vector at a time."""
        name, extent, size = self.columns
        extent = place.resolve(extent)
        lanes = self.lanes

        def vector(first: Size) -> Locate:
            return lambda at: at.in_lanes(name, first, lanes, at.position.mask)

        whole = expr.floordiv(extent, self.tile_columns)
        if whole != 0:
            with place.loop(0, whole, size // self.tile_columns) as (inside, tile):
                run = self.dot.run or self.tile_columns
                runs = (run * (tile + whole * n) for n in range(self.tile_columns // run))
                starts = [first + at for first in runs for at in range(0, run, lanes)]
                columns = list(map(vector, starts))
                self.column_tile(columns[0](inside), starts, columns, columns, result)
        if places.remainders(extent, self.tile_columns) == {0}:
            return
        bounds = whole * self.vectors, expr.ceildiv(extent, lanes)
        with place.loop(*bounds, size // lanes) as (inside, number):
            start = lanes * number
            tail = None
            if places.remainders(extent, lanes) != {0}:
                count = expr.minimum(extent - start, lanes)
                tail = FirstLanes(count if isinstance(count, int) else inside.index(count), lanes)
            columns = [vector(start)]
            masked = inside.in_lanes(name, start, lanes, tail)
            self.column_tile(masked, [start], columns, columns, result)

    def over_single_columns(self, place: Place, result: Array) -> None:
        """The sums of a row of a tile end as the lanes of one short vector."""
        name, extent, size = self.columns
        extent = place.resolve(extent)
        count = self.tile_columns
        tiles = expr.ceildiv(extent, count)

        def column(at: Size) -> Locate:
            return lambda here: here.at(**{name: places.clamped(at, extent, count)})

        with place.loop(0, tiles, size // count) as (inside, tile):
            first, step = (tile, tiles) if self.dot.run else (count * tile, 1)
            starts = [first + c * step for c in range(count)]

            def all_columns(here: Place) -> Place:
                width = 1 << (count - 1).bit_length()
                tail = FirstLanes(count, width) if count < width else None
                return here.scope().in_lanes(name, first, width, tail, step)

            self.column_tile(inside, starts, list(map(column, starts)), [all_columns], result)

    def column_tile(
        self,
        place: Place,
        starts: Sequence[Size],
        read: Sequence[Locate],
        stored: Sequence[Locate],
        result: Array,
    ) -> None:
        is_whole = len(starts) * self.lanes % TRANSPOSED == 0
        if self.dot.placement is Placement.TRANSPOSED and is_whole:
            self.transpose_right(place, starts[0], len(starts) * self.lanes)
        elif self.panel is not None:
            copy = functools.partial(self.copy_right, read)
            self.over([*self.groups, *self.depth], place.scope(), 0, copy)
        extent = place.resolve(self.rows.extent)
        tiles = expr.ceildiv(extent, self.tile_rows)
        with place.loop(0, tiles, self.rows.size // self.tile_rows) as (inside, tile):
            rows = [self.tile_rows * tile + r for r in range(self.tile_rows)]
            clamped = list(rows)
            if self.padded_left is None:
                clamped[1:] = (places.clamped(at, extent, self.tile_rows) for at in rows[1:])
            sums = self.tile(inside, clamped, read, stored)
            for (row, column), x in zip(itertools.product(rows, stored), sums, strict=True):
                result.store(column(inside.at(**{self.rows.name: row})), x)

    # Operands

    def operand(self, place: Place, value: ir.Value) -> Lanes:
        """What the instruction takes of a value in one step."""
        dtype = self.instruction.operand
        if self.word is not None:
            parts = (self.values.at(at, value) for at in places.unrolled(place, [self.word]))
            bits = (narrow.extended(narrow.to_bits(x, dtype), signed=False) for x in parts)
            shifted = (x << dtype.bits * number for number, x in enumerate(bits))
            return functools.reduce(Lanes.__or__, shifted).spread(self.lanes)
        x = self.values.at(place, value)
        if self.is_outer_product:
            return x.spread(self.lanes)
        x = narrow.to_bits(x, dtype).spread(place.position.width)
        if place.position.mask is not None:
            x = where(place.position.mask, x, 0)
        return x if x.width == self.lanes else make("vector.bitcast", I32, self.lanes, x.ir)

    def right_operand(self, place: Place) -> Lanes:
        if self.look_up is None or self.table is None:
            return self.operand(place, self.dot.right)
        return self.table.look_up(self.operand(place, self.look_up.operands[1]))

    def in_panel(self, place: Place, step: Size, offset: Size) -> ir.Value:
        assert self.panel is not None
        position = place.index(step * self.vectors * self.lanes + offset)
        return control.element(self.panel, self.operand_dtype, position)

    def right(self, place: Place, step: Size, number: int, column: Locate) -> Lanes:
        if self.panel is None:
            return self.right_operand(column(place))
        address = self.in_panel(place, step, number * self.lanes)
        return control.load(address, self.operand_dtype, self.lanes)

    def copy_right(self, columns: Sequence[Locate], place: Place, step: Size) -> None:
        for number, column in enumerate(columns):
            address = self.in_panel(place, step, number * self.lanes)
            control.store(address, self.right_operand(column(place)))

    def transpose_right(self, place: Place, start: Size, count: int) -> None:
        """Computes eight steps of eight columns with lanes along the depth, and transposes them."""
        *outer, last = *self.groups, *self.depth
        extent = place.resolve(self.columns.extent)

        def transpose(first: Size, offset: Size, here: Place, number: Size) -> None:
            columns = (start + offset + c for c in range(TRANSPOSED))
            clamped = (places.clamped(at, extent, self.lanes) for at in columns)
            points = (here.at(**{self.columns.name: at}) for at in clamped)
            runs = [self.values.at(at, self.dot.right).spread(TRANSPOSED) for at in points]
            for step, x in enumerate(transposed(runs)):
                control.store(self.in_panel(here, first + TRANSPOSED * number + step, offset), x)

        def along_last(offset: Size, here: Place, number: Size) -> None:
            body = functools.partial(transpose, number * self.steps_along(last), offset)
            here.in_vectors(last, TRANSPOSED, body)

        with place.loop(0, count // TRANSPOSED, count // TRANSPOSED) as (inside, eighth):
            self.over(outer, inside, 0, functools.partial(along_last, TRANSPOSED * eighth))

    # Sums

    def zeros(self) -> Lanes:
        return constant(0, self.total_dtype, self.lanes)

    def of_cell(self, place: Place, row: Size, column: Locate, value: ir.Value) -> Lanes:
        """A value of one group, for one of a tile's sums."""
        row = places.clamped(row, place.resolve(self.rows.extent), self.tile_rows)
        return self.values.at(column(place.at(**{self.rows.name: row})), value)

    def group(
        self, place: Place, number: Size, rows: Sequence[Size], columns: Sequence[Locate]
    ) -> list[Lanes]:
        """The sums over the depth, row by row."""
        zeros = constant(0, self.instruction.accumulator, self.lanes)
        sums = [[Register(self.workspace, zeros) for _ in columns] for _ in rows]
        loops = list(self.depth)
        fields: list[Axis] = []  # of one element of the weight, which is then loaded once
        while loops and loops[-1].name in self.unrolled:
            fields.insert(0, loops.pop())
        count = math.prod(axis.size for axis in fields)
        order = list(itertools.product(range(count), range(len(rows)), range(len(columns))))
        if len(columns) > len(rows):  # the fewer operands wait in registers
            order.sort(key=lambda multiply: multiply[2])

        def step(here: Place, number: Size) -> None:
            points = list(places.unrolled(here, fields))

            @functools.cache
            def left(field: int, r: int) -> Lanes:
                return self.operand(points[field].at(**{self.rows.name: rows[r]}), self.dot.left)

            @functools.cache
            def right(field: int, c: int) -> Lanes:
                return self.right(points[field], count * number + field, c, columns[c])

            for field, r, c in order:
                sums[r][c].set(self.multiply(sums[r][c].get(), left(field, r), right(field, c)))

        self.over(loops, place, number, step)
        return [register.get() for row in sums for register in row]

    def add_group(
        self, place: Place, cell: tuple[Size, Locate], partial: Lanes, total: Lanes | None
    ) -> Lanes:
        if self.dot.scale is None:
            return partial if total is None else total + partial
        if partial.dtype is not self.total_dtype:
            partial = partial.convert("sitofp", self.total_dtype)
        if self.dot.correction is not None:
            partial += self.of_cell(place, *cell, self.dot.correction)
        total = fma(partial, self.of_cell(place, *cell, self.dot.scale), total or self.zeros())
        if self.dot.offset is None:
            return total
        return total + self.of_cell(place, *cell, self.dot.offset)

    def starts_from_zero(self) -> bool:
        source = ops.producer(self.dot.total, "arith.constant")
        return source is not None and attributes.get(source, "value") == 0

    def tile(
        self,
        place: Place,
        rows: Sequence[Size],
        columns: Sequence[Locate],
        stored: Sequence[Locate],
    ) -> list[Lanes]:
        """Its results, row by row: one for each of `stored`."""
        cells = list(itertools.product(rows, columns))

        def given(row: Size, column: Locate) -> Lanes | None:
            if self.starts_from_zero():
                return None
            if self.dot.total not in self.values.held:
                row = places.clamped(row, place.resolve(self.rows.extent), self.tile_rows)
            return self.values.at(column(place.at(**{self.rows.name: row})), self.dot.total)

        def start(row: Size, column: Locate) -> Lanes | None:
            return given(row, column) if self.is_outer_product else None

        if self.groups:
            starts = ((start(*cell) or self.zeros()).spread(self.lanes) for cell in cells)
            totals = [Register(self.workspace, x) for x in starts]

            def add(here: Place, number: Size) -> None:
                partials = self.group(here, number, rows, columns)
                for cell, partial, total in zip(cells, partials, totals, strict=True):
                    total.set(self.add_group(here, cell, partial, total.get()))

            self.over(self.groups, place, 0, add)
            sums = [total.get() for total in totals]
        else:
            pairs = zip(cells, self.group(place, 0, rows, columns), strict=True)
            sums = [self.add_group(place, cell, x, start(*cell)) for cell, x in pairs]
        if self.is_outer_product:
            return sums
        count = len(columns)
        folded = [_fold_together(sums[at : at + count]) for at in range(0, len(sums), count)]
        earlier = (given(row, stored[0]) for row in rows)
        return [x if y is None else y + x for x, y in zip(folded, earlier, strict=True)]
