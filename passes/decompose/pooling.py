"""Rules for pooling, nearest upsampling and `unfold`.

A backward pass has windows too: for each element of the input, over the results that it went into.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.dtypes import F32, I32, I64
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import Shape
from fxmlir.dialects.fx.values import Value, apply, full, iota, position, where
from fxmlir.passes.decompose import convolutions
from fxmlir.passes.decompose.rules import Site, rule, wrap_dim
from fxmlir.passes.decompose.scatters import Scatter, Update
from fxmlir.passes.decompose.windows import Span, Tap, Windows

Ints = Sequence[int] | int


def _for_each_rank(name: str, ranks: Sequence[int] = (1, 2, 3)) -> Callable[[Any], Any]:
    """Registers a function that takes the number of pooled dimensions first."""

    def register(function: Any) -> Any:
        for rank in ranks:
            rule(name.format(rank))(functools.partial(function, rank))
        return function

    return register


def _each(rank: int, given: Ints) -> tuple[int, ...]:
    numbers = (given,) if isinstance(given, int) else tuple(given)
    require(all(isinstance(n, int) for n in numbers), "pooling: its window has a dynamic size")
    return numbers * rank if len(numbers) == 1 else numbers


def _geometry(
    rank: int, size: Ints, stride: Ints, padding: Ints, dilation: Ints = 1
) -> list[tuple[int, ...]]:
    """For each dimension, a window's length, stride, padding and dilation."""
    return list(
        zip(*(_each(rank, x) for x in (size, stride or size, padding, dilation)), strict=True)
    )


def _sliding(
    site: Site, source: Shape, result: Shape, geometry: Sequence[tuple[int, ...]]
) -> Windows:
    rank = len(geometry)
    sizes = zip(source[-rank:], result[-rank:], geometry, strict=True)
    return Windows(source[:-rank], [Span.sliding(site.ranges, n, m, *rest) for n, m, rest in sizes])


def _adaptive(rank: int, source: Shape, result: Shape) -> Windows:
    return Windows(source[:-rank], list(map(Span.adaptive, source[-rank:], result[-rank:])))


