"""Chooses whether a nest's reductions are split, and into which chunks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fxmlir.dialects import kernel
from fxmlir.dialects.core import attributes, expr
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.fx.program import typical
from fxmlir.dialects.kernel.analysis import Nest
from fxmlir.passes.schedule.loop.styles import Lengths

# In elements of the reduced axes: the most that stay whole, and the least in a chunk.
_LIMITS = {
    ("gpu", "rows"): (1 << 14, 1 << 12),
    ("gpu", "columns"): (256, 128),
    ("cpu", "rows"): (1 << 15, 1 << 11),
    ("cpu", "columns"): (64, 32),
}
_WHOLE_SOFTMAX = {"cpu": 1024, "gpu": 256}  # across columns; chunks take each exponential twice
_SHORT_GROUP, _FEWEST_PIXELS, _CHUNK_OF_PIXELS = 32, 16, 128


class Chunks(NamedTuple):
    axis: str  # the inner axis to cut
    length: int
    # An inner axis whose every point is a chunk of its own, and which joins the last parallel one.
    channel: str | None = None


def _can_split(nest: Nest) -> bool:
    """Not with a scan, since a chunk would need the end of the one before."""
    reduced = {attributes.get(op, "axes") for op in nest.reductions}
    return reduced == {nest.inner} and not nest.scans


def channel_of_groups(nest: Nest) -> str | None:
    """The innermost axis, if it is short, and all memory runs on from it into the next row.

    So lie the channels of a group norm in channels_last. Vectors can then span several groups.
    """
    if not _can_split(nest):
        return None
    if nest.style != "rows" or len(nest.inner) < 2 or not nest.parallel or nest.table:
        return None
    group, (*pixels, channel) = nest.parallel[-1], nest.inner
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


def _cut(nest: Nest, axes: Sequence[str], chunk: int) -> tuple[str, int]:
    """The axis along which so many elements end, and how many of its points they span."""
    if isinstance(volume := nest.volume(axes), int):  # no more chunks than a chunk has elements
        chunk = max(chunk, 1 << (math.isqrt(volume) - 1).bit_length())
    for axis in reversed(axes[1:]):
        extent = nest.extents[axis]
        if not isinstance(extent, int) or extent > chunk:
            return axis, chunk
        chunk = 1 << (chunk // extent).bit_length() - 1
    return axes[0], chunk


def choose(nest: Nest, target: Target, lengths: Lengths) -> Chunks | None:
    """None if the nest stays whole."""
    if not _can_split(nest):
        return None
    if channel := channel_of_groups(nest):
        return Chunks(*_cut(nest, nest.inner[:-1], _CHUNK_OF_PIXELS), channel)
    whole, chunk = _LIMITS[target.processor, nest.style]
    if nest.style == "columns" and nest.named("math.exp") and len(nest.reductions) > 1:
        whole = _WHOLE_SOFTMAX[target.processor]
    volume = nest.volume(nest.inner)
    most = nest.sizes.upper(volume)
    if most is not None and most <= whole:
        return None
    if not isinstance(volume, int) and nest.style == "rows" and nest.parallel:
        # A row of unknown length is looped over, but a GPU has too many cores for few long ones.
        may_split = target.processor == "gpu" and nest.table is None
        if not may_split or lengths.is_at_most(volume, whole):
            return None
    return Chunks(*_cut(nest, nest.inner, chunk))
