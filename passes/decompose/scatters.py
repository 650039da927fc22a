"""Rules for ops that store at positions held in a tensor.

Each gives a `Scatter`: updates, which go into the op's own operand if it works in place, and else
into a copy. An index that is out of range stores nothing, and fails the call.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fxmlir.dialects import fx
from fxmlir.dialects.core import expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, I32, I64
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import Shape, Tensor
from fxmlir.dialects.fx import native, scatters, values
from fxmlir.dialects.fx.values import Operand, Value, apply, checked, full, iota, where
from fxmlir.passes.decompose import writes
from fxmlir.passes.decompose.rules import Site, as_fill_value, as_type, at_least_1d, rule, wrap_dim

_KINDS = {"add": "sum", "sum": "sum", "mean": "sum", "multiply": "prod", "prod": "prod"}
_KINDS |= {"amax": "max", "amin": "min"}


@dataclass(frozen=True)
class Update:
    """The operands and attributes of an `fx.scatter`."""

    index: Value
    value: Value
    follows: tuple[int | None, ...]
    kind: str | None = None

    def emit(self, tensor: ir.Value, **attrs: Any) -> ir.Value:
        """Returns the tensor's new version."""
        attrs |= {"follows": self.follows} | ({"kind": self.kind} if self.kind else {})
        operands = [tensor, self.index.expand(self.value.shape).ir, self.value.ir]
        return writes.version_after(ops.create("fx.scatter", [types.to_ir(None)], operands, attrs))


@dataclass(frozen=True)
class Scatter:
    base: Value
    updates: tuple[Update, ...]

    def into(self, tensor: ir.Value, **attrs: Any) -> ir.Value:
        for update in self.updates:
            tensor = update.emit(tensor, **attrs)
        return tensor

    def into_copy(self, type_: Tensor, serial: int, place: ir.Location | None = None) -> ir.Value:
        with place or ir.Location.current:
            copy = ops.create(
                "fx.materialize", [types.to_ir(type_)], [self.base.ir], {"identity": serial}
            )
        return self.into(copy.result, **{native.PRIVATE: ir.UnitAttr.get()})

    def value(self, site: Site) -> Value:
        """For a step inside an op. Its copy is no node's result, and so has no name."""
        out, type_ = site.outputs[0], self.base.type
        layout = out.layout if out.shape == type_.shape and out.is_dense else None
        memory = replace(type_, layout=layout, device=values.current_device())
        tensor = self.into_copy(memory, next(site.serials), ir.Location.unknown())
        return values.emit("fx.read", type_, Value(tensor))


def _position(indices: Sequence[Value], sizes: Sequence[Size], *, from_end: bool = False) -> Value:
    """Row-major among these sizes, or one past the end where an index is out of range."""
    position, tests = None, []
    for index, size in zip(indices, sizes, strict=True):
        require(index.dtype in (I32, I64), "scatter: how many elements it stores depends on a mask")
        require(size != 0, "indexes an empty dimension")
        index = index.to(I64)
        index = where(index < 0, index + size, index) if from_end else index
        position = index if position is None else position * size + index
        tests.append((index >= 0) & (index < size))
    assert position is not None
    ok = functools.reduce(Value.__and__, tests)
    return checked(where(ok, position, expr.product(sizes)), ok, "index")


def _is_constant_along(x: Value, dims: Sequence[int]) -> bool:
    """Whether it is a broadcast along them, as an index that was expanded for `scatter_add` is."""
    op = ops.producer(x.ir, "fx.broadcast")
    return all((Value(op.operands[0]) if op else x).shape[dim] == 1 for dim in dims)


def _chunk_size(site: Site, x: Value, update: Update, index: Value) -> int | None:
    """How many steps a GPU is to take in order. None stands for all of them.

    `index` is as it was given, with the value's rank.
    """
    followed = [dim for dim in update.follows if dim is not None]
    row = site.settings.typical(expr.product(update.value.shape[dim] for dim in followed))
    has_rows = row >= scatters.ROW_ON_GPU and _is_constant_along(index, followed)
    stepped = (n for dim, n in enumerate(update.value.shape) if dim not in followed)
    steps = site.settings.typical(expr.product(stepped))
    if steps <= (scatters.FEW_ROWS_ON_GPU if has_rows else scatters.FEW_STEPS_ON_GPU):
        return None
    indexed = (n for n, dim in zip(x.shape, update.follows, strict=True) if dim is None)
    places = site.settings.typical(expr.product(indexed))
    if places <= scatters.MOST_STEPS_IN_A_CHUNK:  # the copies are no larger than the terms
        return max(places, scatters.FEW_STEPS_ON_GPU)
    why = f"scatter: a GPU would be slow to add {steps} elements in a fixed order"
    require(has_rows and steps <= scatters.MOST_ROWS_ON_GPU, why)
    return None


