"""Writes a `kernel.grid` as the body of a Triton function, nearly an op to a line.

A value is a tensor with a dimension for each block axis along which it varies, in the grid's order.
So the operands of a dot are matrices as they are loaded, which lets Triton copy them straight to
shared memory:

    in0_3 = tl.load(in0 + (768*m[:, None] + 64*k0 + k1[None, :]))
    in1_4 = tl.load(in1 + (768*n[:, None] + 64*k0 + k1[None, :]))
    dot_6 = device.dot(in0_3, tl.permute(in1_4, [1, 0]), carried_2, 'ieee')

Elements past a block's extent are masked in each load, store and sum.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence

from fxmlir.backends.triton import spelling
from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, I32, I64, DType
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.core.expr import Atom, Size
from fxmlir.dialects.core.target import GPU_DOTS
from fxmlir.dialects.kernel import blocks
from fxmlir.dialects.kernel.blocks import BlockAxes, Dot, For, Grid
from fxmlir.dialects.kernel.views import CheckOp

_IN_HALVES = 1 << 14  # `device.tree` then folds neighbours only, which a thread holds together


def _dtype(value: ir.Value) -> DType:
    return attributes.dtype_of(value.type)


def _expanded(x: str, axes: Sequence[str], frame: Sequence[str]) -> str:
    """A tensor over some axes, with a dimension of size 1 for each other axis of the frame."""
    if len(axes) in (0, len(frame)):
        return x
    return f"{x}[{', '.join(':' if name in axes else 'None' for name in frame)}]"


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

    def shape(self, axes: Sequence[str]) -> str:
        return str([self.axes[name].size for name in axes])

    def in_order(self, axes: Container[str]) -> list[str]:
        return [name for name in self.axes if name in axes]

    def operand(self, value: ir.Value, frame: Sequence[str]) -> str:
        """With a dimension for each axis of the frame.

        A matrix of codes is reshaped, since Triton carries its load's layout through that. After
        an index of None it would fall back on a layout of single bytes.
        """
        x = self.names[value]
        axes = self.varies[value]
        if 1 < len(axes) < len(frame) and not _dtype(value).is_float and _dtype(value) is not BOOL:
            shape = [self.axes[name].size if name in axes else 1 for name in frame]
            return self.define("codes", f"tl.reshape({x}, {shape})")
        return _expanded(x, axes, frame)

    def index(self, e: Size, frame: Sequence[str] = (), operands: Sequence[str] = ()) -> str:
        """As a tensor with a dimension for each axis of the frame."""
        names = {f"g{number}": name for number, name in enumerate(operands)}
        names |= {axis: _expanded(axis, [axis], frame) for axis in frame}

        def spell(atom: Atom) -> str:
            if atom.kind == "symbol":
                return names.get(atom, atom)
            return spelling.index_op(atom, spell, self.ranges, lambda x: self.define("index", x))

        return expr.render(e, spell)

    def tests(
        self, conditions: Sequence[Size], frame: Sequence[str], operands: Sequence[str]
    ) -> list[str]:
        return [
            spelling.constant(condition >= 0, BOOL)
            if isinstance(condition, int)
            else self.define("when", f"{self.index(condition, frame, operands)} >= 0")
            for condition in conditions
        ]

    def in_range(self, names: Sequence[str], frame: Sequence[str]) -> list[str]:
        """A test for each side of a minimum, from which Triton sees that a vector's lanes agree."""
        found = []
        for axis in map(self.axes.__getitem__, names):
            atom = expr.as_atom(axis.extent)
            for limit in atom.args if atom and atom.kind == "min" else [axis.extent]:
                if limit != axis.size:
                    position = _expanded(axis.name, [axis.name], frame)
                    found.append(self.define("inside", f"{position} < {self.index(limit, frame)}"))
        return found

    def access(
        self, op: ir.Operation, axes: Sequence[str], operands: Sequence[str]
    ) -> tuple[str, str]:
        """The address of a load or a store, and the `mask` argument if it needs one."""
        offset, *conditions = blocks.expressions(op)
        tests = self.in_range(axes, axes) + self.tests(conditions, axes, operands)
        address = f"{self.buffers[op.operands[0]]} + ({self.index(offset, axes, operands)})"
        if not expr.symbols(offset).issuperset(axes):
            address += f" + {self.zero(self.shape(axes))}"
        return address, f", mask={' & '.join(tests)}" if tests else ""

    # Ops

    def scalar(self, op: ir.Operation) -> str:
        frame = self.varies[op.result]
        operands = [self.operand(x, frame) for x in blocks.scalar_operands(op)]
        if op.name == "arith.constant":
            return spelling.spell(op, operands, self.flags)
        if op.name == blocks.STAGE:
            return self.spread(op.operands[0], frame)
        if op.name == "kernel.when":
            tests = self.tests(blocks.expressions(op), frame, operands)
            return self.define("when", " & ".join(tests))
        if op.name == "kernel.index":
            position = self.index(blocks.expressions(op)[0], frame, operands)
            return self.define("index", f"{spelling.constant(0, I64)} + {position}")
        if op.name != "kernel.load":
            return self.define(op.name.partition(".")[2], spelling.spell(op, operands, self.flags))
        return self.load(op, frame)

    def load(self, op: ir.Operation, frame: Sequence[str]) -> str:
        buffer = self.buffers[op.operands[0]]
        if op.operands[0] in self.by_value:
            return self.define(buffer, spelling.from_bits(buffer, _dtype(op.result)))
        indices = [self.operand(x, frame) for x in blocks.scalar_operands(op)]
        address, mask = self.access(op, frame, indices)
        zeros = f", other={spelling.constant(0, _dtype(op.result))}" if mask else ""
        return self.define(buffer, f"tl.load({address}{mask}{zeros})")

    def spread(self, value: ir.Value, axes: Container[str]) -> str:
        """With all these axes, along some of which it may not vary."""
        frame = self.in_order(axes)
        if list(self.varies[value]) == frame:
            return self.names[value]
        x = self.operand(value, frame)
        return self.define("block", f"tl.broadcast_to({x}, {self.shape(frame)})")

    def masked(self, x: str, identity: str, over: Sequence[str], frame: Sequence[str]) -> str:
        tests = self.in_range(over, frame)
        if not tests:
            return x
        return self.define("terms", f"tl.where({' & '.join(tests)}, {x}, {identity})")

    def fold(
        self, x: str, kind: str, dtype: DType, over: Sequence[str], frame: Sequence[str]
    ) -> str:
        """Of a tensor that has all the axes of the frame. The result lacks those in `over`."""
        x = self.masked(x, spelling.constant(fx.identity(kind, dtype), dtype), over, frame)
        for dim in sorted(map(frame.index, over), reverse=True):
            if kind == "sum" and dtype.is_float:  # in an order that no layout changes
                x = self.define(kind, f"device.tree({x}, 'sum', {dim}, {dim}, {_IN_HALVES}, 1)")
            else:
                x = self.define(kind, f"device.reduce({x}, {kind!r}, {dim})")
            x = self.define(kind, f"device.squeeze({x}, {dim})")
        return x

    def reduce(self, op: ir.Operation) -> str:
        sweep = blocks.Sweep(op)
        frame = self.in_order((*sweep.axes, *self.varies[op.result]))
        x = self.spread(op.operands[0], frame)
        return self.fold(x, sweep.kind, _dtype(op.result), sweep.axes, frame)

    def permuted(self, x: str, axes: Sequence[str], wanted: Sequence[str]) -> str:
        if list(axes) == list(wanted):
            return x
        return self.define("turned", f"tl.permute({x}, {[axes.index(a) for a in wanted]})")

    def matrix(self, value: ir.Value, side: str, depth: Sequence[str]) -> str:
        """An operand of a dot, as `side` by the flattened depth, with zeros past its end."""
        frame = self.in_order((side, *depth))
        load = ops.producer(value)
        if load is not None and self.is_loaded_by_dots(load):
            x = self.load(load, frame)  # even one row is pipelined only if it is loaded as a block
        else:
            zero = spelling.constant(0, _dtype(value))
            x = self.masked(self.spread(value, frame), zero, depth, frame)
        x = self.permuted(x, frame, [side, *depth])
        if len(depth) == 1:
            return x
        return self.define(
            "matrix", f"tl.reshape({x}, [{self.axes[side].size}, {self.size(depth)}])"
        )

    def size(self, axes: Sequence[str]) -> int:
        return math.prod(self.axes[name].size for name in axes)

    def is_of_matrices(self, dot: Dot) -> bool:
        """Whether `tl.dot` takes it."""
        sums, least = GPU_DOTS.get(_dtype(dot.left), (None, 0))
        is_plain = dot.scale is None and not dot.groups
        return is_plain and sums is _dtype(dot.total) and self.size(dot.depth) >= least

    def is_loaded_by_dots(self, op: ir.Operation) -> bool:
        """Whether it is a load that `matrix` writes, and nothing else needs."""
        if op.name != "kernel.load" or op.operands[0] in self.by_value:
            return False
        users = ((use.owner.operation, use.operand_number) for use in op.result.uses)
        return all(
            x.name == blocks.DOT and at < 2 and self.is_of_matrices(Dot(x)) for x, at in users
        )

    def dot(self, dot: Dot) -> str:
        if not self.is_of_matrices(dot):
            return self.sum_of_products(dot)
        wanted = [dot.rows, dot.columns]
        kept = self.in_order(wanted)
        left = self.matrix(dot.left, dot.rows, dot.left_depth)
        right = self.matrix(dot.right, dot.columns, dot.depth)
        right = self.define("turned", f"tl.permute({right}, [1, 0])")
        total = self.permuted(self.spread(dot.total, kept), kept, wanted)
        precision = "tf32" if self.flags.tf32 else "ieee"
        result = self.define("dot", f"device.dot({left}, {right}, {total}, {precision!r})")
        return self.permuted(result, wanted, kept)

    def sum_of_products(self, dot: Dot) -> str:
        """A dot that `tl.dot` does not take."""
        dtype = _dtype(dot.total)
        if dot.left_depth != dot.depth or _dtype(dot.left) is not dtype:
            raise CompileError("a dot of narrow operands, or over a flat depth, must fit `tl.dot`")
        kept = self.in_order((dot.rows, dot.columns))
        grouped = self.in_order((*kept, *dot.groups))
        frame = self.in_order((*grouped, *dot.depth))
        terms = f"{self.spread(dot.left, frame)} * {self.operand(dot.right, frame)}"
        sums = self.fold(self.define("terms", terms), "sum", dtype, dot.depth, frame)
        if dot.scale is not None:
            sums = self.define("scaled", f"{sums} * {self.operand(dot.scale, grouped)}")
        sums = self.fold(sums, "sum", dtype, dot.groups, grouped)
        return self.define("dot", f"{self.operand(dot.total, kept)} + {sums}")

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
        frame = self.varies.read_by(op)
        x, *operands = (self.operand(value, frame) for value in blocks.scalar_operands(op))
        address, mask = self.access(op, frame, operands)
        loads = (user for user in ops.users(op.operands[0]) if user.name == "kernel.load")
        if any(load in self.grid.body for load in loads):
            self.line("tl.debug_barrier()")  # another warp may hold a copy of these elements
        self.line(f"tl.store({address}, {x}{mask})")

    def check(self, op: ir.Operation) -> None:
        frame = self.varies.read_by(op)
        ok = self.masked(self.names[op.operands[0]], "True", frame, frame)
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
                    case blocks.BIND:
                        index = f"{self.names[op.operands[0]]}.to({self.zero()}.dtype)"
                        self.line(f"{blocks.Bind(op).name} = {index}")
                    case "kernel.store":
                        self.store(op)
                    case "kernel.check":
                        self.check(op)
                    case blocks.DOT:
                        self.names[op.result] = self.dot(Dot(op))
                    case blocks.REDUCE:
                        self.names[op.result] = self.reduce(op)
                    case _ if not self.is_loaded_by_dots(op):
                        self.names[op.result] = self.scalar(op)

    def write(self) -> list[str]:
        """The body, given the variable `program`: this program's number within the grid."""
        rest = "program"
        for name, extent in reversed(self.grid.extents.items()):
            count = self.index(extent)
            self.line(f"{name} = {rest} % ({count})")
            rest = self.define("program", f"{rest} // ({count})")
        for name, axis in self.axes.items():
            self.line(f"{name} = {self.zero()} + tl.arange(0, {axis.size})")
        self.run(self.grid.op)
        return self.lines
