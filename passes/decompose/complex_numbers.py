"""Rules for complex numbers, which become pairs of real values, so that no back end has them.

In memory a kernel sees one as `view_as_real` gives it, with a last dimension of 2.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fxmlir.dialects.core import dtypes, types
from fxmlir.dialects.core.dtypes import F32, F64, DType
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx.values import Number, Value, apply, concat, full, where
from fxmlir.passes.decompose import arithmetic
from fxmlir.passes.decompose.rules import F, Rule, Site, as_type, find_rule
from fxmlir.torch_internals import OpOverload

PARTS = {dtypes.named("complex64"): F32, dtypes.named("complex128"): F64}
RULES: dict[str, Rule] = {}
# These are linear over the reals, so their own rules apply to each part.
_BY_PARTS = (
    *("alias", "contiguous", "detach", "resolve_conj", "resolve_neg", "lift_fresh_copy", "clone"),
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("expand_as", "permute", "t", "transpose", "select", "slice", "split", "split_with_sizes"),
    *("chunk", "unbind", "cat", "stack", "flip", "roll", "repeat", "tril", "triu", "where"),
    *("constant_pad_nd", "embedding", "gather", "index", "index_select", "copy", "copy_", "to"),
    *("_to_copy", "type_as", "zeros", "zeros_like", "new_zeros", "neg", "sum", "mean", "cumsum"),
)


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    @classmethod
    def of_pairs(cls, x: Value) -> Complex:
        last = x.rank - 1
        return cls(*(x.slice(last, part, 1).reshape(x.shape[:last]) for part in (0, 1)))

    def as_pairs(self) -> Value:
        parts = [part.reshape((*part.shape, 1)) for part in (self.real, self.imag)]
        return concat(parts, self.real.rank)

    def each(self, change: Callable[[Value], Value]) -> Complex:
        return Complex(change(self.real), change(self.imag))


Operand = Complex | Value | Number


def is_complex(type_: types.Type) -> bool:
    return any(tensor.dtype in PARTS for tensor in types.tensors_in(type_))


def in_pairs(type_: Tensor) -> Tensor:
    strides = (*(2 * stride for stride in type_.strides), 1)
    return types.strided((*type_.shape, 2), PARTS[type_.dtype], strides, type_.device)


def _rule(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update({f"aten.{name}": function for name in names})
        return function

    return register


def _operands(*given: Operand) -> list[Complex]:
    """In their common type. As in torch, a 0-dim tensor does not widen a complex one."""
    parts = [x.real if isinstance(x, Complex) else x for x in given]
    floats = [x for x in parts if isinstance(x, Value) and x.dtype.is_float]
    dtype = max((x.dtype for x in [x for x in floats if x.rank] or floats), key=lambda d: d.bits)
    require(dtype in (F32, F64), f"complex {dtype} is not supported")
    return [
        x.each(lambda part: part.to(dtype))
        if isinstance(x, Complex)
        else Complex(as_type(x, dtype), full((), 0, dtype))
        for x in given
    ]


def _product(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@_rule("add")
def add(site: Site, x: Operand, y: Operand, alpha: Number = 1) -> Complex:
    a, b, scale = _operands(x, y, alpha)
    b = _product(b, scale)  # even by 1, as in eager, where that makes NaNs of infinities
    return Complex(a.real + b.real, a.imag + b.imag)


@_rule("sub")
def sub(site: Site, x: Operand, y: Operand, alpha: Number = 1) -> Complex:
    return add(site, x, y, -alpha)


@_rule("rsub")
def rsub(site: Site, x: Operand, y: Operand, alpha: Number = 1) -> Complex:
    return add(site, y, x, -alpha)


@_rule("mul")
def mul(site: Site, x: Operand, y: Operand) -> Complex:
    return _product(*_operands(x, y))


@_rule("div", "true_divide")
def div(site: Site, x: Operand, y: Operand, rounding_mode: str | None = None) -> Complex:
    """Smith's algorithm, which does not overflow before the result does."""
    require(rounding_mode is None, "rounds a complex quotient")
    (a, b), (c, d) = ((z.real, z.imag) for z in _operands(x, y))
    is_flat = abs(c) >= abs(d)
    large, small = where(is_flat, c, d), where(is_flat, d, c)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = where(is_flat, a + b * ratio, a * ratio + b) * scale
    imag = where(is_flat, b - a * ratio, b * ratio - a) * scale
    by_zero = c.eq(0) & d.eq(0)
    return Complex(where(by_zero, a / abs(c), real), where(by_zero, b / abs(d), imag))


