"""Rules for views, copies, casts, and ops that make or rearrange elements."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.dtypes import F32, F64, DType
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import views
from fxmlir.dialects.fx.values import (
    Number,
    Operand,
    Value,
    apply,
    concat,
    full,
    iota,
    position,
    where,
)
from fxmlir.dialects.fx.views import Kind
from fxmlir.passes.decompose import narrowing
from fxmlir.passes.decompose.rules import Site, as_type, at_least_1d, rule, wrap_dim


@rule(
    *views.overloads(Kind.IDENTITY),
    "detach",
    "detach_",
    "clone",
    "lift_fresh",
    "lift_fresh_copy",
    "alias_copy",
)
@rule("prims.view_of", "prims.clone", "resolve_conj", "resolve_neg")
def same_value(site: Site, x: Value, *_: Any, **__: Any) -> Value:
    return x


@rule("dropout", "dropout_")
def dropout(site: Site, x: Value, p: float, train: bool) -> Value:
    require(not train or p == 0, "draws random numbers")
    return x


@rule("to", "_to_copy", "type_as", "prims.convert_element_type")
def cast(site: Site, x: Value, *_: Any, **options: Any) -> Value:
    require(not options.get("pin_memory"), "pins memory")
    x = narrowing.value_for(x, site.dtype)
    return x.round_to(site.dtype) if site.traced else x.to(site.dtype)


@rule(*views.overloads(Kind.BITCAST), "prims.view_of_dtype")
def bitcast(site: Site, x: Value, dtype: DType) -> Value:
    return x.bitcast(dtype)


@rule("copy", "copy_", "fill", "fill_", "prims.fill")
def copy(site: Site, x: Value, source: Operand, non_blocking: bool = False) -> Value:
    return as_type(source, x.dtype, x.shape).expand(x.shape)


@rule(*views.packets(Kind.RESHAPE))
@rule("view_copy", "prims.reshape", "prims.squeeze", "prims.split_dim", "prims.collapse_view")
def reshape(site: Site, x: Value, *_: Any) -> Value:
    result, settings = x.reshape(site.shape), site.settings
    gap = result.type.numel - x.type.numel
    if all("example" in settings.symbols.get(name, {}) for name in expr.symbols(gap)):
        require(settings.typical(gap) == 0, f"cannot make {result.type} of {x.type}")
    return result


@rule(*views.overloads(Kind.EXPAND), "expand_as", "broadcast_to")
def expand(site: Site, x: Value, *_: Any, implicit: bool = False) -> Value:
    return x.expand(site.shape)


@rule("prims.broadcast_in_dim")
def broadcast_in_dim(site: Site, x: Value, shape: Sequence[Size], dims: Sequence[int]) -> Value:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]).expand(shape)


@rule(*views.overloads(Kind.PERMUTE), "prims.transpose")
def permute(site: Site, x: Value, dims: Sequence[int]) -> Value:
    return x.permute([wrap_dim(dim, x.rank) for dim in dims])


@rule(*views.overloads(Kind.TRANSPOSE))
def transpose(site: Site, x: Value, a: int = 0, b: int = -1) -> Value:
    swap = {wrap_dim(a, x.rank): wrap_dim(b, x.rank), wrap_dim(b, x.rank): wrap_dim(a, x.rank)}
    return x.permute([swap.get(dim, dim) for dim in range(x.rank)])


def _from_end(site: Site, index: Size, size: Size) -> Size:
    if site.ranges.nonnegative(index):
        return index
    require(site.ranges.nonnegative(-index), f"the sign of the index {index} is not known")
    return index + size


def _slice_start(site: Site, start: Size | None, size: Size, length: Size) -> Size:
    first = _from_end(site, start or 0, size)
    # Export has already decided, and guarded, whether a slice that counts from the end is clipped.
    return first if length == size - first else site.ranges.maximum(first, 0)


@rule(*views.overloads(Kind.SLICE))
def slice_(site: Site, x: Value, dim: int, start: Size | None, end: Any, step: Size) -> Value:
    dim = wrap_dim(dim, x.rank)
    length = site.shape[dim]
    if isinstance(length, int) and isinstance(size := x.shape[dim], int) and length:
        bounds: tuple[Any, ...] = (start, end, step)
        if all(isinstance(bound, int | None) for bound in bounds):
            require(len(range(size)[slice(*bounds)]) == length, "its type is out of date")
    return x.slice(dim, _slice_start(site, start, x.shape[dim], length), length, step)


@rule(*views.overloads(Kind.SELECT))
def select(site: Site, x: Value, dim: int, index: Size) -> Value:
    dim = wrap_dim(dim, x.rank)
    return x.slice(dim, _from_end(site, index, x.shape[dim]), 1).reshape(x.resized(dim))


@rule("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk")
def split(site: Site, x: Value, sizes: Any, dim: int) -> tuple[Value, ...]:
    dim, pieces = wrap_dim(dim, x.rank), []
    start: Size = 0
    for out in site.outputs:
        pieces.append(x.slice(dim, start, out.shape[dim]))
        start += out.shape[dim]
    gap = start - x.shape[dim]
    require(gap == 0 or not isinstance(gap, int), "its type is out of date")
    return tuple(pieces)


@rule("unbind.int")
def unbind(site: Site, x: Value, dim: int) -> tuple[Value, ...]:
    return tuple(select(site, x, dim, i) for i in range(len(site.outputs)))


@rule("flip", "prims.rev")
def flip(site: Site, x: Value, dims: Sequence[int]) -> Value:
    for dim in (wrap_dim(dim, x.rank) for dim in dims if x.rank):
        x = x.slice(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@rule("cat", "prims.cat")
def cat(site: Site, pieces: Sequence[Value], dim: int) -> Value:
    # A 1-D empty tensor may join any cat.
    kept = [x.to(site.dtype) for x in pieces if x.shape != (0,)] or [pieces[0].to(site.dtype)]
    return concat(kept, wrap_dim(dim, len(site.shape)))


@rule("stack")
def stack(site: Site, pieces: Sequence[Value], dim: int) -> Value:
    dim = wrap_dim(dim, len(site.shape))
    return cat(site, [x.reshape((*x.shape[:dim], 1, *x.shape[dim:])) for x in pieces], dim)


@rule("roll")
def roll(site: Site, x: Value, shifts: Sequence[Size], dims: Sequence[int]) -> Value:
    if not dims:
        return roll(site, x.reshape((x.type.numel,)), shifts, (0,)).reshape(x.shape)
    for shift, dim in zip(shifts, (wrap_dim(dim, x.rank) for dim in dims), strict=True):
        size = x.shape[dim]
        tail = expr.mod(shift, site.ranges.maximum(size, 1))
        x = concat([x.slice(dim, size - tail, tail), x.slice(dim, 0, size - tail)], dim)
    return x


@rule("repeat")
def repeat(site: Site, x: Value, repeats: Sequence[Size]) -> Value:
    shape = (1,) * (len(repeats) - x.rank) + x.shape
    spread = x.reshape([n for size in shape for n in (1, size)])
    tiled = [n for pair in zip(repeats, shape, strict=True) for n in pair]
    return spread.expand(tiled).reshape(site.shape)


@rule("repeat_interleave.self_int")
def repeat_interleave(site: Site, x: Value, repeats: Size, dim: int | None, **_: Any) -> Value:
    x = x.reshape((x.type.numel,)) if dim is None else at_least_1d(x)
    dim = wrap_dim(dim or 0, x.rank)
    size = x.shape[dim]
    return (
        x.reshape(x.resized(dim, size, 1)).expand(x.resized(dim, size, repeats)).reshape(site.shape)
    )


def _pad_one(site: Site, x: Value, dim: int, before: Size, after: Size, fill: Number) -> Value:
    grow = [site.ranges.maximum(amount, 0) for amount in (before, after)]
    cut = [grown - amount for grown, amount in zip(grow, (before, after), strict=True)]
    x = x.slice(dim, cut[0], x.shape[dim] - cut[0] - cut[1])
    head, tail = (as_type(fill, x.dtype, x.resized(dim, amount)) for amount in grow)
    return concat([head, x, tail], dim)


@rule("constant_pad_nd")
def constant_pad(site: Site, x: Value, amounts: Sequence[Size], fill: Number) -> Value:
    for i in range(len(amounts) // 2):
        x = _pad_one(site, x, x.rank - 1 - i, amounts[2 * i], amounts[2 * i + 1], fill)
    return x


@rule("pad")
def pad(site: Site, x: Value, amounts: Sequence[Size], mode: str, fill: float | None) -> Value:
    require(mode == "constant", "resampling: PyTorch has a better kernel")
    return constant_pad(site, x, amounts, 0 if fill is None else fill)


def _spliced(x: Value, source: Value, dim: int, first: Size) -> Value:
    """A call in which `source` does not fit gives a part a negative size, and is refused."""
    stop = first + source.shape[dim]
    rest = x.slice(dim, stop, x.shape[dim] - stop)
    return concat([x.slice(dim, 0, first), source.to(x.dtype), rest], dim)


def _interleaved(
    site: Site, x: Value, source: Value, dim: int, start: Size | None, step: Size
) -> Value:
    """Every `step`th element from `start` on is one of `source`, as far as that goes."""
    require(isinstance(step, int) and step > 1, "has a dynamic step")
    length = source.shape[dim]
    if length == 0:
        return x
    first = site.ranges.maximum(_from_end(site, start or 0, x.shape[dim]), 0)
    offset = position(0) - first
    along = (x.shape[dim],)
    index = iota(along, expr.floordiv(offset, step))
    is_taken = iota(along, expr.mod(offset, step)).eq(0) & (index >= 0) & (index < length)
    is_taken = is_taken.reshape((*along, *[1] * (x.rank - dim - 1)))
    if not site.ranges.nonnegative(length - 1):  # a gather needs an element to read
        source = concat([source, full(source.resized(dim, 1), 0, source.dtype)], dim)
    return where(is_taken, source.to(x.dtype).gather(dim, index), x)


@rule("slice_scatter")
def slice_scatter(site: Site, x: Value, source: Value, dim: int, *bounds: Any) -> Value:
    start, _, step = bounds
    dim = wrap_dim(dim, x.rank)
    size, length = x.shape[dim], source.shape[dim]
    if step != 1:
        return _interleaved(site, x, source, dim, start, step)
    first = site.ranges.minimum(_slice_start(site, start, size, length), size - length)
    return _spliced(x, source, dim, first)


@rule("select_scatter")
def select_scatter(site: Site, x: Value, source: Value, dim: int, index: Size) -> Value:
    dim = wrap_dim(dim, x.rank)
    first = _from_end(site, index, x.shape[dim])
    return _spliced(x, source.reshape(x.resized(dim, 1)), dim, first)


def _triangle(side: int, site: Site, x: Value, diagonal: Size) -> Value:
    if isinstance(diagonal, int):  # so that the distance cannot overflow
        diagonal = max(-(2**62), min(diagonal, 2**62))
    distance = position(x.rank - 1) - position(x.rank - 2) - diagonal
    return where(iota(x.shape, side * distance) >= 0, x, 0)


rule("triu")(functools.partial(_triangle, 1))
rule("tril")(functools.partial(_triangle, -1))


def _filled(value: Number | None, site: Site, *args: Any, **options: Any) -> Value:
    require(not options.get("pin_memory"), "pins memory")
    return as_type(args[-1] if value is None else value, site.dtype, site.shape)


rule("zeros", "zeros_like", "new_zeros", "zero", "zero_")(functools.partial(_filled, 0))
rule("ones", "ones_like", "new_ones")(functools.partial(_filled, 1))
rule("full", "full_like", "new_full", "scalar_tensor")(functools.partial(_filled, None))


@rule("arange")
def arange(site: Site, *bounds: Any, **options: Any) -> Value:
    require(not options.get("pin_memory"), "pins memory")
    start, step = (bounds[0] if len(bounds) > 1 else 0), (bounds[2] if len(bounds) > 2 else 1)
    start, step = (int(v) if isinstance(v, float) and v.is_integer() else v for v in (start, step))
    if not isinstance(start, float) and not isinstance(step, float):
        return iota(site.shape, start + step * position(0)).to(site.dtype)
    require(site.dtype.is_float and math.isfinite(step), "has fractional steps")

    def computed_in(dtype: DType) -> Value:
        return apply("fma", iota(site.shape, position(0)).to(dtype), step, start).to(site.dtype)

    wide = F32 if site.dtype.is_narrow_float else F64
    return site.per_device(lambda: computed_in(wide), lambda: computed_in(site.dtype.widened))


@rule("prims.iota")
def counted(site: Site, length: Size, *, start: Size, step: Size, **_: Any) -> Value:
    return iota(site.shape, start + step * position(0)).to(site.dtype)
