"""Reading a tensor through windows: which elements each result takes along each dimension.

A few *taps* are written out, each as a value of the result's shape. For more, the one tap has a
further dimension for each of the window's, and is reduced. A 3-wide window with a stride of 2 is

    max(x[0::2], x[1::2], x[2::2])      or      max over k < 3 of x[2*i + k]
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxmlir.dialects import fx
from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.core.types import Shape
from fxmlir.dialects.fx.values import Number, Value, apply, concat, full, iota, position, where

_MOST_TAPS = 9


@dataclass(frozen=True)
class Span:
    """One dimension. Result `i` takes `start(i) + dilation*k` for each `k < length`."""

    source: Size  # the size that it reads from
    result: Size
    length: Size
    start: Callable[[Size], Size]
    dilation: int = 1
    stop: Callable[[Size], Size] | None = None  # for windows of different lengths: past the last
    overhang: tuple[Size, Size] = (0, 0)  # how far windows reach past each end, at most

    @classmethod
    def sliding(
        cls,
        ranges: Ranges,
        source: Size,
        result: Size,
        length: int,
        stride: int,
        padding: int,
        dilation: int = 1,
    ) -> Span:
        beyond = stride * (result - 1) + dilation * (length - 1) + 1 - padding - source
        after = beyond if isinstance(beyond, int) else ranges.upper(beyond)
        after = padding + stride - 1 if after is None else max(after, 0)
        return cls(
            source, result, length, lambda i: stride * i - padding, dilation, None, (padding, after)
        )

    @classmethod
    def adaptive(cls, source: Size, result: Size) -> Span:
        """The windows that cut `source` into `result` nearly equal pieces, which may overlap."""
        if (length := expr.exact_quotient(source, result)) is not None:
            return cls(source, result, length, lambda i: length * i)
        return cls.between(
            source,
            result,
            lambda i: expr.floordiv(i * source, result),
            lambda i: expr.floordiv((i + 1) * source + result - 1, result),
            most=expr.floordiv(source, result) + 2,
        )

    @classmethod
    def between(
        cls,
        source: Size,
        result: Size,
        start: Callable[[Size], Size],
        stop: Callable[[Size], Size],
        most: Size,
    ) -> Span:
        if isinstance(source, int) and isinstance(result, int):
            most = max((expr.evaluate(stop(i) - start(i), {}) for i in range(result)), default=1)
        return cls(source, result, most, start, stop=stop)


@dataclass(frozen=True)
class Tap:
    windows: Windows
    offsets: tuple[int, ...] | None  # within the window; None for all of them at once

    @property
    def shape(self) -> Shape:
        outer, spans = self.windows.outer, self.windows.spans
        if self.offsets is not None:
            return self.windows.shape
        return (*outer, *(size for span in spans for size in (span.result, span.length)))

    def _dim(self, number: int) -> int:
        return len(self.windows.outer) + number * (2 if self.offsets is None else 1)

    def own(self, number: int) -> Size:
        """The result's index along one of the spans, for an `iota` of this tap's shape."""
        return position(self._dim(number))

    def _at(self, number: int, dim: int) -> Size:
        span = self.windows.spans[number]
        step = position(dim + 1) if self.offsets is None else self.offsets[number]
        return span.start(position(dim)) + span.dilation * step

    def at(self, number: int) -> Size:
        """Likewise, the index that it reads."""
        return self._at(number, self._dim(number))

    def number(self, value: Size) -> Value:
        return iota(self.shape, value)

    def place(self) -> Value:
        """The row-major position that it reads, among the windows' dimensions."""
        strides = types.contiguous_strides([span.source for span in self.windows.spans])
        return self.number(sum(self.at(n) * stride for n, stride in enumerate(strides)))

    def per_window(self, x: Value) -> Value:
        """A value of the result's shape, in a shape that broadcasts to its own."""
        if self.offsets is not None:
            return x
        rank = len(self.windows.outer)
        return x.reshape((*x.shape[:rank], *(n for size in x.shape[rank:] for n in (size, 1))))

    def read(self, x: Value, fill: Number) -> Value:
        """It gives `fill` outside `x`, and outside a window that is shorter than others."""
        x, rank = self.windows.padded(x, fill), len(self.windows.outer)
        for number, span in reversed(list(enumerate(self.windows.spans))):
            at, dim = self._at(number, 0) + span.overhang[0], rank + number
            step = expr.stride_of(at, "d0")
            if self.offsets is not None and step and span.stop is None:
                x = x.slice(dim, at - step * position(0), span.result, step)
            else:
                x = x.gather(dim, iota((span.result, span.length)[: 2 - bool(self.offsets)], at))
        for number, span in enumerate(self.windows.spans):
            if span.stop is not None:
                x = where(self.number(span.stop(self.own(number)) - self.at(number)) > 0, x, fill)
        return x


class Windows:
    """Over the last dimensions of a tensor."""

    def __init__(self, outer: Sequence[Size], spans: Sequence[Span]) -> None:
        self.outer, self.spans = tuple(outer), spans
        self.shape = (*outer, *(span.result for span in spans))
        lengths = [span.length for span in spans if isinstance(span.length, int)]
        self.is_small = (
            len(lengths) == len(spans) and expr.evaluate(expr.product(lengths), {}) <= _MOST_TAPS
        )
        offsets = itertools.product(*map(range, lengths)) if self.is_small else [None]
        self.taps = [Tap(self, each) for each in offsets]
        self._padded: dict[tuple[Value, Number], Value] = {}

    def padded(self, x: Value, fill: Number) -> Value:
        if (key := (x, fill)) not in self._padded:
            for dim, span in enumerate(self.spans, len(self.outer)):
                head, tail = (full(x.resized(dim, n), fill, x.dtype) for n in span.overhang)
                x = concat([head, x, tail], dim)
            self._padded[key] = x
        return self._padded[key]

    def fold(self, kind: str, term: Callable[[Tap], Value]) -> Value:
        """A few terms are taken in row-major order, as eager takes them."""
        terms = [term(tap).expand(tap.shape) for tap in self.taps]
        if not self.is_small:
            inner = range(len(self.outer) + 1, terms[0].rank, 2)
            return terms[0].reduce(kind, inner).reshape(self.shape)
        combine = functools.partial(apply, fx.POINTWISE[fx.REDUCTIONS[kind]].name)
        return functools.reduce(combine, terms[1:], terms[0] + 0 if kind == "sum" else terms[0])

    def index(self, number: int) -> Size:
        """The result's index along one of the spans, for an `iota` of the result's shape."""
        return position(len(self.outer) + number)
