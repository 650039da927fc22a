"""Reads a function in kernel form: its phases, and the axes and accesses of each nest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import TypeVar

from fxmlir.dialects.core import attributes, expr, ops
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
    scalar_operands,
)
from fxmlir.dialects.kernel.tables import ROW_SIZE, Table
from fxmlir.dialects.kernel.tiles import Tile
from fxmlir.dialects.kernel.vectors import Vectors

T = TypeVar("T")


class Nest:
    """A `kernel.nest`, with the axes along which each of its values varies."""

    def __init__(self, op: ir.Operation) -> None:
        attrs = attributes.get_all(op)
        self.op = op
        self.extents: dict[str, Size] = dict(
            zip(attrs["axes"], map(expr.parse, attrs["extents"]), strict=True)
        )
        self.parallel: tuple[str, ...] = attrs["axes"][: attrs["parallel"]]
        self.inner: tuple[str, ...] = attrs["axes"][attrs["parallel"] :]
        self.style: str = attrs["style"]
        self.phase: int = attrs["phase"]
        self.table = Table.read(attrs["table"]) if "table" in attrs else None
        self.body = ops.children(op)
        kinds = [(child, traits.of(child.name)) for child in self.body]
        self.reductions = [child for child, row in kinds if row.reduces]
        self.scans = [child for child, row in kinds if row.scans]
        self.writes = [child for child, row in kinds if row.writes]  # stores and checks
        definitions = {child.result: child for child in self.body if child.results}
        self._sources = {c: [definitions[v] for v in scalar_operands(c)] for c in self.body}

    @cached_property
    def accesses(self) -> list[ir.Operation]:
        return self.named("kernel.load", "kernel.store")

    @property
    def across(self) -> str | None:
        """The parallel axis that a CPU's lanes run along, if they run along one."""
        has_lanes = self.parallel and self.style not in ("rows", "scalar")
        return self.parallel[-1] if has_lanes else None

    def lane_stride(self, access: ir.Operation) -> Size | None:
        """How far apart the elements lie that neighbouring lanes of a CPU load or store."""
        return expr.stride_of(offset(access), self.lane_axis)

    @property
    def lane_axis(self) -> str:
        """The axis that a CPU's innermost loop runs along; empty if it has no axes."""
        return self.across or next(reversed(self.extents), "")

    @cached_property
    def updated(self) -> set[ir.Value]:
        """The buffers that it loads and stores at an index from data."""
        indirect = (op for op in self.named("kernel.store") if index_operands(op))
        return {op.operands[0] for op in indirect if self.is_in_place(op)}

    @property
    def is_sequential(self) -> bool:
        return bool(self.updated and self.inner)

    def for_each_row(self, e: Size) -> list[Size]:
        """An expression of its sizes, in each row of its table."""
        sizes = self.table.sizes if self.table else [0]
        return [expr.substitute(e, {ROW_SIZE: size}) for size in sizes]

    def scans_in(self, axis: str, tasks: Sequence[ir.Operation]) -> list[ir.Operation]:
        """Those that a loop with these tasks computes."""
        needed = set(self.cone(tasks, stop="kernel.reduce")) if self.scans else ()
        return [op for op in self.scans if op in needed and attributes.get(op, "axis") == axis]

    def strip_length(self, strip: int) -> int:
        """The most points of the axis `across` that a strip can have."""
        assert self.across is not None
        return min(self.sizes.upper(self.extents[self.across]) or strip, strip)

    def fits_in_strip(self, strip: int) -> bool:
        """Whether the axis `across` is never longer than one strip."""
        assert self.across is not None
        return self.sizes.nonnegative(strip - self.extents[self.across])

    @cached_property
    def vectors(self) -> Vectors:
        return Vectors.read(attributes.decode(self.op.attributes["vectors"]))

    @cached_property
    def tile(self) -> Tile:
        return Tile.read(attributes.decode(self.op.attributes["tile"]), self.extents)

    @cached_property
    def sizes(self) -> Ranges:
        """What is known of the symbolic sizes."""
        found = program.ranges_of(attributes.get(self.op.parent, program.KERNEL)["symbols"])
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
        for op in self.body:
            axes = expr.symbols_of(expressions(op)).intersection(self.extents)
            axes = axes.union(*(found[source] for source in self.sources(op)))
            if op.name == "kernel.reduce":
                axes = axes.difference(attributes.get(op, "axes")).union(self.parallel)
                axes = axes.union(attributes.get(op, "within", ()))
            elif op.name == "kernel.scan":
                axes = axes.union(self.parallel, [attributes.get(op, "axis")])
            elif op.name == "kernel.guard":
                axes = axes.union(self.inner)
            elif self.updated and op in self.accesses and op.operands[0] in self.updated:
                axes = frozenset(self.extents)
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
        return [op for op in self.body if op.name in names]

    def domain(self, op: ir.Operation) -> tuple[str, ...]:
        """The inner axes that a store, a check or a reduction runs over, outermost first."""
        axes = self.axes[op].union(attributes.get(op, "axes", ()))
        return tuple(axis for axis in self.inner if axis in axes)

    def volume(self, axes: Iterable[str]) -> Size:
        return expr.product(self.extents[axis] for axis in axes)

    def reach(self, op: ir.Operation) -> Size:
        """How many times an op runs, counting a last chunk as a whole one."""
        extents = (self.extents[axis] for axis in (*self.parallel, *self.domain(op)))
        return expr.product(self.sizes.upper(e) or e if self.is_chunked(e) else e for e in extents)

    def is_chunked(self, extent: Size) -> bool:
        """Whether an extent depends on a parallel axis, as the length of a chunk does."""
        return not expr.symbols(extent).isdisjoint(self.parallel)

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


def nests(function: ir.Operation) -> list[Nest]:
    return [Nest(op) for op in ops.children(function) if op.name == "kernel.nest"]


def phases(function: ir.Operation) -> list[list[Nest]]:
    found = nests(function)
    numbers = sorted({nest.phase for nest in found})
    return [[nest for nest in found if nest.phase == number] for number in numbers]
