"""Writes a short innermost axis out as copies of the body, so that lanes run along a longer one.

For complex numbers, whose last axis has two elements:

    for i, j < 2:                         for i:
      y[2i + j] = j == 0 ? re : im          y[2i] = re;  y[2i + 1] = im

`lower_to_loops` chooses the axes, and lists them in the nest's `unroll`.
The back end then interleaves those stores in registers, and takes such loads apart there.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

from fxmlir.dialects import kernel
from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.views import NestOp, ReduceOp
from fxmlir.passes.schedule import functions, scalars
from fxmlir.passes.schedule.loop import copy_nests


class _Copier(copy_nests.Copier):
    """Makes the copy at one point of the unrolled axes. Copies share what does not vary."""

    def __init__(self, unroller: "_Unroller", places: Mapping[str, int]) -> None:
        super().__init__(unroller.nest, places, unroller.extents)
        self.unroller = unroller
        self.places = places

    def copy(self, op: ir.Operation, operands: Sequence[ir.Value]) -> ir.Value:
        made = self.unroller.made
        key = (op, *(self.places[axis] for axis in self.unroller.varying(op)))
        if key not in made:
            is_reduction = op.name == "kernel.reduce"
            made[key] = self.reduce(op) if is_reduction else super().copy(op, operands)
        return made[key]

    def reduce(self, op: ir.Operation) -> ir.Value:
        (source,) = self.nest.sources(op)
        kind = ReduceOp(op).kind
        axes = ReduceOp(op).axes
        terms = (copier.value(source) for copier in self.unroller.copiers(axes, self.places))
        total = functools.reduce(functools.partial(scalars.fold, kind), terms)
        if any(axis in self.extents for axis in axes):
            return super().copy(op, [total])
        starts_from_zero = kind == "sum" and kernel.dtype_moved(op).is_float  # so it is never -0
        return scalars.apply("add", total, 0) if starts_from_zero else total


class _Unroller:
    def __init__(self, nest: NestAnalysis) -> None:
        self.nest = nest
        self.axes = nest.unroll
        self.extents = {axis: n for axis, n in nest.extents.items() if axis not in self.axes}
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


def _unroll(nest: NestAnalysis) -> None:
    unroller = _Unroller(nest)
    parallel = sum(axis not in nest.unroll for axis in nest.parallel)
    origin = dict.fromkeys(nest.unroll, 0)
    with functions.replacing(nest):
        unrolled = NestOp.create(unroller.extents, parallel, nest.style, nest.phase)
        with ir.InsertionPoint(ops.body(unrolled.op)):
            for task in nest.writes:
                for copier in unroller.copiers(unroller.varying(task), origin):
                    copier.value(task)


def run(module: ir.Operation) -> None:
    for nest in functions.all_open_nests(module):
        if nest.unroll and nest.table is None:
            _unroll(nest)
