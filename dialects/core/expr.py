"""Integer expressions, for symbolic sizes and for index maps.

An expression is a polynomial over atoms, and an atom is a symbol or one of `//`, `%`, `min` and
`max` of two expressions. The form is canonical, so `==` proves equality, and a constant is a plain
`int`. Expressions print and parse as Python. Unlike MLIR's affine maps, they can hold the `min`
and `max` that PyTorch puts in sizes.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["symbol", "//", "%", "min", "max"]


class Atom(str):
    """A factor that polynomial arithmetic cannot look into. Its text is its identity."""

    kind: Kind
    args: tuple[Size, ...]


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Expr:
    """A polynomial that is not a constant."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[Expr], tuple[Terms]]:
        """Another process has other hashes."""
        return Expr, (self.terms,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        if isinstance(other, Expr):
            return from_terms(self.terms + other.terms)
        if not isinstance(other, int):
            return NotImplemented
        # Only the constant changes, and it stands last.
        monomial, last = self.terms[-1]
        rest, constant = (self.terms, other) if monomial else (self.terms[:-1], last + other)
        return Expr(rest + terms(constant)) if other else self

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):  # the terms keep their order
            if other in (0, 1):
                return self if other else 0
            return Expr(tuple([(monomial, c * other) for monomial, c in self.terms]))
        if not isinstance(other, Expr):
            return NotImplemented
        pairs = ((left, right) for left in self.terms for right in other.terms)
        return from_terms((tuple(sorted(m + n)), c * d) for (m, c), (n, d) in pairs)

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return render(self, str)


Size: TypeAlias = int | Expr


def terms(e: Size) -> Terms:
    if isinstance(e, Expr):
        return e.terms
    return (((), e),) if e else ()


