"""Splits long reductions into chunks, so that a few rows can still occupy many threads.

One phase reduces each chunk to a partial result in scratch memory, and the next combines the
partials in a fixed order. The chunks depend on the reduced extent and the layout alone, never on
the number of rows. There are no atomics.

A softmax's sum and a variance would each need a phase of their own, after the maximum or the mean.
Instead they are taken against the chunk's own maximum or mean, and corrected when combined.

Where a row is a few neighbouring channels of many pixels, each channel is a chunk too. All channels
are then columns, and only the step that combines the partials knows of their groups.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from fxmlir.dialects import kernel
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import I64
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.kernel.analysis import Nest
from fxmlir.passes.schedule import scalars
from fxmlir.passes.schedule.loop import choose_chunks, reshape_nests
from fxmlir.passes.schedule.loop.reshape_nests import Copier
from fxmlir.passes.schedule.loop.styles import Lengths
from fxmlir.passes.schedule.scalars import apply


@dataclass(frozen=True)
class _Centred:
    """A sum of `exp(x - centre)` or `(x - centre)**2`, whose centre comes from `anchor(x)`."""

    x: ir.Operation
    centre: ir.Operation
    anchor: ir.Operation

    @property
    def is_softmax(self) -> bool:
        return bool(attributes.get(self.anchor, "kind") == "max")


def _match_centred(nest: Nest, op: ir.Operation) -> _Centred | None:
    (term,) = nest.sources(op)
    kind = {"math.exp": "max", "arith.mulf": "sum"}.get(term.name)
    factors = set(nest.sources(term))
    if attributes.get(op, "kind") != "sum" or kind is None or len(factors) != 1:
        return None
    (difference,) = factors
    if difference.name != "arith.subf":
        return None
    x, centre = nest.sources(difference)
    if nest.axes[centre].isdisjoint(nest.inner):
        for anchor in (centre, *nest.cone([centre], stop="kernel.reduce")):
            is_reduction = anchor.name == "kernel.reduce" and attributes.get(anchor, "kind") == kind
            if is_reduction and nest.sources(anchor) == [x]:
                return _Centred(x, centre, anchor)
    return None


class _Splitter:
    def __init__(self, nest: Nest, function: ir.Operation, cut: choose_chunks.Chunks) -> None:
        self.nest, self.function, (axis, length, channel) = nest, function, cut
        self.channels = {channel: nest.extents[channel]} if channel else {}
        self.style = "columns" if channel else nest.style  # of the nests that run over chunks
        at, extent, chunk = nest.inner.index(axis), nest.extents[axis], expr.symbol("c")
        self.rows = {name: nest.extents[name] for name in nest.parallel}
        self.columns = self.rows | self.channels  # each has a partial result in every chunk
        self.chunks = {name: nest.extents[name] for name in nest.inner[:at]}
        self.chunks["c"] = expr.ceildiv(extent, length)
        even = expr.exact_quotient(extent, length) is not None
        self.inner = {axis: length if even else expr.minimum(length, extent - length * chunk)}
        self.inner |= {name: nest.extents[name] for name in nest.inner[at + 1 :] if name != channel}
        self.axes = {axis: length * chunk + expr.symbol(axis)}
        self.count = expr.product(self.chunks.values())

        self.centred = {op: _match_centred(nest, op) for op in nest.reductions}
        self.phases: dict[ir.Operation, int] = {}
        for op in (op for op in nest.body if op in self.centred or op in nest.writes):
            centred = self.centred.get(op)
            needed = (o for o in nest.cone([op], stop="kernel.reduce") if o in self.phases)
            after = max((self.phases[o] + 1 for o in needed), default=0)
            self.phases[op] = self.phases[centred.anchor] if centred else after
        last = max(self.phases.values())
        for op in filter(nest.is_in_place, nest.named("kernel.store")):
            self.phases[op] = last + (not nest.domain(op))
        self.scratch: dict[ir.Operation, list[ir.Value]] = {}
        self.made: list[ir.Operation] = []

    def create_nest(self, extents: dict[str, Size], parallel: int, phase: int) -> ir.Block:
        style = self.style if "c" in extents else self.nest.style
        self.made.append(kernel.create_nest(extents, parallel, style, phase))
        return ops.body(self.made[-1])

    def slot(self, chunk: Size) -> Size:
        """Where a partial result goes. The axis that vectors run along is contiguous."""
        row = _position(self.columns)
        if self.style == "columns":
            return chunk * expr.product(self.columns.values()) + row
        return row * self.count + chunk

    def allocate(self, op: ir.Operation, per_row: Size) -> ir.Value:
        type_ = Tensor(
            (expr.product(self.columns.values()) * per_row,), scalars.dtype_of(op.result)
        )
        return ops.body(self.function).add_argument(types.to_ir(type_), op.location)

    def reduce_chunk(
        self, op: ir.Operation, copier: Copier, local: dict[ir.Operation, ir.Value]
    ) -> None:
        axes, centred = list(self.inner), self.centred[op]
        if centred is None:
            x = copier.value(self.nest.sources(op)[0])
            local[op] = scalars.reduce(x, attributes.get(op, "kind"), axes)
            partials = [local[op]]
        elif centred.is_softmax:
            top = local[centred.anchor]
            infinite = apply("eq", apply("abs", top), math.inf)
            shift = scalars.select(infinite, scalars.constant(0, scalars.dtype_of(top)), top)
            terms = apply("exp", apply("sub", copier.value(centred.x), shift))
            partials = [scalars.reduce(terms, "sum", axes), top]
        else:
            total = local[centred.anchor]
            count = scalars.index(expr.product(self.inner.values()))
            count = scalars.cast(count, I64, scalars.dtype_of(total))
            mean = apply("div", total, count)
            deviation = apply("sub", copier.value(centred.x), mean)
            partials = [
                scalars.reduce(apply("mul", deviation, deviation), "sum", axes),
                mean,
                count,
            ]
        self.scratch[op] = [self.allocate(op, self.count) for _ in partials]
        for buffer, partial in zip(self.scratch[op], partials, strict=True):
            scalars.store(buffer, partial, self.slot(_position(self.chunks)))

    def combine(self, op: ir.Operation, copier: Copier) -> ir.Value:
        dtype, at, centred = (
            scalars.dtype_of(op.result),
            self.slot(expr.symbol("p")),
            self.centred[op],
        )
        partial, *rest = (
            scalars.addressed("kernel.load", dtype, [b], {}, at) for b in self.scratch[op]
        )
        if centred is not None:
            gap = apply("sub", rest[0], copier.value(centred.centre))
            if centred.is_softmax:
                partial = apply("mul", partial, apply("exp", gap))
            else:
                partial = apply("fma", apply("mul", gap, gap), rest[1], partial)
        return scalars.reduce(partial, attributes.get(op, "kind"), ["p", *self.channels])

    def combine_once(self, finished: Sequence[ir.Operation], phase: int) -> list[ir.Value]:
        """Buffers that hold these reductions' results, from a nest of their own."""
        extents = {**self.rows, "p": self.count, **self.channels}
        body = self.create_nest(extents, len(self.rows), phase)
        copier, buffers = Copier(self.nest, self.axes, extents), []
        with ir.InsertionPoint(body):
            for op in finished:
                with op.location:
                    copier.copies[op] = self.combine(op, copier)
                    buffers.append(self.allocate(op, 1))
                    scalars.store(buffers[-1], copier.copies[op], _position(self.columns))
        return buffers

    def emit(self, phase: int, tasks: Sequence[ir.Operation], *, per_chunk: bool) -> None:
        nest = self.nest
        roots = [c.x if (c := self.centred.get(op)) else op for op in tasks]
        needed = {*nest.cone(roots), *roots}
        finished = [op for op in self.centred if op in needed and self.phases[op] < phase]
        chunks, inner = (self.chunks, self.inner) if per_chunk else ({}, {})
        rows = self.columns if per_chunk else self.rows
        parallel = {**chunks, **rows} if self.style == "columns" else {**rows, **chunks}
        # Each chunk combines the partials for itself, unless there could be any number of them:
        # that would take time quadratic in the extent.
        totals: list[ir.Value] = []
        if not isinstance(self.count, int) or self.channels:
            phase *= 2
            totals = self.combine_once(finished, phase - 1) if finished and per_chunk else []
        partials = {"p": self.count, **self.channels} if finished and not totals else {}
        extents = {**parallel, **partials, **inner}
        body = self.create_nest(extents, len(parallel), phase)
        copier = Copier(nest, self.axes, extents)
        local: dict[ir.Operation, ir.Value] = {}
        with ir.InsertionPoint(body):
            for op, total in itertools.zip_longest(finished, totals):
                with op.location:
                    dtype, row = scalars.dtype_of(op.result), _position(self.columns)
                    copier.copies[op] = (
                        scalars.addressed("kernel.load", dtype, [total], {}, row)
                        if totals
                        else self.combine(op, copier)
                    )
            for op in tasks:
                if op.name == "kernel.reduce":
                    with op.location:
                        self.reduce_chunk(op, copier, local)
                else:
                    copier.value(op)

    def run(self) -> list[Nest]:
        for phase in sorted(set(self.phases.values())):
            due = [op for op in self.phases if self.phases[op] == phase]
            for per_chunk in (True, False):
                if tasks := [op for op in due if bool(self.nest.domain(op)) == per_chunk]:
                    self.emit(phase, tasks, per_chunk=per_chunk)
        self.nest.op.erase()
        return [self.joined(Nest(op)) for op in self.made]

    def joined(self, nest: Nest) -> Nest:
        """With one axis for the groups and their channels."""
        if not self.channels or "c" not in nest.extents:
            return nest
        (*_, group, channel), extents = self.columns, dict(nest.extents)
        extents[channel] *= extents.pop(group)
        merged = reshape_nests.rebuilt(nest, {group: 0}, extents)
        nest.op.erase()
        return Nest(merged)


def _position(extents: dict[str, Size]) -> Size:
    strides = types.contiguous_strides(list(extents.values()))
    return expr.dot([expr.symbol(name) for name in extents], strides)


def split(nest: Nest, function: ir.Operation, target: Target, lengths: Lengths) -> list[Nest]:
    """Replaces a nest with its phases, if its reductions are long. Adds scratch to `function`."""
    found = choose_chunks.choose(nest, target, lengths)
    return _Splitter(nest, function, found).run() if found else [nest]
