"""`e^x` in float32, as `2^n * e^r` for a small r.

Much of the work is for results near the ends of the range. So there are cheaper forms for where
those cannot arise or do not matter. All but `share` give the bits that `exp` does.

Where the result is 0, nothing is left to underflow: that costs a hundred cycles, and masked softmax
rows are full of such places.
"""

import math

from fxmlir.backends.llvm import control, lookups, processor
from fxmlir.backends.llvm.lanes import (
    Lanes,
    apply,
    at_most,
    by_register,
    constant,
    constants,
    fma,
    where,
)
from fxmlir.backends.llvm.polynomials import ROUNDER, horner
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import F32, I16, I32

LN2_HIGH = 0.693359375  # few bits, so that its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
# (e^r - 1 - r) / r^2 on |r| <= ln(2)/2, and on a sixteenth of that
SERIES = (0.49999997, 0.16666543, 0.0416672, 0.008366538, 0.0013882518)
_SHORT_SERIES = (0.5000162, 0.16667)
_BIAS = 127  # of an exponent
_VANISHES, _OVERFLOWS = -104.0, 89.0


def reduced(x: Lanes, rounder: float = ROUNDER) -> tuple[Lanes, Lanes]:
    """`r` and `n + rounder`, where `x = n*ln(2) + r`."""
    shifted = fma(x, 1 / math.log(2), rounder)
    n = shifted - rounder
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x))
    return r, shifted


def _scale(x: ir.Value, n: ir.Value) -> ir.Value:
    """`x * 2^floor(n)`"""
    rest = constant(-1, I16).ir, constant(4, I32).ir  # every lane, in the current rounding mode
    return control.intrinsic("llvm.x86.avx512.mask.scalef.ps.512", x.type, x, n, x, *rest)


def _with_avx512(x: Lanes, vanishes: Lanes | None = None) -> Lanes:
    """Here n counts in sixteenths, and a register holds the powers of 2 for its fraction."""
    rounder = ROUNDER / 16
    r, shifted = reduced(x, rounder)
    table = constants([2 ** (k / 16) for k in range(16)], F32)
    power = lookups.look_up(table, shifted.bits())
    fraction = fma(power * r, horner(r, (1.0, *_SHORT_SERIES)), power)
    if vanishes is not None:
        fraction = where(vanishes, 0.0, fraction)
    return by_register(16, _scale, fraction, shifted - rounder)


def _factors(x: Lanes, shift: int) -> tuple[Lanes, Lanes]:
    """`e^r * 2^shift`, and `2^(n - shift)`, which must be a normal number."""
    r, shifted = reduced(x, ROUNDER + _BIAS - shift)
    fraction = horner(r, [coefficient * 2.0**shift for coefficient in (1.0, 1.0, *SERIES)])
    return fraction, (shifted.bits() << 23).as_float()


def exp(x: Lanes) -> Lanes:
    vanishes = x < _VANISHES
    x = at_most(x, _OVERFLOWS)
    if processor.has_avx512():
        return _with_avx512(x, vanishes)
    r, shifted = reduced(x, ROUNDER + 2 * _BIAS)
    fraction = where(vanishes, 0.0, horner(r, (1.0, 1.0, *SERIES)))
    both = where(vanishes, 0, shifted.bits())
    half = (both << 22) & 0x7F800000  # 2^n comes in two factors, since it may not fit in one
    return fraction * half.as_float() * ((both << 23) - half).as_float()


def _down_to(x: Lanes, least: float, shift: int) -> Lanes:
    vanishes = x < least
    fraction, scale = _factors(where(vanishes, 0.0, x), shift)
    return fraction * where(vanishes, 0.0, scale)


def of_nonpositive(x: Lanes) -> Lanes:
    if processor.has_avx512():
        return _with_avx512(x, x < _VANISHES)
    return _down_to(x, _VANISHES, shift=-32)


def share(x: Lanes) -> Lanes:
    """For x up to 0. What would be subnormal, and slow to multiply, is 0."""
    return _down_to(x, -87.0, shift=0)


def beside_one(x: Lanes) -> Lanes:
    """For a result that is only added to 1, as in a sigmoid, so that all tiny ones are alike.

    There x is itself a negation. Undoing that for the clamp leaves none but those within FMAs.
    """
    negated = at_most(apply("neg", x), 64.0)
    negated = where(negated < -_OVERFLOWS, -_OVERFLOWS, negated)
    x = apply("neg", control.opaque(negated))
    if processor.has_avx512():
        return _with_avx512(x)
    fraction, scale = _factors(x, shift=1)
    return fraction * scale