def from_terms(parts: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in parts:
        total[monomial] = total.get(monomial, 0) + coefficient
    constant = total.pop((), 0)
    rest = sorted(term for term in total.items() if term[1])
    return Expr((*rest, *terms(constant))) if rest else constant


def of(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def _atom(text: str, kind: Kind, *args: Size) -> Expr:
    atom = Atom(text)
    atom.kind, atom.args = kind, args
    return of(atom)


@functools.lru_cache(maxsize=1 << 12)
def symbol(name: str) -> Expr:
    return _atom(name, "symbol")


def as_atom(e: Size) -> Atom | None:
    """The atom that `e` is, if it is nothing more."""
    match terms(e):
        case (((atom,), 1),):
            return atom
    return None


def render(e: Size, spell: Callable[[Atom], str]) -> str:
    """Python source for `e`, with each atom written by `spell`."""
    text = ""
    for monomial, coefficient in terms(e):
        factors = [spell(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + "*".join(factors)
    return text or "0"


def grouped(e: Size, spell: Callable[[Atom], str] = str) -> str:
    """Like `render`, but safe to use as an operand."""
    text = render(e, spell)
    return text if isinstance(e, int) or as_atom(e) else f"({text})"


@functools.lru_cache(maxsize=1 << 12)
def divide(e: Size, divisor: Size) -> tuple[Size, Size]:
    """Some `(q, r)` with `e == q * divisor + r`, taking out the terms that visibly divide."""
    if isinstance(e, int) and isinstance(divisor, int) and divisor:
        return divmod(e, divisor)
    if divisor == 0:
        return 0, e
    lead, scale = max(terms(divisor), key=lambda term: len(term[0]))
    parts = []
    for monomial, coefficient in terms(e):
        if not monomial and not lead:
            parts.append((monomial, coefficient // scale))
        elif coefficient % scale == 0 and all(monomial.count(a) >= lead.count(a) for a in lead):
            rest = list(monomial)
            for atom in lead:
                rest.remove(atom)
            parts.append((tuple(rest), coefficient // scale))
    quotient = from_terms(parts)
    return quotient, e - quotient * divisor


def exact_quotient(e: Size, divisor: Size) -> Size | None:
    quotient, rest = divide(e, divisor)
    return quotient if rest == 0 else None


def floordiv(e: Size, divisor: Size) -> Size:
    """`e // divisor`, for a positive divisor."""
    quotient, rest = divide(e, divisor)
    if rest == 0 or (isinstance(rest, int) and isinstance(divisor, int) and divisor):
        return quotient
    inner = as_atom(rest)
    if inner and inner.kind == "//":
        return quotient + floordiv(inner.args[0], inner.args[1] * divisor)
    return quotient + _atom(f"({grouped(rest)} // {grouped(divisor)})", "//", rest, divisor)


def mod(e: Size, divisor: Size) -> Size:
    """`e % divisor`, for a positive divisor."""
    _, rest = divide(e, divisor)
    if rest == 0 or (isinstance(rest, int) and isinstance(divisor, int) and divisor):
        return rest
    inner = as_atom(rest)
    if inner and inner.kind == "%" and exact_quotient(inner.args[1], divisor) is not None:
        return mod(inner.args[0], divisor)
    return _atom(f"({grouped(rest)} % {grouped(divisor)})", "%", rest, divisor)


def ceildiv(e: Size, divisor: int) -> Size:
    return floordiv(e + (divisor - 1), divisor)


def _extremum(kind: Literal["min", "max"], a: Size, b: Size) -> Size:
    gap = a - b
    if isinstance(gap, int):
        return a if (gap <= 0) == (kind == "min") else b
    a, b = sorted((a, b), key=str)
    return _atom(f"{kind}({a}, {b})", kind, a, b)


def minimum(a: Size, b: Size) -> Size:
    return _extremum("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    return _extremum("max", a, b)


Combine: TypeAlias = Callable[[Size, Size], Size]
COMBINE: dict[str, Combine] = {"//": floordiv, "%": mod, "min": minimum, "max": maximum}


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def atoms(e: Size) -> Iterator[Atom]:
    """The atoms of the polynomial itself, not those nested in them."""
    return (atom for monomial, _ in terms(e) for atom in monomial)


@functools.lru_cache(maxsize=1 << 14)
def symbols(e: Size) -> frozenset[str]:
    found: set[str] = set()
    for atom in atoms(e):
        found.update([atom] if atom.kind == "symbol" else symbols_of(atom.args))
    return frozenset(found)


def symbols_of(sizes: Iterable[Size]) -> frozenset[str]:
    return frozenset().union(*map(symbols, sizes))


def substitute(
    e: Size, values: Mapping[str, Size], combine: Mapping[str, Combine] = COMBINE
) -> Size:
    """Replaces symbols, and builds the atoms around them again with `combine`."""

    def rebuilt(atom: Atom) -> Size:
        if atom.kind == "symbol":
            return values[atom] if atom in values else of(atom)
        return combine[atom.kind](*(substitute(arg, values, combine) for arg in atom.args))

    products = (coefficient * product(map(rebuilt, monomial)) for monomial, coefficient in terms(e))
    return from_terms(term for part in products for term in terms(part))


def rename(e: Size, names: Mapping[str, str]) -> Size:
    """Gives symbols other names. Those that `names` lacks keep theirs."""
    new = {old: symbol(names[old]) for old in symbols(e) if old in names}
    return substitute(e, new) if new else e


def evaluate(e: Size, values: Mapping[str, int]) -> int:
    result = e if isinstance(e, int) else substitute(e, values)
    if not isinstance(result, int):
        raise KeyError(f"no value for {', '.join(sorted(symbols(result)))}")
    return result


@functools.lru_cache(maxsize=1 << 12)
def factor_out(e: Size, atom: str) -> tuple[Size, Size]:
    """`(c, r)` with `e == c * atom + r`, where no term of `r` has `atom` as a factor."""
    having, rest = [], []
    for monomial, coefficient in terms(e):
        if atom in monomial:
            at = monomial.index(atom)
            having.append((monomial[:at] + monomial[at + 1 :], coefficient))
        else:
            rest.append((monomial, coefficient))
    return from_terms(having), from_terms(rest)


@functools.lru_cache(maxsize=1 << 12)
def stride_of(e: Size, name: str) -> Size | None:
    """How much `e` grows with each step of a symbol, or None if that is not constant."""
    step, rest = factor_out(e, name)
    return None if name in symbols(step) | symbols(rest) else step


def recombine(e: Size) -> Size:
    """Undoes a division: `d * (x // d) + x % d` is `x`."""
    for atom in atoms(e):
        if atom.kind == "%":
            x, divisor = atom.args
            scale, rest = factor_out(e, atom)
            merged = rest + scale * (x - divisor * floordiv(x, divisor))
            if len(terms(merged)) < len(terms(e)) + len(terms(x)) - 1:
                return recombine(merged)
    return e


def dot(index: Sequence[Size], strides: Sequence[Size]) -> Size:
    products = (i * stride for i, stride in zip(index, strides, strict=True))
    return recombine(from_terms(term for part in products for term in terms(part)))


_MAX_TERMS = 1000
_OPERATORS: dict[type[ast.operator], Combine] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: floordiv,
    ast.Mod: mod,
}


@functools.lru_cache(maxsize=1 << 12)
def parse(text: int | str) -> Size:
    """The inverse of `str`. The text is only parsed, never run."""

    def read(node: ast.expr) -> Size:
        match node:
            case ast.Constant(value=int(value)):
                return int(value)
            case ast.Name(id=name) if name.isascii():
                return symbol(name)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -read(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                a, b = read(left), read(right)
                if isinstance(op, ast.Mult) and len(terms(a)) * len(terms(b)) > _MAX_TERMS:
                    raise ValueError(f"a size expression may have at most {_MAX_TERMS:,} terms")
                return _OPERATORS[type(op)](a, b)
            case ast.Call(func=ast.Name(id="min" | "max" as kind), args=[left, right], keywords=[]):
                return COMBINE[kind](read(left), read(right))
        raise SyntaxError

    try:
        return read(ast.parse(str(text), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):  # the last two from Python's own limits
        raise ValueError(f"{text!r:.80} is not an integer expression") from None
