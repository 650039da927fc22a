"""The dataflow in a nest's body: what each op uses, and the axes along which its value varies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import TypeVar

from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.locks import cached_property
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.fx import program, traits
from fxmlir.dialects.kernel import (
    Decide,
    conditions,
    expressions,
    index_operands,
    offset,
    reduced_axes,
    scalar_operands,
)
from fxmlir.dialects.kernel.blocks import Grid, grids
from fxmlir.dialects.kernel.tables import ROW_SIZE
from fxmlir.dialects.kernel.views import NestOp, ReduceOp, ScanOp

T = TypeVar("T")


class NestAnalysis(NestOp):
    """A view of a nest, with an analysis of its body. Each fact is found when it is first needed.

    As with any analysis, changing the body invalidates it. That includes setting an attribute of an
    op in the body, since an op's hash follows its attributes. So a pass decides first, then writes.
    """

    @cached_property
    def body(self) -> list[ir.Operation]:
        return ops.children(self.op)

    @cached_property
    def reductions(self) -> list[ir.Operation]:
        return self.named("kernel.reduce")

    @cached_property
    def scans(self) -> list[ir.Operation]:
        return self.named("kernel.scan")

    @cached_property
    def writes(self) -> list[ir.Operation]:
        """Its stores, checks and guards."""
        return [op for op, name in self._names if traits.of(name).writes]

    @cached_property
    def _names(self) -> list[tuple[ir.Operation, str]]:
        return [(op, op.name) for op in self.body]

    @cached_property
    def _sources(self) -> dict[ir.Operation, list[ir.Operation]]:
        definitions: dict[ir.Value, ir.Operation] = {}
        found = {}
        for op in self.body:
            found[op] = [definitions[value] for value in scalar_operands(op)]
            if results := op.results:
                definitions[results[0]] = op
        return found

    @cached_property
    def accesses(self) -> list[ir.Operation]:
        return self.named("kernel.load", "kernel.store")

    def lane_stride(self, access: ir.Operation) -> Size | None:
        """How far apart the elements lie that neighbouring lanes of a CPU load or store."""
        return expr.stride_of(offset(access), self.lane_axis)

    @cached_property
    def updated(self) -> set[ir.Value]:
        """The buffers that it loads and stores at an index from data."""
        indirect = (op for op in self.named("kernel.store") if index_operands(op))
        return {op.operands[0] for op in indirect if self.is_in_place(op)}

    @property
    def is_sequential(self) -> bool:
        return bool(self.updated and self.inner)

    def scans_in(self, axis: str, tasks: Sequence[ir.Operation]) -> list[ir.Operation]:
        """Those that a loop with these tasks computes."""
        needed = set(self.cone(tasks, stop="kernel.reduce")) if self.scans else ()
        return [op for op in self.scans if op in needed and ScanOp(op).axis == axis]

    def strip_length(self, strip: int) -> int:
        """The most points of the axis `across` that a strip can have."""
        assert self.across is not None
        return min(self.sizes.upper(self.extents[self.across]) or strip, strip)

    def fits_in_strip(self, strip: int) -> bool:
        """Whether the axis `across` is never longer than one strip."""
        assert self.across is not None
        return self.sizes.nonnegative(strip - self.extents[self.across])

    @cached_property
    def sizes(self) -> Ranges:
        """What is known of the symbolic sizes."""
        found = program.ranges_of(self.function.symbols)
        if self.table is not None:
            found.bounds[ROW_SIZE] = self.table.bounds(found)
        return found

    @cached_property
    def ranges(self) -> Ranges:
        return self.sizes.with_indices(self.extents)

    @cached_property
    def axes(self) -> dict[ir.Operation, frozenset[str]]:
        """For each op, the axes that its result varies along."""
        found: dict[ir.Operation, frozenset[str]] = {}
        every = frozenset(self.axis_names)
        for op, name in self._names:
            axes = frozenset[str]().union(*(found[source] for source in self.sources(op)))
            if name == "kernel.reduce":
                reduction = ReduceOp(op)
                axes = axes.difference(reduction.axes).union(self.parallel, reduction.within)
            elif name == "kernel.scan":
                axes = axes.union(self.parallel, [ScanOp(op).axis])
            elif name == "kernel.guard":
                axes = axes.union(self.inner)
            elif self.updated and op in self.accesses and op.operands[0] in self.updated:
                axes = every
            elif name.startswith("kernel."):
                axes |= every & expr.symbols_of(expressions(op))
            found[op] = axes
        return found

    def sources(self, op: ir.Operation) -> list[ir.Operation]:
        return self._sources[op]

    def needs(self, op: ir.Operation, decide: Decide) -> list[ir.Operation]:
        """Its sources, less the arm of a select that its condition rules out."""
        sources = self.sources(op)
        if op.name == "arith.select" and sources[0].name == "kernel.when":
            undecided = decide(sources[0])
            if not undecided:
                return [sources[2 if undecided is None else 1]]
        return sources

    def evaluate(
        self,
        root: ir.Operation,
        done: MutableMapping[ir.Operation, T],
        emit: Callable[[ir.Operation, list[T]], T],
        decide: Decide = conditions,
    ) -> T:
        """Emits an op after whatever it needs that is not done yet."""
        pending = [root]
        while pending:
            op = pending[-1]
            if op in done:
                pending.pop()
                continue
            needs = self.needs(op, decide)
            if missing := [source for source in needs if source not in done]:
                pending += reversed(missing)
            elif op.name == "arith.select" and len(needs) == 1:
                done[op] = done[needs[0]]
            else:
                with op.location:
                    done[op] = emit(op, [done[source] for source in needs])
        return done[root]

    def breakpoints(self, axis: str, among: Iterable[ir.Operation]) -> list[Size]:
        """The positions inside an axis at which a condition on that axis alone changes."""
        found = []
        for condition in (c for op in among if op.name == "kernel.when" for c in conditions(op)):
            step, rest = expr.factor_out(condition, axis)
            is_simple = step in (1, -1) or (step != 0 and isinstance(rest, int))
            if (
                is_simple
                and isinstance(step, int)
                and expr.symbols(rest) <= self.sizes.bounds.keys()
            ):
                at = expr.ceildiv(-rest, step) if step > 0 else expr.floordiv(rest, -step) + 1
                ends = (at, self.extents[axis] - at)
                if 0 not in ends and all(map(self.sizes.nonnegative, ends)):
                    found.append(at)
        return list(dict.fromkeys(found))

    def named(self, *names: str) -> list[ir.Operation]:
        return [op for op, name in self._names if name in names]

    def domain(self, op: ir.Operation) -> tuple[str, ...]:
        """The inner axes that a store, a check or a reduction runs over, outermost first."""
        axes = self.axes[op].union(reduced_axes(op))
        return tuple(axis for axis in self.inner if axis in axes)

    def reach(self, op: ir.Operation) -> Size:
        """How many times an op runs, counting a last chunk as a whole one."""
        extents = (self.extents[axis] for axis in (*self.parallel, *self.domain(op)))
        return expr.product(self.sizes.upper(e) or e if self.is_chunked(e) else e for e in extents)

    def cone(self, roots: Sequence[ir.Operation], stop: str = "") -> Iterator[ir.Operation]:
        """The ops that `roots` depend on, looking no further than those named `stop`."""
        seen: set[ir.Operation] = set()
        pending = [source for root in roots for source in self.sources(root)]
        while pending:
            if (op := pending.pop()) not in seen:
                seen.add(op)
                yield op
                if op.name != stop:
                    pending += self.sources(op)

    def is_in_place(self, op: ir.Operation) -> bool:
        """Whether it stores to a buffer that the nest also reads."""
        return op.name == "kernel.store" and op.operands[0] in self._loaded

    @cached_property
    def _loaded(self) -> set[ir.Value]:
        return {load.operands[0] for load in self.named("kernel.load")}


def nests(function: ir.Operation) -> list[NestAnalysis]:
    return [NestAnalysis(op) for op in ops.children(function) if op.name == "kernel.nest"]


def phases(function: ir.Operation) -> list[list[NestAnalysis | Grid]]:
    found: list[NestAnalysis | Grid] = [*nests(function), *grids(function)]
    numbers = sorted({nest.phase for nest in found})
    return [[nest for nest in found if nest.phase == number] for number in numbers]
