"""Rules for reductions. All come down to sums, products, minima and maxima."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.dtypes import BOOL, I32, I64, DType
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx.values import Number, Value, apply, full, iota, position, where
from fxmlir.passes.decompose.rules import Site, rule, wrap_dims

Dims = Sequence[int] | int | None


def count(x: Value, dims: Sequence[int]) -> Size:
    return expr.product(x.shape[dim] for dim in dims)


def mean_of(x: Value, dims: Sequence[int]) -> Value:
    return x.reduce("sum", dims) / count(x, dims)


def moments(x: Value, dims: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the sum of their squares. Two passes keep digits."""
    mean = mean_of(x, dims)
    deviation = x - mean
    return mean, deviation, (deviation * deviation).reduce("sum", dims)


def _finish(site: Site, *results: Value) -> Any:
    """Gives results their declared types, which say whether reduced dimensions are kept."""
    pairs = zip(results, site.outputs, strict=True)
    finished = tuple(x.round_to(out.dtype).reshape(out.shape) for x, out in pairs)
    return finished if len(finished) > 1 else finished[0]


def _fold(kind: str, site: Site, x: Value, dims: Dims = None, *_: Any, **__: Any) -> Any:
    return _finish(site, x.to(site.dtype).widen().reduce(kind, wrap_dims(dims, x.rank)))


def _fold_listed(kind: str, site: Site, x: Value, dims: Dims, **_: Any) -> Any:
    """In prims, and in `any` and `all`, an empty list means no dimension."""
    return x.to(site.dtype) if dims == () else _fold(kind, site, x, dims)


for _kind, _names in {
    "sum": ("sum",),
    "prod": ("prod",),
    "max": ("amax", "max.default"),
    "min": ("amin", "min.default"),
}.items():
    rule(*_names)(functools.partial(_fold, _kind))
    rule(f"prims.{_names[0]}")(functools.partial(_fold_listed, _kind))


def _quantify(kind: str, site: Site, x: Value, dims: Dims = None, keepdim: bool = False) -> Any:
    over = [] if dims == () else wrap_dims(dims, x.rank)
    return _finish(site, x.to(BOOL).to(I32).reduce(kind, over) > 0)


rule("any")(functools.partial(_quantify, "max"))
rule("all")(functools.partial(_quantify, "min"))


@rule("mean")
def mean(site: Site, x: Value, dims: Dims = None, *_: Any, dtype: DType | None = None) -> Any:
    return _finish(site, mean_of(x.to(site.dtype.widened), wrap_dims(dims, x.rank)))


@rule("aminmax")
def aminmax(site: Site, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = wrap_dims(dim, x.rank)
    return _finish(site, x.widen().reduce("min", dims), x.widen().reduce("max", dims))


def _extreme(kind: str, x: Value, dim: int | None) -> tuple[Value, Value]:
    """The extreme, and the row-major position of its first NaN or else its first occurrence."""
    x, dims = x.widen(), wrap_dims(dim, x.rank)
    best, total = x.reduce(kind, dims), count(x, dims)
    strides = types.contiguous_strides([x.shape[d] for d in dims])
    place = iota(x.shape, expr.dot([position(d) for d in dims], strides))
    place = place.to(I32) if isinstance(total, int) and total < 2**31 else place
    found = x.eq(best) | x.ne(x) if x.dtype.is_float else x.eq(best)
    return best, where(found, place, total).reduce("min", dims).to(I64)


def _with_index(kind: str, site: Site, x: Value, dim: int, keepdim: bool) -> Any:
    return _finish(site, *_extreme(kind, x, dim))


def _index_alone(kind: str, site: Site, x: Value, dim: int | None, keepdim: bool) -> Any:
    return _finish(site, _extreme(kind, x, dim)[1])


for _kind in ("min", "max"):
    rule(f"{_kind}.dim")(functools.partial(_with_index, _kind))
    rule(f"arg{_kind}")(functools.partial(_index_alone, _kind))


def _spread(
    site: Site,
    x: Value,
    dims: Dims | bool = None,
    correction: Number | None = None,
    keepdim: bool = False,
    *,
    root: bool,
) -> Any:
    if isinstance(dims, bool):  # the overload that takes `unbiased` alone
        dims, correction = None, dims
    over = wrap_dims(dims, x.rank)
    average, _, squares = moments(x.widen(), over)
    n = full(squares.shape, count(x, over), squares.dtype)
    correction = 1 if correction is None else correction
    is_nan = isinstance(correction, float) and math.isnan(correction)  # eager then divides by 0
    variance = squares / apply("max", n - (math.inf if is_nan else correction), 0)
    results = (apply("sqrt", variance) if root else variance, average)
    return _finish(site, *results[: len(site.outputs)])


rule("var", "var_mean", "prims.var")(functools.partial(_spread, root=False))
rule("std", "std_mean")(functools.partial(_spread, root=True))


@rule("linalg_vector_norm")
def vector_norm(site: Site, x: Value, order: float, dims: Dims, keepdim: bool, **_: Any) -> Any:
    x, over = x.to(site.dtype.widened), wrap_dims(dims, x.rank)
    if order == 0:
        result = x.ne(0).to(x.dtype).reduce("sum", over)
    elif math.isinf(order):
        result = abs(x).reduce("max" if order > 0 else "min", over)
    elif order == 1 or count(x, over) == 1:
        result = abs(x).reduce("sum", over)
    elif order == 2:
        result = apply("sqrt", (x * x).reduce("sum", over))
    else:
        total = apply("pow", abs(x), order).reduce("sum", over)
        result = apply("pow", total, 1 / full((), order, x.dtype))
    return _finish(site, result)


@rule("logsumexp")
def logsumexp(site: Site, x: Value, dims: Dims, keepdim: bool) -> Any:
    x, over = x.to(site.dtype).widen(), wrap_dims(dims, x.rank)
    top = x.reduce("max", over)
    top = where(abs(top).eq(math.inf), 0, top)
    return _finish(site, apply("log", apply("exp", x - top).reduce("sum", over)) + top)


def _exponentials(site: Site, x: Value, dim: int) -> tuple[Value, Value, Value]:
    x, over = x.to(site.dtype).widen(), wrap_dims(dim, x.rank)
    shifted = x - x.reduce("max", over)
    exponentials = apply("exp", shifted)
    return shifted, exponentials, exponentials.reduce("sum", over)


@rule("softmax.int", "_softmax")
def softmax(site: Site, x: Value, dim: int, *_: Any, **__: Any) -> Any:
    _shifted, exponentials, total = _exponentials(site, x, dim)
    return _finish(site, exponentials * (1 / total))


@rule("log_softmax.int", "_log_softmax")
def log_softmax(site: Site, x: Value, dim: int, *_: Any, **__: Any) -> Any:
    shifted, _exp, total = _exponentials(site, x, dim)
    return _finish(site, shifted - apply("log", total))
