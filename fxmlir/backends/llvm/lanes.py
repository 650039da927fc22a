"""Values in CPU code: one scalar, or a vector of them. A scalar beside a vector is broadcast."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fxmlir.dialects import fx, kernel
from fxmlir.dialects.core import attributes, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import cached
from fxmlir.dialects.core.dtypes import BOOL, F32, I32, DType

Operand: TypeAlias = "Lanes | int | float"


@cached
def lanes_type(dtype: DType, width: int) -> ir.Type:
    element = attributes.parse_type(dtype.mlir)
    return ir.VectorType.get([width], element) if width else element


def constant(value: float, dtype: DType, width: int = 0) -> Lanes:
    element = lanes_type(dtype, 0)
    attr = (
        ir.FloatAttr.get(element, float(value))
        if dtype.is_float
        else ir.IntegerAttr.get(element, dtype.wrap(int(value)))
    )
    attr = ir.DenseElementsAttr.get_splat(lanes_type(dtype, width), attr) if width else attr
    return make("arith.constant", dtype, width, value=attr)


def constants(values: Sequence[float], dtype: DType) -> Lanes:
    """A vector of floats."""
    element = lanes_type(dtype, 0)
    attrs = [ir.FloatAttr.get(element, value) for value in values]
    dense = ir.DenseElementsAttr.get(attrs, lanes_type(dtype, len(values)))
    return make("arith.constant", dtype, len(values), value=dense)


def make(name: str, dtype: DType, width: int, *operands: ir.Value, **attrs: Any) -> Lanes:
    return Lanes(ops.create(name, [lanes_type(dtype, width)], operands, attrs).result, dtype, width)


def elementwise(name: str, result: DType | None, *operands: Operand, **attrs: Any) -> Lanes:
    """Numbers take the type of the last operand that has one, and so does `result` if None."""
    typed = [x for x in operands if isinstance(x, Lanes)]
    dtype, width = typed[-1].dtype, max(x.width for x in typed)
    args = [
        x.spread(width) if isinstance(x, Lanes) else constant(x, dtype, width) for x in operands
    ]
    return make(name, result or dtype, width, *(x.ir for x in args), **attrs)


def apply(primitive: str, *operands: Operand) -> Lanes:
    """The plain instruction for a row of `fx.POINTWISE`."""
    dtype = next(x.dtype for x in operands if isinstance(x, Lanes))
    row = fx.POINTWISE[f"fx.{primitive}"]
    name = row.on_float if dtype.is_float else row.on_int
    assert name is not None
    if row.compares:
        predicates = kernel.FLOAT_PREDICATES if dtype.is_float else kernel.INT_PREDICATES
        return elementwise(name, BOOL, *operands, predicate=predicates[primitive])
    return elementwise(name, None, *operands, **flags(name))


def flags(name: str) -> dict[str, ir.Attribute]:
    """Eager leaves open the sign of a zero from min or max, which saves several instructions."""
    loose = name in ("arith.minimumf", "arith.maximumf")
    return {"fastmath": ir.Attribute.parse("#arith.fastmath<nsz>")} if loose else {}


def where(condition: Lanes, a: Operand, b: Operand) -> Lanes:
    return elementwise("arith.select", None, condition, a, b)


def at_most(x: Lanes, limit: float) -> Lanes:
    return where(x > limit, limit, x)  # one instruction, and a NaN passes


def fma(a: Operand, b: Operand, c: Operand) -> Lanes:
    return apply("fma", a, b, c)


def shuffle(a: Lanes, b: Lanes, picks: Sequence[int]) -> Lanes:
    mask = ir.DenseI64ArrayAttr.get(list(picks))
    return make("vector.shuffle", a.dtype, len(picks), a.ir, b.ir, mask=mask)


def joined(pieces: Sequence[Lanes]) -> Lanes:
    """A power of two of vectors of one width, one after another."""
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [shuffle(a, b, range(2 * a.width)) for a, b in pairs]
    return pieces[0]


def transposed(rows: Sequence[Lanes]) -> list[Lanes]:
    """Eight vectors of eight, by x86's own shuffles. Most of those stay within 128 bits."""

    def zipped(a: Lanes, b: Lanes, run: int, span: int) -> list[Lanes]:
        """Takes runs from each in turn, within each span: its low half, and then its high half."""
        picks = itertools.product(
            (0, span // 2), range(0, 8, span), range(0, span // 2, run), (0, 8), range(run)
        )
        order = list(map(sum, picks))
        return [shuffle(a, b, order[:8]), shuffle(a, b, order[8:])]

    span = 8 if rows[0].dtype.bits < 32 else 4
    pairs = [x for i in (0, 2, 4, 6) for x in zipped(rows[i], rows[i + 1], 1, span)]
    fours = [x for i in (0, 1, 4, 5) for x in zipped(pairs[i], pairs[i + 2], 2, span)]
    halves = [zipped(fours[i], fours[i + 4], 4, 8) for i in range(4)]
    return [x for group in (halves if span == 8 else zip(*halves, strict=True)) for x in group]


def by_register(count: int, call: Callable[..., ir.Value], *operands: Lanes) -> Lanes:
    """Applies something that takes exactly `count` lanes to values of any width."""
    dtype, width = operands[0].dtype, max(x.width for x in operands)
    total = width or count
    whole, pieces = [x.spread(total) for x in operands], []
    for start in range(0, total, count):
        args = [shuffle(x, x, [(start + i) % total for i in range(count)]).ir for x in whole]
        pieces.append(Lanes(call(*args), dtype, count))
    result = joined(pieces)
    return shuffle(result, result, range(width)) if width else result.first()


class Lanes:
    __slots__ = ("dtype", "ir", "width")

    def __init__(self, value: ir.Value, dtype: DType, width: int) -> None:
        self.ir, self.dtype, self.width = value, dtype, width  # a scalar has width 0

    def spread(self, width: int) -> Lanes:
        return self if self.width == width else make("vector.broadcast", self.dtype, width, self.ir)

    def first(self) -> Lanes:
        return self.lane(0)

    def lane(self, at: int) -> Lanes:
        position = ir.DenseI64ArrayAttr.get([at])
        return make("vector.extract", self.dtype, 0, self.ir, static_position=position)

    def fold(self, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """Reduces across the lanes by halving, so the order is fixed."""
        x = self
        while x.width > 1:
            half = x.width // 2
            x = combine(shuffle(x, x, range(half)), shuffle(x, x, range(half, x.width)))
        return x.first() if x.width else x

    def any(self) -> Lanes:
        return self.fold(Lanes.__or__)

    def convert(self, name: str, dtype: DType) -> Lanes:
        return elementwise(f"arith.{name}", dtype, self)

    def bits(self) -> Lanes:
        return self.convert("bitcast", I32)

    def as_float(self) -> Lanes:
        return self.convert("bitcast", F32)

    def __add__(self, other: Operand) -> Lanes:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Lanes:
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> Lanes:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Lanes:
        return apply("div", self, other)

    def __and__(self, other: Operand) -> Lanes:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Lanes:
        return apply("or", self, other)

    def __lshift__(self, amount: int) -> Lanes:
        return apply("shl", self, amount)

    def __rshift__(self, amount: int) -> Lanes:
        """Shifts in zeros."""
        return elementwise("arith.shrui", None, self, amount)

    def __lt__(self, other: Operand) -> Lanes:
        return apply("lt", self, other)

    def __gt__(self, other: Operand) -> Lanes:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Lanes:
        return apply("le", other, self)

    def is_nan(self) -> Lanes:
        return apply("ne", self, self)
