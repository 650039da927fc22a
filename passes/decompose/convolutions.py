"""Rules for convolutions. They apply on a CPU, under `products="fused"`.

A convolution is a contraction over a view of its input's windows. With `x` of shape [n, c, h, w]
and a 3 x 3 filter:

    left[(n, i, j), (u, v, c)] = padded(x)[n, c, i + u, j + v]
    right[o, (u, v, c)]        = weight[o, c, u, v]

Channels are innermost in the depth, so where they are last in memory a row of `left` is a few
contiguous runs. Groups are the contraction's batch. A depthwise convolution has no channels to sum
over, and is a sum of shifted inputs instead.

A transposed convolution with a stride of 2 is an ordinary one for each *phase* of its result:

    y[2q]     = x[q] * w[0] + x[q - 1] * w[2]
    y[2q + 1] = x[q] * w[1] + x[q - 1] * w[3]

Phases that read the same inputs, as these do, are further output channels of one convolution.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fxmlir.dialects.core import expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import program, values
from fxmlir.dialects.fx.values import Value, apply, concat, full, iota, position
from fxmlir.passes.decompose import products
from fxmlir.passes.decompose.rules import Site, rule
from fxmlir.passes.decompose.windows import Span, Windows
from fxmlir.passes.layouts import Layouts
from fxmlir.passes.space import Definitions

Ints = Sequence[int] | int

_WITH_SHORT_FILTERS = ("aten.conv1d.default", "aten.convolution.default")
_SHORT_FILTER = 8  # taps of a depthwise `conv1d` that is fused under any options
_UNROLLED_TAPS = 9
_FEW_FILTERS = 4  # for each channel of a depthwise convolution; more are a contraction's columns
_FEW_CHANNELS = 7  # too few to fill a vector
_FEW_PIXELS = 16  # too few to pay for a copy in another layout


def has_rule(name: str, settings: program.Settings) -> bool:
    """Whether a convolution of this name can be fused at all under these settings."""
    return settings.products == "fused" or name in _WITH_SHORT_FILTERS


def is_depthwise(weight: types.Shape, groups: int) -> bool:
    """Whether a convolution with a weight of this shape is a sum of shifted inputs."""
    filters, channels, *_ = weight
    return channels == 1 and isinstance(filters, int) and filters <= _FEW_FILTERS * groups


# Views


def _with_channels_last(x: Value) -> Value:
    return x.permute((0, *range(2, x.rank), 1))


def _with_channels_second(x: Value) -> Value:
    return x.permute((0, x.rank - 1, *range(1, x.rank - 1)))


def _innermost(site: Site, x: Value) -> int | None:
    return Layouts(Definitions(), site.settings).innermost(x.ir)


def _has_few_pixels(site: Site, x: Value, spans: Sequence[Span]) -> bool:
    pixels = x.shape[0] * expr.product(span.result for span in spans)
    return site.ranges.nonnegative(_FEW_PIXELS - pixels)


def _padded(x: Value, spans: Sequence[Span]) -> Value:
    return Windows(x.shape[: -len(spans)], spans).padded(x, 0)


def _tap(padded: Value, dim: int, span: Span, number: int) -> Value:
    """One element of each window."""
    start = span.start(0) + span.overhang[0] + span.dilation * number
    return padded.slice(dim, start, span.result, span.start(1) - span.start(0))


def _windows(padded: Value, dim: int, span: Span) -> Value:
    """With two dimensions in place of one: the window, and the place in it."""
    if span.length == 1:
        return _tap(padded, dim, span, 0).reshape(padded.resized(dim, span.result, 1))
    at = span.start(position(0)) + span.overhang[0] + span.dilation * position(1)
    return padded.gather(dim, iota((span.result, span.length), at))


def _stored(x: Value) -> Value:
    """The same value, read from a contiguous copy of it."""
    memory = replace(x.type, device=values.current_device())
    with ir.Location.unknown():  # it is no node's result
        copy = ops.create("fx.materialize", [types.to_ir(memory)], [x.ir]).result
    return values.emit("fx.read", x.type, Value(copy))


def _stored_with_channels_last(x: Value) -> Value:
    return _with_channels_second(_stored(_with_channels_last(x)))


# Sums over windows. Each takes `x` as [n, c, ...] and `weight` as [o, c / groups, ...], and gives
# [n, o, ...], not yet rounded.


def _as_one_channel(
    x: Value, weight: Value, spans: Sequence[Span]
) -> tuple[Value, Value, list[Span]]:
    """For few channels: copies the input so that a whole row of a window is a contiguous run."""
    channels = x.shape[1]
    image = _with_channels_last(_padded(x, spans))
    image = _stored(image.reshape((x.shape[0], 1, *image.shape[1:-2], image.shape[-2] * channels)))
    filters = _with_channels_last(weight)
    filters = filters.reshape(
        (weight.shape[0], 1, *weight.shape[2:-1], weight.shape[-1] * channels)
    )

    def within_image(span: Span, source: Size, scale: Size) -> Span:
        def start(i: Size) -> Size:
            return (span.start(i) + span.overhang[0]) * scale

        return Span(source, span.result, span.length * scale, start, span.dilation)

    scales = [*[1] * (len(spans) - 1), channels]
    return image, filters, list(map(within_image, spans, image.shape[2:], scales))


def _dense(site: Site, x: Value, weight: Value, spans: Sequence[Span], groups: int) -> Value:
    has_rows = spans[-1].length != 1 and spans[-1].dilation == 1
    if groups == 1 and has_rows and site.ranges.nonnegative(_FEW_CHANNELS - x.shape[1]):
        x, weight, spans = _as_one_channel(x, weight, spans)
    elif not (x.shape[1] == 1 or _has_few_pixels(site, x, spans) or _innermost(site, x) == 1):
        x = _stored_with_channels_last(x)
    batch = x.shape[0]
    outputs, channels, *_ = weight.shape
    pixels = [span.result for span in spans]
    depth = expr.product(weight.shape[1:])
    left = _padded(x, spans)
    for dim, span in reversed(list(enumerate(spans, 2))):
        left = _windows(left, dim, span)
    left = left.reshape(left.resized(1, groups, channels))
    left = left.permute((1, 0, *range(3, left.rank, 2), *range(4, left.rank, 2), 2))
    left = left.reshape((groups, batch * expr.product(pixels), depth))
    right = _with_channels_last(weight).reshape((groups, expr.floordiv(outputs, groups), depth))
    product = products.contract(site, left, right, x.dtype.widened)
    return _with_channels_second(product.permute((1, 0, 2)).reshape((batch, *pixels, outputs)))


def _filters_across_lanes(site: Site, weight: Value) -> Value:
    """The weight, read from where neighbouring channels' taps are neighbours."""
    if weight.shape[0] == 1 or _innermost(site, weight) == 0:
        return weight
    last = weight.rank - 1
    return _stored(weight.permute((*range(1, weight.rank), 0))).permute((last, *range(last)))


