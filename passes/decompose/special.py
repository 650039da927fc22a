"""Rules for special functions, as series, mostly in float64.

The series are summed far enough for float32 results, so float64 operands stay native.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from fxmlir.dialects.core.dtypes import F32, F64, I32, I64, DType
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx.values import Value, apply, where
from fxmlir.passes.decompose.rules import Site, pointwise, rule

# The Bernoulli numbers B(2), B(4), ...
_BERNOULLI = [Fraction(*b) for b in ((1, 6), (-1, 30), (1, 42), (-1, 30), (5, 66), (-691, 2730))]
_SHIFT = 8  # from here up, the asymptotic series have converged
_SQRT_PI = math.sqrt(math.pi)


def _in_float64(*names: str) -> Callable[[Callable[[Value], Value]], Callable[[Value], Value]]:
    def register(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
        rule(*names)(lambda site, x: function(_widened(site, x)).to(site.dtype))
        return function

    return register


def _widened(site: Site, x: Value, dtype: DType = F64) -> Value:
    require(site.dtype is not F64, "has no kernel that is accurate to float64")
    return x.to(site.dtype).to(dtype)


def _series(x: Value, coefficients: Sequence[Any]) -> Value:
    *rest, second, top = map(float, coefficients)
    total = apply("fma", x, top, second)
    for coefficient in reversed(rest):
        total = apply("fma", total, x, coefficient)
    return total


def _angle_from_integer(x: Value) -> Value:
    """`pi * x`, less whole half turns, with no loss of digits."""
    return (x - apply("roundeven", x)) * math.pi


@_in_float64("lgamma", "prims.lgamma")
def lgamma(x: Value) -> Value:
    """Stirling's series, after the recurrence; by reflection below 1/2."""
    reflects = x < 0.5
    z = where(reflects, 1 - x, x)
    rising = math.prod((z + k for k in range(1, _SHIFT)), start=z)
    w = where(z < _SHIFT, z + _SHIFT, z)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    total = (
        (w - 0.5) * apply("log", w) - w + (math.log(math.tau) / 2 + _series(1 / (w * w), terms) / w)
    )
    angle = abs(_angle_from_integer(x))
    sine = angle * _series(-angle * angle, [1 / math.factorial(k) for k in range(1, 18, 2)])
    total -= apply("log", where(z < _SHIFT, rising, 1) * where(reflects, math.pi / sine, 1))
    total = where(x.eq(1) | x.eq(2), 0, where(reflects, -total, total))
    return where(abs(x).eq(math.inf), math.inf, total)


@_in_float64("digamma", "prims.digamma")
def digamma(x: Value) -> Value:
    z = where(x < 0, 1 - x, x)
    w, terms = z + _SHIFT, [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))]
    total = apply("log", w) - 0.5 / w - _series(1 / (w * w), terms)
    total -= sum((1 / (z + k) for k in range(1, _SHIFT)), start=1 / z)
    angle = _angle_from_integer(x)
    return where(x < 0, where(angle.eq(0), math.nan, total - math.pi / apply("tan", angle)), total)


def _power(x: Value, n: int) -> Value:
    return math.prod([x] * (n - 1), start=x)


def _hurwitz(s: int, z: Value) -> Value:
    """The sum of `(z + k)^-s` over k, by Euler and Maclaurin, for positive z."""
    u = 1 / (z + _SHIFT)
    terms = [
        b * math.perm(s + 2 * k - 2, 2 * k - 1) / math.factorial(2 * k)
        for k, b in enumerate(_BERNOULLI, 1)
    ]
    tail = _power(u, s - 1) * (0.5 * u + _series(u * u, [Fraction(1, s - 1), *terms]))
    return sum((_power(1 / (z + k), s) for k in range(_SHIFT)), start=tail)


@rule("polygamma")
def polygamma(site: Site, n: int, x: Value) -> Value:
    require(0 <= n <= 6, "has an order above 6")
    x = _widened(site, x)
    if n == 0:
        return digamma(x).to(site.dtype)
    # The nth derivative of cot is a polynomial in cot.
    derivative = [0, 1]
    for _ in range(n):
        slopes = [k * c for k, c in enumerate(derivative)][1:]
        derivative = [-a - b for a, b in zip([*slopes, 0, 0], [0, 0, *slopes], strict=True)]
    total = _hurwitz(n + 1, where(x <= 0, 1 - x, x)) * math.factorial(n)
    total = where(x.eq(math.inf), math.nan, total) if n > 1 else total  # as eager has it
    angle, sign = _angle_from_integer(x), (-1) ** (n + 1)
    if n == 1:  # eager reflects with a float32 sine, whose error shows near the poles
        sine = apply("sin", x.to(F32) * math.pi).to(F64)
        mirrored = (math.pi / sine) * (math.pi / sine) - _hurwitz(2, 1 - x)
        return where(x < 0.5, mirrored, total).to(site.dtype)
    mirrored = -total - _series(1 / apply("tan", angle), derivative) * math.pi ** (n + 1)
    mirrored = where(x.eq(apply("floor", x)), sign * math.inf, mirrored)
    return where(x <= 0, mirrored, total * sign).to(site.dtype)


