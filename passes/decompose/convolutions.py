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
Window = tuple[int, int, int, int]  # along one dimension: length, stride, padding and dilation

_WITH_SHORT_FILTERS = (
    "aten.conv1d.default",
    "aten.convolution.default",
    "aten.convolution_backward.default",
)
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


def with_channels_last(x: Value) -> Value:
    return x.permute((0, *range(2, x.rank), 1))


def with_channels_second(x: Value) -> Value:
    return x.permute((0, x.rank - 1, *range(1, x.rank - 1)))


def innermost(site: Site, x: Value) -> int | None:
    return Layouts(Definitions(), site.settings).innermost(x.ir)


def _has_few_pixels(site: Site, x: Value, spans: Sequence[Span]) -> bool:
    pixels = x.shape[0] * expr.product(span.result for span in spans)
    return site.ranges.nonnegative(_FEW_PIXELS - pixels)


def with_padding(x: Value, spans: Sequence[Span]) -> Value:
    return Windows(x.shape[: -len(spans)], spans).padded(x, 0)


def tap_of(padded: Value, dim: int, span: Span, number: int) -> Value:
    """One element of each window."""
    start = span.start(0) + span.overhang[0] + span.dilation * number
    return padded.slice(dim, start, span.result, span.start(1) - span.start(0))


def windows_of(padded: Value, dim: int, span: Span) -> Value:
    """With two dimensions in place of one: the window, and the place in it."""
    if span.length == 1:
        return tap_of(padded, dim, span, 0).reshape(padded.resized(dim, span.result, 1))
    at = span.start(position(0)) + span.overhang[0] + span.dilation * position(1)
    return padded.gather(dim, iota((span.result, span.length), at))


def stored(x: Value) -> Value:
    """The same value, read from a contiguous copy of it."""
    memory = replace(x.type, device=values.current_device())
    with ir.Location.unknown():  # it is no node's result
        copy = ops.create("fx.materialize", [types.to_ir(memory)], [x.ir]).result
    return values.emit("fx.read", x.type, Value(copy))


def stored_with_channels_last(x: Value) -> Value:
    return with_channels_second(stored(with_channels_last(x)))


def stored_with_filters_last(weight: Value) -> Value:
    """The same weight, read from where neighbouring filters' taps are neighbours."""
    last = weight.rank - 1
    return stored(weight.permute((*range(1, weight.rank), 0))).permute((last, *range(last)))


def _has_taps_innermost(site: Site, weight: Value) -> bool:
    """Such a weight is copied once, or each block of pixels would gather it for itself."""
    return innermost(site, weight) in range(2, weight.rank)


# Sums over windows. Each takes `x` as [n, c, ...] and `weight` as [o, c / groups, ...], and gives
# [n, o, ...], not yet rounded.


def _as_one_channel(
    x: Value, weight: Value, spans: Sequence[Span]
) -> tuple[Value, Value, list[Span]]:
    """For few channels: copies the input so that a whole row of a window is a contiguous run."""
    channels = x.shape[1]
    image = with_channels_last(with_padding(x, spans))
    image = stored(image.reshape((x.shape[0], 1, *image.shape[1:-2], image.shape[-2] * channels)))
    filters = with_channels_last(weight)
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
    is_copied = _has_taps_innermost(site, weight)
    has_rows = spans[-1].length != 1 and spans[-1].dilation == 1
    if groups == 1 and has_rows and site.ranges.nonnegative(_FEW_CHANNELS - x.shape[1]):
        x, weight, spans = _as_one_channel(x, weight, spans)
    elif not (x.shape[1] == 1 or _has_few_pixels(site, x, spans) or innermost(site, x) == 1):
        x = stored_with_channels_last(x)
    weight = stored_with_filters_last(weight) if is_copied else weight
    batch = x.shape[0]
    outputs, channels, *_ = weight.shape
    pixels = [span.result for span in spans]
    depth = expr.product(weight.shape[1:])
    left = with_padding(x, spans)
    for dim, span in reversed(list(enumerate(spans, 2))):
        left = windows_of(left, dim, span)
    left = left.reshape(left.resized(1, groups, channels))
    left = left.permute((1, 0, *range(3, left.rank, 2), *range(4, left.rank, 2), 2))
    left = left.reshape((groups, batch * expr.product(pixels), depth))
    right = with_channels_last(weight).reshape((groups, expr.floordiv(outputs, groups), depth))
    product = products.contract(site, left, right, x.dtype.widened)
    return with_channels_second(product.permute((1, 0, 2)).reshape((batch, *pixels, outputs)))


