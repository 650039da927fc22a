"""Rules for arithmetic, comparisons, bit operations and elementary functions."""

import functools
import math
import operator
from collections.abc import Callable

from fxmlir.dialects import fx
from fxmlir.dialects.core import dtypes
from fxmlir.dialects.core.dtypes import BOOL, F32, F64, DType
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import Shape
from fxmlir.dialects.fx.values import Number, Operand, Value, apply, checked, full, rounded, where
from fxmlir.passes.decompose.rules import (
    Site,
    as_fill_value,
    as_type,
    computable,
    pointwise,
    rule,
    shape_of,
)


def _both(name: str) -> tuple[str, str]:
    return name, f"prims.{name}"


def _unrounded(x: Operand, dtype: DType, shape: Shape) -> Value:
    """An operand that eager hands to its kernel at full precision."""
    return as_type(x, F32, shape) if dtype.is_narrow_float else computable(x, dtype, shape)


def _operand(
    site: Site, x: Operand, dtype: DType, shape: Shape, *, cpu_keeps_scalar: bool = False
) -> Value:
    """Widened. Whether a scalar is first rounded to 16 bits depends on the device."""
    is_plain = isinstance(x, Value) and (x.type.numel != 1 or x.dtype is dtype)
    if is_plain or not dtype.is_narrow_float:
        return computable(x, dtype, shape)
    return site.per_device(
        lambda: (_unrounded if cpu_keeps_scalar else computable)(x, dtype, shape),
        lambda: (_unrounded if site.is_host_scalar(x) else computable)(x, dtype, shape),
    )


@rule(*_both("add"))
def add(site: Site, a: Operand, b: Operand, alpha: Number = 1) -> Value:
    dtype, shape = site.promote(a, b), shape_of(a, b)
    x, y = _operand(site, a, dtype, shape), _operand(site, b, dtype, shape)
    if alpha == 1:
        return (x + y).round_to(dtype)
    if alpha == -1 and dtype is not BOOL:
        return (x - y).round_to(dtype)
    scale = _operand(site, alpha, dtype, ())
    return (apply("fma", y, scale, x) if dtype.is_float else x + y * scale).round_to(dtype)


@rule(*_both("sub"))
def sub(site: Site, a: Operand, b: Operand, alpha: Number = 1) -> Value:
    return add(site, a, b, -alpha)


@rule("rsub")
def rsub(site: Site, a: Operand, b: Operand, alpha: Number = 1) -> Value:
    return add(site, b, a, -alpha)


@rule(*_both("mul"))
def mul(site: Site, a: Operand, b: Operand) -> Value:
    dtype, shape = site.promote(a, b), shape_of(a, b)
    x, y = _operand(site, a, dtype, shape), _operand(site, b, dtype, shape, cpu_keeps_scalar=True)
    return (x * y).round_to(dtype)


def _quotient(site: Site, x: Value, y: Value, divisor: Operand) -> Value:
    """On a GPU, eager divides by a host scalar by multiplying with its reciprocal."""
    if not site.is_host_scalar(divisor):
        return x / y

    def reciprocal() -> Operand:
        if isinstance(divisor, int | float):
            return 1 / divisor if divisor else math.copysign(math.inf, divisor)
        return (1 / as_type(divisor, F64)).to(x.dtype)

    return site.per_device(lambda: x / y, lambda: x * reciprocal())


def _nonzero(site: Site, y: Value, divisor: Operand) -> Value:
    """An integer divisor. On the CPU, eager raises if it is 0."""
    if isinstance(divisor, int) and divisor % 256:  # not 0 in any integer type
        return y
    return site.per_device(lambda: checked(y, y.ne(0), "zero_division"), lambda: y)


def _signs_differ(remainder: Value, y: Value) -> Value:
    return remainder.ne(0) & ((remainder < 0) ^ (y < 0))


def _rounding_to(dtype: DType) -> Callable[[Value], Value]:
    """What storing a step's result in a variable of this type does to it."""
    return lambda x: x.round_to(dtype).widen()


def _whole_quotient(
    x: Value, y: Value, mode: str, steps: DType, floors: DType, *, by_reciprocal: bool = False
) -> Value:
    """Of floats. Each step is rounded to the type `steps`, and the floor to `floors`."""
    step = _rounding_to(steps)

    def divided(numerator: Value) -> Value:
        return step(numerator * (1 / y) if by_reciprocal else numerator / y)

    if mode == "trunc":
        return apply("trunc", divided(x))
    # Python's algorithm, which stays consistent with `remainder`.
    remainder = apply("rem", x, y)
    exact = divided(step(x - remainder))
    exact = where(_signs_differ(remainder, y), step(exact - 1), exact)
    floor = _rounding_to(floors)(apply("floor", exact))
    floor = where(exact - floor > 0.5, floor + 1, floor)
    floor = where(exact.eq(0), apply("copysign", 0.0, x / y), floor)
    return where(y.eq(0), x / y, floor)


