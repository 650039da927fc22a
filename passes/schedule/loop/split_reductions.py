"""Splits long reductions into chunks, so that a few rows can still occupy many threads.

One phase reduces each chunk to a partial result in scratch memory, and the next combines the
partials in a fixed order, with no atomics. For `y = x / x.sum()`, in chunks of 4,096:

    phase 0   for c, in parallel:   partial[c] = sum(x[4096c + r] for r)
    phase 1   for c, in parallel:   total = sum(partial[p] for p)
                                    for r:  y[4096c + r] = x[4096c + r] / total

A reduction that needs the result of another comes a phase later. A softmax's sum and a variance
avoid that: they are taken against the chunk's own maximum or mean, and corrected when combined.

    phase 0   top[c] = max(x[4096c + r] for r)
              partial[c] = sum(exp(x[4096c + r] - top[c]) for r)
    phase 1   maximum = max(top[p] for p)
              total = sum(partial[p] * exp(top[p] - maximum) for p)

On a GPU, a long scan is split too. Each chunk goes on from the total of those before it.

    phase 0   partial[c] = sum(x[4096c + r] for r)
    phase 1   so_far = cumsum(partial)
    phase 2   for r:  y[4096c + r] = so_far[c - 1] + cumsum(x[4096c + r])

With many rows, a CPU's thread takes each through all its phases while it is in the cache. The
chunks are the same, and so are the bits.

`choose_chunks` picks the chunks from the reduced extent and the layout, never the number of rows.
Where a row is a few neighbouring channels of many pixels, each channel is a chunk too. All channels
are then columns, and only the step that combines the partials knows of their groups.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fxmlir.dialects import fx, kernel
from fxmlir.dialects.core import expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, I64
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.tables import ROW_SIZE, Table
from fxmlir.dialects.kernel.views import FoldOp, FunctionOp, NestOp, ReduceOp, StepOp, Style
from fxmlir.passes.schedule import functions, scalars
from fxmlir.passes.schedule.loop import centered_sums, choose_chunks, copy_nests
from fxmlir.passes.schedule.loop.centered_sums import CenteredSum
from fxmlir.passes.schedule.loop.choose_chunks import CHUNK, PARTIAL, Chunks
from fxmlir.passes.schedule.loop.copy_nests import Copier
from fxmlir.passes.schedule.scalars import apply

Extents = dict[str, Size]

_STAYS_IN_CACHE = 1 << 20  # elements of a row


def _linear_index(extents: Extents) -> Size:
    strides = types.contiguous_strides(list(extents.values()))
    return expr.dot([expr.symbol(name) for name in extents], strides)


def _load(buffer: ir.Value, at: Size) -> ir.Value:
    dtype = types.tensor_of(buffer).dtype
    return scalars.addressed("kernel.load", dtype, [buffer], {}, at)


class _ChunkedAxes:
    """The axes of a nest after one inner axis is cut, in the groups that the new nests use."""

    def __init__(self, nest: NestOp, cut: Chunks) -> None:
        axis, length, channel = cut
        extents = nest.extents
        outside = nest.inner[: nest.inner.index(axis)]
        inside = nest.inner[len(outside) + 1 :]
        start = length * expr.symbol(CHUNK)
        is_even = expr.exact_quotient(extents[axis], length) is not None

        self.rows = {name: extents[name] for name in nest.parallel}
        self.channels = {channel: extents[channel]} if channel else {}
        self.columns = self.rows | self.channels  # each has a partial result in every chunk
        self.chunks = {name: extents[name] for name in outside}
        self.chunks[CHUNK] = expr.ceildiv(extents[axis], length)
        self.chunk_count = expr.product(self.chunks.values())
        self.in_chunk = {axis: length if is_even else expr.minimum(length, extents[axis] - start)}
        self.in_chunk |= {name: extents[name] for name in inside if name != channel}
        self.partials = {PARTIAL: self.chunk_count, **self.channels}  # what a row combines
        self.substitution = {axis: start + expr.symbol(axis)}
        self.style = Style.COLUMNS if channel else nest.style  # of the nests that run over chunks

    def partial_index(self, chunk: Size) -> Size:
        """Where a partial result lies. The axis that vectors run along is contiguous."""
        column = _linear_index(self.columns)
        if self.style is Style.COLUMNS:
            return chunk * expr.product(self.columns.values()) + column
        return column * self.chunk_count + chunk


def _assign_phases(
    nest: NestAnalysis, centered: Mapping[ir.Operation, CenteredSum | None]
) -> dict[ir.Operation, int]:
    """For each reduction, store and check: the first phase that has the results it needs."""
    phases: dict[ir.Operation, int] = {}
    for op in (op for op in nest.body if op in centered or op in nest.writes):
        if found := centered.get(op):
            phases[op] = phases[found.anchor]
        else:
            needed = (other for other in nest.cone([op], stop="kernel.reduce") if other in phases)
            phases[op] = max((phases[other] + 1 for other in needed), default=0)
    # A store in place waits for every load. If it is one for the whole row, then for every chunk's.
    last = max(phases.values())
    for op in filter(nest.is_in_place, nest.named("kernel.store")):
        phases[op] = last if nest.domain(op) else last + 1
    return phases


class _Splitter:
    """Creates the nests that replace one. Their phases count from 0."""

    def __init__(self, nest: NestAnalysis, cut: Chunks) -> None:
        self.nest = nest
        self.axes = _ChunkedAxes(nest, cut)
        self.centered = {op: centered_sums.match(nest, op) for op in nest.reductions}
        self.centered |= dict.fromkeys(nest.scans)
        self.phases = _assign_phases(nest, self.centered)
        self.partial_buffers: dict[ir.Operation, list[ir.Value]] = {}
        self.scratch: list[ir.Value] = []  # every argument that it has added to the function
        self.made: list[NestOp] = []

    def split(self) -> list[NestOp]:
        for phase in sorted(set(self.phases.values())):
            due = [op for op in self.phases if self.phases[op] == phase]
            if for_chunks := [op for op in due if self.nest.domain(op)]:
                self.emit_for_chunks(for_chunks, phase)
            if for_rows := [op for op in due if not self.nest.domain(op)]:
                self.emit_for_rows(for_rows, phase)
        return [self.with_channels_merged(nest) for nest in self.made]

    # The nests

    @property
    def combines_separately(self) -> bool:
        """Whether partials are combined once, in a phase between, and not by each chunk for itself.

        With any number of chunks, the latter would take time quadratic in the extent.
        """
        return not isinstance(self.axes.chunk_count, int) or bool(
            self.axes.channels or self.nest.scans
        )

    @property
    def rows_share_lines(self) -> bool:
        """Whether they are transposed, so that a CPU had better take the same chunk of each."""
        nest = self.nest
        if nest.function.processor != "cpu" or not nest.parallel:
            return False
        loads = (op for op in nest.named("kernel.load") if nest.domain(op))
        return any(expr.stride_of(kernel.offset(op), nest.parallel[-1]) == 1 for op in loads)

    def spaced(self, phase: int) -> int:
        return 2 * phase if self.combines_separately else phase

    def start_nest(self, parallel: Extents, inner: Extents, phase: int) -> tuple[ir.Block, Copier]:
        style = self.axes.style if CHUNK in parallel else self.nest.style
        extents = parallel | inner
        self.made.append(NestOp.create(extents, len(parallel), style, phase))
        return ops.body(self.made[-1].op), Copier(self.nest, self.axes.substitution, extents)

    def results_needed(self, tasks: Sequence[ir.Operation], phase: int) -> list[ir.Operation]:
        """The reductions and scans of earlier phases that these tasks use."""
        roots = [found.x if (found := self.centered.get(op)) else op for op in tasks]
        needed = {*self.nest.cone(roots), *roots}
        folds = (op for op in self.nest.body if op in self.centered and op in needed)
        return [op for op in folds if self.phases[op] < phase]

    def emit_for_chunks(self, tasks: Sequence[ir.Operation], phase: int) -> None:
        axes = self.axes
        needed = self.results_needed(tasks, phase)
        totals: dict[ir.Operation, ir.Value] = {}
        if needed and self.combines_separately:
            totals = self.emit_totals(needed, self.spaced(phase) - 1)
        parallel = axes.columns | axes.chunks
        if axes.style is Style.COLUMNS or self.rows_share_lines:
            parallel = axes.chunks | axes.columns
        inner = axes.partials | axes.in_chunk if needed and not totals else axes.in_chunk
        body, copier = self.start_nest(parallel, inner, self.spaced(phase))
        of_chunk: dict[ir.Operation, ir.Value] = {}
        with ir.InsertionPoint(body):
            for op in needed:
                with op.location:
                    if op.name == "kernel.scan":
                        copier.copies[op] = self.continue_scan(op, totals[op], copier)
                    elif totals:
                        copier.copies[op] = _load(totals[op], _linear_index(axes.columns))
                    else:
                        copier.copies[op] = self.combine_partials(op, copier)
            for op in tasks:
                if op in self.centered:
                    with op.location:
                        self.store_partials(op, self.reduce_chunk(op, copier, of_chunk))
                else:
                    copier.value(op)

    def emit_for_rows(self, tasks: Sequence[ir.Operation], phase: int) -> None:
        """For the stores and checks that a row has one of."""
        needed = [op for op in self.results_needed(tasks, phase) if op.name == "kernel.reduce"]
        inner = self.axes.partials if needed else {}
        body, copier = self.start_nest(self.axes.rows, inner, self.spaced(phase))
        with ir.InsertionPoint(body):
            for op in needed:
                with op.location:
                    copier.copies[op] = self.combine_partials(op, copier)
            for op in tasks:
                copier.value(op)

    def emit_totals(
        self, folds: Sequence[ir.Operation], phase: int
    ) -> dict[ir.Operation, ir.Value]:
        """Returns the buffer in which it leaves the result of each."""
        body, copier = self.start_nest(self.axes.rows, self.axes.partials, phase)
        buffers = {}
        with ir.InsertionPoint(body):
            for op in folds:
                with op.location:
                    if op.name == "kernel.scan":
                        buffers[op] = self.scan_partials(op)
                        continue
                    copier.copies[op] = self.combine_partials(op, copier)
                    buffers[op] = self.allocate(op, 1)
                    scalars.store(buffers[op], copier.copies[op], _linear_index(self.axes.columns))
        return buffers

    def with_channels_merged(self, nest: NestOp) -> NestOp:
        """With one axis for the groups and their channels."""
        if not self.axes.channels or CHUNK not in nest.axis_names:
            return nest
        *_, group, channel = self.axes.columns
        extents = nest.extents
        extents[channel] *= extents.pop(group)
        with functions.replacing(nest):
            return copy_nests.copy(NestAnalysis(nest.op), {group: 0}, extents)

    # Partial results

    def allocate(self, op: ir.Operation, per_column: Size) -> ir.Value:
        length = expr.product(self.axes.columns.values()) * per_column
        type_ = types.to_ir(Tensor((length,), scalars.dtype_of(op.result)))
        self.scratch.append(ops.body(self.nest.function.op).add_argument(type_, op.location))
        return self.scratch[-1]

    def reduce_chunk(
        self, op: ir.Operation, copier: Copier, of_chunk: dict[ir.Operation, ir.Value]
    ) -> list[ir.Value]:
        """A chunk's partial result, and after it what `combine_partials` needs to correct that.

        `of_chunk` collects the results of plain reductions, among them the anchors.
        """
        axes = list(self.axes.in_chunk)
        centered = self.centered[op]
        if centered is None:
            (term,) = self.nest.sources(op)
            of_chunk[op] = scalars.reduce(copier.value(term), FoldOp(op).kind, axes)
            return [of_chunk[op]]
        anchor = of_chunk[centered.anchor]
        dtype = scalars.dtype_of(anchor)
        if centered.is_softmax:
            is_infinite = apply("eq", apply("abs", anchor), math.inf)
            shift = scalars.select(is_infinite, scalars.constant(0, dtype), anchor)
            term = apply("exp", apply("sub", copier.value(centered.x), shift))
            return [scalars.reduce(term, "sum", axes), anchor]
        count = scalars.cast(scalars.index(expr.product(self.axes.in_chunk.values())), I64, dtype)
        mean = apply("div", anchor, count)
        deviation = apply("sub", copier.value(centered.x), mean)
        return [scalars.reduce(apply("mul", deviation, deviation), "sum", axes), mean, count]

    def store_partials(self, op: ir.Operation, partials: Sequence[ir.Value]) -> None:
        buffers = [self.allocate(op, self.axes.chunk_count) for _ in partials]
        at = self.axes.partial_index(_linear_index(self.axes.chunks))
        for buffer, partial in zip(buffers, partials, strict=True):
            scalars.store(buffer, partial, at)
        self.partial_buffers[op] = buffers

    def scan_partials(self, op: ir.Operation) -> ir.Value:
        """Returns a buffer that has, for each chunk, the scan's value at its end."""
        at = self.axes.partial_index(expr.symbol(PARTIAL))
        partial = _load(self.partial_buffers[op][0], at)
        dtype = scalars.dtype_of(partial)
        buffer = self.allocate(op, self.axes.chunk_count)
        so_far = scalars.build("kernel.scan", dtype, partial, kind=FoldOp(op).kind, axis=PARTIAL)
        scalars.store(buffer, so_far, at)
        return buffer

    def continue_scan(self, op: ir.Operation, so_far: ir.Value, copier: Copier) -> ir.Value:
        kind = FoldOp(op).kind
        dtype = scalars.dtype_of(op.result)
        previous = expr.symbol(CHUNK) - 1
        at = self.axes.partial_index(previous)
        start = scalars.select(
            scalars.addressed("kernel.when", BOOL, [], {}, when=[previous]),
            scalars.addressed("kernel.load", dtype, [so_far], {}, at, [previous]),
            scalars.constant(fx.identity(kind, dtype), dtype),
        )
        return scalars.fold(kind, start, copier.value(op))

    def combine_partials(self, op: ir.Operation, copier: Copier) -> ir.Value:
        at = self.axes.partial_index(expr.symbol(PARTIAL))
        partial, *saved = (_load(buffer, at) for buffer in self.partial_buffers[op])
        if centered := self.centered[op]:
            gap = apply("sub", saved[0], copier.value(centered.center))  # from the chunk's center
            if centered.is_softmax:
                partial = apply("mul", partial, apply("exp", gap))
            else:
                partial = apply("fma", apply("mul", gap, gap), saved[1], partial)
        return scalars.reduce(partial, ReduceOp(op).kind, list(self.axes.partials))


