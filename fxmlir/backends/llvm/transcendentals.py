"""The common float32 functions, as inline polynomials.

The coefficients are minimax fits of relative error, found by Lawson's iteration. The bounds in
docs/numerics.md are measured, and tested.
"""

import math
from collections.abc import Callable, Sequence

from fxmlir.backends.llvm import exponentials, processor
from fxmlir.backends.llvm.exponentials import LN2_HIGH, LN2_LOW, exp
from fxmlir.backends.llvm.lanes import Lanes, apply, at_most, constant, fma, where
from fxmlir.backends.llvm.polynomials import ROUNDER, horner, piecewise
from fxmlir.dialects.core.dtypes import F32, F64, I64

_SQRT_HALF = 0x3F3504F3  # its bits

# (2*atanh(s) - 2*s) / s^3, in s^2, on |s| <= 0.1716
_LOG = (0.66666776, 0.39977527, 0.29872152)
# erf(x) / x, in x^2, on |x| <= 3.92. Past that, erf rounds to 1.
_ERF_ABOVE = (1.1283791, 0.19040646, 0.05274872, 0.0037656163, 0.0002848827, 2.0500868e-06)
_ERF_BELOW = (1.0, 0.5020761, 0.11410911, 0.014969215, 0.0011625353, 3.8091708e-05)
# (1 + 2x) * e^(x^2) * erfc(x) - 1, in (x - 2) / (x + 2), on 0 <= x <= 10.06
_ERFC = (
    *(0.2769784, -0.092763975, -0.1660314, 0.16405532, -0.054204483),
    *(-0.008059753, 0.008632389, 0.0013136137, -0.001230793, -0.00040108274),
)
# (f(x) - x) / x^3, in x^2, on |x| up to 1.58, 0.79, 1 and 1/2
_SIN = (-0.1666666, 0.0083330665, -0.0001980944, 2.6051405e-06)
_TAN = (0.33333352, 0.13332577, 0.05406992, 0.021229362, 0.0109756505, -9.125349e-05, 0.0044671022)
_ATAN = (
    *(-0.333333, 0.19998533, -0.14264077, 0.10951342, -0.08401036),
    *(0.057917103, -0.031138264, 0.010893727, -0.0017890293),
)
_ASIN = (0.16666752, 0.0749531, 0.04546902, 0.024185503, 0.042157013)

_PI = (3.1415927, -8.742278e-08, -3.430249e-15)  # the sum of three float32s
PERIODIC, MAX_ANGLE = ("math.sin", "math.cos", "math.tan"), 2.0**17  # past it, they lose digits


def _quarter_of_exp(x: Lanes, less: float) -> Lanes:
    """`(e^x - less) / 4`, which has room where `e^x` overflows, for x from -20."""
    r, shifted = exponentials.reduced(at_most(x, 89.5))
    scale = ((shifted.bits() + (127 - 2)) << 23).as_float()
    return fma(fma(horner(r, exponentials.SERIES), r * r, r), scale, scale - less / 4)


def _unless_tiny(x: Lanes, result: Lanes) -> Lanes:
    """For a function that rounds to its operand near 0."""
    return where(apply("abs", x) < 2.0**-25, x, result)


def expm1(x: Lanes) -> Lanes:
    return _unless_tiny(x, _quarter_of_exp(where(x < -20.0, -20.0, x), 1.0) * 4.0)


def sinh(x: Lanes) -> Lanes:
    """`(t + t/(t + 1)) / 2` with `t = e^|x| - 1`"""
    quarter = _quarter_of_exp(apply("abs", x), 1.0)
    size = fma(quarter, 2.0, quarter / (quarter + 0.25) * 0.5)
    return _unless_tiny(x, apply("copysign", size, x))


def cosh(x: Lanes) -> Lanes:
    quarter = _quarter_of_exp(apply("abs", x), 0.0)
    return fma(quarter, 2.0, apply("div", 0.125, at_most(quarter, 2.0**60)))


