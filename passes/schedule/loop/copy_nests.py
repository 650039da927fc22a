"""Copying a nest onto other axes."""

from collections.abc import Mapping, Sequence

from fxmlir.dialects import kernel
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.views import NestOp, ReduceOp, Style
from fxmlir.passes.schedule import scalars


class Copier:
    """Copies ops of a nest, and what they need, with expressions in place of its axes.

    Conditions that the new ranges decide are folded, and the arms that they rule out stay behind.
    """

    def __init__(
        self, nest: NestAnalysis, axes: Mapping[str, Size], extents: Mapping[str, Size]
    ) -> None:
        self.nest = nest
        self.axes = axes
        self.extents = extents
        self.ranges = nest.sizes.with_indices(extents)
        self.copies: dict[ir.Operation, ir.Value] = {}

    def conditions(self, op: ir.Operation) -> list[Size] | None:
        found = [self.ranges.substitute(c, self.axes) for c in kernel.conditions(op)]
        return kernel.open_conditions(found, self.ranges)

    def offset(self, op: ir.Operation) -> Size:
        return self.ranges.substitute(kernel.offset(op), self.axes)

    def value(self, op: ir.Operation) -> ir.Value:
        return self.nest.evaluate(op, self.copies, self._located_copy, self.conditions)

    def _located_copy(self, op: ir.Operation, operands: Sequence[ir.Value]) -> ir.Value:
        with op.location:
            return self.copy(op, operands)

    def copy(self, op: ir.Operation, operands: Sequence[ir.Value]) -> ir.Value:
        name = op.name
        if name == "kernel.reduce":
            reduction = ReduceOp(op)
            axes = [axis for axis in reduction.axes if axis in self.extents]
            within = [axis for axis in reduction.within if axis in self.extents]
            return scalars.reduce(operands[0], reduction.kind, axes, within)
        if name == "kernel.store":
            value, *rest = operands
            places = dict(zip(kernel.index_operands(op), rest, strict=True))
            when = self.conditions(op)
            if when is None:
                return None
            return scalars.store(op.operands[0], value, self.offset(op), places, when)
        if name not in ("kernel.load", "kernel.index", "kernel.when"):
            made = ops.create(
                name, [r.type for r in op.results], operands, dict(op.attributes.items())
            )
            return made.result if made.results else None
        dtype = scalars.dtype_of(op.result)
        when = self.conditions(op)
        if when is None or (name == "kernel.when" and not when):
            return scalars.constant(when is not None and dtype is BOOL, dtype)
        at = None if name == "kernel.when" else self.offset(op)
        leading = [op.operands[0]] if name == "kernel.load" else []
        indices = dict(zip(kernel.index_operands(op), operands, strict=True))
        return scalars.addressed(name, dtype, leading, indices, at, when)


def copy(nest: NestAnalysis, axes: Mapping[str, Size], extents: Mapping[str, Size]) -> NestOp:
    """A new nest of these `extents`, with an expression in place of each of `axes`.

    Dead code stays behind, and so does a table.
    """
    parallel = sum(axis in extents for axis in nest.parallel)
    style = Style.FLAT if nest.style is Style.TILED and parallel < 2 else nest.style
    made = NestOp.create(extents, parallel, style, nest.phase)
    copier = Copier(nest, axes, extents)
    with ir.InsertionPoint(ops.body(made.op)):
        for task in nest.writes:
            copier.value(task)
    return made