def _with_scratch(table: Table, scratch: Sequence[ir.Value], function: FunctionOp) -> Table:
    """Gives each row its own of each scratch buffer. The first row gets the one that is given."""
    rows = list(map(list, table.buffers))
    for buffer in scratch:
        general = types.tensor_of(buffer)
        for row, size in zip(rows, table.sizes, strict=True):
            shape = tuple(expr.substitute(n, {ROW_SIZE: size}) for n in general.shape)
            type_ = types.to_ir(replace(general, shape=shape))
            if row is rows[0]:
                buffer.set_type(type_)
                row.append(buffer.arg_number)
            else:
                row.append(ops.body(function.op).add_argument(type_, buffer.location).arg_number)
    return Table(tuple(map(tuple, rows)), table.sizes)


def _nests_of(function: FunctionOp) -> list[NestOp]:
    return [NestOp(step.op) for step in function.steps if step.op.name == "kernel.nest"]


def _can_go_by_row(nest: NestAnalysis, made: Sequence[NestOp]) -> bool:
    """Whether each new nest has the rows outermost, and a later one would find its row cached."""
    rows = nest.parallel
    if nest.function.processor != "cpu" or nest.table or not rows or len(made) < 2:
        return False
    if nest.updated and nest.named("kernel.check"):  # no row is written until all have passed
        return False
    are_outermost = all(x.style is Style.ROWS and x.parallel[: len(rows)] == rows for x in made)
    return are_outermost and nest.sizes.nonnegative(_STAYS_IN_CACHE - nest.volume(nest.inner))