def erfc(x: Lanes) -> Lanes:
    """The roundings of `1 + 2x` and of `x^2` are each made good by a residual."""
    size = at_most(apply("abs", x), 10.06)
    excess, inverse = (
        horner((size - 2.0) / (size + 2.0), _ERFC),
        apply("div", 1.0, fma(size, 2.0, 1.0)),
    )
    guess = fma(excess, inverse, inverse)
    scaled = fma(fma(guess, size * -2.0, 1.0) + (excess - guess), inverse, guess)
    square = size * size
    corrected = fma(scaled, fma(size, apply("neg", size), square), scaled)
    tail = corrected * exp(apply("neg", square))
    return where(x < 0.0, apply("sub", 2.0, tail), tail)


def tanh(x: Lanes) -> Lanes:
    """`t / (t + 1)` with `t = (e^(2|x|) - 1) / 2`, which keeps its digits near 0.

    Here `|x| = n*ln(2)/2 + r`. One float32 will do for ln(2): where n is large, t matters little.
    """
    size = at_most(apply("abs", x), 10.0)
    rounder = ROUNDER + 127
    shifted = fma(size, 2 / math.log(2), rounder)
    r = fma(shifted - rounder, -math.log(2) / 2, size)
    scale = (shifted.bits() << 23).as_float()
    series = [coefficient * 2 ** (k + 1) for k, coefficient in enumerate(exponentials.SERIES)]
    t = fma(fma(horner(r, series), r * r, r), scale, fma(scale, 0.5, -0.5))
    return apply("copysign", t / (t + 1.0), x)


def erf(x: Lanes) -> Lanes:
    size = apply("abs", x)
    if processor.has_avx512():
        return apply("copysign", piecewise(at_most(size, 4.0), math.erf, 17 / 64, degree=5), x)
    square = size * size
    ratio = size * horner(square, _ERF_ABOVE) / horner(square, _ERF_BELOW)
    return apply("copysign", where(size > 3.92, 1.0, at_most(ratio, 1.0)), x)


def _logarithm(x: Lanes, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
    """With `x = m * 2^n` and m near 1, combines n and `log(m)`, which is `2*atanh((m-1)/(m+1))`."""
    tiny = x < 2.0**-126
    bits = where(tiny, x * 2.0**23, x).bits()
    n = apply("shr", bits - _SQRT_HALF, 23)
    f = (bits - (n << 23)).as_float() - 1.0
    s = f / (f + 2.0)
    near_one = fma(s, fma(horner(s * s, _LOG), s * s, apply("neg", f)), f)
    result = combine(where(tiny, n - 23, n).convert("sitofp", F32), near_one)
    edge = where(apply("eq", x, 0.0), -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), result, edge)


def log(x: Lanes) -> Lanes:
    return _logarithm(x, lambda n, rest: fma(n, LN2_HIGH, fma(n, LN2_LOW, rest)))


def log2(x: Lanes) -> Lanes:
    return _logarithm(x, lambda n, rest: fma(rest, 1 / math.log(2), n))


def log10(x: Lanes) -> Lanes:
    high = 1233 / 4096  # as with `LN2_HIGH`
    low = math.log10(2) - high
    return _logarithm(x, lambda n, rest: fma(n, high, fma(rest, 1 / math.log(10), n * low)))


def log1p(x: Lanes) -> Lanes:
    """That of the rounded sum, and a first-order term for what the sum lost."""
    total = x + 1.0
    lost = where((total > 0.0) & (x < 2.0**30), (x - (total - 1.0)) / total, 0.0)
    return _unless_tiny(
        x, _logarithm(total, lambda n, rest: fma(n, LN2_HIGH, fma(n, LN2_LOW, lost) + rest))
    )


def is_plain_power(x: Lanes, y: Lanes) -> Lanes:
    return (x >= 2.0**-126) & (x < math.inf) & (apply("abs", y) < math.inf)


