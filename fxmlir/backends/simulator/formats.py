"""PTX's types as numpy arrays, and rounding that is exact in every mode.

A register holds *bits*, as unsigned integers. `decode` gives its *values* in a type, with the
16-bit floats as float32, and `encode` goes back.

Rounding twice can differ from rounding once. So a result that is bound for a narrower type is first
*rounded to odd*: if it is inexact, it takes the neighbour whose last bit is set. That can never lie
on a tie of the narrower type, and keeps to the right side of every one.
"""

import functools
import math
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

FLOATS = {"f16": 16, "bf16": 16, "f32": 32, "f64": 64}
FLOAT8 = {"e4m3": 3, "e5m2": 2}  # the bits of each one's fraction
INTEGERS = {f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)}
_SINGLE = {"pred": 1, "tf32": 32, **INTEGERS, **FLOATS, **dict.fromkeys(FLOAT8, 8)}
BITS = _SINGLE | {f"{name}x2": 2 * _SINGLE[name] for name in (*FLOAT8, *FLOATS, "s16", "u16")}
HOLDERS: dict[int, Any] = {1: np.bool_, 8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}
DIRECTED = frozenset({"rz", "rm", "rp"})  # toward zero, minus infinity and plus infinity

_VIEWS = {name: np.dtype(f"{'i' if name[0] == 's' else 'u'}{BITS[name] // 8}") for name in INTEGERS}
_VIEWS |= {"pred": np.dtype(bool), "f32": np.dtype("f4"), "f64": np.dtype("f8")}


@functools.cache
def _float8_values(name: str) -> Array:
    """The value of each code."""
    if name == "e5m2":  # the upper half of a float16
        return (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32)
    exponent, fraction = np.divmod(np.arange(127), 8)
    sizes = np.where(exponent == 0, fraction * 2, 8 + fraction) * 2.0 ** (exponent - 10)
    return np.concatenate([sizes, [np.nan], -sizes, [np.nan]]).astype(np.float32)


def _to_float8(x: Array, name: str) -> Array:
    """To the nearest finite value, and at a tie to the even code."""
    sizes = _float8_values(name)[:128]
    sizes = sizes[np.isfinite(sizes)]
    ties = (sizes[:-1] + sizes[1:]) / 2
    below, above = (np.searchsorted(ties, abs(x), side) for side in ("left", "right"))
    codes = np.where(below % 2, above, below) | np.signbit(x) * 0x80
    return np.where(np.isnan(x), 0x7F, codes).astype(np.uint8)


def decode(bits: Array, type_: str) -> Array:
    values: Array
    if type_ in _VIEWS:
        values = bits.view(_VIEWS[type_])
    elif type_ == "f16":
        values = bits.view(np.float16).astype(np.float32)
    elif type_ == "bf16":
        values = (bits.astype(np.uint32) << 16).view(np.float32)
    else:
        values = _float8_values(type_)[bits]
    return values


def encode(values: Array, type_: str) -> Array:
    """Integers wrap, and floats round to the nearest."""
    holder = HOLDERS[BITS[type_]]
    if own := np.float16 if type_ == "f16" else _VIEWS.get(type_):
        encoded: Array = values.astype(own, copy=False).view(holder)
        return encoded
    single = values.astype(np.float32, copy=False)
    if values.dtype != single.dtype:
        single = to_odd(single, values - single)
    if type_ in FLOAT8:
        return _to_float8(single, type_)
    bits = single.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(single), 0x7FFF, rounded).astype(holder)


def to_odd(nearest: Array, error: Array) -> Array:
    """Rounds `nearest + error` to odd."""
    bits = nearest.view(f"i{nearest.itemsize}")
    inexact = abs(error) > 0
    too_large = inexact & (np.signbit(error) != np.signbit(nearest))
    odd: Array = ((bits - too_large) | inexact).view(nearest.dtype)
    return odd


def directed(nearest: Array, error: Array, mode: str) -> Array:
    """Rounds `nearest + error` in one of the `DIRECTED` modes."""
    goal = {"rz": 0.0, "rm": -math.inf, "rp": math.inf}[mode]
    overshot = np.sign(error) * np.sign(goal or -nearest) > 0
    return np.where(overshot, np.nextafter(nearest, nearest.dtype.type(goal)), nearest)


def round_in_mode(odd: Array, type_: str, mode: str) -> Array:
    """Rounds a wider value, which is exact or rounded to odd, in one of the `DIRECTED` modes."""
    if type_ == "bf16":  # which has float32's exponents, and 16 bits less
        single = round_in_mode(odd, "f32", mode)
        away = np.signbit(single) == (mode == "rm") if mode != "rz" else np.zeros(1, bool)
        bits = single.view(np.uint32) + (away & np.isfinite(single)) * np.uint32(0xFFFF)
        cut: Array = (bits & np.uint32(0xFFFF0000)).view(np.float32)
        return cut
    nearest = odd.astype(f"f{BITS[type_] // 8}")
    return directed(nearest, odd - nearest, mode)


def flush(x: Array) -> Array:
    """Subnormals become zeros of their own sign."""
    return np.where(abs(x) < np.finfo(x.dtype).tiny, x * 0, x)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what that leaves out (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _rational_fma(a: float, b: float, c: float, mode: str) -> float:
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    if abs(exact) >= 2**1024 - 2**970:
        nearest, error = (math.inf, -1) if exact > 0 else (-math.inf, 1)
    else:
        nearest = float(exact) if exact else a * b + c
        error = (exact > nearest) - (exact < nearest)
    if mode in DIRECTED:
        return float(directed(np.array(nearest), np.array(error), mode))
    return nearest


def fma64(a: Array, b: Array, c: Array, mode: str) -> Array:
    """`a * b + c` in float64, rounded once.

    By Dekker's exact product and Boldo and Melquiond's sum of three. Those need room in the
    exponent and rounding to the nearest, so the other cases are computed as fractions.
    """
    a, b, c = np.broadcast_arrays(a, b, c)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    low = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, rest = two_sum(product, c)
    finite_factors = np.isfinite(a) & np.isfinite(b)
    plain = np.where(finite_factors & ~np.isfinite(c), c, total)
    inexact = finite_factors & np.isfinite(c) & (a != 0) & (b != 0)
    result: Array = np.where(inexact, total + to_odd(*two_sum(rest, low)), plain)
    has_room = np.isfinite(result) & (abs(product) > 2.0**-900) & (mode not in DIRECTED)
    for i in np.flatnonzero(inexact & ~has_room):
        result.flat[i] = _rational_fma(float(a.flat[i]), float(b.flat[i]), float(c.flat[i]), mode)
    return result
