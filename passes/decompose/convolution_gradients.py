"""The rule for `convolution_backward`. It applies wherever the convolution's own rule does.

The input's gradient is a transposed convolution of `grad`. The weight's is a contraction over the
pixels, of `grad` and a view of the windows. With `x` of shape [n, c, h, w] and a 3 x 3 filter:

    left[o, (n, i, j)]          = grad[n, o, i, j]
    right[(u, v, c), (n, i, j)] = padded(x)[n, c, i + u, j + v]

Vectors run along the channels of the right operand. If those of `x` do not fill whole vectors, as
in a network's first layer, the operands change sides. Depthwise filters have no channels to
contract, and their gradient is a sum of products.

A transposed convolution is the adjoint of an ordinary one. So its input's gradient is that ordinary
convolution, and in its weight's gradient `x` and `grad` change places.
"""

import functools
from collections.abc import Sequence
from typing import Any

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import Shape
from fxmlir.dialects.fx.products import PANEL
from fxmlir.dialects.fx.values import Value, apply
from fxmlir.passes.decompose import convolutions, products
from fxmlir.passes.decompose.convolutions import (
    Ints,
    Window,
    innermost,
    stored,
    stored_with_channels_last,
    windows_of,
)
from fxmlir.passes.decompose.rules import Site, rule
from fxmlir.passes.decompose.windows import Span

_SMALL_SHARE = 8  # a sum for each image is cheap, if the image is so many times the weight's size
_MANY_PIXELS = 512  # of an image, whose sum is then worth a block of its own
_NARROW_GROUP = 8  # channels, in and out
_PIXELS_AT_ONCE = (7, 8, 6, 5, 4, 3, 2, 1)  # the first that divides a row


def _all_windows(padded: Value, spans: Sequence[Span]) -> Value:
    """[n, c, i, u, j, v, ...]: each dimension of the image becomes a window and a place in it."""
    for dim, span in reversed(list(enumerate(spans, 2))):
        padded = windows_of(padded, dim, span)
    return padded


def _count_partial_sums(site: Site, x: Value, grad: Value, weights: Size) -> Size:
    """A small weight has too few blocks for many threads, so each image gets a sum of its own."""
    typical = site.settings.typical
    image = expr.product(x.shape[1:]) + expr.product(grad.shape[1:])
    is_small = _SMALL_SHARE * typical(weights) <= typical(image)
    is_long = typical(expr.product(grad.shape[2:])) >= _MANY_PIXELS
    return x.shape[0] if is_small and is_long else 1


def _with_channels_innermost(site: Site, x: Value) -> Value:
    return x if innermost(site, x) == 1 else stored_with_channels_last(x)


def _padded_in_memory(site: Site, x: Value, spans: Sequence[Span]) -> Value:
    """So that vectors can be loaded along a row of windows with no test for its borders."""
    padded = convolutions.with_padding(x, spans)
    if padded is x:
        return x
    return stored_with_channels_last(padded) if innermost(site, x) == 1 else stored(padded)


def _of_dense_weight(
    site: Site, x: Value, grad: Value, spans: Sequence[Span], groups: int
) -> Value:
    """[o, c / groups, ...], not yet rounded."""
    batch, outputs, *pixels = grad.shape
    channels = expr.floordiv(x.shape[1], groups)
    lengths = [span.length for span in spans]
    taps = expr.product(lengths)
    pieces = _count_partial_sums(site, x, grad, outputs * channels * taps)
    images = batch if pieces == 1 else 1  # in each piece
    depth = images * expr.product(pixels)

    has_windows_on_right = taps == 1 or expr.mod(channels, PANEL) == 0
    if has_windows_on_right:
        padded = convolutions.with_padding(_with_channels_innermost(site, x), spans)
    else:
        padded = _padded_in_memory(site, x, spans)
    windows = _all_windows(padded, spans)
    windows = windows.reshape((pieces, images, groups, channels, *windows.shape[2:]))
    places = range(5, windows.rank, 2)
    in_filter = (*places, 3) if has_windows_on_right else (3, *places)
    windows = windows.permute((0, 2, *in_filter, 1, *range(4, windows.rank, 2)))
    windows = windows.reshape((pieces * groups, channels * taps, depth))

    grad = _with_channels_innermost(site, grad)
    grad = grad.reshape((pieces, images, outputs, expr.product(pixels))).permute((0, 2, 1, 3))
    grad = grad.reshape((pieces * groups, expr.floordiv(outputs, groups), depth))

    left, right = (grad, windows) if has_windows_on_right else (windows, grad)
    partial = products.contract(site, left, right, x.dtype.widened)
    total = partial.reshape(partial.resized(0, pieces, groups)).reduce("sum", [0])
    total = total if taps == 1 else stored(total)  # a loop transposes it faster than an epilogue
    if has_windows_on_right:
        return convolutions.with_channels_second(total.reshape((outputs, *lengths, channels)))
    return total.permute((0, 1, 3, 2)).reshape((outputs, channels, *lengths))


