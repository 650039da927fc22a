"""Writes one nest as the body of a Triton function.

A value is a block with one dimension for each of the tile's, of size 1 where it does not vary. A
row that fits is held whole, so its stages follow each other with no loop and share their values.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections import ChainMap, Counter
from collections.abc import Container, Iterator, Mapping, Sequence

from fxmlir.backends.triton import division, spelling, trees
from fxmlir.dialects import fx, kernel
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, F32, I32, I64
from fxmlir.dialects.core.expr import Atom, Size
from fxmlir.dialects.fx import sources
from fxmlir.dialects.kernel import stages, sum_exp
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.stages import Loop, Stage
from fxmlir.dialects.kernel.tiles import WARP, Dim, Tile
from fxmlir.dialects.kernel.views import CheckOp, FoldOp, ReduceOp, ScanOp, Style

_VECTOR_BYTES = 16


class NestWriter:
    def __init__(
        self,
        nest: NestAnalysis,
        tile: Tile,
        buffers: Mapping[ir.Value, str],
        by_value: Container[ir.Value],
        flags: spelling.Flags,
    ) -> None:
        self.nest, self.tile, self.flags = nest, tile, flags
        self.buffers, self.by_value = buffers, by_value
        self.lines: list[str] = []
        self.depth = 1
        self.values: ChainMap[ir.Operation, str] = ChainMap()
        self.variables: ChainMap[str, str] = ChainMap()  # by the text that they were set to
        self.counts: Counter[str] = Counter()
        self.accumulators: dict[ir.Operation, str] = {}
        self.cascades: dict[ir.Operation, tuple[str, str]] = {}  # finished runs' total, and a count
        self.references: dict[ir.Operation, tuple[str, str]] = {}  # of a `sum_exp`, and its maxima
        self.scanned: dict[ir.Operation, str] = {}  # what a scan has folded in earlier blocks
        self.starts: dict[str, str] = {}  # of the block that each loop is at
        self.last_source: str | None = None
        # A grid dimension that takes one point at a time is a scalar, not part of the blocks.
        self.dims = [dim for dim in tile.grid if dim.block > 1]
        self.dims += [] if nest.is_sequential else tile.inner
        self.ranges = nest.ranges.with_indices({dim.name: dim.extent for dim in tile.grid})
        ranged = {nest.axes[op].union(kernel.reduced_axes(op)) for op in nest.body}
        self.combined = list(map(self.dims_of, ranged))
        self.axes: dict[str, Size] = {}
        for dim in tile.grid:
            shape = [nest.extents[axis] for axis in dim.axes]
            self.axes.update(
                zip(dim.axes, self.ranges.unravel(expr.symbol(dim.name), shape), strict=True)
            )

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def fresh(self, stem: str) -> str:
        self.counts[stem] += 1
        return f"{stem}_{self.counts[stem]}"

    def define(self, stem: str, text: str) -> str:
        if text.isidentifier():
            return text
        if text not in self.variables:
            self.variables[text] = self.fresh(stem)
            self.line(f"{self.variables[text]} = {text}")
        return self.variables[text]

    def annotate(self, op: ir.Operation) -> None:
        source = sources.model_line(op.location)
        if source and source != self.last_source and op.name != "arith.constant":
            self.last_source = source
            self.line(f"# {sources.printable(sources.quote(source))}")

    @contextlib.contextmanager
    def indented(self) -> Iterator[None]:
        outer = self.values, self.variables
        self.values, self.variables = self.values.new_child(), self.variables.new_child()
        self.depth += 1
        yield
        self.depth -= 1
        self.values, self.variables = outer

    # Indices

    def dims_of(self, axes: frozenset[str]) -> list[Dim]:
        return [dim for dim in self.dims if not axes.isdisjoint(dim.axes)]

    def frame(self, dims: Sequence[Dim]) -> list[Dim]:
        """The dimensions of a block that varies along `dims`.

        One that no op combines with another, such as that of partial results, has blocks of its
        own, or Triton would lay it out like the rest and give each thread all of it.
        """
        alone = [
            d for d in self.dims if all(d not in both or both == [d] for both in self.combined)
        ]
        together = [dim for dim in self.dims if dim not in alone]
        return [dim for dim in dims if dim in alone] or together

    def shape(self, dims: Sequence[Dim]) -> str:
        return str([dim.block if dim in dims else 1 for dim in self.frame(dims)])

    def lanes(self, dim: Dim) -> str:
        text, frame = (
            f"tl.arange(0, {dim.block})" + ".to(tl.int64)" * self.flags.wide,
            self.frame([dim]),
        )
        places = ", ".join(":" if other is dim else "None" for other in frame)
        return f"{text}[{places}]" if len(frame) > 1 else text

    def index(self, e: Size, extra: Mapping[str, str] | None = None, *, wide: bool = False) -> str:
        def spell(atom: Atom) -> str:
            if atom.kind == "symbol":
                name = extra[atom] if extra and atom in extra else str(atom)
                return f"{name}.to(tl.int64)" if wide and not self.flags.wide else name
            return spelling.index_op(atom, spell, self.ranges, lambda x: self.define("index", x))

        return expr.render(self.ranges.substitute(e, self.axes), spell)

    def in_range(self, dim: Dim) -> list[str]:
        """The tests that leave out lanes past the end of a dimension."""
        atom = expr.as_atom(dim.extent)
        limits = atom.args if atom and atom.kind == "min" else (dim.extent,)
        exact = expr.exact_quotient(dim.extent, dim.block) is not None and dim.extent != 0
        if dim in self.tile.inner and not dim.looped:
            limits = tuple(limit for limit in limits if limit != dim.block)
        elif exact:
            return []
        return [self.define("inside", f"{dim.name} < {self.index(limit)}") for limit in limits]

    def conjunction(self, tests: Sequence[str]) -> str | None:
        return self.define("mask", " & ".join(tests)) if tests else None

    def test(self, condition: Size, extra: Mapping[str, str]) -> str:
        """`condition >= 0`, in the forms from which Triton sees that a vector's lanes all agree."""
        condition = self.ranges.substitute(condition, self.axes)
        if isinstance(condition, int):
            return self.define("when", spelling.constant(condition >= 0, BOOL))
        indices = {dim.name for dim in (*self.tile.grid, *self.tile.inner)} | extra.keys()
        terms = [t for t in expr.terms(condition) if indices & expr.symbols(expr.Expr((t,)))]
        moving = expr.from_terms(terms)
        if terms and all(coefficient < 0 for _, coefficient in terms):
            left, relation, right = -moving, "<", condition - moving + 1
        else:
            left, relation, right = moving, ">=", moving - condition
        return self.define("when", f"{self.index(left, extra)} {relation} {self.index(right)}")

    def tests(self, op: ir.Operation, extra: Mapping[str, str]) -> list[str]:
        return [self.test(condition, extra) for condition in kernel.conditions(op)]

    def access(self, op: ir.Operation, extra: Mapping[str, str]) -> tuple[str, str]:
        """The address of a load or a store, and the `mask` argument if it needs one."""
        dims = self.dims_of(self.nest.axes[op])
        at = self.ranges.substitute(kernel.offset(op), self.axes)
        mask = self.conjunction([t for d in dims for t in self.in_range(d)] + self.tests(op, extra))
        offset = self.index(at, extra)
        # A row of weights is loaded once for each row of the tile. That hits the cache, whereas
        # sharing one load would go through shared memory.
        if self.nest.style is Style.ROWS and dims and self.tile.grid[0] in self.frame(dims):
            dims = list(dict.fromkeys([self.tile.grid[0], *dims]))
        if not expr.symbols(at) >= {dim.name for dim in dims}:
            offset += f" + tl.full({self.shape(dims)}, 0, tl.int32)"
        address = self.buffers[op.operands[0]] + ("" if offset == "0" else f" + ({offset})")
        return address, f", mask={mask}" if mask else ""

    # Values

    def value(self, op: ir.Operation) -> str:
        return self.nest.evaluate(op, self.values, self.emit)

    def emit(self, op: ir.Operation, operands: list[str]) -> str:
        if op.name == "arith.constant":
            return spelling.spell(op, operands, self.flags)
        self.annotate(op)
        stem = re.sub(r"_\d+$|\W", "", ops.node_name(op.location) or "", flags=re.ASCII)
        stem = stem if stem[:1].isalpha() else "value"
        if op.name == "arith.divf" and self.shares_divisor(op):
            return self.define(stem, f"device.divide_by_shared({', '.join(operands)})")
        if not op.name.startswith("kernel."):
            numbers = [spelling.literal(source) for source in self.nest.sources(op)]
            if spelling.takes_literal(op) and numbers[1] is not None:
                operands[1] = numbers[1]
            return self.define(stem, spelling.spell(op, operands, self.flags))
        if op.name == "kernel.scan":
            return self.scan(op, operands[0])
        extra = dict(zip(kernel.index_operands(op), operands, strict=True))
        if op.name == "kernel.when":
            return self.conjunction(self.tests(op, extra)) or ""
        if op.name == "kernel.index":
            at = self.ranges.substitute(kernel.offset(op), self.axes)
            if isinstance(at, int):
                return spelling.constant(at, attributes.dtype_of(op.result.type))
            return self.define(stem, self.index(at, extra, wide=True))
        buffer = self.buffers[op.operands[0]]
        if op.operands[0] in self.by_value:
            dtype = attributes.dtype_of(op.result.type)
            return self.define(buffer, spelling.from_bits(buffer, dtype))
        if run := self.unaligned_run(op):
            return self.define(buffer, f"device.load_unaligned({buffer}, {run})")
        address, mask = self.access(op, extra)
        return self.define(buffer, f"tl.load({address}{mask})")

    def is_multiple(self, e: Size, vector: int) -> bool:
        """Whether Triton can tell that it is."""
        atom = expr.as_atom(e)
        if atom and atom.kind == "min":
            return all(self.is_multiple(side, vector) for side in atom.args)
        known = {name: 16 * expr.symbol(name) for name in self.flags.multiples_of_16}
        return expr.exact_quotient(expr.substitute(e, known), vector) is not None

    def unaligned_run(self, op: ir.Operation) -> str | None:
        """The arguments of `unaligned.load`, for a long row that Triton would load by elements."""
        dims = self.dims_of(self.nest.axes[op])
        is_input = self.nest.function.roles[op.operands[0].arg_number] == "in"
        is_plain = not (self.nest.table or kernel.conditions(op) or kernel.index_operands(op))
        is_row = len(dims) == 1 and dims[0] in self.tile.inner and self.frame(dims) == dims
        size = kernel.dtype_moved(op).bytes
        if not (self.flags.is_compiled and is_input and is_plain and is_row and size in (2, 4)):
            return None
        (dim,) = dims
        vector = _VECTOR_BYTES // size
        at = self.ranges.substitute(kernel.offset(op), self.axes)
        if expr.stride_of(at, dim.name) != 1 or dim.block < WARP * self.tile.warps * vector:
            return None
        position = expr.symbol(dim.name)
        extent = self.ranges.substitute(dim.extent, self.axes)
        if self.is_multiple(at - position, vector) and self.is_multiple(extent, vector):
            return None
        buffer = types.tensor_of(op.operands[0])
        span = 1 + expr.dot([n - 1 for n in buffer.shape], buffer.strides)
        first = {dim.name: self.starts.get(dim.name, "0")}
        zero = spelling.constant(0, I64 if self.flags.wide else I32)
        sizes = (f"{zero} + {self.index(e, first)}" for e in (at, extent - position, span))
        return f"{', '.join(sizes)}, {dim.block}, {self.is_multiple(span, vector)}"

    def shares_divisor(self, op: ir.Operation) -> bool:
        """Whether each thread divides many of its elements by one float32, and must round them."""
        x, divisor = (self.dims_of(self.nest.axes[source]) for source in self.nest.sources(op))
        is_exact = self.flags.ptx and not self.flags.fast and kernel.dtype_moved(op) is F32
        is_of_row = self.nest.style is Style.ROWS and bool(x) and x[-1] not in divisor
        elements = math.prod(dim.block for dim in x) // (WARP * self.tile.warps)
        return is_exact and (is_of_row or not divisor) and elements >= division.PACK

    def scan(self, op: ir.Operation, x: str) -> str:
        kind, dims = FoldOp(op).kind, self.dims_of(self.nest.axes[op])
        (dim,) = self.dims_of(frozenset([ScanOp(op).axis]))
        axis, terms = self.frame(dims).index(dim), f"tl.broadcast_to({x}, {self.shape(dims)})"
        x = self.define(kind, f"device.scan({terms}, {kind!r}, {axis})")
        if not dim.looped:
            return (
                x
                if kind != "sum" or not kernel.dtype_moved(op).is_float
                else self.define(kind, f"{x} + 0.0")
            )
        self.line(
            f"{(total := self.fresh(kind))} = " + spelling.FOLDS[kind].format(self.scanned[op], x)
        )
        dtype = kernel.dtype_moved(op)
        least = spelling.constant(fx.identity("max", dtype), dtype)
        last = f"tl.where({self.lanes(dim)} == {dim.block - 1}, {total}, {least})"
        self.line(f"{self.scanned[op]} = device.reduce({last}, 'max', {axis})")
        return total

    def start_scan(self, op: ir.Operation, along: Dim) -> None:
        dims = self.dims_of(self.nest.axes[op])
        shape = [dim.block if dim in dims and dim is not along else 1 for dim in self.frame(dims)]
        self.scanned[op] = self.fresh("scanned")
        self.line(f"{self.scanned[op]} = {self.identity(op, str(shape))}")

    # Tasks

    def reduced(self, op: ir.Operation) -> list[Dim]:
        return self.dims_of(frozenset(ReduceOp(op).axes))

    def identity(self, op: ir.Operation, shape: str = "[]") -> str:
        dtype = attributes.dtype_of(op.result.type)
        return spelling.constant(fx.identity(FoldOp(op).combiner, dtype), dtype, shape)

    def perform(self, task: ir.Operation) -> None:
        x, *indices = map(self.value, self.nest.sources(task))
        if task.name == "kernel.store":
            self.annotate(task)
            extra = dict(zip(kernel.index_operands(task), indices, strict=True))
            address, mask = self.access(task, extra)
            if self.nest.is_in_place(task):  # another warp may hold a copy of these elements
                self.line("tl.debug_barrier()")
            self.line(f"tl.store({address}, {x}{mask})")
            if self.nest.is_sequential:  # and may load them again in the next step
                self.line("tl.debug_barrier()")
        elif task.name == "kernel.check":
            dims = self.dims_of(self.nest.axes[task])
            mask_ = self.conjunction([test for dim in dims for test in self.in_range(dim)])
            ok = f"tl.where({mask_}, {x}, True)" if mask_ else x
            self.line(f"device.check({ok}, {CheckOp(task).error!r})")
        else:
            self.annotate(task)
            dims = self.reduced(task)
            valid = self.conjunction([test for dim in dims for test in self.in_range(dim)])
            if task in self.references:
                x = self.exponential_term(task, x, valid)
            elif valid:
                x = self.define("term", f"tl.where({valid}, {x}, {self.identity(task)})")
            if task in self.accumulators:
                self.accumulate(task, x)
            else:  # an expanded operand has one element where it must count for many
                self.finish(task, self.define("term", f"tl.broadcast_to({x}, {self.terms(task)})"))

    def terms(self, op: ir.Operation) -> str:
        """The shape of the block that a reduction takes in."""
        return self.shape([*self.reduced(op), *self.dims_of(self.nest.axes[op])])

    def needs_accumulator(self, op: ir.Operation) -> bool:
        return ReduceOp(op).kind == sum_exp.KIND or any(dim.looped for dim in self.reduced(op))

    def start(self, op: ir.Operation) -> None:
        self.accumulators[op] = running = self.fresh("running")
        self.line(f"{running} = {self.identity(op, self.terms(op))}")
        if ReduceOp(op).cascade_every:
            self.cascades[op] = total, steps = self.fresh("total"), self.fresh("steps")
            self.line(f"{total} = {self.identity(op, self.terms(op))}")
            self.line(f"{steps} = {spelling.constant(0, I32)}")
        if ReduceOp(op).kind == sum_exp.KIND:
            self.references[op] = self.fresh("reference"), self.fresh("maximum")
            for name in self.references[op]:
                self.line(
                    f"{name} = {spelling.constant(sum_exp.FIRST_REFERENCE, F32, self.terms(op))}"
                )

    def exponential_term(self, op: ir.Operation, x: str, valid: str | None) -> str:
        """What a `sum_exp` adds to its total, which this rescales first."""
        reference, maximum = self.references[op]
        if valid:
            x = self.define("term", f"tl.where({valid}, {x}, {spelling.constant(-math.inf, F32)})")
        self.line(f"{maximum} = " + spelling.FOLDS["max"].format(maximum, x))
        gap = self.define("gap", f"{x} - {reference}")
        exceeds = self.define("exceeds", f"{gap} > {sum_exp.SLACK}")
        exponent = f"tl.where({exceeds}, {gap} * -1.0, {gap})"
        exponential = self.define("exponential", spelling.exp(exponent, self.flags))
        scale = self.define("scale", f"tl.where({exceeds}, {exponential}, 1.0)")
        self.line(f"{self.accumulators[op]} *= {scale}")
        if op in self.cascades:
            self.line(f"{self.cascades[op][0]} *= {scale}")
        self.line(f"{reference} = tl.where({exceeds}, {x}, {reference})")
        return self.define("term", f"tl.where({exceeds}, 1.0, {exponential})")

    def correction(self, op: ir.Operation) -> str:
        """The factor that makes each total of a `sum_exp` relative to its row's maximum."""
        reference, maximum = self.references.pop(op)
        dims = self.reduced(op)
        for dim in reversed(dims):
            axis = self.frame(dims).index(dim)
            maximum = self.define("max", f"device.reduce({maximum}, 'max', {axis})")
        return spelling.exp(f"{reference} - {maximum}", self.flags)

    def accumulate(self, op: ir.Operation, x: str) -> None:
        running = self.accumulators[op]
        self.line(f"{running} = " + spelling.FOLDS[FoldOp(op).combiner].format(running, x))
        if op in self.cascades:
            total, steps = self.cascades[op]
            self.line(f"{steps} += 1")
            self.line(f"if {steps} % {ReduceOp(op).cascade_every} == 0:")
            self.line(f"    {total} += {running}")
            self.line(f"    {running} = {self.identity(op, self.terms(op))}")

    def accumulated(self, op: ir.Operation) -> str:
        running = self.accumulators.pop(op)
        if op in self.cascades:
            self.line(f"{running} += {self.cascades.pop(op)[0]}")
        if op in self.references:
            # A plain product could contract with the first addition, and differently in each lane.
            zero = self.identity(op, self.terms(op))
            self.line(f"{running} = device.fma({running}, {self.correction(op)}, {zero})")
        return running

    def finish(self, op: ir.Operation, x: str) -> None:
        kind = FoldOp(op).combiner
        dims = self.reduced(op)
        tile = self.tile
        frame = self.frame(dims)
        axes = [frame.index(dim) for dim in dims]
        rounds = kind in ("sum", "prod") and attributes.dtype_of(op.result.type).is_float
        if not rounds or trees.has_one_layout(tile, frame):
            for axis in reversed(axes):
                x = self.define(kind, f"device.reduce({x}, {kind!r}, {axis})")
        else:
            together = bool(axes) and axes[-1] - axes[0] < len(axes)
            left = [*dims, *self.dims_of(self.nest.axes[op])]
            for over in [dims] if together else [[dim] for dim in reversed(dims)]:
                left = [dim for dim in left if dim not in over]
                span = f"{frame.index(over[0])}, {frame.index(over[-1])}"
                order = trees.order(tile, self.nest.style, over, left)
                x = self.define(kind, f"device.tree({x}, {kind!r}, {span}, {order})")
        if not self.dims_of(self.nest.axes[op]):  # or its operand would take its users' layout
            x = self.define(kind, f"device.scalar({x})")
        self.values[op] = x

    def run(self, level: Sequence[Stage]) -> None:
        for stage in level:
            looped = list(filter(self.needs_accumulator, stage.reductions))
            for op in looped:
                self.start(op)
            for loop in stage.loops:
                self.loop(loop)
            for op in looped:
                self.finish(op, self.accumulated(op))
            self.perform_all(stage.tasks)

    def perform_all(self, tasks: Sequence[ir.Operation]) -> None:
        if guard := next((task for task in tasks if task.name == "kernel.guard"), None):
            self.line(f"if {self.value(*self.nest.sources(guard))}:")
            with self.indented():
                self.perform_all([task for task in tasks if task != guard])
            return
        for source in (source for task in tasks for source in self.nest.sources(task)):
            self.value(source)  # every load comes before a store that may overwrite it
        for task in tasks:
            self.perform(task)

    def loop(self, loop: Loop) -> None:
        dim = next(dim for dim in self.tile.inner if dim.name == loop.axis)
        if not dim.looped:
            self.run(loop.stages)
            return
        # A tile may hold chunks of different lengths, and a loop has one bound.
        varies = bool(self.dims_of(frozenset(expr.symbols(dim.extent))))
        stop = self.nest.sizes.upper(dim.extent) if varies else self.index(dim.extent)
        start, tasks = self.fresh(f"{dim.name}_start"), list(stages.tasks_in(loop.stages))
        for op in self.nest.scans_in(loop.axis, tasks):
            self.start_scan(op, dim)
        self.starts[dim.name] = start
        self.line(f"for {start} in range(0, {stop}, {dim.block}):")
        with self.indented():
            zero = spelling.constant(0, I64 if self.flags.wide else I32)
            self.line(f"{dim.name} = {start} + {self.lanes(dim) if dim in self.dims else zero}")
            self.run(loop.stages)

    def write(self) -> list[str]:
        """The body, given the variable `program`: this program's number within the nest."""
        rest = "program"
        for dim in reversed(self.tile.grid):
            here = rest
            if dim is not self.tile.grid[0]:
                count = self.define(
                    "programs", f"({self.index(expr.ceildiv(dim.extent, dim.block))})"
                )
                here, rest = f"{rest} % {count}", self.define("program", f"{rest} // {count}")
            lanes = f" * {dim.block} + {self.lanes(dim)}" if dim.block > 1 else ""
            self.line(f"{dim.name} = {here}{lanes}")
        for dim in self.tile.inner:
            if not dim.looped:
                self.line(f"{dim.name} = {self.lanes(dim)}")
        self.run(stages.of(self.nest))
        return self.lines
