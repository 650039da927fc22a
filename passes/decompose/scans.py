"""Rules for scans, and for the top few of a row."""

import functools
import math
from typing import Any

from fxmlir.dialects import fx
from fxmlir.dialects.core import dtypes, expr
from fxmlir.dialects.core.dtypes import I32, I64
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx.values import Value, apply, iota, position, where
from fxmlir.passes.decompose.rules import Site, at_least_1d, rule, wrap_dim

_LONGEST_ON_GPU = 1 << 15  # of a row that is too much for one program, unless there are many
_MOST_OF_TOP, _LONGEST_FOR_TOP = 16, 1 << 12


def _along(kind: str, site: Site, x: Value, dim: int) -> tuple[Value, int]:
    dim, x = wrap_dim(dim, x.rank), at_least_1d(x)
    length, rows = map(site.settings.typical, (x.shape[dim], expr.product(x.resized(dim))))
    is_slow = site.device != "cpu" and length > _LONGEST_ON_GPU * max(rows // 16, 1)
    can_split = kind in fx.REDUCTIONS
    require(can_split or not is_slow, "scan: a few long rows would leave most of a GPU idle")
    return x, dim


def _running(kind: str, site: Site, x: Value, dim: int, **_: Any) -> Value:
    x, dim = _along(kind, site, x, dim)
    return x.to(site.dtype).widen().scan(kind, dim).round_to(site.dtype).reshape(site.shape)


rule("cumsum")(functools.partial(_running, "sum"))
rule("cumprod")(functools.partial(_running, "prod"))
rule("logcumsumexp", "_logcumsumexp")(functools.partial(_running, "logsumexp"))


def _running_extreme(kind: str, site: Site, x: Value, dim: int) -> tuple[Value, Value]:
    """With the position of its last NaN or else its last occurrence."""
    wide, dim = _along(kind, site, x.widen(), dim)
    best, place = wide.scan(kind, dim), iota(wide.shape, position(dim))
    place = place.to(I32) if site.ranges.nonnegative(2**31 - wide.shape[dim]) else place
    places = where(wide.eq(best) | wide.ne(wide), place, 0).scan("max", dim)
    return best.round_to(x.dtype).reshape(x.shape), places.to(I64).reshape(x.shape)


rule("cummax")(functools.partial(_running_extreme, "max"))
rule("cummin")(functools.partial(_running_extreme, "min"))


def _flip_negatives(bits: Value, width: int) -> Value:
    """Between the bits of a float and an integer that orders as it does, in either direction."""
    return bits ^ (apply("shr", bits, 31) & (1 << width - 1) - 1)


@rule("topk")
def topk(
    site: Site, x: Value, k: Any, dim: int, largest: bool, is_sorted: bool
) -> tuple[Value, Value]:
    """Each element becomes one integer, with its position in the low bits, so that none are equal.

    Each of `k` rounds then takes the largest that is less than the one before.
    """
    dim, dtype, x = wrap_dim(dim, x.rank), x.dtype, at_least_1d(x)
    is_few = isinstance(k, int) and 0 < k <= _MOST_OF_TOP
    require(is_few, f"sort: PyTorch is faster for more than the top {_MOST_OF_TOP}")
    is_short = site.settings.typical(x.shape[dim]) <= _LONGEST_FOR_TOP
    require(is_short, f"sort: PyTorch is faster for rows of more than {_LONGEST_FOR_TOP:,}")
    require(dtype.bits <= 32, f"sort: {dtype} leaves no room for a position beside it")
    is_narrow = dtype.bits < 16 + dtype.is_float and site.ranges.nonnegative(2**16 - x.shape[dim])
    key_type, as_integer = I32 if is_narrow else I64, dtypes.INT_OF_BITS.get(dtype.bits, I32)
    shift = key_type.bits // 2
    order, last = x.widen(), (1 << shift) - 1
    if dtype.is_float:
        bits = where(order.ne(order), math.nan, x).bitcast(as_integer).widen()
        order = _flip_negatives(bits, dtype.bits)
    order = (order if largest else ~order).to(key_type)
    keys = apply("shl", order, shift) | iota(x.shape, last - position(dim)).to(key_type)
    chosen = best = keys.reduce("max", [dim])
    rank = iota(x.resized(dim, k), position(dim)).to(key_type)
    for number in range(1, k):
        best = where(keys < best, keys, fx.identity("max", key_type)).reduce("max", [dim])
        chosen = where(rank.eq(number), best, chosen)
    order = apply("shr", chosen, shift).to(I32)
    order = order if largest else ~order
    found = (
        _flip_negatives(order, dtype.bits).to(as_integer).bitcast(dtype)
        if dtype.is_float
        else order.to(dtype)
    )
    indices = last - (chosen & last)
    if isinstance(length := x.shape[dim], int):  # which changes none, but shows their bounds
        indices = apply("min", indices, length - 1)
    return found.reshape(site.shape), indices.to(I64).reshape(site.shape)
