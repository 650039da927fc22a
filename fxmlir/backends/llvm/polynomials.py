"""Evaluates polynomials, among them those that differ from one interval to the next."""

import functools
import math
from collections.abc import Callable, Sequence

from fxmlir.backends.llvm import lookups
from fxmlir.backends.llvm.lanes import Lanes, Operand, constants, fma
from fxmlir.dialects.core.dtypes import F32
from fxmlir.dialects.kernel.blocks import TABLE_ENTRIES

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def horner(x: Lanes, coefficients: Sequence[Operand]) -> Lanes:
    """The constant term comes first."""
    *rest, second, top = coefficients
    total = fma(x, top, second)
    for coefficient in reversed(rest):
        total = fma(total, x, coefficient)
    return total


def _interpolated(function: Callable[[float], float], nodes: Sequence[float]) -> list[float]:
    """The coefficients of the polynomial that meets a function at these nodes, by Newton's form."""
    first, *others = nodes
    value = function(first)
    if not others:
        return [value]
    slope = _interpolated(lambda x: (function(x) - value) / (x - first), others)
    return [a - first * b for a, b in zip([value, *slope], [*slope, 0.0], strict=True)]


@functools.cache
def _fits(function: Callable[[float], float], step: float, degree: int) -> list[list[float]]:
    """One for each interval. Each is exact at the centre, which keeps a small result's digits."""
    angles = (math.pi * (k + 0.5) / degree for k in range(degree))
    chebyshev = [step / 2 * math.cos(angle) for angle in angles]
    nodes = [0.0, *(node if abs(node) > step / 64 else step / 64 for node in chebyshev)]

    def around(centre: float) -> list[float]:
        return _interpolated(lambda r: function(centre + r), nodes)

    return [around(k * step) for k in range(TABLE_ENTRIES)]


def piecewise(x: Lanes, function: Callable[[float], float], step: float, degree: int) -> Lanes:
    """A function on the 16 intervals around 0, `step`, ... `15 * step`, which x must not leave.

    With AVX-512, each power's coefficients are one register, and choosing one is one instruction.
    """
    shifted = fma(x, 1 / step, ROUNDER)
    offset = fma(shifted - ROUNDER, -step, x)
    by_power = zip(*_fits(function, step, degree), strict=True)
    tables = (constants(coefficients, F32) for coefficients in by_power)
    return horner(offset, [lookups.look_up(table, shifted.bits()) for table in tables])