# Minimax fits of `erfinv(x) / x`, in `w = -log(1 - x*x)` as Giles proposed.
# In `w - 2.5` up to w = 5, and in `sqrt(w) - 3` from there to the last float32 below 1:
_ERFINV_MIDDLE = (
    *(1.5014094, 0.24664028, -0.004177666, -0.0012527552, 0.00021857496),
    *(-4.9439304e-06, -3.5230473e-06, 4.6007338e-07, 2.813861e-08, -8.246962e-09),
)
_ERFINV_TAIL = (
    *(2.8329768, 1.0016752, 0.009445346, -0.007641144, 0.0056847213),
    *(-0.003581573, 0.0014928052, -8.259284e-05, -0.00031646623, 0.00013066625),
)
# Times `sqrt(2) * u`, in `u - 1/4` where `u = 1 / sqrt(w + 6)`, up to w = 104:
_NDTRI = (
    *(1.0591561323, -2.949008225, -7.6834853508, -8.2225122837, 67.103622978, 1338.5770433),
    *(9921.3698244, -5808.8616258, -723598.03382, -3562187.7186, 27633604.231, 267530028.18),
    *(-650766607.4, -11147509702.0, 8661760587.7, 291519986830.0, -45140941743.0),
    *(-4466656223500.0, 3833304209.4, 30598447538000.0, -2675953677400.0),
)


@rule("erfinv", "prims.erf_inv")
def erfinv(site: Site, x: Value) -> Value:
    x = _widened(site, x, F32)
    w = -apply("log", apply("fma", -x, x, 1))
    ratio = where(
        w < 5, _series(w - 2.5, _ERFINV_MIDDLE), _series(apply("sqrt", w) - 3, _ERFINV_TAIL)
    )
    return (x * where(w.eq(math.inf), w, ratio)).round_to(site.dtype)


@_in_float64("special_ndtri", "prims.ndtri")
def ndtri(p: Value) -> Value:
    root = apply("sqrt", 6 - apply("log", 4 * p * (1 - p)))
    return (2 * p - 1) * root * where(root.eq(math.inf), 1, _series(1 / root - 0.25, _NDTRI))


@_in_float64("special_erfcx", "prims.erfcx")
def erfcx(x: Value) -> Value:
    far = _series(0.5 / (x * x), [1, -1, 3, -15, 105]) / (x * _SQRT_PI)
    return where(x > 20, far, apply("exp", x * x) * apply("erfc", x))


def _scaled_bessel(order: int, x: Value) -> Value:
    """`I(x) * exp(-|x|)`, by its power series below 10 and its asymptotic one above."""
    size, f = abs(x), math.factorial
    near = _series(x * x * 0.25, [1 / (f(k) * f(k + order)) for k in range(22)]) * apply(
        "exp", -size
    )
    factors = [Fraction((2 * k - 1) ** 2 - 4 * order**2, 8 * k) for k in range(1, 14)]
    far = _series(1 / size, [math.prod(factors[:k]) for k in range(14)]) / apply(
        "sqrt", size * math.tau
    )
    if order:
        return where(size < 10, near * x * 0.5, apply("copysign", far, x))
    return where(size < 10, near, far)


for _order in (0, 1):

    @_in_float64(f"special_i{_order}e", f"prims.bessel_i{_order}e")
    def _scaled(x: Value, order: int = _order) -> Value:
        return _scaled_bessel(order, x)

    @_in_float64(
        ("i0", "special_i1")[_order],
        f"prims.bessel_i{_order}",
        f"special_modified_bessel_i{_order}",
    )
    def _unscaled(x: Value, order: int = _order) -> Value:
        return _scaled_bessel(order, x) * apply("exp", abs(x))


@_in_float64("special_spherical_bessel_j0", "prims.spherical_bessel_j0")
def spherical_bessel_j0(x: Value) -> Value:
    return where(x.eq(0), 1, where(abs(x).eq(math.inf), 0, apply("sin", x) / x))


@pointwise("angle", to_float=True)
def angle(x: Value, /) -> Value:
    return where(x.ne(x), x, (x < 0).to(x.dtype) * math.pi)


@rule("frexp.Tensor", "prims.frexp")
def frexp(site: Site, x: Value) -> tuple[Value, Value]:
    wide = _widened(site, x)  # in float64, no operand is subnormal
    bits, ordinary = wide.bitcast(I64), wide.ne(0) & (abs(wide) < math.inf)
    mantissa = (bits & ~(0x7FF << 52) | 1022 << 52).bitcast(F64)
    exponent = (apply("shr", bits, 52) & 0x7FF) - 1022
    return where(ordinary, mantissa, wide).to(site.dtype), where(ordinary, exponent, 0).to(I32)