def has_few_taps(site: Site, spans: Sequence[Span]) -> bool:
    return site.ranges.nonnegative(_UNROLLED_TAPS - expr.product(span.length for span in spans))


def for_each_filter(x: Value, outputs: Size) -> Value:
    """With each channel repeated, for the depthwise filters that read it."""
    channels = x.shape[1]
    if outputs == channels:
        return x
    repeated = x.resized(1, channels, expr.floordiv(outputs, channels))
    return x.reshape(x.resized(1, channels, 1)).expand(repeated).reshape(x.resized(1, outputs))


def padded_for_taps(site: Site, x: Value, spans: Sequence[Span]) -> Value:
    """Each border gets loops of its own, if they are few and known. Otherwise it is a copy."""
    padded = with_padding(x, spans)
    is_static = all(isinstance(span.source, int) for span in spans)
    if padded is x or not is_ours(site) or (has_few_taps(site, spans) and is_static):
        return padded
    return stored_with_channels_last(padded) if innermost(site, x) == 1 else stored(padded)


def _add_taps(padded: Value, filters: Value, spans: Sequence[Span], total: Value | None) -> Value:
    """Writes out a sum over windows of the last dimensions."""
    dims = range(padded.rank - len(spans), padded.rank)
    for numbers in itertools.product(*(range(expr.evaluate(span.length, {})) for span in spans)):
        term = padded
        factor = filters
        for dim, span, number in zip(dims, spans, numbers, strict=True):
            term = tap_of(term, dim, span, number)
            factor = factor.slice(dim, number, 1)
        total = term * factor if total is None else apply("fma", term, factor, total)
    assert total is not None
    return total


def _depthwise(site: Site, x: Value, weight: Value, spans: Sequence[Span], start: Value) -> Value:
    """Adds to `start`. A 3 x 3 window is written out, and a 7 x 7 one is a loop over its rows."""
    batch = x.shape[0]
    outputs, _, *lengths = (expr.evaluate(size, {}) for size in weight.shape)
    if is_ours(site) and innermost(site, x) == 1 and not _has_few_pixels(site, x, spans):
        lies_so = outputs == 1 or innermost(site, weight) == 0
        weight = weight if lies_so else stored_with_filters_last(weight)
    x = for_each_filter(padded_for_taps(site, x, spans).widen(), outputs)
    looped = sum(math.prod(lengths[n:]) > _UNROLLED_TAPS for n in range(len(spans)))
    outer = [size for length in lengths[:looped] for size in (1, length)]
    filters = weight.widen().reshape((1, outputs, *outer, *lengths[looped:]))
    if not looped:
        return _add_taps(x, filters, spans, start)
    for number in reversed(range(looped)):
        x = windows_of(x, 2 + number, spans[number])
    total = _add_taps(x, filters, spans[looped:], None).reduce("sum", range(3, 2 + 2 * looped, 2))
    return total.reshape((batch, outputs, *(span.result for span in spans))) + start


