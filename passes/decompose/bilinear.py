"""The rule for bilinear upsampling, which blends the four elements around each result."""

from dataclasses import dataclass
from typing import Any

from fxmlir.dialects.core.dtypes import I32, I64, DType
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx.values import Value, apply, full, iota, position, where
from fxmlir.passes.decompose.pooling import scales_of
from fxmlir.passes.decompose.rules import Site, rule


@dataclass(frozen=True)
class _Neighbours:
    """For each result along one dimension: the elements on either side of it."""

    first: Value
    second: Value
    share: Value  # of the second
    keeps_size: Value | None  # whether the dimension does, unless it never does


def _neighbours(
    site: Site, source: Size, result: Size, scale: float | None, align: bool, dtype: DType
) -> _Neighbours:
    own = iota((result,), position(0)).to(I32)
    if align:
        step = full((), source - 1, dtype) / site.ranges.maximum(result - 1, 1)
        place = own.to(dtype) * step
    else:
        step = full((), 1 / scale, dtype) if scale else full((), source, dtype) / result
        place = apply("max", apply("fma", own.to(dtype) + 0.5, step, -0.5), 0)
    last = full((), source - 1, I32)
    first = apply("min", place.to(I32), last)
    second = apply("min", first + 1, last)
    share = apply("min", place - first.to(dtype), 1)
    gap = result - source
    differs = gap != 0 if isinstance(gap, int) else site.ranges.nonnegative(gap - source)
    if differs:
        return _Neighbours(first.to(I64), second.to(I64), share, None)
    keeps_size = full((), gap, I64).eq(0)

    def unless_kept(usual: Value, kept: Value | int) -> Value:
        """The CPU ignores the scale of a dimension that keeps its size."""
        return site.per_device(lambda: where(keeps_size, kept, usual), lambda: usual)

    first, second = (unless_kept(index, own).to(I64) for index in (first, second))
    return _Neighbours(first, second, unless_kept(share, 0), keeps_size)


def _blend(first: Value, second: Value, share: Value) -> Value:
    return apply("fma", first, 1 - share, second * share)


@rule("upsample_bilinear2d")
def bilinear(site: Site, x: Value, size: Any, align: bool, *scales: Any) -> Value:
    require(x.dtype.is_float, "resampling: eager's kernels differ on integers")
    wide = x.widen()
    rows, columns = (
        _neighbours(site, x.shape[dim], site.shape[dim], scale, align, wide.dtype)
        for dim, scale in enumerate(scales_of(2, scales), 2)
    )

    def along(row: Value) -> Value:
        found = wide.gather(2, row)
        left, right = (found.gather(3, index) for index in (columns.first, columns.second))
        return _blend(left, right, columns.share)

    result = _blend(along(rows.first), along(rows.second), rows.share.reshape((site.shape[2], 1)))
    if rows.keeps_size is None or columns.keeps_size is None:
        return result.round_to(x.dtype)
    keeps_both = rows.keeps_size & columns.keeps_size

    def or_copy() -> Value:
        """A GPU copies an image that keeps both its sizes."""
        down, across = (iota((n,), position(0)) for n in site.shape[2:])
        return where(keeps_both, wide.gather(2, down).gather(3, across), result)

    return site.per_device(lambda: result, or_copy).round_to(x.dtype)
