"""Copying a nest onto other axes, and the two simplifications that need no more than that."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from fxmlir.dialects import kernel
from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel.analysis import Nest
from fxmlir.passes.schedule import scalars

_MAX_PIECES = 48


class Copier:
    """Copies ops of a nest, and what they need, with expressions in place of its axes.

    Conditions that the new ranges decide are folded, and the arms that they rule out stay behind.
    """

    def __init__(self, nest: Nest, axes: Mapping[str, Size], extents: Mapping[str, Size]) -> None:
        self.nest, self.axes, self.extents = nest, axes, extents
        self.ranges = nest.sizes.with_indices(extents)
        self.copies: dict[ir.Operation, ir.Value] = {}

    def conditions(self, op: ir.Operation) -> list[Size] | None:
        found = [self.ranges.substitute(c, self.axes) for c in kernel.conditions(op)]
        return kernel.open_conditions(found, self.ranges)

    def offset(self, op: ir.Operation) -> Size:
        return self.ranges.substitute(kernel.offset(op), self.axes)

    def value(self, op: ir.Operation) -> ir.Value:
        return self.nest.evaluate(op, self.copies, self.copy, self.conditions)

    def copy(self, op: ir.Operation, operands: Sequence[ir.Value]) -> ir.Value:
        name = op.name
        if name == "kernel.reduce":
            axes, within = (
                [axis for axis in attributes.get(op, key, ()) if axis in self.extents]
                for key in ("axes", "within")
            )
            return scalars.reduce(operands[0], attributes.get(op, "kind"), axes, within)
        if name == "kernel.store":
            value, *rest = operands
            places, when = (
                dict(zip(kernel.index_operands(op), rest, strict=True)),
                self.conditions(op),
            )
            if when is None:
                return None
            return scalars.store(op.operands[0], value, self.offset(op), places, when)
        if name not in ("kernel.load", "kernel.index", "kernel.when"):
            made = ops.create(
                name, [r.type for r in op.results], operands, dict(op.attributes.items())
            )
            return made.result if made.results else None
        dtype, when = scalars.dtype_of(op.result), self.conditions(op)
        if when is None or (name == "kernel.when" and not when):
            return scalars.constant(when is not None and dtype is BOOL, dtype)
        at = None if name == "kernel.when" else self.offset(op)
        leading = [op.operands[0]] if name == "kernel.load" else []
        indices = dict(zip(kernel.index_operands(op), operands, strict=True))
        return scalars.addressed(name, dtype, leading, indices, at, when)


def rebuilt(nest: Nest, axes: Mapping[str, Size], extents: dict[str, Size]) -> ir.Operation:
    parallel = [axis for axis in nest.parallel if axis in extents]
    style = "flat" if nest.style == "tiled" and len(parallel) < 2 else nest.style
    op = kernel.create_nest(extents, len(parallel), style, nest.phase)
    copier = Copier(nest, axes, extents)
    with ir.InsertionPoint(ops.body(op)):
        for task in nest.writes:
            copier.value(task)
    return op


def _step_together(nest: Nest, outer: str, inner: str) -> bool:
    if (outer in nest.parallel) != (inner in nest.parallel):
        return False
    if any(attributes.get(op, "axis") in (outer, inner) for op in nest.scans):
        return False
    for op in nest.body:
        for e in kernel.expressions(op):
            step = expr.stride_of(e, inner)
            if step is None or expr.stride_of(e, outer) != step * nest.extents[inner]:
                return False
    groups = (attributes.get(op, key, ()) for op in nest.reductions for key in ("axes", "within"))
    return all((outer in axes) == (inner in axes) for axes in groups)


def coalesce(op: ir.Operation) -> Nest:
    """Merges neighbouring axes that every expression walks as one, and drops dead code."""
    nest = Nest(op)
    extents = dict(nest.extents)
    gone: dict[str, Size] = {}
    for outer, inner in itertools.pairwise(nest.extents):
        if _step_together(nest, outer, inner):
            extents[inner] *= extents.pop(outer)
            gone[outer] = 0
    merged = rebuilt(nest, gone, extents)
    op.erase()
    return Nest(merged)


def separate(nest: Nest, budget: int = _MAX_PIECES) -> Iterator[Nest]:
    """Gives each piece of a concatenation along an outer axis a nest of its own."""
    outer = nest.parallel if nest.style == "rows" else nest.parallel[:-1]
    if len(nest.extents) == 1:
        outer = nest.parallel
    for axis in outer if budget > 1 else ():
        if cuts := nest.breakpoints(axis, nest.body):
            at, position = cuts[0], expr.symbol(axis)
            for start, length in ((0, at), (at, nest.extents[axis] - at)):
                piece = rebuilt(nest, {axis: position + start}, {**nest.extents, axis: length})
                yield from separate(Nest(piece), budget // 2)
            nest.op.erase()
            return
    yield nest
