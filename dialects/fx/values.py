"""Building `fx` primitives with Python's operators.

Operands broadcast as in PyTorch, and a Python number takes the type of the value beside it.
Nothing is promoted: that is for the caller to spell out.
"""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from itertools import zip_longest
from typing import Any, TypeAlias

from fxmlir.dialects import fx
from fxmlir.dialects.core import expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import (
    BF16,
    BOOL,
    E8M0,
    F16,
    F32,
    F64,
    I32,
    I64,
    U8,
    U64,
    Category,
    DType,
)
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.expr import Expr, Size
from fxmlir.dialects.core.types import Shape, Tensor, format_shape
from fxmlir.dialects.fx import program

Number: TypeAlias = bool | int | float | Expr


_device: ContextVar[str | None] = ContextVar("device", default=None)
_example: ContextVar[Callable[[Size], Size]] = ContextVar("example", default=lambda size: size)


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def on_device(device: str | None) -> contextlib.AbstractContextManager[None]:
    """Marks new primitives as not on the module's device, so that CSE keeps them apart."""
    return _setting(_device, device)


def current_device() -> str | None:
    return _device.get()


def with_examples(example: Callable[[Size], Size]) -> contextlib.AbstractContextManager[None]:
    """Lets sizes meet that were equal in the example inputs, such as the halves of a `chunk`.

    Tracing has put a guard on those, which no type shows. So a kernel compares them when called.
    """
    return _setting(_example, example)


def emit(name: str, result: Tensor, *operands: Value, **attrs: Any) -> Value:
    if device := _device.get():
        attrs[program.DEVICE] = device
    try:
        fx.CHECKS[name](result, *(x.type for x in operands), attrs)
    except Unsupported as error:
        raise Unsupported(f"'{name}' {error}") from None
    op = ops.create(name, [types.to_ir(result)], [x.ir for x in operands], attrs)
    return Value(op.result, result)


def rounded(value: float, dtype: DType) -> float:
    """A number as float16, bfloat16, float32 or float64 holds it."""
    if dtype is F64 or not math.isfinite(value):
        return float(value)
    if isinstance(value, int) and abs(value) >> 53 and value & 0x7FF:
        value = value & ~0x7FF | 0x800  # exact in float64, and on the same side of every tie
    try:
        value = float(struct.unpack("<f", struct.pack("<f", value))[0])
        if dtype is F16:
            return float(struct.unpack("<e", struct.pack("<e", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)
    if dtype is BF16:
        (bits,) = struct.unpack("<I", struct.pack("<f", value))
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        value = float(struct.unpack("<f", struct.pack("<I", bits))[0])
    return value


def full(shape: Sequence[Size], value: Number, dtype: DType) -> Value:
    shape = tuple(shape)
    if isinstance(value, Expr):
        return iota(shape, value).to(dtype)
    if dtype.held_as and dtype.category is Category.INT:
        return full(shape, value, I64).to(dtype)
    if dtype.held_as or (dtype.is_float and dtype.bits == 8):
        return full(shape, value, F32).to(dtype)
    if dtype.is_float:
        value = rounded(value, dtype)
    elif dtype is BOOL:
        value = int(bool(value))
    elif math.isfinite(value):
        value = dtype.wrap(int(value))
    else:
        raise Unsupported(f"{value} is not an integer")
    return emit("fx.constant", Tensor(shape, dtype), value=value)


def iota(shape: Sequence[Size], value: Size) -> Value:
    return emit("fx.iota", Tensor(tuple(shape), I64), value=str(value))


def position(dim: int) -> Expr:
    """In the expression of an `iota`, an element's own index along a dimension."""
    return expr.symbol(f"d{dim}")


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        stretched = {_example.get()(size): size for size in reversed(sizes)}
        stretched.pop(1, None)
        if len(stretched) > 1:
            raise Unsupported(f"cannot broadcast {' with '.join(map(format_shape, shapes))}")
        result.append(next(iter(stretched.values()), sizes[0]))
    return tuple(reversed(result))


def _aligned(operands: Sequence[Operand], dtype: DType) -> list[Value]:
    shapes = {x.shape: None for x in operands if isinstance(x, Value)}
    shape = broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes))
    return [x.expand(shape) if isinstance(x, Value) else full(shape, x, dtype) for x in operands]


def _first_dtype(*operands: Operand) -> DType:
    return next(x.dtype for x in operands if isinstance(x, Value))


