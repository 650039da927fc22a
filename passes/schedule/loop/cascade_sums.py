"""Makes long float32 sums cascade, as eager's do.

The error of a sum grows with each term that one accumulator takes. So a lane that has more than a
few terms moves its total to a second accumulator at intervals, and starts again from 0.
"""

import math

from fxmlir.dialects import kernel
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import F32
from fxmlir.dialects.kernel import analysis, stages
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.views import ReduceOp, Style
from fxmlir.passes.schedule import functions

_MOST_TERMS = 32  # that a lane adds in a row


def _exceeds(nest: NestAnalysis, op: ir.Operation, lanes: int) -> bool:
    """Whether so many lanes may each have too many of its terms."""
    terms = nest.sizes.upper(nest.volume(ReduceOp(op).axes))
    return terms is None or terms > _MOST_TERMS * lanes


def _long_in_vectors(nest: NestAnalysis, sums: list[ir.Operation]) -> list[ir.Operation]:
    looped = stages.vector_stages(nest, stages.of(nest)) if nest.style is Style.ROWS else {}
    lanes = {op: nest.vectors.lanes[axis] for stage, axis in looped.items() for op in stage.tasks}
    return [op for op in sums if _exceeds(nest, op, lanes.get(op, 1))]


def _long_in_tile(nest: NestAnalysis, sums: list[ir.Operation]) -> list[ir.Operation]:
    found = []
    for op in sums:
        dims = [dim for dim in nest.tile.inner if dim.name in ReduceOp(op).axes]
        lanes = math.prod(dim.block for dim in dims)
        if any(dim.looped for dim in dims) and _exceeds(nest, op, lanes):
            found.append(op)
    return found


def _long_sums(nest: NestAnalysis) -> list[ir.Operation]:
    sums = [
        op
        for op in (nest.reductions if nest.inner else ())
        if ReduceOp(op).combiner == "sum"
        and kernel.dtype_moved(op) is F32
        and _exceeds(nest, op, 1)
    ]
    if sums and nest.has_vectors:
        return _long_in_vectors(nest, sums)
    return _long_in_tile(nest, sums) if nest.has_tile else []


def run(module: ir.Operation) -> None:
    for function in functions.in_kernel_form(module):
        for nest in analysis.nests(function.op):
            for op in _long_sums(nest):
                ReduceOp(op).cascade_every = _MOST_TERMS
