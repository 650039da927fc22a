"""Writes a `kernel.grid` as the body of a Triton function, nearly an op to a line.

A value is a scalar, or a tensor with a dimension for each block axis, of size 1 where it does not
vary. Elements past a block's extent are masked in each load, store and sum.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence

from fxmlir.backends.triton import spelling
from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, I32, I64, DType
from fxmlir.dialects.core.expr import Atom, Size
from fxmlir.dialects.kernel import blocks
from fxmlir.dialects.kernel.blocks import BlockAxes, Dot, For, Grid
from fxmlir.dialects.kernel.views import CheckOp

_IN_HALVES = 1 << 14  # `device.tree` then folds neighbours only, which a thread holds together


def _dtype(value: ir.Value) -> DType:
    return attributes.dtype_of(value.type)


class GridWriter:
    def __init__(
        self,
        grid: Grid,
        buffers: Mapping[ir.Value, str],
        by_value: Container[ir.Value],
        flags: spelling.Flags,
    ) -> None:
        self.grid = grid
        self.buffers = buffers
        self.by_value = by_value
        self.flags = flags
        self.axes = grid.block_axes
        self.varies = BlockAxes(grid)
        self.ranges = grid.ranges
        self.lines: list[str] = []
        self.depth = 1
        self.names: dict[ir.Value, str] = {}
        self.variables: ChainMap[str, str] = ChainMap()  # by the text that they were set to
        self.serials = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def fresh(self, stem: str) -> str:
        return f"{stem}_{next(self.serials)}"

    def define(self, stem: str, text: str) -> str:
        if text not in self.variables:
            self.variables[text] = self.fresh(stem)
            self.line(f"{self.variables[text]} = {text}")
        return self.variables[text]

    @contextlib.contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self.variables = self.variables.new_child()
        self.depth += 1
        yield
        self.depth -= 1
        self.variables = self.variables.parents

    # Indices

    def zero(self, shape: str = "[]") -> str:
        return spelling.constant(0, I64 if self.flags.wide else I32, shape)

    def shape(self, axes: Container[str]) -> str:
        return str([axis.size if name in axes else 1 for name, axis in self.axes.items()])

    def index(self, e: Size, operands: Sequence[str] = ()) -> str:
        gathered = {f"g{number}": name for number, name in enumerate(operands)}

        def spell(atom: Atom) -> str:
            if atom.kind == "symbol":
                return gathered.get(atom, atom)
            return spelling.index_op(atom, spell, self.ranges, lambda x: self.define("index", x))

        return expr.render(e, spell)

    def tests(self, conditions: Sequence[Size], operands: Sequence[str]) -> list[str]:
        return [
            spelling.constant(condition >= 0, BOOL)
            if isinstance(condition, int)
            else self.define("when", f"{self.index(condition, operands)} >= 0")
            for condition in conditions
        ]

    def in_range(self, names: Sequence[str]) -> list[str]:
        short = (
            self.axes[name] for name in names if self.axes[name].extent != self.axes[name].size
        )
        return [self.define("inside", f"{axis.name} < {self.index(axis.extent)}") for axis in short]

    def access(self, op: ir.Operation, operands: Sequence[str]) -> tuple[str, str]:
        """The address of a load or a store, and the `mask` argument if it needs one."""
        offset, *conditions = blocks.expressions(op)
        axes = self.varies.read_by(op)
        tests = self.in_range(axes) + self.tests(conditions, operands)
        address = f"{self.buffers[op.operands[0]]} + ({self.index(offset, operands)})"
        if not expr.symbols(offset).issuperset(axes):
            address += f" + {self.zero(self.shape(axes))}"
        return address, f", mask={' & '.join(tests)}" if tests else ""

    # Ops

    def scalar(self, op: ir.Operation) -> str:
        operands = [self.names[x] for x in blocks.scalar_operands(op)]
        if op.name == "arith.constant":
            return spelling.spell(op, operands, self.flags)
        if op.name == blocks.STAGE:
            return self.spread(op.operands[0], blocks.Sweep(op).axes)
        if op.name == "kernel.when":
            return self.define("when", " & ".join(self.tests(blocks.expressions(op), operands)))
        if op.name == "kernel.index":
            position = self.index(blocks.expressions(op)[0], operands)
            return self.define("index", f"{spelling.constant(0, I64)} + {position}")
        if op.name != "kernel.load":
            return self.define(op.name.partition(".")[2], spelling.spell(op, operands, self.flags))
        buffer = self.buffers[op.operands[0]]
        if op.operands[0] in self.by_value:
            return self.define(buffer, spelling.from_bits(buffer, _dtype(op.result)))
        return self.define(buffer, "tl.load({}{})".format(*self.access(op, operands)))

    def spread(self, value: ir.Value, axes: Sequence[str]) -> str:
        """With all these axes, along some of which it may not vary."""
        if set(self.varies[value]) == set(axes) and not blocks.is_held(value):
            return self.names[value]
        return self.define("block", f"tl.broadcast_to({self.names[value]}, {self.shape(axes)})")

    def fold(
        self, x: str, kind: str, dtype: DType, over: Sequence[str], kept: Sequence[str]
    ) -> str:
        if tests := self.in_range(over):
            identity = spelling.constant(fx.identity(kind, dtype), dtype)
            x = self.define("terms", f"tl.where({' & '.join(tests)}, {x}, {identity})")
        x = self.define("terms", f"tl.broadcast_to({x}, {self.shape([*over, *kept])})")
        for dim in sorted(map(list(self.axes).index, over), reverse=True):
            if kind == "sum" and dtype.is_float:  # in an order that no layout changes
                x = self.define(kind, f"device.tree({x}, 'sum', {dim}, {dim}, {_IN_HALVES}, 1)")
            else:
                x = self.define(kind, f"device.reduce({x}, {kind!r}, {dim})")
        return x if kept else self.define(kind, f"device.scalar({x})")

    def reduce(self, op: ir.Operation) -> str:
        x = self.names[op.operands[0]]
        kind = blocks.Sweep(op).kind
        return self.fold(x, kind, _dtype(op.result), blocks.Sweep(op).axes, self.varies[op.result])

    def dot(self, dot: Dot) -> str:
        dtype = _dtype(dot.total)
        kept = dot.rows, dot.columns
        terms = self.define("terms", f"{self.names[dot.left]} * {self.names[dot.right]}")
        sums = self.fold(terms, "sum", dtype, dot.depth, (*kept, *dot.groups))
        if dot.scale is not None:
            sums = self.define("scaled", f"{sums} * {self.names[dot.scale]}")
        if dot.groups:
            sums = self.fold(sums, "sum", dtype, dot.groups, kept)
        return self.define("dot", f"{self.names[dot.total]} + {sums}")

    def loop(self, loop: For) -> None:
        carried = zip(loop.op.operands, loop.arguments, loop.op.results, loop.carries, strict=True)
        for start, argument, result, axes in carried:
            self.names[argument] = self.names[result] = self.fresh("carried")
            self.line(f"{self.names[result]} = {self.spread(start, axes)}")
        step = self.fresh("step")
        with self.indented(f"for {step} in range(0, {self.index(loop.extent)}):"):
            self.line(f"{loop.axis} = {self.zero()} + {step}")
            self.run(loop.op)

    def carry(self, loop: For) -> None:
        if loop.arguments:
            new = map(self.spread, loop.yielded, loop.carries)
            self.line(f"{', '.join(self.names[x] for x in loop.arguments)} = {', '.join(new)}")

    def store(self, op: ir.Operation) -> None:
        x, *operands = (self.names[value] for value in blocks.scalar_operands(op))
        address, mask = self.access(op, operands)
        if any(user.name == "kernel.load" for user in ops.users(op.operands[0])):
            self.line("tl.debug_barrier()")  # another warp may hold a copy of these elements
        self.line(f"tl.store({address}, {x}{mask})")

    def check(self, op: ir.Operation) -> None:
        ok = self.names[op.operands[0]]
        if tests := self.in_range(self.varies.read_by(op)):
            ok = f"tl.where({' & '.join(tests)}, {ok}, True)"
        self.line(f"device.check({ok}, {CheckOp(op).error!r})")

    def run(self, parent: ir.Operation) -> None:
        with contextlib.ExitStack() as branches:
            for op in ops.children(parent):
                match op.name:
                    case blocks.FOR:
                        self.loop(For(op))
                    case blocks.YIELD:
                        self.carry(For(parent))
                    case blocks.CONTINUE_IF:
                        branches.enter_context(
                            self.indented(f"if {self.names[op.operands[0]]} == 0:")
                        )
                    case "kernel.store":
                        self.store(op)
                    case "kernel.check":
                        self.check(op)
                    case blocks.DOT:
                        self.names[op.result] = self.dot(Dot(op))
                    case blocks.REDUCE:
                        self.names[op.result] = self.reduce(op)
                    case _:
                        self.names[op.result] = self.scalar(op)

    def write(self) -> list[str]:
        """The body, given the variable `program`: this program's number within the grid."""
        rest = "program"
        for name, extent in reversed(self.grid.extents.items()):
            count = self.index(extent)
            self.line(f"{name} = {rest} % ({count})")
            rest = self.define("program", f"{rest} // ({count})")
        for name, axis in self.axes.items():
            places = ", ".join(":" if other == name else "None" for other in self.axes)
            self.line(f"{name} = {self.zero()} + tl.arange(0, {axis.size})[{places}]")
        self.run(self.grid.op)
        return self.lines
