"""The float32 functions that models spend their time in, as inline polynomials.

The coefficients are minimax fits of relative error, found by Lawson's iteration. The bounds in
docs/numerics.md are measured, and tested.
"""

import math
from collections.abc import Callable, Sequence

from fxmlir.backends.llvm import control, host
from fxmlir.backends.llvm.lanes import Lanes, apply, by_register, constant, fma, where
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.dtypes import F32, I16, I32

_LN2_HIGH = 0.693359375  # few bits, so that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits

# (e^r - 1 - r) / r^2 on |r| <= ln(2)/2
_EXP = (0.49999997, 0.16666543, 0.0416672, 0.008366538, 0.0013882518)
# (2*atanh(s) - 2*s) / s^3, in s^2, on |s| <= 0.1716
_LOG = (0.66666776, 0.39977527, 0.29872152)
# erf(x) / x, in x^2, on |x| <= 3.92. Past that, erf rounds to 1.
_ERF_ABOVE = (1.1283791, 0.19040646, 0.05274872, 0.0037656163, 0.0002848827, 2.0500868e-06)
_ERF_BELOW = (1.0, 0.5020761, 0.11410911, 0.014969215, 0.0011625353, 3.8091708e-05)


def _horner(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    *rest, second, top = coefficients
    total = fma(x, top, second)
    for coefficient in reversed(rest):
        total = fma(total, x, coefficient)
    return total


def _at_most(x: Lanes, limit: float) -> Lanes:
    return where(x > limit, limit, x)  # one instruction, and a NaN passes


def _reduce_exp(x: Lanes) -> tuple[Lanes, Lanes]:
    """`r` and `n + _ROUNDER`, where `x = n*ln(2) + r`."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return r, shifted


def _power_of_two(n: Lanes) -> Lanes:
    return ((n + 127) << 23).as_float()


def _scale_with_avx512(x: ir.Value, n: ir.Value) -> ir.Value:
    rest = constant(-1, I16).ir, constant(4, I32).ir  # every lane, in the current rounding mode
    return control.intrinsic("llvm.x86.avx512.mask.scalef.ps.512", x.type, x, n, x, *rest)


def exp(x: Lanes) -> Lanes:
    # Where the result is 0, nothing is left to underflow: that costs a hundred cycles, and masked
    # softmax rows are full of such places.
    vanishes = x < -104.0
    r, shifted = _reduce_exp(_at_most(x, 89.0))
    fraction = where(vanishes, 0.0, _horner(r, (1.0, 1.0, *_EXP)))
    if host.register_bits() == 512:
        return by_register(16, _scale_with_avx512, fraction, shifted - _ROUNDER)
    n = where(vanishes, 0, shifted.bits())
    half = n >> 1  # 2^n comes in two factors, since it may not fit in one
    return fraction * _power_of_two(half) * _power_of_two(n - half)


def tanh(x: Lanes) -> Lanes:
    """`t / (t + 2)` with `t = e^(2|x|) - 1`, which keeps its digits near 0."""
    r, shifted = _reduce_exp(_at_most(apply("abs", x), 10.0) * 2.0)
    scale = _power_of_two(shifted.bits())
    t = fma(fma(_horner(r, _EXP), r * r, r), scale, scale - 1.0)
    return apply("copysign", t / (t + 2.0), x)


def erf(x: Lanes) -> Lanes:
    size = apply("abs", x)
    square = size * size
    ratio = size * _horner(square, _ERF_ABOVE) / _horner(square, _ERF_BELOW)
    return apply("copysign", where(size > 3.92, 1.0, _at_most(ratio, 1.0)), x)


def log(x: Lanes) -> Lanes:
    """With `x = m * 2^n` and m near 1, `log(m)` is `2*atanh((m-1) / (m+1))`."""
    tiny = x < 2.0**-126
    bits = where(tiny, x * 2.0**23, x).bits()
    n = apply("shr", bits - 0x3F3504F3, 23)  # the bits of sqrt(1/2)
    f = (bits - (n << 23)).as_float() - 1.0
    s = f / (f + 2.0)
    near_one = fma(s, fma(_horner(s * s, _LOG), s * s, apply("neg", f)), f)
    exponent = where(tiny, n - 23, n).convert("sitofp", F32)
    result = fma(exponent, _LN2_HIGH, fma(exponent, _LN2_LOW, near_one))
    edge = where(apply("eq", x, 0.0), -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), result, edge)


INLINE: dict[str, Callable[[Lanes], Lanes]] = {
    f"math.{function.__name__}": function for function in (exp, tanh, erf, log)
}
