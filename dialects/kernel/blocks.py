"""Block ops: how the kinds `matmul` and `attention` are written in kernel form.

A `kernel.grid` runs its body once for each point of its `axes`, on any thread. The body holds the
scalar ops of a nest, and works on *blocks*: as in a nest, a value varies along the `block_axes`
that its loads mention. A 96 by 128 block of `relu(x @ w)`, with the depth in three steps, is:

    "kernel.grid"() ({
      %sum = "kernel.for"(%zero) ({
      ^bb0(%total: f32):
        %x = "kernel.load"(%arg0) {at = "768*(96*i0 + m) + 256*k0 + k1"}
        %left = "kernel.stage"(%x) {axes = ["m", "k1"]}
        %right = "kernel.load"(%arg1) {at = "512*(256*k0 + k1) + 128*i1 + n"}
        %next = "kernel.dot"(%left, %right, %total) {rows = "m", columns = "n", depth = ["k1"]}
        "kernel.yield"(%next)
      }) {axis = "k0", extent = 3, carries = [["m", "n"]]}
      %relu = arith.maximumf %sum, %zero
      "kernel.store"(%arg2, %relu) {at = "512*(96*i0 + m) + 128*i1 + n"}
    }) {axes = ["i0", "i1"], block_axes = ["m", "n", "k1"], block_sizes = [96, 128, 256], ...}

A block axis has a static *size*, and an *extent* that is smaller in a last block. A GPU holds each
value as a tensor of those sizes. A CPU computes a value where it is used, a vector at a time, and
keeps in a thread's own memory only the results of the ops in `HELD`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.declared import (
    Declared,
    OpView,
    flag,
    integer,
    list_of,
    one_of,
    optional,
    pair,
    size,
    string,
)
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.fx import program
from fxmlir.dialects.kernel.vectors import TRANSPOSED
from fxmlir.dialects.kernel.views import AddressedOp, StepOp

GRID = "kernel.grid"
FOR = "kernel.for"
YIELD = "kernel.yield"
CONTINUE_IF = "kernel.continue_if"
BIND = "kernel.bind"
STAGE = "kernel.stage"
DOT = "kernel.dot"
REDUCE = "kernel.block_reduce"
LOOK_UP = "kernel.look_up"
TABLE_ENTRIES = 16  # the most that a table in registers has
HELD = (FOR, STAGE, DOT, REDUCE)


class Axis(NamedTuple):
    name: str
    extent: Size  # it may depend on the axes of the grid, of loops and of the block
    size: int  # the most that the extent can be


class Placement(enum.StrEnum):
    """Where a CPU's innermost loop finds the right operand of a dot."""

    IN_PLACE = enum.auto()  # it loads and converts it as it goes
    COPIED = enum.auto()  # in a panel, which is made once for all the rows
    TRANSPOSED = enum.auto()  # likewise, from loads that run along the depth


class Grid(StepOp):
    """A `kernel.grid`."""

    axis_names = Declared(list_of(string), name="axes")
    axis_extents = Declared(list_of(size), name="extents")
    block_names = Declared(list_of(string), name="block_axes")
    block_extents = Declared(list_of(size))
    block_sizes = Declared(list_of(integer))
    lanes = Declared(integer, default=1)  # how many elements a CPU takes at a time, outside a dot
    warps = Declared(integer, default=1)
    stages = Declared(integer, default=1)  # how many steps of a loop a GPU has in flight

    @property
    def extents(self) -> dict[str, Size]:
        return dict(zip(self.axis_names, self.axis_extents, strict=True))

    @property
    def block_axes(self) -> dict[str, Axis]:
        axes = map(Axis, self.block_names, self.block_extents, self.block_sizes)
        return {axis.name: axis for axis in axes}

    @property
    def programs(self) -> Size:
        return expr.product(self.axis_extents)

    @property
    def body(self) -> list[ir.Operation]:
        """All the ops in it, those in its loops too."""
        return list(ops.walk(self.op))[1:]

    @property
    def ranges(self) -> Ranges:
        """What is known of the sizes, and of each kind of axis."""
        body = self.body
        extents = self.extents | {x.name: x.most + 1 for x in map(Bind, named(body, BIND))}
        extents |= {loop.axis: loop.extent for loop in map(For, named(body, FOR))}
        extents |= dict(zip(self.block_names, self.block_sizes, strict=True))
        return program.ranges_of(self.function.symbols).with_indices(extents)


class For(OpView):
    """A `kernel.for`."""

    axis = Declared(string)
    extent = Declared(size)
    carries = Declared(list_of(list_of(string)))  # the block axes of each value that it carries

    @property
    def arguments(self) -> list[ir.Value]:
        return list(ops.body(self.op).arguments)

    @property
    def yielded(self) -> list[ir.Value]:
        return list(ops.children(self.op)[-1].operands)


class Bind(OpView):
    """A `kernel.bind`."""

    name = Declared(string)
    most = Declared(size)