def _padded_for_taps(site: Site, x: Value, spans: Sequence[Span]) -> Value:
    """Each border gets loops of its own, if they are few and known. Otherwise it is a copy."""
    padded = _padded(x, spans)
    is_small = site.ranges.nonnegative(_UNROLLED_TAPS - expr.product(s.length for s in spans))
    is_static = all(isinstance(span.source, int) for span in spans)
    if padded is x or not _is_ours(site) or (is_small and is_static):
        return padded
    return _stored_with_channels_last(padded) if _innermost(site, x) == 1 else _stored(padded)


def _add_taps(padded: Value, filters: Value, spans: Sequence[Span], total: Value | None) -> Value:
    """Writes out a sum over windows of the last dimensions."""
    dims = range(padded.rank - len(spans), padded.rank)
    for numbers in itertools.product(*(range(expr.evaluate(span.length, {})) for span in spans)):
        term = padded
        factor = filters
        for dim, span, number in zip(dims, spans, numbers, strict=True):
            term = _tap(term, dim, span, number)
            factor = factor.slice(dim, number, 1)
        total = term * factor if total is None else apply("fma", term, factor, total)
    assert total is not None
    return total


def _depthwise(site: Site, x: Value, weight: Value, spans: Sequence[Span], start: Value) -> Value:
    """Adds to `start`. A 3 x 3 window is written out, and a 7 x 7 one is a loop over its rows."""
    batch, channels, *_ = x.shape
    outputs, _, *lengths = (expr.evaluate(size, {}) for size in weight.shape)
    if _is_ours(site) and _innermost(site, x) == 1 and not _has_few_pixels(site, x, spans):
        weight = _filters_across_lanes(site, weight)
    x = _padded_for_taps(site, x, spans).widen()
    if outputs != channels:
        repeats = expr.floordiv(outputs, channels)
        x = x.reshape(x.resized(1, channels, 1)).expand(x.resized(1, channels, repeats))
        x = x.reshape((batch, outputs, *x.shape[3:]))
    looped = sum(math.prod(lengths[n:]) > _UNROLLED_TAPS for n in range(len(spans)))
    outer = [size for length in lengths[:looped] for size in (1, length)]
    filters = weight.widen().reshape((1, outputs, *outer, *lengths[looped:]))
    if not looped:
        return _add_taps(x, filters, spans, start)
    for number in reversed(range(looped)):
        x = _windows(x, 2 + number, spans[number])
    total = _add_taps(x, filters, spans[looped:], None).reduce("sum", range(3, 2 + 2 * looped, 2))
    return total.reshape((batch, outputs, *(span.result for span in spans))) + start