def correlate(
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


def _phases(source: Size, size: Size, window: Window, skipped: int) -> list[_Phases]:
    """Input `i` and tap `k` go into result `stride*i + dilation*k - padding`.

    The first phase starts so many results, which are `skipped`, before the first that is kept.
    """
    length, stride, padding, dilation = window
    reaches = [dilation * k - padding + skipped for k in range(length)]
    steps = expr.ceildiv(size + skipped, stride)
    if not isinstance(steps - source, int):  # then as for the largest size with so many inputs
        steps = source + expr.ceildiv(reaches[-1] - padding, stride)

    def taps_of(phase: int) -> list[int]:
        return [k for k in range(length) if reaches[k] % stride == phase]

    def lags_of(phase: int) -> list[int]:
        return [reaches[k] // stride for k in taps_of(phase)]

    def span_of(lags: Sequence[int]) -> Span:
        first = -lags[0]
        step = lags[1] - lags[0] if len(lags) > 1 else 0
        before = max(lags[-1], 0)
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


def _results_to_skip(source: Size, size: Size, window: Window) -> int:
    """Some are computed in vain only if more phases then read the same inputs."""
    _, stride, padding, _ = window
    return min(0, padding % stride, key=lambda skipped: len(_phases(source, size, window, skipped)))


def _convolve_phases(
    site: Site, x: Value, weight: Value, groups: int, chosen: Sequence[_Phases], *, is_stored: bool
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
    spans = [each.span for each in chosen]
    if outputs == channels == 1:  # however many phases there are
        y = _depthwise(site, x, weight, spans, full((), 0, x.dtype.widened))
    else:
        y = correlate(site, x, weight, None, spans, groups)
        # As an epilogue, the interleaving would compute this product for the other phases too.
        y = stored_with_channels_last(y) if is_stored else y
    y = y.reshape((batch, groups, *counts, outputs, *steps))
    interleaved = (dim for n in range(rank) for dim in (3 + rank + n, 2 + n))
    return y.permute((0, 1, 2 + rank, *interleaved)).reshape(shape)


def correlate_transposed(
    site: Site,
    x: Value,
    weight: Value,
    sizes: Sequence[Size],
    geometry: Sequence[Window],
    groups: int,
) -> Value:
    """`weight` is [c, o / groups, ...]. It gives [n, o, *sizes], not yet rounded."""
    if weight.shape[1] != 1 and _has_taps_innermost(site, weight):
        weight = stored_with_channels_last(weight)
    weight = weight.reshape(weight.resized(0, groups, expr.floordiv(weight.shape[0], groups)))
    weight = weight.permute((0, 2, 1, *range(3, weight.rank)))
    skips = list(map(_results_to_skip, x.shape[2:], sizes, geometry))
    phases = list(map(_phases, x.shape[2:], sizes, geometry, skips))
    is_interleaved = any(len(each) > 1 for each in phases)

    def joined(*chosen: _Phases) -> Value:
        if len(chosen) == len(phases):
            return _convolve_phases(site, x, weight, groups, chosen, is_stored=is_interleaved)
        return concat([joined(*chosen, each) for each in phases[len(chosen)]], 3 + 2 * len(chosen))

    y = joined()
    y = y.reshape((*y.shape[:2], *(y.shape[d] * y.shape[d + 1] for d in range(2, y.rank, 2))))
    for dim, (skipped, size) in enumerate(zip(skips, sizes, strict=True), 2):
        y = y.slice(dim, skipped, size)
    return y


# Rules


def is_ours(site: Site) -> bool:
    return site.settings.products == "fused" and site.device == "cpu"


def per_dimension(rank: int, given: Ints) -> tuple[int, ...]:
    numbers = (given,) if isinstance(given, int) else tuple(given)
    require(all(isinstance(n, int) for n in numbers), "convolution: its window has a dynamic size")
    return numbers * rank if len(numbers) == 1 else numbers


def admit(site: Site, x: Value, weight: Value, groups: int, *, is_transposed: bool) -> None:
    is_short = weight.rank == 3 and site.ranges.nonnegative(_SHORT_FILTER - weight.shape[2])
    is_cheap = is_short and weight.shape[:2] == (groups, 1) and not is_transposed
    require(is_ours(site) or is_cheap, "convolution: PyTorch has a better kernel")
    require(x.dtype.is_float and not x.dtype.is_quantised, f"convolution of {x.dtype}")
    require(x.dtype is weight.dtype, "convolution: its operands have different dtypes")
    is_static = all(isinstance(size, int) for size in (*weight.shape, groups))
    require(is_static, "convolution: its weight has a dynamic size")
    shapes = (x.shape, weight.shape, *(result.shape for result in site.outputs))
    require(all(0 not in shape for shape in shapes), "convolution: a tensor is empty")


def sliding(site: Site, source: Size, result: Size, window: Window, most_after: int) -> Span:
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
    admit(site, x, weight, groups, is_transposed=is_transposed)
    each = functools.partial(per_dimension, rank := weight.rank - 2)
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
        y = correlate_transposed(site, x, weight, site.shape[-rank:], geometry, groups)
        y = y if bias is None else y + bias.widen().reshape((*bias.shape, *[1] * rank))
    else:
        span = functools.partial(sliding, site)
        spans = list(map(span, x.shape[2:], site.shape[-rank:], geometry, after))
        y = correlate(site, x, weight, bias, spans, groups)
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