def apply(primitive: str, *operands: Operand) -> Value:
    """A row of `fx.POINTWISE`."""
    name, dtype = f"fx.{primitive}", _first_dtype(*operands)
    values = _aligned(operands, dtype)
    if dtype is U64 and primitive in ("add", "sub", "mul", "and", "or", "xor", "eq", "ne"):
        signed = apply(primitive, *(x.bitcast(I64) for x in values))  # the sign changes no bit
        return signed if signed.dtype is BOOL else signed.bitcast(U64)
    result = Tensor(values[0].shape, BOOL if fx.POINTWISE[name].compares else dtype)
    return emit(name, result, *values)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    values = _aligned((condition, a, b), _first_dtype(a, b))
    return emit("fx.select", values[1].type, *values)


def checked(x: Value, ok: Value, error: str) -> Value:
    x, ok = _aligned((x, ok), x.dtype)
    return emit("fx.check", x.type, x, ok, error=error)


def concat(pieces: Sequence[Value], dim: int) -> Value:
    pieces = [piece for piece in pieces if piece.shape[dim] != 0] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    half = len(pieces) // 2
    a, b = concat(pieces[:half], dim), concat(pieces[half:], dim)
    b = b.conform(a.resized(dim, b.shape[dim]))
    shape = a.resized(dim, a.shape[dim] + b.shape[dim])
    return emit("fx.concat", Tensor(shape, a.dtype), a, b, dim=dim)


def contract(left: Value, right: Value) -> Value:
    """`[b, m, k]` and `[b, n, k]` give `[b, m, n]`."""
    batch, rows, depth = left.shape
    right = right.conform((batch, right.shape[1], depth))
    result = Tensor((batch, rows, right.shape[1]), left.dtype)
    if depth == 0:
        return full(result.shape, 0, result.dtype)
    if depth == 1:
        return left * right.permute((0, 2, 1))
    return emit("fx.contract", result, left, right)


def grouped_contract(left: Value, right: Value, ends: Value) -> Value:
    """`[m, k]`, `[g, n, k]` and `[g]` give `[m, n]`."""
    rows, depth = left.shape
    right = right.conform((*right.shape[:2], depth))
    result = Tensor((1, rows, right.shape[1]), left.dtype)
    operands = left.reshape((1, rows, depth)), right, ends.conform(right.shape)
    return emit("fx.grouped_contract", result, *operands).reshape(result.shape[1:])


def attend(scores: Value, values: Value, **attrs: Any) -> Value:
    """`[b, m, k]` and `[b, n, k]` give `[b, m, n]`, or `[b, m, 1]` for a `statistic`."""
    batch, rows, keys = scores.shape
    values = values.conform((batch, values.shape[1], keys))
    is_statistic = "statistic" in attrs
    result = Tensor((batch, rows, 1 if is_statistic else values.shape[1]), scores.dtype)
    if keys == 0:
        return full(result.shape, -math.inf if is_statistic else 0, result.dtype)
    given = {name: value for name, value in attrs.items() if value}
    return emit("fx.attend", result, scores, values, **given)


def _from_bits(x: Value, wanted: DType) -> Value:
    """In a type that the back ends have, and that converts to `wanted` as `x` would."""
    if x.dtype is E8M0:
        code = x.bitcast(U8).to(I32)
        bits = where(code.eq(0), 1 << 22, apply("shl", code, 23))
        return where(code.eq(255), math.nan, bits.bitcast(F32))
    ops.require(x.dtype.category is Category.INT, f"cannot convert {x.dtype}")
    assert x.dtype.held_as is not None
    signed = x.bitcast(x.dtype.held_as)
    if x.dtype is not U64:
        return signed.to(x.dtype.widened) & (1 << x.dtype.bits) - 1
    if not (wanted.is_float or wanted is E8M0):
        return signed
    wide = F64 if wanted is F64 else F32
    halved = apply("shr", signed, 1) & 2**63 - 1 | signed & 1  # which rounds as the whole would
    return where(signed < 0, halved.to(wide) * 2, signed.to(wide))


