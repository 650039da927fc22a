"""Chooses whether a nest's reductions and scans are split, and into which chunks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fxmlir.dialects import fx, kernel
from fxmlir.dialects.core import expr
from fxmlir.dialects.fx.program import typical
from fxmlir.dialects.kernel import sum_exp
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.views import ReduceOp, ScanOp, Style
from fxmlir.passes.schedule.example_sizes import ExampleSizes

# In elements of the reduced axes: the most that stay whole, and the least in a chunk.
_LIMITS = {
    ("gpu", Style.ROWS): (1 << 14, 1 << 12),
    ("gpu", Style.COLUMNS): (256, 128),
    ("cpu", Style.ROWS): (1 << 15, 1 << 11),
    ("cpu", Style.COLUMNS): (64, 32),
}
_WHOLE_SOFTMAX = {"cpu": 1024, "gpu": 256}  # across columns; chunks take each exponential twice
_WHOLE_SCAN = 1 << 15  # chunks of a scan are read twice
_SHORT_GROUP = 32  # channels
_FEWEST_PIXELS = 16
_CHUNK_OF_PIXELS = 128

CHUNK = "c"  # the parallel axis that runs over chunks
PARTIAL = "p"  # the inner axis that runs over their partial results


class Chunks(NamedTuple):
    axis: str  # the inner axis to cut
    length: int
    # An inner axis whose every point is a chunk of its own, and which joins the last parallel one.
    channel: str | None = None


def _can_split(nest: NestAnalysis) -> bool:
    if not nest.inner or CHUNK in nest.axis_names or PARTIAL in nest.axis_names:
        return False
    if any(ReduceOp(op).kind == sum_exp.KIND for op in nest.reductions):
        return False
    spans = {ReduceOp(op).axes for op in nest.reductions}
    if nest.scans:
        has_totals = all(ScanOp(op).kind in fx.REDUCTIONS for op in nest.scans)
        if nest.function.processor != "gpu" or nest.updated or not has_totals:
            return False
        spans |= {(ScanOp(op).axis,) for op in nest.scans}
    return spans == {nest.inner}


def channel_of_groups(nest: NestAnalysis) -> str | None:
    """The innermost axis, if it is short, and all memory runs on from it into the next row.

    So lie the channels of a group norm in channels_last. Vectors can then span several groups.
    """
    if not _can_split(nest):
        return None
    if nest.style is not Style.ROWS or len(nest.inner) < 2 or not nest.parallel or nest.table:
        return None
    group = nest.parallel[-1]
    *pixels, channel = nest.inner
    size = nest.extents[channel]
    if not isinstance(size, int) or size >= _SHORT_GROUP:
        return None
    if typical(nest.volume(pixels), {}) < _FEWEST_PIXELS:
        return None
    of_rows = [op for op in nest.named("kernel.store") if not nest.domain(op)]
    found = (e for op in nest.body if op not in of_rows for e in kernel.expressions(op))
    steps = {(expr.stride_of(e, channel), expr.stride_of(e, group)) for e in found}
    are_whole = all(nest.domain(op) in ((), nest.inner) for op in nest.writes)
    return channel if are_whole and steps - {(0, 0)} == {(1, size)} else None


def _cut(nest: NestAnalysis, axes: Sequence[str], chunk: int) -> tuple[str, int]:
    """The axis along which so many elements end, and how many of its points they span."""
    if isinstance(volume := nest.volume(axes), int):  # no more chunks than a chunk has elements
        chunk = max(chunk, 1 << (math.isqrt(volume) - 1).bit_length())
    for axis in reversed(axes[1:]):
        extent = nest.extents[axis]
        if not isinstance(extent, int) or extent > chunk:
            return axis, chunk
        chunk = 1 << (chunk // extent).bit_length() - 1
    return axes[0], chunk


def choose(nest: NestAnalysis) -> Chunks | None:
    """None if the nest stays whole."""
    if not _can_split(nest):
        return None
    if channel := channel_of_groups(nest):
        return Chunks(*_cut(nest, nest.inner[:-1], _CHUNK_OF_PIXELS), channel)
    processor = nest.function.processor
    whole, chunk = _LIMITS[processor, nest.style]
    if nest.style is Style.COLUMNS and nest.named("math.exp") and len(nest.reductions) > 1:
        whole = _WHOLE_SOFTMAX[processor]
    if nest.scans:
        whole = _WHOLE_SCAN
    volume = nest.volume(nest.inner)
    most = nest.sizes.upper(volume)
    if most is not None and most <= whole:
        return None
    if not isinstance(volume, int) and (nest.scans or (nest.style is Style.ROWS and nest.parallel)):
        # A row of unknown length is looped over, but a GPU has too many cores for few long ones.
        may_split = processor == "gpu" and nest.table is None
        if not may_split or ExampleSizes.of(nest.function).is_at_most(volume, whole):
            return None
    return Chunks(*_cut(nest, nest.inner, chunk))
