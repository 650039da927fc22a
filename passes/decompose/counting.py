"""Rules that compare every element with every bin or with every other element, and count.

Routers of mixtures of experts use both on a few integers, where a call costs more than the work.
"""

from typing import Any

from fxmlir.dialects.core.dtypes import F32, F64, I32, I64
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.expr import Expr
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import bounds
from fxmlir.dialects.fx.values import Number, Value, apply, full, iota, position, rounded, where
from fxmlir.passes.decompose.rules import Site, at_least_1d, rule, wrap_dim
from fxmlir.passes.decompose.scatters import Scatter, Update

_MOST_BINS = 128
_MOST_KEYS = 1024  # or bins, beside the grouped products that such counts are for
_LONGEST_SORT = 64  # the work grows with the square of it
_MOST_SORTED = 1024  # elements, in all the rows of the example


@rule("histc")
def histc(site: Site, x: Value, bins: int, low: Number, high: Number) -> Value:
    require(x.dtype in (F32, F64), f"eager's devices differ on a histogram of {x.dtype}")
    most = _MOST_KEYS if site.settings.products == "fused" else _MOST_BINS
    require(bins <= most, f"PyTorch is faster for more than {most:,} bins")
    if isinstance(low, Expr) or isinstance(high, Expr):
        raise Unsupported("its range is a dynamic size")
    low, high = rounded(low, x.dtype), rounded(high, x.dtype)
    require(low < high, "its range depends on data")
    x = x.reshape((1, x.type.numel))
    place = (x - low) * bins / rounded(high - low, x.dtype)
    place = where((x >= low) & (x <= high), apply("min", place, bins - 1), -1).to(I32)
    is_in_bin = place.eq(iota((bins, 1), position(0)).to(I32))
    return is_in_bin.to(site.dtype).reduce("sum", [1]).reshape(site.shape)


def _counting_sort(site: Site, keys: Value, count: int) -> Value:
    """The order of keys from 0 to `count - 1`, such as the experts that a router chose.

    A key goes after all the smaller ones, and after its equals that come before it. For [2, 0, 2]
    there are 1, 0 and 1 of the first sort and 0, 0 and 1 of the second, so the places are 1, 0, 2.
    """
    (length,) = keys.shape
    is_key = keys.reshape((length, 1)).eq(iota((1, count), position(1))).to(I32)
    totals = is_key.reduce("sum", [0]).reshape((count,))
    smaller = totals.scan("sum", 0) - totals
    own = iota((length,), position(0))
    equals = is_key.scan("sum", 0).reshape((length * count,)).gather(0, own * count + keys) - 1
    places = (smaller.gather(0, keys) + equals).to(I64)
    return Scatter(full((length,), 0, I64), (Update(places, own, (None,)),)).value(site)


def _order(site: Site, x: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    """A stable sort: an element's place is the number of those that go before it.

    In [5, 2, 5], those are 1, 0 and 2. Place 0 then takes the element whose count is 0, and so on.
    """
    dim, x = wrap_dim(dim, x.rank), at_least_1d(x)
    length = x.shape[dim]
    require(not x.dtype.is_float, "sort: PyTorch has a better kernel")
    is_short = site.ranges.nonnegative(_LONGEST_SORT - length)
    if (
        not is_short
        and x.rank == 1
        and site.settings.products == "fused"
        and bounds.is_integer(x.ir)
    ):
        least, most = bounds.of(x.ir)
        if most - least < _MOST_KEYS:
            keys = most - x.to(I64) if descending else x.to(I64) - least
            indices = _counting_sort(site, keys, most - least + 1)
            return x.gather(0, indices), indices
    require(is_short, f"sort: PyTorch is faster for rows that can have more than {_LONGEST_SORT}")
    is_small = site.settings.typical(x.type.numel) <= _MOST_SORTED
    require(is_small, f"sort: PyTorch is faster for more than {_MOST_SORTED:,} elements")

    def down(row: Value) -> Value:
        return row.reshape(x.resized(dim, length, 1))

    def across(row: Value) -> Value:
        return row.reshape(x.resized(dim, 1, length))

    def total(terms: Value) -> Value:
        return terms.reduce("sum", [dim + 1]).reshape(x.shape)

    wide = x.widen()
    places = iota(x.shape, position(dim)).to(I32)
    precedes = across(wide) > down(wide) if descending else across(wide) < down(wide)
    wins_tie = across(wide).eq(down(wide)) & (across(places) < down(places))
    counts = total((precedes | wins_tie).to(I32))
    is_taken = across(counts).eq(down(places))
    values = total(where(is_taken, across(wide), 0)).to(x.dtype)
    indices = total(where(is_taken, across(places), 0)).to(I64)
    return values.reshape(site.shape), indices.reshape(site.shape)


@rule("sort.default", "sort.stable")
def sort(site: Site, x: Value, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return _order(site, x, dim, descending)


@rule("argsort.default", "argsort.stable")
def argsort(site: Site, x: Value, dim: int = -1, descending: bool = False, **_: Any) -> Value:
    return _order(site, x, dim, descending)[1]