def _in_chunks(site: Site, x: Value, update: Update, size: int) -> Value:
    """Gives each chunk of the steps a tensor of its own, and then folds those in a fixed order.

    For `x.index_add(0, rows, terms)` with 10,000 rows of terms and 2 of `x`, in chunks of 64:

        for c < 157, in parallel:
          for j < 64:   partial[c, rows[64*c + j], :] += terms[64*c + j, :]
        x + partial.sum(0)
    """
    kind = str(update.kind)
    shape = update.value.shape
    followed = [dim for dim in update.follows if dim is not None]
    stepped = [dim for dim in range(len(shape)) if dim not in followed]
    steps = expr.product(shape[dim] for dim in stepped)
    chunks = expr.ceildiv(steps, size)
    step = iota((chunks, size), size * values.position(0) + values.position(1))

    def chunked(operand: Value) -> Value:
        arranged = operand.expand(shape).permute([*stepped, *followed])
        return arranged.reshape([steps, *(shape[dim] for dim in followed)]).gather(0, step)

    nowhere = expr.product(n for n, dim in zip(x.shape, update.follows, strict=True) if dim is None)
    is_real = (step < steps).reshape([chunks, size, *(1 for _ in followed)])
    index = where(is_real, chunked(update.index), nowhere)
    follows = (0, *(None if dim is None else 2 + followed.index(dim) for dim in update.follows))
    nothing = full((chunks, *x.shape), fx.identity(kind, x.dtype), x.dtype)
    partial = Scatter(nothing, (Update(index, chunked(update.value), follows, kind),)).value(site)
    total = partial.reduce(kind, [0]).reshape(x.shape)
    return apply(fx.POINTWISE[fx.REDUCTIONS[kind]].name, x, total)


def _as_value(site: Site, result: Scatter | Value) -> Value:
    return result.value(site) if isinstance(result, Scatter) else result


def _scattered(
    site: Site,
    x: Value,
    update: Update,
    index: Value,
    *,
    rounds_each: bool = False,
    fresh: bool = False,
) -> Scatter | Value:
    """With `fresh`, the elements that it stores to do not count themselves."""
    if update.kind is None:
        return Scatter(x, (update,))
    chunk = None if site.device == "cpu" else _chunk_size(site, x, update, index)
    require(not (chunk and fresh), "scatter: on a GPU, a long one must include its own elements")
    require(x.dtype.bits > 8 or not x.dtype.is_float, f"scatter: it adds up {x.dtype}")
    if x.dtype is BOOL:
        update = replace(update, kind={"sum": "max", "prod": "min"}.get(update.kind, update.kind))
    is_rounded = x.dtype.is_narrow_float and update.kind in ("sum", "prod") and not rounds_each
    if is_rounded or ((fresh or chunk) and x.dtype.bits < 32):
        wide = _scattered(
            site, x.widen(), replace(update, value=update.value.widen()), index, fresh=fresh
        )
        return _as_value(site, wide).round_to(x.dtype)
    if chunk:
        return _in_chunks(site, x, update, chunk)
    nothing = (
        full(update.value.shape, fx.identity(str(update.kind), x.dtype.widened), x.dtype)
        if fresh
        else None
    )
    return Scatter(x, (replace(update, value=nothing, kind=None), update) if nothing else (update,))


def _along(x: Value, dim: int, index: Value, value: Value, kind: str | None, **how: bool) -> Update:
    follows = tuple(None if d == dim else d for d in range(x.rank))
    return Update(_position([index], [x.shape[dim]], **how), value, follows, kind)


def _rows(x: Value, dim: int, index: Value) -> tuple[int, Value, Shape]:
    """For the `index_` ops: the dimension, the index along it, and the shape of what is stored."""
    require(x.rank, "scatter: it has no dimension to index")
    dim, count = wrap_dim(dim, x.rank), index.type.numel
    return (
        dim,
        index.reshape([count if d == dim else 1 for d in range(x.rank)]),
        x.resized(dim, count),
    )


def _fitted(source: Value, shape: Shape, like: Value) -> Value:
    source = at_least_1d(source).conform(shape)
    require(
        (source.shape, source.dtype) == (shape, like.dtype), f"cannot store {source.type} there"
    )
    return source


@rule("index_copy")
def index_copy(site: Site, x: Value, dim: int, index: Value, source: Value) -> Scatter:
    dim, index, shape = _rows(x, dim, index)
    return Scatter(x, (_along(x, dim, index, _fitted(source, shape, x), None),))


@rule("index_fill")
def index_fill(site: Site, x: Value, dim: int, index: Value, value: Operand) -> Scatter:
    dim, index, shape = _rows(x, dim, index)
    filled = as_type(as_fill_value(value, x.dtype), x.dtype).expand(shape)
    return Scatter(x, (_along(x, dim, index, filled, None, from_end=True),))


@rule("index_add")
def index_add(
    site: Site, x: Value, dim: int, index: Value, source: Value, *, alpha: Any = 1
) -> Any:
    dim, index, shape = _rows(x, dim, index)
    terms = _fitted(source, shape, x)
    alpha = bool(alpha) if x.dtype is BOOL else alpha
    terms = terms if alpha == 1 else (terms.widen() * alpha).round_to(x.dtype)
    return _scattered(site, x, _along(x, dim, index, terms, "sum"), index)