@_rule("reciprocal")
def reciprocal(site: Site, z: Complex) -> Complex:
    return div(site, 1, z)


@_rule("square")
def square(site: Site, z: Complex) -> Complex:
    return _product(z, z)


@_rule("pow.Tensor_Scalar")
def power(site: Site, z: Complex, exponent: Number) -> Complex:
    require(exponent in (2, 3), "raises a complex number to a power other than 2 or 3")
    return _product(z, z) if exponent == 2 else _product(_product(z, z), z)


@_rule("conj", "_conj", "conj_physical", "_conj_physical")
def conj(site: Site, z: Complex) -> Complex:
    return Complex(z.real, -z.imag)


@_rule("abs")
def absolute(site: Site, z: Complex) -> Value:
    return arithmetic.hypot(z.real, z.imag)


@_rule("angle")
def angle(site: Site, z: Complex) -> Value:
    return apply("atan2", z.imag, z.real)


@_rule("polar")
def polar(site: Site, size: Value, turn: Value) -> Complex:
    return Complex(size * apply("cos", turn), size * apply("sin", turn))


@_rule("exp")
def exp(site: Site, z: Complex) -> Complex:
    """With the size in two factors, since it may overflow where the parts do not."""
    is_large = z.real > 64
    half = apply("exp", where(is_large, z.real * 0.5, z.real))
    turned = polar(site, half, z.imag).each(lambda part: where(is_large, part * half, part))
    vanishes = z.real.eq(-math.inf) & ~(abs(z.imag) < math.inf)
    return Complex(
        where(vanishes, 0, turned.real),
        where(z.imag.eq(0) | vanishes, where(vanishes, 0, z.imag), turned.imag),
    )


@_rule("eq")
def equal(site: Site, x: Operand, y: Operand) -> Value:
    a, b = _operands(x, y)
    return a.real.eq(b.real) & a.imag.eq(b.imag)


_rule("ne")(lambda site, x, y: ~equal(site, x, y))
_rule("complex")(lambda site, real, imag: Complex(real, imag))
_rule("real")(lambda site, z: z.real)
_rule("imag")(lambda site, z: z.imag)
_rule("view_as_real")(lambda site, z: z.as_pairs())
_rule("view_as_complex")(lambda site, x: Complex.of_pairs(x))


def _real_type(type_: types.Type) -> types.Type:
    if isinstance(type_, tuple):
        return tuple(map(_real_type, type_))
    assert isinstance(type_, Tensor)
    require(type_.dtype in PARTS, "drops an imaginary part")
    return Tensor(type_.shape, PARTS[type_.dtype], type_.layout, type_.device)


def _by_parts(site: Site, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    rule, name = find_rule(op), str(op).split(".")[1]
    require(
        rule is not None and name in _BY_PARTS and str(op) != "aten.view.dtype",
        "there is no rule for it on complex numbers",
    )
    assert rule is not None
    inner = dataclasses.replace(site, result=_real_type(site.result))

    def part(x: Any, name: str, is_data: bool) -> Any:
        if isinstance(x, tuple):
            return tuple(part(item, name, is_data) for item in x)
        if isinstance(x, Complex):
            return getattr(x, name)
        if is_data and name == "imag" and isinstance(x, Value | int | float):
            return full(x.shape, 0, inner.dtype) if isinstance(x, Value) else 0
        return PARTS.get(x, x) if isinstance(x, DType) else x

    data = {"where": (1, 2), "copy": (0, 1), "copy_": (0, 1), "constant_pad_nd": (0, 2)}.get(
        name, (0,)
    )
    real, imag = (
        rule(
            inner,
            *(part(x, which, at in data and "zeros" not in name) for at, x in enumerate(args)),
            **kwargs,
        )
        for which in ("real", "imag")
    )
    return tuple(map(Complex, real, imag)) if isinstance(real, tuple) else Complex(real, imag)


def lower(site: Site, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An op that has a complex operand or result."""
    rule = RULES.get(str(op)) or RULES.get(str(op.overloadpacket))
    if rule is None:
        return _by_parts(site, op, args, kwargs)
    result = rule(site, *args, **kwargs)
    return (
        result.each(lambda part: part.to(PARTS[site.dtype]).expand(site.shape))
        if isinstance(result, Complex)
        else result
    )