def _convert_by_bits(x: Value, dtype: DType) -> Value:
    x = _from_bits(x, dtype) if x.dtype.held_as else x
    if dtype.held_as is None:
        return x.to(dtype)
    if dtype is E8M0:  # to the nearest power of two, and upwards from half way, but for 2^-127
        bits = x.to(F32).bitcast(I32) & 2**31 - 1
        code = apply("shr", apply("min", bits, 255 << 23) + (1 << 22), 23)
        return where(bits.eq(1 << 22), 0, code).to(U8).bitcast(dtype)
    ops.require(dtype.category is Category.INT, f"cannot convert to {dtype}")
    if dtype is U64 and x.dtype.is_float:
        wide = x.widen()
        x = where(wide < 2.0**63, wide.to(I64), (wide - 2.0**63).to(I64) ^ -(2**63))
    return x.to(I64).to(dtype.held_as).bitcast(dtype)


class Value:
    """The result of a primitive. `==` is identity; `eq` and `ne` compare elements."""

    __slots__ = ("ir", "type")

    def __init__(self, value: ir.Value, type_: Tensor | None = None) -> None:
        self.ir = value
        self.type = type_ or types.tensor_of(value)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    def resized(self, dim: int, *sizes: Size) -> Shape:
        """Its shape, with `sizes` in place of one dimension."""
        return (*self.shape[:dim], *sizes, *self.shape[dim + 1 :])

    def to(self, dtype: DType) -> Value:
        if dtype is not self.dtype and (dtype.held_as or self.dtype.held_as):
            return _convert_by_bits(self, dtype)
        return self if dtype is self.dtype else emit("fx.cast", Tensor(self.shape, dtype), self)

    def round_to(self, dtype: DType) -> Value:
        """The cast with which an op leaves the type that it computed in."""
        if dtype.is_narrow_float and self.dtype is F32:
            return emit("fx.cast", Tensor(self.shape, dtype), self, implicit=True)
        return self.to(dtype)

    def widen(self) -> Value:
        return self.to(self.dtype.widened)

    def bitcast(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else emit("fx.bitcast", Tensor(self.shape, dtype), self)

    def reshape(self, shape: Sequence[Size]) -> Value:
        shape = tuple(shape)
        return self if shape == self.shape else emit("fx.reshape", Tensor(shape, self.dtype), self)

    def conform(self, shape: Sequence[Size]) -> Value:
        """Takes on those sizes of `shape` that only a guard makes equal to its own."""
        x, example = self, _example.get()
        for dim, (have, want) in enumerate(zip(self.shape, shape, strict=False)):
            if have != want and example(have) == example(want):
                x = x.reshape(x.resized(dim, want))
        return x

    def permute(self, dims: Sequence[int]) -> Value:
        shape = tuple(self.shape[dim] for dim in dims)
        return emit("fx.permute", Tensor(shape, self.dtype), self, dims=tuple(dims))

    def expand(self, shape: Sequence[Size]) -> Value:
        shape = tuple(shape)
        x = self.reshape((1,) * (len(shape) - self.rank) + self.shape).conform(shape)
        x = x.conform([have if have == n else 1 for have, n in zip(x.shape, shape, strict=False)])
        return x if x.shape == shape else emit("fx.broadcast", Tensor(shape, x.dtype), x)

    def slice(self, dim: int, start: Size, length: Size, step: Size = 1) -> Value:
        if (start, length, step) == (0, self.shape[dim], 1):
            return self
        result = Tensor(self.resized(dim, length), self.dtype)
        return emit("fx.slice", result, self, dim=dim, start=start, step=step)

    def gather(self, dim: int, index: Value) -> Value:
        result = Tensor(self.resized(dim, *index.shape), self.dtype)
        return emit("fx.gather", result, self, index, dim=dim)

    def reduce(self, kind: str, dims: Sequence[int]) -> Value:
        dims = sorted(dim for dim in dims if self.shape[dim] != 1)
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(self.shape))
        if any(self.shape[dim] == 0 for dim in dims):
            return full(shape, fx.identity(kind, self.dtype), self.dtype)
        if not dims:  # a sum starts from +0, so it is never -0
            return self + 0 if kind == "sum" and self.dtype.is_float else self
        return emit("fx.reduce", Tensor(shape, self.dtype), self, kind=kind, dims=tuple(dims))

    def scan(self, kind: str, dim: int) -> Value:
        if self.shape[dim] in (0, 1):
            return self + 0 if kind == "sum" and self.dtype.is_float else self
        return emit("fx.scan", self.type, self, kind=kind, dim=dim)

    def eq(self, other: Operand) -> Value:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Value:
        return apply("ne", self, other)

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: Number) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __rmul__(self, other: Number) -> Value:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return apply("div", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self) if self.dtype.is_float else 0 - self

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("xor", self, other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Operand) -> Value:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("le", other, self)


Operand: TypeAlias = Value | Number