def _reduced(site: Site, x: Value, update: Update, index: Value, how: str, with_self: bool) -> Any:
    if how != "mean":
        return _scattered(site, x, update, index, fresh=not with_self)
    wide = replace(update, value=update.value.widen())
    total = _scattered(site, x.widen(), wide, index, fresh=not with_self)
    ones = replace(update, value=full(update.value.shape, 1, I32))
    sums = _as_value(site, total)
    counted = _scattered(site, full(x.shape, with_self, I32), ones, index)
    count = apply("max", _as_value(site, counted), 1).to(sums.dtype)
    if x.dtype.is_float:
        return (sums / count).round_to(x.dtype)
    sums = sums.to(x.dtype).widen()
    return (sums / count - (apply("rem", sums, count) < 0).to(sums.dtype)).to(x.dtype)


@rule("index_reduce")
def index_reduce(
    site: Site,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    how: str,
    *,
    include_self: bool = True,
) -> Any:
    dim, index, shape = _rows(x, dim, index)
    update = _along(x, dim, index, _fitted(source, shape, x), _KINDS[how])
    return _reduced(site, x, update, index, how, include_self)


def _one_hot(x: Value, dim: int, update: Update) -> Value:
    """For one element in each row of a constant, as in a loss's gradient. It needs no memory."""
    places = iota(x.shape, values.position(dim))
    return where(places.eq(update.index), update.value, x)


@rule("scatter", "scatter_reduce")
def scatter(
    site: Site,
    x: Value,
    dim: int,
    index: Value,
    source: Operand,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Any:
    require(x.rank, "scatter: it has no dimension to index")
    dim, index = wrap_dim(dim, x.rank), at_least_1d(index)
    value = at_least_1d(as_type(source, x.dtype, index.shape))
    # Eager checks no shapes if the index is empty.
    require(x.rank == index.rank == value.rank, "scatter: its operands differ in rank")
    for d, size in enumerate(index.shape):
        fits = d == dim or site.settings.typical(x.shape[d] - size) >= 0
        require(fits, "its index is larger than its tensor")
        value = value.slice(d, 0, size)
    update = _along(x, dim, index, value, reduce and _KINDS[reduce])
    if reduce is None and ops.producer(x.ir, "fx.constant") and index.shape == x.resized(dim, 1):
        return _one_hot(x, dim, update)
    return _reduced(site, x, update, index, reduce or "", include_self)


rule("scatter_add")(functools.partial(scatter, reduce="sum"))


def _by_mask(x: Value, first: int, mask: Value, value: Value, accumulate: bool) -> Value:
    rest = x.shape[first + mask.rank :]
    is_same_for_all = all(n == 1 for n in value.shape[: max(value.rank - len(rest), 0)])
    require(is_same_for_all, "scatter: how many elements it stores depends on a mask")
    mask = mask.conform(x.shape[first:]).reshape((*mask.shape, *[1] * len(rest)))
    value = value.reshape(value.shape[max(value.rank - len(rest), 0) :])
    return where(mask, (x.widen() + value.widen()).round_to(x.dtype) if accumulate else value, x)


@rule("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    site: Site, x: Value, indices: Sequence[Value | None], value: Value, accumulate: bool, *_: Any
) -> Any:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    (first, *others), dims = given.values(), list(given)
    require(value.dtype is x.dtype, f"cannot store {value.type} there")
    if first.dtype is BOOL and not others:
        return _by_mask(x, dims[0], first, value, accumulate)
    position = _position(list(given.values()), [x.shape[dim] for dim in dims], from_end=True)
    kept = [dim for dim in range(x.rank) if dim not in given]
    at = dims[0] if dims == list(range(dims[0], dims[-1] + 1)) else 0  # as in advanced indexing
    sizes = [x.shape[dim] for dim in kept]
    shape = (*sizes[:at], *position.shape, *sizes[at:])
    position = position.reshape((*[1] * at, *position.shape, *[1] * len(sizes[at:])))
    places = {dim: n + (len(shape) - len(kept)) * (n >= at) for n, dim in enumerate(kept)}
    value = value.reshape(value.shape[max(value.rank - len(shape), 0) :]).expand(shape)
    update = Update(
        position, value, tuple(map(places.get, range(x.rank))), "sum" if accumulate else None
    )
    return _scattered(site, x, update, position, rounds_each=site.device == "cpu")


@rule("embedding_dense_backward")
def embedding_backward(
    site: Site, grad: Value, index: Value, rows: Size, padding: Size, scale: bool
) -> Any:
    require(not scale, "scatter: it scales by how often each index comes")
    index = index.reshape((*index.shape, 1))
    position = where(index.to(I64).eq(padding), rows, _position([index], [rows]))
    update = Update(position, grad, (None, grad.rank - 1), "sum")
    zeros = full(site.shape, 0, site.dtype)
    return _scattered(site, zeros, update, index, rounds_each=site.device == "cpu")
