"""Proofs about integer expressions, from the ranges of their symbols."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.expr import Atom, Size

Bounds: TypeAlias = tuple[Size | None, Size | None]  # inclusive; None is unbounded


class Ranges:
    """Bounds on symbols. One with no entry is a size: at least 0.

    A bound may mention other symbols, as an index's mentions the size that it runs over.
    """

    def __init__(self, bounds: Mapping[str, Bounds] | None = None) -> None:
        self.bounds = dict(bounds or {})
        self.indices: set[str] = set()
        self._lower_bounds: dict[Size, int | None] = {}  # a proof meets its parts many times

    def with_indices(self, extents: Mapping[str, Size]) -> Ranges:
        ranges = Ranges(self.bounds)
        ranges.indices = set(self.indices)
        for name, extent in extents.items():
            ranges.add_index(name, extent)
        return ranges

    def narrowed(self, index: str, start: Size, stop: Size) -> Ranges:
        ranges = self.with_indices({})
        ranges.bounds[index] = (start, stop - 1)
        return ranges

    def add_index(self, name: str, extent: Size) -> None:
        self.bounds[name] = (0, extent - 1)
        self.indices.add(name)
        self._lower_bounds.clear()

    def nonnegative(self, e: Size) -> bool:
        """Whether `e >= 0` can be proved."""
        least = self.lower(e)
        return least is not None and least >= 0

    def within(self, index: Size, size: Size) -> bool:
        return self.nonnegative(index) and self.nonnegative(size - 1 - index)

    def upper(self, e: Size) -> int | None:
        least = self.lower(-e)
        return None if least is None else -least

    def lower(self, e: Size) -> int | None:
        if isinstance(e, int):
            return e
        if e not in self._lower_bounds:
            self._lower_bounds[e] = self._find_lower(e)
        return self._lower_bounds[e]

    def _linear_lower(self, e: Size) -> int | None:
        """The usual case, in one step: multiples of symbols whose bounds are numbers."""
        total = 0
        for monomial, coefficient in expr.terms(e):
            end: Size | None = 1
            if monomial:
                is_symbol = len(monomial) == 1 and monomial[0].kind == "symbol"
                end = self._end(monomial[0], low=coefficient > 0) if is_symbol else None
            if not isinstance(end, int):
                return None
            total += coefficient * end
        return total

    def _find_lower(self, e: Size) -> int | None:
        """Replaces one atom at a time with its least favourable end."""
        if (least := self._linear_lower(e)) is not None:
            return least
        # Atoms whose bounds mention others go first, so that those others can still cancel.
        atom = max(
            expr.atoms(e),
            key=lambda a: (len(a) if a.args else 0, a in self.indices and len(self._needs(a)) + 1),
        )
        scale, rest = expr.factor_out(e, atom)
        if self.nonnegative(scale):
            rising = True
        elif self.nonnegative(-scale):
            rising = False
        else:
            return None
        if atom.kind in ("min", "max"):
            ends = [self.lower(rest + scale * arg) for arg in atom.args]
            known = [end for end in ends if end is not None]
            if (atom.kind == "max") == rising:
                return max(known, default=None)
            return min(known) if len(known) == len(ends) else None
        end = self._end(atom, low=rising)
        least = None if end is None else self.lower(rest + scale * end)
        if least is not None or atom.kind != "//":
            return least
        # d * (x // d) is between x - d + 1 and x. So the last of some strided windows is in range.
        x, divisor = atom.args
        is_positive = isinstance(divisor, int) and divisor > 0
        if not is_positive or (times := expr.exact_quotient(scale, divisor)) is None:
            return None
        return self.lower(rest + times * (x - divisor + 1 if rising else x))

    def _needs(self, index: str) -> frozenset[str]:
        return expr.symbols(self.bounds[index][1] or 0) & self.indices

    def _end(self, atom: Atom, *, low: bool) -> Size | None:
        if atom.kind == "symbol":
            return self.bounds.get(atom, (0, None))[0 if low else 1]
        x, divisor = atom.args
        if atom.kind == "%":
            return 0 if low else divisor - 1
        end = self.lower(x) if low else self.upper(x)
        if end is not None and isinstance(divisor, int) and divisor > 0:
            return end // divisor
        return (0 if low else x) if self.nonnegative(x) else None

    def divmod(self, e: Size, divisor: Size) -> tuple[Size, Size]:
        """`e // divisor` and `e % divisor`, with as little division left as can be proved."""
        quotient, rest = expr.divide(e, divisor)
        if rest == 0 or self.within(rest, divisor):
            return quotient, rest
        if isinstance(divisor, int):
            # (g*a + b) // (g*d) is a // d where 0 <= b < g.
            shared = {math.gcd(c, divisor) for monomial, c in expr.terms(rest) if monomial}
            for g in sorted(shared - {1, divisor}, reverse=True):
                a, b = expr.divide(rest, g)
                if self.within(b, g):
                    high, low = self.divmod(a, divisor // g)
                    return quotient + high, g * low + b
        return quotient + expr.floordiv(rest, divisor), expr.mod(rest, divisor)

    def minimum(self, a: Size, b: Size) -> Size:
        if self.nonnegative(b - a):
            return a
        return b if self.nonnegative(a - b) else expr.minimum(a, b)

    def maximum(self, a: Size, b: Size) -> Size:
        if self.nonnegative(a - b):
            return a
        return b if self.nonnegative(b - a) else expr.maximum(a, b)

    def substitute(self, e: Size, values: Mapping[str, Size]) -> Size:
        """Replaces symbols, and simplifies what that leaves."""
        combine: dict[str, expr.Combine] = {
            "//": lambda a, b: self.divmod(a, b)[0],
            "%": lambda a, b: self.divmod(a, b)[1],
            "min": self.minimum,
            "max": self.maximum,
        }
        return expr.recombine(expr.substitute(e, values, combine))

    def unravel(self, position: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
        """The index of the element at a row-major position."""
        index: list[Size] = []
        for size in reversed(shape[1:]):
            position, last = self.divmod(position, size)
            index.append(last)
        return (position, *reversed(index)) if shape else ()