def power(x: Lanes, y: Lanes) -> Lanes:
    """`2^(y * log2(x))` by Taylor series in float64, where `is_plain_power`."""
    n = apply("shr", x.bits() - _SQRT_HALF, 23)
    m = (x.bits() - (n << 23)).as_float().convert("extf", F64)
    s = (m - 1.0) / (m + 1.0)
    series = [2 / math.log(2) / odd for odd in range(1, 13, 2)]
    z = fma(s, horner(s * s, series), n.convert("sitofp", F64)) * y.convert("extf", F64)
    z = at_most(where(z < -200.0, -200.0, z), 200.0)
    shifted = z + 1.5 * 2**52
    series = [math.log(2) ** k / math.factorial(k) for k in range(9)]
    scale = ((shifted.convert("bitcast", I64) + 1023) << 52).convert("bitcast", F64)
    return (horner(z - (shifted - 1.5 * 2**52), series) * scale).convert("truncf", F32)


def _odd(x: Lanes, square: Lanes, coefficients: Sequence[float]) -> Lanes:
    return fma(horner(square, coefficients) * square, x, x)


def _less_half_turns(x: Lanes, n: Lanes) -> Lanes:
    """`x - n*pi`"""
    for part in _PI:
        x = fma(n, -part, x)
    return x


def _with_signs(x: Lanes, signs: Lanes) -> Lanes:
    """Negates where the top bit of `signs` is set."""
    return apply("xor", x.bits(), signs & 1 << 31).as_float()


def _sine(r: Lanes, signs: Lanes) -> Lanes:
    size = at_most(_odd(apply("abs", r), r * r, _SIN), 1.0)
    return _with_signs(size, apply("xor", r.bits(), signs))


def sin(x: Lanes) -> Lanes:
    size = apply("abs", x)
    shifted = fma(size, 1 / math.pi, ROUNDER)
    r = _less_half_turns(size, shifted - ROUNDER)
    return _sine(r, apply("xor", shifted.bits() << 31, x.bits()))


def cos(x: Lanes) -> Lanes:
    size = apply("abs", x)
    shifted = fma(size, 1 / math.pi, 0.5) + ROUNDER
    return _sine(_less_half_turns(size, shifted - ROUNDER - 0.5), shifted.bits() << 31)


def tan(x: Lanes) -> Lanes:
    size = apply("abs", x)
    shifted = fma(size, 2 / math.pi, ROUNDER)
    r = _less_half_turns(size, (shifted - ROUNDER) * 0.5)
    near = _odd(r, r * r, _TAN)
    return _with_signs(where(shifted.bits() << 31 < 0, apply("div", -1.0, near), near), x.bits())


def _from_right_angle(x: Lanes, scale: float) -> Lanes:
    """`pi/2 - scale*x`"""
    return fma(x, -scale, _PI[1] / 2) + _PI[0] / 2


def atan(x: Lanes) -> Lanes:
    size = apply("abs", x)
    z = where(size > 1.0, apply("div", 1.0, size), size)
    angle = _odd(z, z * z, _ATAN)
    return apply("copysign", where(size > 1.0, _from_right_angle(angle, 1.0), angle), x)


def _reduced_arcsine(size: Lanes) -> Lanes:
    """`asin(size)` up to 1/2, and `acos(size) / 2` above."""
    square = where(size > 0.5, fma(size, -0.5, 0.5), size * size)
    return _odd(where(size > 0.5, apply("sqrt", square), size), square, _ASIN)


def asin(x: Lanes) -> Lanes:
    size = apply("abs", x)
    angle = _reduced_arcsine(size)
    return apply("copysign", where(size > 0.5, _from_right_angle(angle, 2.0), angle), x)


def acos(x: Lanes) -> Lanes:
    size = apply("abs", x)
    angle = apply("copysign", _reduced_arcsine(size), x)
    far = fma(angle, 2.0, where(x < 0.0, constant(math.pi, F32), 0.0))
    return where(size > 0.5, far, _from_right_angle(angle, 1.0))


INLINE: dict[str, Callable[[Lanes], Lanes]] = {
    f"math.{function.__name__}": function
    for function in (
        *(exp, expm1, sinh, cosh, tanh, erf, erfc, log, log1p, log2, log10),
        *(sin, cos, tan, asin, acos, atan),
    )
}