@rule("div", "true_divide")
def div(site: Site, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    dtype, shape = site.promote(a, b, to_float=rounding_mode is None), shape_of(a, b)
    x, y = computable(a, dtype, shape), _operand(site, b, dtype, shape, cpu_keeps_scalar=True)
    if rounding_mode is None:
        return _quotient(site, x, y, b).round_to(dtype)
    if not dtype.is_float:
        y = _nonzero(site, y, b)
        quotient = x / y
        if rounding_mode == "floor":
            quotient = where(_signs_differ(x - quotient * y, y), quotient - 1, quotient)
        return quotient.to(dtype)

    # Between tensors, eager rounds each step. Only the CPU takes any one element as a scalar.
    on_cpu = dtype if isinstance(b, Value) and b.type.numel != 1 else x.dtype
    by_reciprocal = site.is_host_scalar(b)
    on_gpu = x.dtype if by_reciprocal else dtype
    return site.per_device(
        lambda: _whole_quotient(x, y, rounding_mode, on_cpu, x.dtype),
        lambda: _whole_quotient(x, y, rounding_mode, on_gpu, dtype, by_reciprocal=by_reciprocal),
    ).round_to(dtype)


@rule("floor_divide")
def floor_divide(site: Site, a: Operand, b: Operand) -> Value:
    return div(site, a, b, "floor")


@rule("prims.div")
def div_without_promotion(site: Site, a: Operand, b: Operand) -> Value:
    return div(site, a, b, None if site.dtype.is_float else "trunc")


def _remainder(site: Site, a: Operand, b: Operand, *, like_divisor: bool) -> Value:
    dtype, shape = site.promote(a, b), shape_of(a, b)
    x, y = computable(a, dtype, shape), computable(b, dtype, shape)
    y = y if dtype.is_float else _nonzero(site, y, b)
    rest = apply("rem", x, y)
    return (where(_signs_differ(rest, y), rest + y, rest) if like_divisor else rest).round_to(dtype)


rule(*_both("fmod"))(functools.partial(_remainder, like_divisor=False))
rule(*_both("remainder"))(functools.partial(_remainder, like_divisor=True))


def _integer_power(x: Value, exponent: Value | int, bits: int) -> Value:
    """Square and multiply, wrapping."""
    result, square = full(shape_of(x, exponent), 1, x.dtype), x
    if isinstance(exponent, int):
        for bit in range(exponent.bit_length()):
            result, square = (result * square if exponent >> bit & 1 else result), square * square
        return result
    for bit in range(bits):
        result, square = (
            where((exponent & (1 << bit)).ne(0), result * square, result),
            square * square,
        )
    inverse = where(abs(x).eq(1), where((exponent & 1).ne(0), x, 1), 0)
    return where(exponent < 0, inverse, result)


@rule(*_both("pow"))
def power(site: Site, a: Operand, b: Operand) -> Value:
    dtype, shape = site.promote(a, b), shape_of(a, b)
    on_host = isinstance(b, Value) and site.is_host_scalar(b)
    require(not on_host, "eager chooses its algorithm by the value of an exponent on the CPU")
    x = computable(a, dtype, shape)
    if not dtype.is_float:
        exponent = b if isinstance(b, int) and b >= 0 else computable(b, dtype, shape)
        return _integer_power(x, exponent, min(dtype.bits, x.dtype.bits - 1)).to(dtype)

    def square() -> Value:
        # Eager rounds each product to the tensor's type, except for float16 on the CPU.
        def in_type() -> Value:
            return (x * x).round_to(dtype).widen()

        return site.per_device(lambda: x * x, in_type) if dtype is dtypes.F16 else in_type()

    shortcuts: dict[Operand, Callable[[], Value]] = {
        0: lambda: full(shape, 1, x.dtype),
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: square() * x,
        -1: lambda: 1 / x,
        -2: lambda: 1 / square(),
        0.5: lambda: apply("sqrt", x),
        -0.5: lambda: apply("rsqrt", x),
    }
    if b in shortcuts:
        return shortcuts[b]().round_to(dtype)
    return apply("pow", x, computable(b, dtype, shape)).round_to(dtype)


def _unary(primitive: str, x: Value, /) -> Value:
    return apply(primitive, x)


def _to_integer(primitive: str, x: Value, /) -> Value:
    return apply(primitive, x) if x.dtype.is_float else x


for _row in fx.POINTWISE.values():
    if _row.arity == 1 and _row.cost > 1:  # square roots and transcendentals
        pointwise(*_both(_row.name), to_float=True)(functools.partial(_unary, _row.name))
for _name in ("floor", "ceil", "trunc"):
    pointwise(*_both(_name))(functools.partial(_to_integer, _name))


@rule(*_both("round"))
def round_half_even(site: Site, a: Value, decimals: int = 0) -> Value:
    x = a.widen()
    if not decimals:
        return _to_integer("roundeven", x).round_to(a.dtype)

    def in_steps_of(dtype: DType) -> Value:
        scale, step = rounded(10.0 ** abs(decimals), dtype), _rounding_to(dtype)
        if decimals < 0:
            return apply("roundeven", step(x / scale)) * scale
        return apply("roundeven", step(x * scale)) / scale

    whole = site.per_device(lambda: in_steps_of(x.dtype), lambda: in_steps_of(a.dtype))
    return whole.round_to(a.dtype)


@pointwise("frac")
def frac(x: Value, /) -> Value:
    return x - apply("trunc", x)


@pointwise(*_both("atan2"), to_float=True)
def atan2(y: Value, x: Value, /) -> Value:
    return apply("atan2", y, x)


@pointwise("copysign", to_float=True)
def copysign(x: Value, sign: Value, /) -> Value:
    return apply("copysign", x, sign)


@pointwise(*_both("hypot"), to_float=True)
def hypot(a: Value, b: Value, /) -> Value:
    a, b = abs(a), abs(b)
    big, small = apply("max", a, b), apply("min", a, b)
    ratio = small / big
    finite = where(big.eq(0), 0, big * apply("sqrt", apply("fma", ratio, ratio, 1)))
    return where(a.eq(math.inf) | b.eq(math.inf), math.inf, finite)


@rule(*_both("nextafter"))
def nextafter(site: Site, a: Value, b: Value) -> Value:
    dtype = site.promote(a, b)
    x, y, integer = computable(a, dtype), computable(b, dtype), dtypes.INT_OF_BITS[dtype.bits]
    bits, target = (v.to(dtype).bitcast(integer).widen() for v in (a, b))
    stepped = where((x < y) ^ (x < 0), bits + 1, bits - 1)
    stepped = where(x.eq(0), target & -(1 << dtype.bits - 1) | 1, stepped)
    result = where(x.eq(y), target, stepped).to(integer).bitcast(dtype)
    return where(x.ne(x) | y.ne(y), math.nan, result)


@pointwise(*_both("reciprocal"), to_float=True)
def reciprocal(x: Value, /) -> Value:
    return 1 / x


@pointwise(*_both("neg"))
def neg(x: Value, /) -> Value:
    return -x


@pointwise(*_both("abs"))
def absolute(x: Value, /) -> Value:
    return abs(x)


@pointwise(*_both("sign"), "sgn")
def sign(x: Value, /) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@pointwise(*_both("signbit"))
def signbit(x: Value, /) -> Value:
    return x.bitcast(dtypes.INT_OF_BITS[x.dtype.bits]) < 0


@pointwise("isnan")
def isnan(x: Value, /) -> Value:
    return x.ne(x)


@pointwise("isinf")
def isinf(x: Value, /) -> Value:
    return abs(x).eq(math.inf) if x.dtype.is_float else full(x.shape, False, BOOL)


@pointwise(*_both("isfinite"))
def isfinite(x: Value, /) -> Value:
    return abs(x) < math.inf if x.dtype.is_float else full(x.shape, True, BOOL)


@pointwise(*_both("maximum"), "max.other", "clamp_min")
def maximum(a: Value, b: Value, /) -> Value:
    return apply("max", a, b)


@pointwise(*_both("minimum"), "min.other", "clamp_max")
def minimum(a: Value, b: Value, /) -> Value:
    return apply("min", a, b)


@pointwise(*_both("fmax"))
def fmax(a: Value, b: Value, /) -> Value:
    return where((a < b) | a.ne(a), b, a)


@pointwise(*_both("fmin"))
def fmin(a: Value, b: Value, /) -> Value:
    return where((b < a) | a.ne(a), b, a)


@rule("clamp", "hardtanh")
def clamp(site: Site, x: Value, low: Operand | None, high: Operand | None) -> Value:
    bounds = [(name, bound) for name, bound in (("max", low), ("min", high)) if bound is not None]
    dtype = site.dtype if not site.dtype.is_float else site.promote(x, *(b for _, b in bounds))
    result = computable(x, dtype)
    for name, bound in bounds:
        result = apply(name, result, computable(bound, dtype, x.shape))
    return result.round_to(dtype)


@rule("relu")
def relu(site: Site, x: Value) -> Value:
    return where(x.widen() < 0, 0, x.widen()).round_to(x.dtype)


def _compare(relation: Callable[[Value, Value], Value], a: Value, b: Value, /) -> Value:
    return relation(a, b)


_RELATIONS = {"eq": Value.eq, "ne": Value.ne, "lt": operator.lt, "le": operator.le}
for _name, _relation in {**_RELATIONS, "gt": operator.gt, "ge": operator.ge}.items():
    pointwise(*_both(_name))(functools.partial(_compare, _relation))


def _bitwise(primitive: str, site: Site, a: Operand, b: Operand) -> Value:
    dtype, shape = site.promote(a, b), shape_of(a, b)
    convert = as_type if dtype is BOOL else computable
    return apply(primitive, convert(a, dtype, shape), convert(b, dtype, shape)).to(dtype)


def _logical(primitive: str, site: Site, a: Value, b: Value) -> Value:
    return apply(primitive, a.to(BOOL), b.to(BOOL))


for _name in ("and", "or", "xor"):
    rule(*_both(f"bitwise_{_name}"), f"__{_name}__")(functools.partial(_bitwise, _name))
    rule(f"logical_{_name}")(functools.partial(_logical, _name))


@rule(*_both("bitwise_not"))
def bitwise_not(site: Site, x: Value) -> Value:
    return ~x if x.dtype is BOOL else (~x.widen()).to(x.dtype)


@rule("logical_not")
def logical_not(site: Site, x: Value) -> Value:
    return ~x.to(BOOL)


def _shift(primitive: str, site: Site, a: Operand, b: Operand) -> Value:
    """An amount that is negative, or the width or more, shifts everything out."""
    dtype, shape = site.promote(a, b), shape_of(a, b)
    require(not dtype.is_float, "shifts a float")
    x, amount = computable(a, dtype, shape), computable(b, dtype, shape)
    emptied = apply("shr", x, x.dtype.bits - 1) if primitive == "shr" else 0
    in_range = (amount >= 0) & (amount < dtype.bits)
    return where(in_range, apply(primitive, x, amount), emptied).to(dtype)


rule("bitwise_left_shift", "__lshift__", "prims.shift_left")(functools.partial(_shift, "shl"))
rule("bitwise_right_shift", "__rshift__", "prims.shift_right_arithmetic")(
    functools.partial(_shift, "shr")
)


@rule(*(f"where.{o}" for o in ("self", "ScalarSelf", "ScalarOther", "Scalar")), "prims.where")
def select(site: Site, condition: Value, a: Operand, b: Operand) -> Value:
    shape = shape_of(condition, a, b)
    return where(condition.to(BOOL), as_type(a, site.dtype, shape), as_type(b, site.dtype, shape))


@rule("masked_fill")
def masked_fill(site: Site, x: Value, mask: Value, value: Operand) -> Value:
    return select(site, mask, as_fill_value(value, x.dtype), x)


@rule("addcmul")
def addcmul(site: Site, x: Value, a: Value, b: Value, value: Number = 1) -> Value:
    dtype = site.promote(x, a, b)
    x, a, b = computable(x, dtype), computable(a, dtype), _operand(site, b, dtype, ())
    scale = _unrounded(value, dtype, a.shape)
    if not dtype.is_float:
        return (x + scale * a * b).to(dtype)
    fused = functools.partial(apply, "fma")
    return site.per_device(
        lambda: x + scale * a * b if dtype.is_narrow_float else fused(scale * a, b, x),
        lambda: fused(a, b, x) if value == 1 else fused(scale, a * b, x),
    ).round_to(dtype)


@pointwise("prims.fma")
def fma(a: Value, b: Value, c: Value, /) -> Value:
    return apply("fma", a, b, c) if a.dtype.is_float else a * b + c


@rule("addcdiv")
def addcdiv(site: Site, x: Value, a: Value, b: Value, value: Number = 1) -> Value:
    dtype = site.promote(x, a, b)
    x, a, b = (computable(v, dtype) for v in (x, a, b))
    scale = _unrounded(value, dtype, a.shape)
    result = site.per_device(lambda: x + scale * a / b, lambda: apply("fma", scale, a / b, x))
    return result.round_to(dtype)


@rule("lerp")
def lerp(site: Site, start: Value, end: Value, weight: Operand) -> Value:
    """Measured from the nearer end, so that both ends are met exactly."""
    dtype = site.promote(start, end)
    a, b = computable(start, dtype), computable(end, dtype)
    is_tensor = isinstance(weight, Value)
    w = _operand(site, weight, dtype, ()) if is_tensor else _unrounded(weight, dtype, ())
    near = abs(w) < 0.5
    return apply("fma", where(near, w, w - 1), b - a, where(near, a, b)).round_to(dtype)
