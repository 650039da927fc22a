"""Joins rows that end within a vector into one long run, where only a few loads tell them apart.

A batch norm of 7 by 7 pixels fills 49 of 64 lanes, and computes a channel's scale for each image.

    for n, c < 128, p < 49:              for b < 2, n, q < 64 * 49:
      y[n, c, p] = x[n, c, p] * s(c)       y[n, 3136b + q] = x[n, 3136b + q] * s(64b + q // 49)

`cache_values` then hoists `s` out of the loop over n, into an array. No bit of a result changes.
"""

from fxmlir.dialects import kernel
from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.vectors import LEAST_REPEATED
from fxmlir.dialects.kernel.views import NestOp, Style
from fxmlir.passes.schedule import functions
from fxmlir.passes.schedule.example_sizes import ExampleSizes
from fxmlir.passes.schedule.loop import copy_nests
from fxmlir.passes.schedule.loop.cpu.cache_values import WIDEST_STRIP, cost_of

_ROWS_IN_A_RUN = (64, 32, 16)  # so many rows of any length fill whole vectors
_MANY_IMAGES = 16  # fewer do not pay for filling the arrays
_MUCH_WORK = 10  # instructions for each element; with fewer, the arrays only add to the traffic
_MOST_LOADS = 8  # by channel


class _Copier(copy_nests.Copier):
    """An access that walks from each row into the next gets a plain index."""

    def __init__(self, nest: NestAnalysis, rows: int) -> None:
        images, self.channel, self.pixel = nest.parallel
        length = nest.extents[self.pixel]
        self.first = rows * expr.symbol(self.channel)
        blocks = expr.floordiv(nest.extents[self.channel], rows)
        extents = {self.channel: blocks, images: nest.extents[images], self.pixel: rows * length}
        row = expr.floordiv(expr.symbol(self.pixel), length)
        super().__init__(nest, {self.channel: self.first + row}, extents)

    def offset(self, op: ir.Operation) -> Size:
        if self.pixel not in self.nest.axes[op]:
            return super().offset(op)
        return self.ranges.substitute(kernel.offset(op), {self.channel: self.first})


def _rows_in_a_run(nest: NestAnalysis) -> int:
    """0 if they are to stay apart."""
    if nest.style is not Style.FLAT or len(nest.parallel) != 3 or nest.table:
        return 0
    images, channel, pixel = nest.parallel
    channels, length = nest.extents[channel], nest.extents[pixel]
    if not (isinstance(channels, int) and isinstance(length, int)):
        return 0
    if length < LEAST_REPEATED or length % LEAST_REPEATED == 0:
        return 0
    addressed = [op for op in nest.body if kernel.expressions(op)]
    if any(kernel.conditions(op) or kernel.index_operands(op) for op in addressed):
        return 0
    loads = nest.named("kernel.load")
    by_channel = [op for op in loads if nest.axes[op] == {channel}]
    for op in (op for op in addressed if op not in by_channel and nest.axes[op] - {images}):
        if [expr.stride_of(kernel.offset(op), axis) for axis in (channel, pixel)] != [length, 1]:
            return 0
    if not 0 < len(by_channel) <= _MOST_LOADS:
        return 0
    if nest.function.has_fast_numerics:  # hoisting could change what contracts into an FMA
        return 0
    steps = (op for op in nest.body if pixel in nest.axes[op] and op not in nest.accesses)
    if cost_of(steps) < _MUCH_WORK:
        return 0
    most = WIDEST_STRIP[Style.FLAT] // length
    rows = next((rows for rows in _ROWS_IN_A_RUN if rows <= most and channels % rows == 0), 0)
    sizes = ExampleSizes.of(nest.function)
    return rows if rows and not sizes.is_at_most(nest.extents[images], _MANY_IMAGES - 1) else 0


def run(module: ir.Operation) -> None:
    for nest in functions.all_open_nests(module, "cpu"):
        if rows := _rows_in_a_run(nest):
            copier = _Copier(nest, rows)
            with functions.replacing(nest):
                joined = NestOp.create(copier.extents, len(nest.parallel), nest.style, nest.phase)
                with ir.InsertionPoint(ops.body(joined.op)):
                    for task in nest.writes:
                        copier.value(task)