def _transposed(source: Shape, result: Shape, geometry: Sequence[tuple[int, ...]]) -> Windows:
    """Over the results of sliding windows, which may have covered each element of `source`."""

    def span(
        inputs: Size, outputs: Size, length: int, stride: int, padding: int, dilation: int
    ) -> Span:
        count = -(-(dilation * (length - 1) + 1) // stride)

        def start(i: Size) -> Size:
            return expr.floordiv(i + padding, stride) - count + 1

        beyond = expr.floordiv(inputs - 1 + padding, stride) + 1 - outputs
        after = max(beyond, 0) if isinstance(beyond, int) else count + 1
        return Span(
            outputs, inputs, count, start, overhang=(max(count - 1 - padding // stride, 0), after)
        )

    rank = len(geometry)
    sizes = zip(source[-rank:], result[-rank:], geometry, strict=True)
    return Windows(source[:-rank], [span(n, m, *rest) for n, m, rest in sizes])


# Maxima


def _maxima(site: Site, x: Value, windows: Windows) -> Any:
    """With the position of the last NaN, or else of the first maximum."""
    wide = x.widen()
    least = -math.inf if x.dtype.is_float else wide.dtype.wrap(1 << wide.dtype.bits - 1)
    best = windows.fold("max", lambda tap: tap.read(wide, least))
    if not isinstance(site.result, tuple):
        return best.round_to(x.dtype)
    count = expr.product(span.source for span in windows.spans)
    dtype = I32 if site.ranges.nonnegative(2**30 - count) else I64
    dims = range(len(windows.outer), x.rank)
    own = expr.dot(list(map(position, dims)), types.contiguous_strides(x.shape[dims.start :]))
    places = iota(x.shape, own).to(dtype)

    def rank(tap: Tap) -> Value:
        """The largest wins: a NaN's is its position, and a maximum's is less than 0."""
        value, place = tap.read(wide, least), tap.read(places, count)
        return where(
            value.ne(value), place, where(value.eq(tap.per_window(best)), -1 - place, -1 - count)
        )

    winner = windows.fold("max", rank)
    return best.round_to(x.dtype), where(winner < 0, -1 - winner, winner).to(I64)


@_for_each_rank("max_pool{}d")
@_for_each_rank("max_pool{}d_with_indices")
def max_pool(
    rank: int,
    site: Site,
    x: Value,
    size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    *_: Any,
) -> Any:
    geometry = _geometry(rank, size, stride, padding, dilation)
    has_gaps = any(step > 1 and before for _, _, before, step in geometry)
    require(
        not (has_gaps and isinstance(site.result, tuple)), "pooling: a window may miss the input"
    )
    return _maxima(site, x, _sliding(site, x.shape, site.shape, geometry))


@_for_each_rank("adaptive_max_pool{}d")
def adaptive_max_pool(rank: int, site: Site, x: Value, *_: Any) -> Any:
    return _maxima(site, x, _adaptive(rank, x.shape, site.shape))


def _to_maxima(site: Site, grad: Value, indices: Value, windows: Windows) -> Value:
    """Where a CPU's lanes would run along the image, it is faster to scatter, as eager does."""
    outer, wide = windows.outer, grad.widen()
    sizes = [span.result for span in windows.spans]
    has_channels_last = convolutions.is_ours(site) and convolutions.innermost(site, indices) == 1
    if site.device == "cpu" and site.outputs[0].layout is None and not has_channels_last:
        follows = (*range(len(outer)), *[None] * len(sizes))
        update = Update(indices, wide, follows, "sum")
        return Scatter(full(site.shape, 0, wide.dtype), (update,)).value(site).round_to(site.dtype)
    dtype = I32 if site.ranges.nonnegative(2**30 - expr.product(sizes)) else I64
    own = expr.dot(list(map(windows.index, range(len(sizes)))), types.contiguous_strides(sizes))
    here, chosen = iota(site.shape, own).to(dtype), indices.to(dtype)
    total = windows.fold(
        "sum",
        lambda tap: where(tap.read(chosen, -1).eq(tap.per_window(here)), tap.read(wide, 0), 0),
    )
    return total.round_to(site.dtype)


@_for_each_rank("max_pool{}d_with_indices_backward", (2, 3))
def max_pool_backward(rank: int, site: Site, grad: Value, x: Value, *rest: Any) -> Value:
    *window, _, indices = rest
    return _to_maxima(
        site, grad, indices, _transposed(x.shape, grad.shape, _geometry(rank, *window))
    )


@_for_each_rank("adaptive_max_pool{}d_backward", (2, 3))
def adaptive_max_pool_backward(
    rank: int, site: Site, grad: Value, x: Value, indices: Value
) -> Value:
    return _to_maxima(site, grad, indices, _adaptive(rank, grad.shape, x.shape))


# Averages


def _divisors(
    windows: Windows, geometry: Sequence[tuple[int, ...]], with_padding: bool, given: int | None
) -> Size:
    """How many elements each window counts, as an expression for an `iota`."""
    counts = []
    for number, (span, (length, _, padding, _)) in enumerate(
        zip(windows.spans, geometry, strict=True)
    ):
        start, room = span.start(windows.index(number)), padding * with_padding
        is_whole = padding <= room and isinstance(after := span.overhang[1], int) and after <= room
        counts.append(
            length
            if is_whole
            else expr.minimum(start + length, span.source + room) - expr.maximum(start, -room)
        )
    return given or expr.product(counts)


def _lengths(windows: Windows) -> Size:
    """Of adaptive windows."""
    places = ((span, windows.index(number)) for number, span in enumerate(windows.spans))
    return expr.product(s.stop(i) - s.start(i) if s.stop else s.length for s, i in places)


def _divided(x: Value, count: Size) -> Value:
    return x / (count if isinstance(count, int) else iota(x.shape, count).to(I32).to(x.dtype))


@_for_each_rank("avg_pool{}d")
def avg_pool(
    rank: int,
    site: Site,
    x: Value,
    size: Ints,
    stride: Ints,
    padding: Ints,
    _: bool,
    with_padding: bool,
    divisor: int | None = None,
) -> Value:
    geometry, wide = _geometry(rank, size, stride, padding), x.widen()
    windows = _sliding(site, x.shape, site.shape, geometry)
    total = windows.fold("sum", lambda tap: tap.read(wide, 0))
    return _divided(total, _divisors(windows, geometry, with_padding, divisor)).round_to(x.dtype)


@_for_each_rank("avg_pool{}d_backward", (2, 3))
def avg_pool_backward(rank: int, site: Site, grad: Value, x: Value, *rest: Any) -> Value:
    *window, _, with_padding, divisor = rest
    geometry = _geometry(rank, *window)
    forward, windows = (
        _sliding(site, x.shape, grad.shape, geometry),
        _transposed(x.shape, grad.shape, geometry),
    )
    shares = _divided(grad.widen(), _divisors(forward, geometry, with_padding, divisor))

    def term(tap: Tap) -> Value:
        share = tap.read(shares, 0)
        for number, (length, stride, padding, _) in enumerate(geometry):
            if length % stride:  # then the first of these windows may end too soon
                room = stride * tap.at(number) - padding + length - tap.own(number)
                share = where(tap.number(room) > 0, share, 0)
        return share

    return windows.fold("sum", term).round_to(site.dtype)


@_for_each_rank("adaptive_avg_pool{}d")
@_for_each_rank("_adaptive_avg_pool{}d", (2, 3))
def adaptive_avg_pool(rank: int, site: Site, x: Value, *_: Any) -> Value:
    windows, wide = _adaptive(rank, x.shape, site.shape), x.widen()
    if all(span.result == 1 for span in windows.spans):
        total = wide.reduce("sum", range(x.rank - rank, x.rank))
    else:
        total = windows.fold("sum", lambda tap: tap.read(wide, 0))
    return _divided(total, _lengths(windows)).round_to(x.dtype)


@_for_each_rank("_adaptive_avg_pool{}d_backward", (2, 3))
def adaptive_avg_pool_backward(rank: int, site: Site, grad: Value, x: Value) -> Value:
    shares = _divided(grad.widen(), _lengths(_adaptive(rank, x.shape, grad.shape)))
    windows = _adaptive(rank, grad.shape, x.shape)
    return windows.fold("sum", lambda tap: tap.read(shares, 0)).round_to(site.dtype)


# Nearest upsampling


def _whole_factor(source: Size, result: Size, scale: float | None) -> int | None:
    """How often each element is repeated, if eager's arithmetic in float32 comes to just that."""
    factor = expr.exact_quotient(result, source)
    if not isinstance(factor, int) or scale not in (None, 0, factor):
        return None
    if factor.bit_count() == 1 or not isinstance(result, int):
        return factor if factor.bit_count() == 1 else None
    places = numpy.arange(result)
    eagers = numpy.floor(places.astype(numpy.float32) * numpy.float32(1 / factor))
    return factor if numpy.array_equal(eagers, places // factor) else None


def scales_of(rank: int, given: Sequence[Any]) -> Sequence[float | None]:
    """From either overload: one number for each dimension, or a list of them."""
    listed = given[0] if len(given) == 1 and not isinstance(given[0], int | float) else given
    return listed or [None] * rank


def _nearest(is_centred: bool, rank: int, site: Site, x: Value, size: Any, *scales: Any) -> Value:
    for dim, scale in enumerate(scales_of(rank, scales), x.rank - rank):
        source, result = x.shape[dim], site.shape[dim]
        if factor := _whole_factor(source, result, scale):
            x = x.gather(dim, iota((result,), expr.floordiv(position(0), factor)))
            continue
        why = "resampling: eager's kernels differ on a scale that keeps or doubles the size"
        is_special = site.settings.typical(result) in (
            site.settings.typical(n * source) for n in (1, 2)
        )
        require(not (scale and is_special and scale not in (1, 2)), why)
        require(x.dtype.bits <= 32, "resampling: eager's kernels differ on float64")
        step = full((), 1 / scale, F32) if scale else full((), source, F32) / result
        places = iota((result,), position(0)).to(F32) + 0.5 * is_centred
        x = x.gather(dim, apply("floor", places * step).to(I64))
    return x


_for_each_rank("upsample_nearest{}d")(functools.partial(_nearest, False))
_for_each_rank("_upsample_nearest_exact{}d")(functools.partial(_nearest, True))


@_for_each_rank("upsample_nearest{}d_backward")
@_for_each_rank("_upsample_nearest_exact{}d_backward")
def nearest_backward(rank: int, site: Site, grad: Value, _: Any, __: Any, *scales: Any) -> Value:
    factors = map(_whole_factor, site.shape[-rank:], grad.shape[-rank:], scales)
    require(all(factors), "resampling: its scale is not a whole number")
    wide = grad.widen()
    total = _adaptive(rank, grad.shape, site.shape).fold("sum", lambda tap: tap.read(wide, 0))
    return total.round_to(site.dtype)


# Others


@rule("unfold", "unfold_copy")
def unfold(site: Site, x: Value, dim: int, length: int, step: int) -> Value:
    require(x.rank, "has no dimension to unfold")
    dim = wrap_dim(dim, x.rank)
    windows = x.gather(dim, iota((site.shape[dim], length), step * position(0) + position(1)))
    return windows.permute([*(d for d in range(windows.rank) if d != dim + 1), dim + 1])


@rule("unfold_backward")
def unfold_backward(
    site: Site, grad: Value, shape: Shape, dim: int, length: int, step: int
) -> Value:
    require(shape, "has no dimension to unfold")
    dim, last = wrap_dim(dim, len(shape)), len(shape) - 1
    order = [*(d for d in range(len(shape)) if d != dim), dim]
    wide = grad.widen().permute([*order, last + 1])
    source, count = [shape[d] for d in order], wide.shape[last]
    (span,) = _transposed(tuple(source), wide.shape[:-1], [(length, step, 0, 1)]).spans
    window = span.start(position(0)) + position(1)
    within, taps = position(0) - step * window, (shape[dim], span.length)
    terms = wide.reshape((*source[:-1], count * length)).gather(
        last, iota(taps, window * length + within)
    )
    is_real = (
        (iota(taps, window) >= 0) & (iota(taps, window) < count) & (iota(taps, within) < length)
    )
    total = where(is_real, terms, 0).reduce("sum", [last + 1]).reshape(source)
    return total.permute([order.index(d) for d in range(len(shape))]).round_to(site.dtype)
