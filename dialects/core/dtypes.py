"""Element types, and PyTorch's rules for promoting them."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from fxmlir.dialects.core.errors import Unsupported


class Category(enum.IntEnum):
    BOOL = 0
    INT = 1
    FLOAT = 2
    OTHER = 3  # complex, quantised and the like: never computed on


@dataclass(frozen=True, eq=False)
class DType:
    name: str  # as in torch
    mlir: str
    bits: int
    category: Category
    # For a type that the back ends lack, the integer of its width. Only its bits are moved.
    held_as: DType | None = None

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, tuple[str]]:
        """There is one of each."""
        return named, (self.name,)

    @property
    def bytes(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def is_float(self) -> bool:
        return self.category is Category.FLOAT

    @property
    def is_narrow_float(self) -> bool:
        return self.is_float and self.bits < 32

    @property
    def is_quantised(self) -> bool:
        """Whether weights of this type are codes, which have to be scaled."""
        return self.category is Category.INT or (self.is_float and self.bits == 8)

    @property
    def widened(self) -> DType:
        """The type that arithmetic on this one is done in."""
        if self is U32:
            return I64
        if self.bits >= 32 or self.category is Category.OTHER:
            return self
        return F32 if self.is_float else I32

    def has_width_of(self, other: DType) -> bool:
        """Whether their elements are known to take the same number of bytes."""
        return self is other or (self.bytes == other.bytes and 0 not in (self.bits, other.bits))

    def wrap(self, value: int) -> int:
        """An integer as this integer type holds it."""
        low = 0 if self.name.startswith("uint") else -(1 << (self.bits - 1))
        return (value - low) % (1 << self.bits) + low


BOOL = DType("bool", "i1", 1, Category.BOOL)
U8 = DType("uint8", "ui8", 8, Category.INT)
I8 = DType("int8", "i8", 8, Category.INT)
I16 = DType("int16", "i16", 16, Category.INT)
I32 = DType("int32", "i32", 32, Category.INT)
I64 = DType("int64", "i64", 64, Category.INT)
E4M3 = DType("float8_e4m3fn", "f8E4M3FN", 8, Category.FLOAT)
E5M2 = DType("float8_e5m2", "f8E5M2", 8, Category.FLOAT)
F16 = DType("float16", "f16", 16, Category.FLOAT)
BF16 = DType("bfloat16", "bf16", 16, Category.FLOAT)
F32 = DType("float32", "f32", 32, Category.FLOAT)
F64 = DType("float64", "f64", 64, Category.FLOAT)

ALL = (BOOL, U8, I8, I16, I32, I64, E4M3, E5M2, F16, BF16, F32, F64)
BY_MLIR = {dtype.mlir: dtype for dtype in ALL}
INT_OF_BITS = {dtype.bits: dtype for dtype in (I8, I16, I32, I64)}


def _held(name: str, category: Category, integer: DType) -> DType:
    return DType(name, f'!fx.dtype<"{name}">', integer.bits, category, integer)


U16, U32, U64 = (_held(f"uint{x.bits}", Category.INT, x) for x in (I16, I32, I64))
E8M0, E2M1_PAIR = (
    _held(name, Category.OTHER, I8) for name in ("float8_e8m0fnu", "float4_e2m1fn_x2")
)
_by_name = {dtype.name: dtype for dtype in (*ALL, U16, U32, U64, E8M0, E2M1_PAIR)}


def named(name: str) -> DType:
    """The element type that torch calls `name`, whether or not kernels support it."""
    if name not in _by_name:
        _by_name[name] = DType(name, f'!fx.dtype<"{name}">', 0, Category.OTHER)
    return _by_name[name]


def promote(a: DType, b: DType) -> DType:
    if a is b:
        return a
    is_unsigned = a.category == b.category and bool(a.held_as or b.held_as)
    if {a, b} & {E4M3, E5M2, E8M0, E2M1_PAIR} or is_unsigned:
        raise Unsupported(f"{a} and {b} have no common type")
    if a.category != b.category:
        return max(a, b, key=lambda dtype: dtype.category)
    if a.bits == b.bits:
        return F32 if a.is_float else I16
    return max(a, b, key=lambda dtype: dtype.bits)
