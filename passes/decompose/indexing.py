"""Rules for ops that read at positions held in a tensor."""

from collections.abc import Sequence
from typing import Any

from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.dtypes import I32, I64
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx.values import Value, checked, iota, position, where
from fxmlir.passes.decompose.rules import Site, at_least_1d, rule, wrap_dim


def _in_range(index: Value, size: Size, *, from_end: bool = False) -> Value:
    require(index.dtype in (I32, I64), "its result's size depends on a mask")
    require(size != 0, "indexes an empty dimension")
    index = index.to(I64)
    index = where(index < 0, index + size, index) if from_end else index
    return checked(index, (index >= 0) & (index < size), "index")


@rule("embedding")
def embedding(site: Site, table: Value, index: Value, *_: Any) -> Value:
    return table.gather(0, _in_range(index, table.shape[0]))


@rule("one_hot")
def one_hot(site: Site, index: Value, classes: Size) -> Value:
    require(classes != -1, "the size of its result depends on data")
    column = _in_range(index, classes).reshape((*index.shape, 1))
    return column.eq(iota((classes,), position(0))).to(site.dtype)


@rule("index_select")
def index_select(site: Site, x: Value, dim: int, index: Value) -> Value:
    x, dim = at_least_1d(x), wrap_dim(dim, x.rank)
    return x.gather(dim, _in_range(at_least_1d(index), x.shape[dim])).reshape(site.shape)


@rule("gather")
def gather(site: Site, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x, index, dim = at_least_1d(x), at_least_1d(index), wrap_dim(dim, x.rank)
    for d, (have, need) in enumerate(zip(x.shape, index.shape, strict=True)):
        require(d == dim or site.ranges.nonnegative(have - need), "its index may be too large")
    strides = types.contiguous_strides(x.shape)
    others = expr.dot([0 if d == dim else position(d) for d in range(x.rank)], strides)
    flat = _in_range(index, x.shape[dim]) * strides[dim] + iota(index.shape, others)
    return x.reshape((x.type.numel,)).gather(0, flat).reshape(site.shape)


@rule("index.Tensor", "_unsafe_index.Tensor")
def advanced_index(site: Site, x: Value, indices: Sequence[Value | None]) -> Value:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    dims = list(given)
    first, *rest = (_in_range(given[dim], x.shape[dim], from_end=True) for dim in dims)
    for dim, index in zip(dims[1:], rest, strict=True):
        first = first * x.shape[dim] + index
    at = dims[0]
    if dims != list(range(at, at + len(dims))):  # indexed dimensions that are apart come first
        x, at = x.permute(dims + [dim for dim in range(x.rank) if dim not in given]), 0
    end = at + len(dims)
    merged = (*x.shape[:at], expr.product(x.shape[at:end]), *x.shape[end:])
    return x.reshape(merged).gather(at, first)
