"""Rules for ops that read at positions held in a tensor."""

from collections.abc import Sequence
from typing import Any

from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.dtypes import I32, I64
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx.values import Value, checked, full, iota, position, where
from fxmlir.passes.decompose.rules import Site, at_least_1d, rule, shape_of, wrap_dim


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
    if index.type.numel == 0:  # eager then takes an index of any rank
        return full(site.shape, 0, x.dtype)
    x, index, dim = at_least_1d(x), at_least_1d(index), wrap_dim(dim, x.rank)
    for d, (have, need) in enumerate(zip(x.shape, index.shape, strict=True)):
        require(d == dim or site.ranges.nonnegative(have - need), "its index may be too large")
    strides = types.contiguous_strides(x.shape)
    others = expr.dot([0 if d == dim else position(d) for d in range(x.rank)], strides)
    flat = _in_range(index, x.shape[dim]) * strides[dim] + iota(index.shape, others)
    return x.reshape((x.type.numel,)).gather(0, flat).reshape(site.shape)


def _as_expression(index: Value) -> Size | None:
    """An iota's, in terms of `position`, also if it has gained or lost dimensions of size 1."""
    op = ops.producer(index.ir)
    if op is not None and op.name == "fx.iota":
        units = {str(position(dim)): 0 for dim, size in enumerate(index.shape) if size == 1}
        return expr.substitute(expr.parse(attributes.get(op, "value")), units)
    if op is None or op.name != "fx.reshape":
        return None
    source = Value(op.operands[0])
    old, new = ([dim for dim, n in enumerate(x.shape) if n != 1] for x in (source, index))
    found = _as_expression(source)
    if found is None or [source.shape[dim] for dim in old] != [index.shape[dim] for dim in new]:
        return None
    moved = dict(zip(old, map(position, new), strict=True))
    return expr.substitute(found, {str(position(d)): moved.get(d, 0) for d in range(source.rank)})


def _known_position(site: Site, indices: Sequence[Value], sizes: Sequence[Size]) -> Value | None:
    """The row-major position as one iota, if each index is one that stays in range.

    So `bias[i[:, None], j]` is a plain load when `i` and `j` come from `arange`.
    """
    shape = shape_of(*indices)
    ranges = site.ranges.with_indices({str(position(dim)): n for dim, n in enumerate(shape)})
    flat: Size = 0
    for index, size in zip(indices, sizes, strict=True):
        at = _as_expression(index.reshape((1,) * (len(shape) - index.rank) + index.shape))
        if at is None or size == 0 or not ranges.within(at, size):
            return None
        flat = flat * size + at
    return iota(shape, flat)


def _position(indices: Sequence[Value], sizes: Sequence[Size]) -> Value:
    first, *rest = (_in_range(x, n, from_end=True) for x, n in zip(indices, sizes, strict=True))
    for size, index in zip(sizes[1:], rest, strict=True):
        first = first * size + index
    return first


@rule("index.Tensor", "_unsafe_index.Tensor")
def advanced_index(site: Site, x: Value, indices: Sequence[Value | None]) -> Value:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    dims = list(given)
    operands = list(given.values()), [x.shape[dim] for dim in dims]
    flat = _known_position(site, *operands) or _position(*operands)
    at = dims[0]
    if dims != list(range(at, at + len(dims))):  # indexed dimensions that are apart come first
        x, at = x.permute(dims + [dim for dim in range(x.rank) if dim not in given]), 0
    end = at + len(dims)
    merged = (*x.shape[:at], expr.product(x.shape[at:end]), *x.shape[end:])
    return x.reshape(merged).gather(at, flat)
