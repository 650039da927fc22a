"""Merges neighbouring axes that every expression walks as one, and drops dead code.

for i < 8, j < 16:                     for j < 128:
  y[16i + j] = exp(x[16i + j])           y[j] = exp(x[j])
"""

import itertools

from fxmlir.dialects import kernel
from fxmlir.dialects.core import expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.views import NestOp, ReduceOp, ScanOp
from fxmlir.passes.schedule import functions
from fxmlir.passes.schedule.loop import copy_nests


def _step_together(nest: NestAnalysis, outer: str, inner: str) -> bool:
    if (outer in nest.parallel) != (inner in nest.parallel):
        return False
    if any(ScanOp(op).axis in (outer, inner) for op in nest.scans):
        return False
    extent = nest.extents[inner]
    for op in nest.body:
        for e in kernel.expressions(op):
            step = expr.stride_of(e, inner)
            if step is None or expr.stride_of(e, outer) != step * extent:
                return False
    groups = (axes for each in map(ReduceOp, nest.reductions) for axes in (each.axes, each.within))
    return all((outer in axes) == (inner in axes) for axes in groups)


def merge(nest: NestAnalysis) -> NestOp:
    """Returns the nest that takes this one's place."""
    extents = nest.extents
    gone: dict[str, Size] = {}
    for outer, inner in itertools.pairwise(nest.axis_names):
        if _step_together(nest, outer, inner):
            extents[inner] *= extents.pop(outer)
            gone[outer] = 0
    with functions.replacing(nest):
        return copy_nests.copy(nest, gone, extents)


def run(module: ir.Operation) -> None:
    for nest in functions.all_open_nests(module):
        if nest.table is None:
            merge(nest)