def _split(nest: NestAnalysis, cut: Chunks) -> list[NestOp]:
    with functions.replacing(nest):
        splitter = _Splitter(nest, cut)
        made = splitter.split()
        if _can_go_by_row(nest, made):
            group = 1 + max(x.by_row[0] if x.by_row else -1 for x in _nests_of(nest.function))
            for each in made:
                each.by_row = group, len(nest.parallel)
        if nest.table is not None:
            table = _with_scratch(nest.table, splitter.scratch, nest.function)
            for each in made:
                each.table = table
    return made


def _split_function(function: FunctionOp) -> None:
    """Each old phase becomes as many as its nests need, and later ones move back to make room."""
    cuts = [(nest, choose_chunks.choose(nest)) for nest in functions.open_nests(function)]
    if not any(cut for _, cut in cuts):
        return
    split = [nest.op for nest, cut in cuts if cut]
    steps: dict[int, list[tuple[StepOp, int]]] = defaultdict(list)  # with their phases within it
    for step in function.steps:
        if step.op not in split:
            steps[step.phase].append((step, 0))
    for nest, cut in cuts:
        if cut:
            old_phase = nest.phase
            steps[old_phase] += [(made, made.phase) for made in _split(nest, cut)]
    start = 0
    for old_phase in sorted(steps):
        for step, offset in steps[old_phase]:
            step.phase = start + offset
        start += 1 + max(offset for _, offset in steps[old_phase])
    function.declare_scratch()


def run(module: ir.Operation) -> None:
    for function in functions.in_kernel_form(module):
        _split_function(function)
