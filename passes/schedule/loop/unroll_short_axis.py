"""Writes a short innermost axis out as copies of the body, so that lanes run along a longer one.

For complex numbers, whose last axis has two elements:

    for i, j < 2:                         for i:
      y[2i + j] = j == 0 ? re : im          y[2i] = re;  y[2i + 1] = im

The back end then interleaves those stores in registers, and takes such loads apart there.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

from fxmlir.dialects import kernel
from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.kernel.analysis import Nest
from fxmlir.dialects.kernel.vectors import MOST_INTERLEAVED
from fxmlir.passes.schedule import scalars
from fxmlir.passes.schedule.loop import reshape_nests
from fxmlir.passes.space import Space

_MOST_POINTS = 1024  # in all the copies


def short_axes(space: Space, target: Target) -> list[str]:
    """Those along which some access is contiguous for too few elements to fill a vector."""
    if target.processor != "cpu" or space.in_order:
        return []
    accesses, found = space.accesses(), list[str]()
    whole = [access for access in accesses if len(access.axes) == len(accesses[0].axes)]
    for axis, extent in space.extents.items():
        if not isinstance(extent, int) or extent > MOST_INTERLEAVED:
            continue
        steps = [[expr.stride_of(x.offset, a) for a in x.axes] for x in whole]
        is_short = any(
            expr.stride_of(x.offset, axis) == 1 and extent in others
            for x, others in zip(whole, steps, strict=True)
        )
        # An axis that every access walks on from is merged with its neighbour instead.
        merges = any(space.walks_on(axis, other) for other in space.extents if other != axis)
        found += [axis] * (is_short and not merges)
    if inner := [axis for axis in space.inner if axis not in found]:
        # Lanes must still cross the columns, so that each adds up as it does among many.
        others = (space.stride(axis) for axis in space.parallel if axis not in found)
        if min(others, default=math.inf) >= space.stride(inner[-1]):
            found = [axis for axis in found if axis in space.inner]
    copies = math.prod(expr.evaluate(space.extents[axis], {}) for axis in found)
    is_worth = (
        len(found) < len(space.extents) and copies * len(space.unique_points()) <= _MOST_POINTS
    )
    return found if is_worth else []


class _Copier(reshape_nests.Copier):
    def __init__(self, unroller: "_Unroller", places: Mapping[str, int]) -> None:
        super().__init__(unroller.nest, places, unroller.extents)
        self.unroller, self.places = unroller, places

    def copy(self, op: ir.Operation, operands: Sequence[ir.Value]) -> ir.Value:
        made, varying = self.unroller.made, self.unroller.varying(op)
        if (key := (op, *(self.places[axis] for axis in varying))) not in made:
            is_reduction = op.name == "kernel.reduce"
            made[key] = self.reduce(op) if is_reduction else super().copy(op, operands)
        return made[key]

    def reduce(self, op: ir.Operation) -> ir.Value:
        (source,), kind, axes = (
            self.nest.sources(op),
            attributes.get(op, "kind"),
            attributes.get(op, "axes"),
        )
        terms = (copier.value(source) for copier in self.unroller.copiers(axes, self.places))
        total = functools.reduce(functools.partial(scalars.fold, kind), terms)
        if any(axis in self.extents for axis in axes):
            return super().copy(op, [total])
        starts_from_zero = kind == "sum" and kernel.dtype_moved(op).is_float  # so it is never -0
        return scalars.apply("add", total, 0) if starts_from_zero else total


class _Unroller:
    def __init__(self, nest: Nest, axes: Sequence[str]) -> None:
        self.nest, self.axes = nest, axes
        self.extents = {axis: n for axis, n in nest.extents.items() if axis not in axes}
        self.made: dict[Hashable, ir.Value] = {}
        self._copiers: dict[Hashable, _Copier] = {}

    def varying(self, op: ir.Operation) -> list[str]:
        return [axis for axis in self.axes if axis in self.nest.axes[op]]

    def copiers(self, over: Sequence[str], fixed: Mapping[str, int]) -> Iterator[_Copier]:
        """One for each point of the unrolled axes among these."""
        chosen = [axis for axis in self.axes if axis in over]
        counts = (range(expr.evaluate(self.nest.extents[axis], {})) for axis in chosen)
        for point in itertools.product(*counts):
            places = {**fixed, **dict(zip(chosen, point, strict=True))}
            key = tuple(places[axis] for axis in self.axes)
            yield self._copiers.get(key) or self._copiers.setdefault(key, _Copier(self, places))


def unroll(op: ir.Operation, axes: Sequence[str]) -> ir.Operation:
    """Replaces a nest with one that lacks these axes."""
    if not axes:
        return op
    nest = Nest(op)
    unroller = _Unroller(nest, axes)
    parallel = sum(axis not in axes for axis in nest.parallel)
    unrolled = kernel.create_nest(unroller.extents, parallel, nest.style, nest.phase)
    with ir.InsertionPoint(ops.body(unrolled)):
        for task in nest.writes:
            for copier in unroller.copiers(unroller.varying(task), dict.fromkeys(axes, 0)):
                copier.value(task)
    op.erase()
    return unrolled
