"""Takes the maximum and the sum of a long row's softmax in one loop, which saves a pass over it.

    top = max(x)                        top = max(x)
    total = sum(exp(x - top))           total = sum_exp(x)

The two reductions on the right do not depend on each other, so they share a loop.
`dialects/kernel/sum_exp.py` says how the second is computed.

A row is long if a GPU's program cannot hold it in registers, or if it exceeds a CPU core's cache.
Most long rows of a fixed length have been split by now, into chunks that are not.
"""

import math

from fxmlir.dialects import kernel
from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import F32
from fxmlir.dialects.kernel import sum_exp
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.tables import ROW_SIZE
from fxmlir.dialects.kernel.views import ReduceOp, Style
from fxmlir.passes.schedule import functions, scalars
from fxmlir.passes.schedule.example_sizes import ExampleSizes
from fxmlir.passes.schedule.loop import centered_sums
from fxmlir.passes.schedule.loop.centered_sums import CenteredSum
from fxmlir.passes.schedule.loop.gpu import choose_tiles
from fxmlir.passes.schedule.scalars import apply

_STAYS_IN_CACHE = 1 << 18  # elements, which is 1 MiB. A loop for their maximum costs a CPU little.


def _softmax_sums(nest: NestAnalysis) -> list[tuple[ir.Operation, CenteredSum]]:
    """Those in float32 over whole rows."""
    found = []
    for op in nest.reductions:
        centered = centered_sums.match(nest, op)
        if centered and centered.is_softmax and kernel.dtype_moved(op) is F32:
            spans = {ReduceOp(each).axes for each in (op, centered.anchor)}
            if spans == {nest.inner}:
                found.append((op, centered))
    return found


def _has_long_rows(nest: NestAnalysis) -> bool:
    if nest.function.processor == "gpu":
        return any(dim.looped for dim in choose_tiles.row_dims(nest))
    length = nest.volume(nest.inner)
    if nest.sizes.nonnegative(_STAYS_IN_CACHE - length):
        return False
    if nest.is_chunked(length) or ROW_SIZE in expr.symbols(length):
        return False  # there is no one length for a call
    return not ExampleSizes.of(nest.function).is_at_most(length, _STAYS_IN_CACHE)


def _online_sum(nest: NestAnalysis, centered: CenteredSum) -> ir.Value:
    """`sum(exp(x - center))` is `sum_exp(x) * exp(top - center)`.

    With an infinite or NaN `top`, the second factor alone is the answer: 0, infinity or NaN.
    """
    top = centered.anchor.result
    total = scalars.reduce(centered.x.result, sum_exp.KIND, nest.inner)
    is_finite = apply("lt", apply("abs", top), math.inf)
    total = scalars.select(is_finite, total, scalars.constant(1, F32))
    return apply("mul", total, apply("exp", apply("sub", top, centered.center.result)))


def _rewrite(nest: NestAnalysis, sums: list[tuple[ir.Operation, CenteredSum]]) -> None:
    replacements = []
    for op, centered in sums:
        with ir.InsertionPoint(op), op.location:
            replacements.append((op.result, _online_sum(nest, centered)))
    for old, new in replacements:
        old.replace_all_uses_with(new)
    ops.erase_unused(ops.children(nest.op), lambda op: bool(op.results))


def run(module: ir.Operation) -> None:
    for nest in functions.all_open_nests(module):
        if nest.style is Style.ROWS and (sums := _softmax_sums(nest)) and _has_long_rows(nest):
            _rewrite(nest, sums)