def _correlate(
    site: Site, x: Value, weight: Value, bias: Value | None, spans: Sequence[Span], groups: int
) -> Value:
    shifts = None if bias is None else bias.widen().reshape((*bias.shape, *[1] * len(spans)))
    if is_depthwise(weight.shape, groups):
        start = full((), 0, x.dtype.widened) if shifts is None else shifts
        return _depthwise(site, x, weight, spans, start)
    product = _dense(site, x, weight, spans, groups)
    return product if shifts is None else product + shifts


# Transposed convolutions


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases of one dimension that read the same inputs."""

    count: int
    taps: range  # of the filter, for the first of them. Each later one's are one further on.
    span: Span


def _phases(
    source: Size, steps: Size, length: int, stride: int, padding: int, dilation: int
) -> list[_Phases]:
    """Input `i` and tap `k` go into result `stride*i + dilation*k - padding`.

    Each phase has `steps` results, from the stride that holds the first one that is kept.
    """

    def taps_of(phase: int) -> list[int]:
        return [k for k in range(length) if dilation * k % stride == phase]

    def lags_of(phase: int) -> list[int]:
        return [dilation * k // stride for k in taps_of(phase)]

    def span_of(lags: Sequence[int]) -> Span:
        first = padding // stride - lags[0]
        step = lags[1] - lags[0] if len(lags) > 1 else 0
        before = max(lags[-1] - padding // stride, 0)
        after = max(expr.evaluate(first + steps - source, {}), 0)
        return Span(source, steps, len(lags), lambda q: q + first, -step, None, (before, after))

    found = []
    for lags, alike in itertools.groupby(range(stride), lags_of):
        phases = list(alike)
        taps = taps_of(phases[0])
        every = taps[1] - taps[0] if len(taps) > 1 else 1
        spaced = range(taps[0], taps[-1] + 1, every) if taps else range(0)
        found.append(_Phases(len(phases), spaced, span_of(lags or [0])))
    return found


def _convolve_phases(
    site: Site, x: Value, weight: Value, groups: int, chosen: Sequence[_Phases]
) -> Value:
    """`weight` is [groups, o, c, ...]. It gives [n, groups * o, step, phase, step, phase, ...]."""
    rank = len(chosen)
    batch = x.shape[0]
    outputs, channels = weight.shape[1:3]
    counts = [each.count for each in chosen]
    steps = [each.span.result for each in chosen]
    shape = (batch, groups * outputs, *itertools.chain(*zip(steps, counts, strict=True)))
    if not all(each.taps for each in chosen):
        return full(shape, 0, x.dtype.widened)
    for dim, each in reversed(list(enumerate(chosen, 3))):
        at = each.taps.start + position(0) + each.taps.step * position(1)
        weight = weight.gather(dim, iota((each.count, len(each.taps)), at))
    weight = weight.permute((0, *range(3, weight.rank, 2), 1, 2, *range(4, weight.rank, 2)))
    filters = groups * expr.product(counts) * outputs
    weight = weight.reshape((filters, channels, *(len(each.taps) for each in chosen)))
    y = _correlate(site, x, weight, None, [each.span for each in chosen], groups)
    y = y.reshape((batch, groups, *counts, outputs, *steps))
    interleaved = (dim for n in range(rank) for dim in (3 + rank + n, 2 + n))
    return y.permute((0, 1, 2 + rank, *interleaved)).reshape(shape)


def _transposed(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    geometry: Sequence[tuple[int, int, int, int]],
    groups: int,
) -> Value:
    sizes = site.shape[-len(geometry) :]
    weight = weight.reshape(weight.resized(0, groups, expr.floordiv(weight.shape[0], groups)))
    weight = weight.permute((0, 2, 1, *range(3, weight.rank)))
    phases = []
    for source, size, (length, stride, padding, dilation) in zip(
        x.shape[2:], sizes, geometry, strict=True
    ):
        steps = expr.floordiv(padding % stride + size - 1, stride) + 1
        require(isinstance(steps - source, int), "convolution: its result's size is not known")
        phases.append(_phases(source, steps, length, stride, padding, dilation))

    def joined(*chosen: _Phases) -> Value:
        if len(chosen) == len(phases):
            return _convolve_phases(site, x, weight, groups, chosen)
        return concat([joined(*chosen, each) for each in phases[len(chosen)]], 3 + 2 * len(chosen))

    y = joined()
    y = y.reshape((*y.shape[:2], *(y.shape[d] * y.shape[d + 1] for d in range(2, y.rank, 2))))
    for dim, (size, (_, stride, padding, _)) in enumerate(zip(sizes, geometry, strict=True), 2):
        y = y.slice(dim, padding % stride, size)
    return y if bias is None else y + bias.widen().reshape((*bias.shape, *[1] * len(geometry)))


# Rules


def _is_ours(site: Site) -> bool:
    return site.settings.products == "fused" and site.device == "cpu"


def _each(rank: int, given: Ints) -> tuple[int, ...]:
    numbers = (given,) if isinstance(given, int) else tuple(given)
    require(all(isinstance(n, int) for n in numbers), "convolution: its window has a dynamic size")
    return numbers * rank if len(numbers) == 1 else numbers


def _admit(site: Site, x: Value, weight: Value, groups: int, *, is_transposed: bool) -> None:
    is_short = weight.rank == 3 and site.ranges.nonnegative(_SHORT_FILTER - weight.shape[2])
    is_cheap = is_short and weight.shape[:2] == (groups, 1) and not is_transposed
    require(_is_ours(site) or is_cheap, "convolution: PyTorch has a better kernel")
    require(x.dtype.is_float and not x.dtype.is_quantised, f"convolution of {x.dtype}")
    require(x.dtype is weight.dtype, "convolution: its operands have different dtypes")
    is_static = all(isinstance(size, int) for size in (*weight.shape, groups))
    require(is_static, "convolution: its weight has a dynamic size")
    require(0 not in (*x.shape, *weight.shape, *site.shape), "convolution: a tensor is empty")


def _sliding(
    site: Site, source: Size, result: Size, window: tuple[int, int, int, int], most_after: int
) -> Span:
    span = Span.sliding(site.ranges, source, result, *window)
    before, after = span.overhang
    return replace(span, overhang=(before, expr.minimum(after, most_after)))


@rule("convolution.default", "_convolution.default")
def convolution(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    is_transposed: bool,
    output_padding: Ints,
    groups: int,
    *cudnn_flags: Any,
) -> Value:
    _admit(site, x, weight, groups, is_transposed=is_transposed)
    each = functools.partial(_each, rank := weight.rank - 2)
    x = x if x.rank == weight.rank else x.reshape((1, *x.shape))
    lengths = [expr.evaluate(length, {}) for length in weight.shape[2:]]
    if padding == "same":
        reaches = [
            step * (length - 1) for length, step in zip(lengths, each(dilation), strict=True)
        ]
        before = tuple(reach // 2 for reach in reaches)
        after = tuple(reach - reach // 2 for reach in reaches)
    else:
        before = after = each(0 if isinstance(padding, str) else padding)
    geometry = list(zip(lengths, each(stride), before, each(dilation), strict=True))
    if is_transposed:
        y = _transposed(site, x, weight, bias, geometry, groups)
    else:
        sliding = functools.partial(_sliding, site)
        spans = list(map(sliding, x.shape[2:], site.shape[-rank:], geometry, after))
        y = _correlate(site, x, weight, bias, spans, groups)
    return y.reshape(site.shape).round_to(site.dtype)


@rule("conv1d", "conv2d", "conv3d")
def conv(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Value:
    return convolution(site, x, weight, bias, stride, padding, dilation, False, 0, groups)


@rule("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> Value:
    return convolution(
        site, x, weight, bias, stride, padding, dilation, True, output_padding, groups
    )