class Sweep(OpView):
    """An op for which a CPU loops over a block: a stage, a reduction or a store."""

    axes = Declared(list_of(string))  # a stage's, outermost first, or those that a reduction folds
    kind = Declared(string)  # of a reduction
    own_lanes = Declared(optional(integer), name="lanes", default=None)
    merged = Declared(integer, default=1)  # how many of the last axes its vectors run along, as one
    # Of a stage: whether it is computed with vectors along its first axis, which it transposes.
    transposes = Declared(flag, default=False)

    def lanes(self, grid: Grid) -> int:
        return self.own_lanes or grid.lanes


class Dot(OpView):
    """A `kernel.dot`. The attributes from `instruction` on are for a CPU."""

    rows = Declared(string)
    columns = Declared(string)
    groups = Declared(list_of(string), default=())
    depth = Declared(list_of(string))
    # For a GPU: one axis over the points of `depth` in order, which the left operand has instead.
    flat_depth = Declared(string, default="")
    instruction = Declared(string, default="")  # its name in `multiplies.TABLE`
    lane_axis = Declared(string)  # the columns, or an axis of the depth
    lanes = Declared(integer)  # of one accumulator
    tile = Declared(pair)  # the rows and the columns whose sums are in registers together
    # If it is set, a tile's columns are runs of this length that lie far apart in the block.
    run = Declared(integer, default=0)
    unrolled = Declared(list_of(string), default=())
    placement = Declared(one_of(Placement, "a placement"), default=Placement.IN_PLACE)

    def __init__(self, op: ir.Operation) -> None:
        super().__init__(op)
        self.left, self.right, self.total, *self.per_group = op.operands
        given: list[ir.Value | None] = [*self.per_group, None, None, None]
        self.scale, self.correction, self.offset = given[:3]

    @property
    def left_depth(self) -> tuple[str, ...]:
        return (self.flat_depth,) if self.flat_depth else self.depth


def can_transpose(axes: Sequence[Axis], merged: int, grid: Grid) -> bool:
    """Whether a staged block has room for whole transposed vectors along its last axes."""
    if len(axes) <= merged or grid.lanes < TRANSPOSED:
        return False
    length = math.prod(axis.size for axis in axes[-merged:])
    is_padded = merged == 1 and length > TRANSPOSED // 2
    return is_padded or length % TRANSPOSED == 0


def named(body: Iterable[ir.Operation], name: str) -> list[ir.Operation]:
    return [op for op in body if op.name == name]


def expressions(op: ir.Operation) -> list[Size]:
    """The offset and the conditions of a load, a store, an index or a condition."""
    view = AddressedOp(op)
    return [view.at, *view.when] if "at" in op.attributes else list(view.when)


def scalar_operands(op: ir.Operation) -> list[ir.Value]:
    has_buffer = op.name in ("kernel.load", "kernel.store")
    return list(op.operands)[1:] if has_buffer else list(op.operands)


class BlockAxes:
    """Analysis: the block axes along which each value of a grid varies, in the grid's order."""

    def __init__(self, grid: Grid) -> None:
        self._order = tuple(grid.block_axes)
        self._found: dict[ir.Value, frozenset[str]] = {}
        for op in grid.body:
            if op.name == FOR:
                loop = For(op)
                for values in (loop.arguments, op.results):
                    self._found.update(zip(values, map(frozenset, loop.carries), strict=True))
            elif op.results:
                self._found[op.result] = self._of_result(op)

    def _of_result(self, op: ir.Operation) -> frozenset[str]:
        if op.name == STAGE:
            return frozenset(Sweep(op).axes)
        if op.name == DOT:
            return frozenset((Dot(op).rows, Dot(op).columns))
        if op.name == LOOK_UP:
            return self._found[op.operands[1]]
        found = frozenset(self.read_by(op))
        return found.difference(Sweep(op).axes) if op.name == REDUCE else found

    def read_by(self, op: ir.Operation) -> tuple[str, ...]:
        """Those of its operands and its expressions."""
        found = expr.symbols_of(expressions(op))
        found = found.union(*(self._found[value] for value in scalar_operands(op)))
        return tuple(axis for axis in self._order if axis in found)

    def __getitem__(self, value: ir.Value) -> tuple[str, ...]:
        return tuple(axis for axis in self._order if axis in self._found[value])


def is_held(value: ir.Value) -> bool:
    op = ops.producer(value)
    return op is None or op.name in HELD


def cone(roots: Sequence[ir.Value]) -> Iterator[ir.Value]:
    """These values and all that a CPU computes them from, as far back as those that it holds."""
    seen: set[ir.Value] = set()
    pending = list(roots)
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            yield value
            if not is_held(value):
                pending += scalar_operands(value.owner.operation)


def grids(function: ir.Operation) -> list[Grid]:
    return [Grid(op) for op in ops.children(function) if op.name == GRID]


def enclosing_grid(op: ir.Operation) -> Grid | None:
    while op.parent.name == FOR:
        op = op.parent
    return Grid(op.parent) if op.parent.name == GRID else None


def names_in_scope(op: ir.Operation) -> list[str]:
    """The axes that the expressions of an op in a grid may name."""
    found = []
    while op.parent.name == FOR:
        op = op.parent
        found.append(For(op).axis)
    grid = Grid(op.parent)
    earlier = (x for x in named(ops.children(grid.op), BIND) if x.is_before_in_block(op))
    found += (Bind(bind).name for bind in earlier)
    return [*found, *grid.extents, *grid.block_axes]
