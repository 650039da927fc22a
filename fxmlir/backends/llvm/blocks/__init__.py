"""Emits a `kernel.grid` for a CPU: each op that holds or stores a block, in order.

`places` has the loops over a block, `values` its scalar ops, and `dot` its products.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from fxmlir.backends.llvm import control, narrow
from fxmlir.backends.llvm.blocks import places
from fxmlir.backends.llvm.blocks.dot import DotEmitter, Register
from fxmlir.backends.llvm.blocks.places import Array, Place
from fxmlir.backends.llvm.blocks.values import Values
from fxmlir.backends.llvm.lanes import (
    Lanes,
    apply,
    constant,
    elementwise,
    shuffle,
    transposed,
    where,
)
from fxmlir.backends.llvm.position import Position
from fxmlir.backends.llvm.workspace import Workspace
from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel import blocks
from fxmlir.dialects.kernel.blocks import Axis, BlockAxes, Dot, For, Grid, Sweep
from fxmlir.dialects.kernel.vectors import TRANSPOSED
from fxmlir.dialects.kernel.views import CheckOp

_EMITTED_IN_ORDER = (*blocks.HELD, blocks.YIELD, blocks.CONTINUE_IF, blocks.BIND, "kernel.check")
_FOLDS: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "sum": Lanes.__add__,
    "max": lambda a, b: where(b > a, b, a),
}


def work(grid: Grid) -> Size:
    """Roughly how many scalar ops a grid performs. Loading a weight counts for several."""
    axes = grid.block_axes
    total: Size = 0
    for dot in (Dot(op) for op in grid.body if op.name == blocks.DOT):
        steps = For(dot.op.parent).extent if dot.op.parent.name == blocks.FOR else 1
        outer = [name for name in blocks.names_in_scope(dot.op) if name in expr.symbols(steps)]
        steps = expr.maximum(expr.substitute(steps, dict.fromkeys(outer, 0)), 1) if outer else steps
        weights = expr.product(axes[name].size for name in (dot.columns, *dot.groups, *dot.depth))
        total += steps * weights * (axes[dot.rows].size + 4)
    return total * grid.programs


class GridEmitter:
    def __init__(self, grid: Grid, workspace: Workspace, values: Values, status: ir.Value) -> None:
        self.status = status
        self.grid = grid
        self.workspace = workspace
        self.values = values
        self.axes = grid.block_axes
        self.varies = BlockAxes(grid)

    def emit(self, outside: Position, begin: Lanes, end: Lanes) -> None:
        """A range of the grid's points, in row-major order."""
        with control.loop(begin, end) as rest:
            names = {}
            for axis, extent in reversed(self.grid.extents.items()):
                count = outside.index(extent)
                names[axis] = elementwise("arith.remui", None, rest, count)
                rest = elementwise("arith.divui", None, rest, count)
            self.run(ops.children(self.grid.op), Place(outside.inside(names)))

    def named(self, names: Sequence[str]) -> list[Axis]:
        return [self.axes[name] for name in names]

    def array_for(self, value: ir.Value, names: Sequence[str]) -> Array:
        dtype = attributes.dtype_of(value.type)
        return Array(self.workspace, dtype, self.named(names), self.grid.lanes)

    def sweep(
        self, op: ir.Operation, place: Place, names: Sequence[str], body: Callable[[Place], None]
    ) -> None:
        view = Sweep(op)
        place.scope().each(self.named(names), view.lanes(self.grid), body, merged=view.merged)

    def compute_into(self, array: Array, value: ir.Value, place: Place) -> None:
        array.store(place, self.values.at(place, value))

    def transpose_into(self, array: Array, value: ir.Value, place: Place, merged: int) -> None:
        """Computes squares of eight by eight, with lanes along the array's first axis."""
        rows, *middle = array.axes[:-merged]
        last = array.axes[-merged:]
        columns = places.as_one(last)

        def square(first: Size, extent: Size, here: Place, number: Size) -> None:
            runs = []
            for step in range(TRANSPOSED):
                at = places.clamped(first + step, extent, TRANSPOSED)
                x = self.values.at(here.at(**{columns.name: at}).apart(last), value)
                runs.append(narrow.to_bits(x.spread(TRANSPOSED), array.dtype))
            for step, x in enumerate(transposed(runs)):
                row = here.scope().at(**{rows.name: TRANSPOSED * number + step})
                vector = row.in_lanes(columns.name, first, TRANSPOSED).apart(last)
                array.store(vector, narrow.from_bits(x, array.dtype))

        with place.along(middle) as outer:
            extent = outer.resolve(columns.extent)
            counts = expr.ceildiv(extent, TRANSPOSED), -(-columns.size // TRANSPOSED)
            with outer.loop(0, *counts) as (inside, number):
                body = functools.partial(square, TRANSPOSED * number, extent)
                inside.in_vectors(rows, TRANSPOSED, body)

    def filled(self, place: Place, value: ir.Value, names: Sequence[str]) -> Array:
        array = self.array_for(value, names)
        body = functools.partial(self.compute_into, array, value)
        place.scope().each(array.axes, self.grid.lanes, body)
        return array

    def run(self, body: Sequence[ir.Operation], place: Place) -> None:
        """Ops of a grid or of a loop. Scalar ones wait until one of these needs them."""
        stores: list[ir.Operation] = []
        for number, op in enumerate(body):
            if op.name == "kernel.store":
                stores.append(op)
            elif op.name in _EMITTED_IN_ORDER:
                self.store(stores, place)
                stores = []
                if op.name == blocks.CONTINUE_IF:
                    skips = self.values.at(place.scope(), op.operands[0])
                    with control.only_if(apply("xor", skips, 1)):
                        self.run(body[number + 1 :], place.scope())
                    return
                if op.name == blocks.BIND:
                    bind = blocks.Bind(op)
                    value = self.values.at(place.scope(), op.operands[0])
                    place = place.naming(bind.name, value, bind.most + 1)
                    continue
                with op.location:
                    self.perform(op, place)
        self.store(stores, place)

    def perform(self, op: ir.Operation, place: Place) -> None:
        held = self.values.held
        match op.name:
            case blocks.STAGE:
                array = self.array_for(op.result, Sweep(op).axes)
                if Sweep(op).transposes:
                    self.transpose_into(array, op.operands[0], place.scope(), Sweep(op).merged)
                else:
                    body = functools.partial(self.compute_into, array, op.operands[0])
                    self.sweep(op, place, Sweep(op).axes, body)
                held[op.result] = array
            case blocks.REDUCE:
                held[op.result] = self.reduce(op, place)
            case blocks.DOT:
                held[op.result] = self.dot(Dot(op), place)
            case blocks.FOR:
                self.loop(For(op), place)
            case blocks.YIELD:
                self.carry(For(op.parent), place)
            case _:
                self.check(op, place)

    def store(self, stores: Sequence[ir.Operation], place: Place) -> None:
        """Those over the same axes share their loops."""
        for names, alike in itertools.groupby(stores, key=self.varies.read_by):
            together = list(alike)
            body = functools.partial(self.values.store, stores=together)
            lanes = min(Sweep(op).lanes(self.grid) for op in together)
            place.scope().each(self.named(names), lanes, body)

    def check(self, op: ir.Operation, place: Place) -> None:
        code = 1 + fx.ERRORS.index(CheckOp(op).error)
        with place.scope().along(self.named(self.varies.read_by(op))) as point:
            failed = apply("xor", self.values.at(point, op.operands[0]), 1)
            with control.only_if(failed):
                control.store(self.status, point.index(code))

    def reduce(self, op: ir.Operation, place: Place) -> Array:
        kind = Sweep(op).kind
        result = self.array_for(op.result, self.varies[op.result])
        lanes = Sweep(op).lanes(self.grid)
        identity = fx.identity(kind, result.dtype)
        with place.scope().along(result.axes) as point:
            total = Register(self.workspace, constant(identity, result.dtype, lanes))

            def take(here: Place) -> None:
                width = here.position.width
                x = self.values.at(here, op.operands[0]).spread(max(width, 1))
                if here.position.mask is not None:
                    x = where(here.position.mask, x, identity)
                if x.width < lanes:
                    rest = constant(identity, x.dtype, x.width)
                    x = shuffle(x, rest, [min(lane, x.width) for lane in range(lanes)])
                total.set(_FOLDS[kind](total.get(), x))

            self.sweep(op, point, Sweep(op).axes, take)
            result.store(point, total.get().fold(_FOLDS[kind]))
        return result

    def dot(self, dot: Dot, place: Place) -> Array:
        carried = self.updated_by(dot)
        if carried is None:
            result = self.array_for(dot.op.result, (dot.rows, dot.columns))
        else:
            result = self.values.held[carried]
        DotEmitter(dot, self.axes, self.values, self.workspace).emit(place.scope(), result)
        return result

    def updated_by(self, dot: Dot) -> ir.Value | None:
        """The carried block that a dot's result replaces, if the dot is the last to read it."""
        if dot.op.parent.name != blocks.FOR:
            return None
        loop = For(dot.op.parent)
        if loop.yielded.count(dot.op.result) != 1:
            return None
        number = loop.yielded.index(dot.op.result)
        body = ops.children(loop.op)
        later = [op for child in body[body.index(dot.op) + 1 :] for op in ops.walk(child)]
        read = [dot.left, dot.right, *dot.per_group]
        read += (x for op in later for x in blocks.scalar_operands(op))
        carried = loop.arguments[number]
        is_alike = tuple(loop.carries[number]) == (dot.rows, dot.columns)
        may_skip = any(op.name == blocks.CONTINUE_IF for op in later)
        return carried if is_alike and not may_skip and carried not in blocks.cone(read) else None

    def loop(self, loop: For, place: Place) -> None:
        carried = zip(loop.op.operands, loop.arguments, loop.op.results, loop.carries, strict=True)
        for start, argument, result, names in carried:
            array = self.filled(place, start, names)
            self.values.held.update({argument: array, result: array})
        with control.loop(place.index(0), place.index(loop.extent)) as step:
            self.run(ops.children(loop.op), place.naming(loop.axis, step, loop.extent))

    def carry(self, loop: For, place: Place) -> None:
        """Through copies, since a new block may be computed from any of the old ones."""
        held = self.values.held
        pairs = zip(loop.arguments, loop.yielded, loop.carries, strict=True)
        copies = []
        for argument, value, names in pairs:
            if held.get(value) is not held[argument]:
                copies.append((self.filled(place, value, names), held[argument]))
        for copy, array in copies:
            body = functools.partial(_copy, copy, array)
            place.scope().each(array.axes, self.grid.lanes, body)


def _copy(source: Array, target: Array, place: Place) -> None:
    target.store(place, source.load(place))
