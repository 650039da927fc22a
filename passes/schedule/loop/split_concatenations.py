"""Gives each piece of a concatenation along an outer axis a nest of its own.

    for i < 5, j:                                    for i < 2, j:  y[i, j] = a[i, j]
      y[i, j] = i < 2 ? a[i, j] : b[i - 2, j]        for i < 3, j:  y[i + 2, j] = b[i, j]

One along the axis of the lanes stays in its nest, where `choose_vectors` cuts that loop alone.
"""

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.views import Style
from fxmlir.passes.schedule import functions
from fxmlir.passes.schedule.loop import copy_nests, merge_axes

_MAX_PIECES = 48


def _first_cut(nest: NestAnalysis) -> tuple[str, Size] | None:
    """An outer axis, and a position along it at which a concatenation changes arm."""
    lanes_are_inside = nest.style is Style.ROWS or len(nest.axis_names) == 1
    conditions = nest.named("kernel.when")
    if not conditions:
        return None
    for axis in nest.parallel if lanes_are_inside else nest.parallel[:-1]:
        if cuts := nest.breakpoints(axis, conditions):
            return axis, cuts[0]
    return None


def _split(nest: NestAnalysis, most_pieces: int) -> None:
    if most_pieces < 2 or (cut := _first_cut(nest)) is None:
        return
    axis, at = cut
    with functions.replacing(nest):
        for start, length in ((0, at), (at, nest.extents[axis] - at)):
            shifted = {axis: expr.symbol(axis) + start}
            piece = copy_nests.copy(nest, shifted, nest.extents | {axis: length})
            piece = merge_axes.merge(NestAnalysis(piece.op))  # no condition parts its axes now
            _split(NestAnalysis(piece.op), most_pieces // 2)


def run(module: ir.Operation) -> None:
    for nest in functions.all_open_nests(module):
        if nest.table is None:
            _split(nest, _MAX_PIECES)