def _of_depthwise_weight(site: Site, x: Value, grad: Value, spans: Sequence[Span]) -> Value:
    """[o, 1, ...], not yet rounded."""
    batch, outputs, *pixels = grad.shape
    has_channels_last = innermost(site, x) == 1
    padded = convolutions.padded_for_taps(site, x, spans)
    windows = _all_windows(convolutions.for_each_filter(padded.widen(), outputs), spans)
    grad = grad.widen().reshape((batch, outputs, *(size for n in pixels for size in (n, 1))))
    # Where lanes cross the channels, sums are in memory. So each takes several pixels at once.
    is_unrolled = has_channels_last and not convolutions.has_few_taps(site, spans)
    count = next(n for n in _PIXELS_AT_ONCE if expr.mod(pixels[-1], n) == 0) if is_unrolled else 1
    steps = expr.floordiv(pixels[-1], count)

    def factors(first: int) -> list[Value]:
        return [each.slice(grad.rank - 2, first, steps, count) for each in (windows, grad)]

    terms = apply("mul", *factors(0))
    for first in range(1, count):
        terms = apply("fma", *factors(first), terms)
    total = terms.reduce("sum", [0, *range(2, terms.rank, 2)])
    total = total.reshape((outputs, 1, *(span.length for span in spans)))
    return convolutions.stored_with_filters_last(total) if has_channels_last else total


def _of_image(
    site: Site, grad: Value, weight: Value, shape: Shape, geometry: Sequence[Window], groups: int
) -> Value:
    """The gradient of an ordinary convolution's input, which has this shape. Not yet rounded."""
    sizes = shape[2:]
    if not convolutions.is_depthwise(weight.shape, groups):
        return convolutions.correlate_transposed(site, grad, weight, sizes, geometry, groups)
    filters = expr.evaluate(weight.shape[0], {})
    shares = convolutions.correlate_transposed(site, grad, weight, sizes, geometry, filters)
    shares = shares.reshape(shares.resized(1, groups, filters // groups))
    total, *others = (shares.slice(2, number, 1) for number in range(filters // groups))
    return sum(others, total).reshape(shares.shape[:2] + sizes)


def _require_agreement(
    site: Site, image: Value, result: Value, weight: Value, geometry: Sequence[Window], groups: int
) -> None:
    """Tracing does not compare these shapes, and eager raises an error if they differ."""
    typical = site.settings.typical
    why = "convolution: its gradient does not have the shape of its result"
    require(image.rank == result.rank == weight.rank, why)
    require(typical(image.shape[0]) == typical(result.shape[0]), why)
    require(typical(image.shape[1]) == groups * weight.shape[1], why)
    require(typical(result.shape[1]) == weight.shape[0], why)
    for size, count, window in zip(image.shape[2:], result.shape[2:], geometry, strict=True):
        length, stride, padding, dilation = window
        last = (typical(size) + 2 * padding - dilation * (length - 1) - 1) // stride
        require(typical(count) == last + 1, why)


@rule("convolution_backward.default")
def convolution_backward(
    site: Site,
    grad: Value,
    x: Value,
    weight: Value,
    bias_sizes: Any,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    is_transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Value | None, ...]:
    convolutions.admit(site, x, weight, groups, is_transposed=is_transposed)
    require(grad.dtype is x.dtype, "convolution: its operands have different dtypes")
    outputs, channels, *lengths = (expr.evaluate(size, {}) for size in weight.shape)
    is_depthwise = convolutions.is_depthwise(weight.shape, groups)
    is_narrow = groups > 1 and max(channels, outputs // groups) <= _NARROW_GROUP
    why = f"convolution: PyTorch's backward pass is faster for groups of {channels} channels"
    require(is_depthwise or not is_narrow, why)

    each = functools.partial(convolutions.per_dimension, len(lengths))
    geometry = list(zip(lengths, each(stride), each(padding), each(dilation), strict=True))
    image, result = (grad, x) if is_transposed else (x, grad)
    _require_agreement(site, image, result, weight, geometry, groups)
    span = functools.partial(convolutions.sliding, site)
    spans = list(map(span, image.shape[2:], result.shape[2:], geometry, each(padding)))

    def of_input() -> Value:
        if is_transposed:
            return convolutions.correlate(site, grad, weight, None, spans, groups)
        return _of_image(site, grad, weight, x.shape, geometry, groups)

    def of_weight() -> Value:
        if is_depthwise:
            return _of_depthwise_weight(site, image, result, spans)
        return _of_dense_weight(site, image, result, spans, groups)

    def of_bias() -> Value:
        return grad.widen().reduce("sum", [0, *range(2, grad.rank)]).reshape(grad.shape[1:2])

    gradients = zip((of_input, of_weight, of_bias), wanted, strict=True)
    return tuple(make().round_to(x.dtype) if is_wanted else None for make, is_wanted in gradients)
