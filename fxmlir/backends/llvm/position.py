"""A place in a nest's loops, and the code for indices and addresses there."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fxmlir.backends.llvm import control
from fxmlir.backends.llvm.control import FirstLanes
from fxmlir.backends.llvm.lanes import Lanes, apply, constant, elementwise, make
from fxmlir.dialects import kernel
from fxmlir.dialects.core import expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, I64, DType
from fxmlir.dialects.core.expr import Atom, Size
from fxmlir.dialects.core.ranges import Ranges

STRIP = "<strip>"  # where the current strip starts, under a name that no size can have

Indices = Mapping[str, Lanes]  # an op's index operands, by their names in its expressions


@dataclass(frozen=True)
class Access:
    """Where the elements of one load or store lie."""

    address: ir.Value  # of the first, or a vector with the address of each
    width: int
    mask: Lanes | None = None


@dataclass(frozen=True)
class Position:
    names: Mapping[str, Lanes]  # sizes and axes; for the vector axis, its value in lane 0
    ranges: Ranges
    values: ChainMap[ir.Operation, Lanes] = field(default_factory=ChainMap)  # computed so far
    axis: str | None = None  # that the lanes run along
    width: int = 0
    mask: FirstLanes | None = None  # the lanes that are in range, in a tail

    def inside(self, names: Mapping[str, Lanes]) -> Position:
        """The position in the body of a loop that binds these names."""
        return replace(self, names={**self.names, **names}, values=self.values.new_child())

    def in_vector(
        self, axis: str, first: Lanes, width: int, ranges: Ranges, mask: FirstLanes | None = None
    ) -> Position:
        names, values = {**self.names, axis: first}, self.values.new_child()
        return Position(names, ranges, values, axis, width, mask)

    def index(self, e: Size, indices: Indices | None = None, *, lane0: bool = False) -> Lanes:
        def atom(a: Atom) -> Lanes:
            if a.kind == "symbol":
                value = indices[a] if indices and a in indices else self.names[a]
                is_vector = a == self.axis and not lane0
                return value + make("vector.step", I64, self.width) if is_vector else value
            x, y = (self.index(arg, indices, lane0=lane0) for arg in a.args)
            if a.kind in ("min", "max"):
                return apply(a.kind, x, y)
            y = apply("max", y, 1)  # 0 only where nothing is accessed, but it must not trap
            unsigned = self.ranges.nonnegative(a.args[0])
            quotient = elementwise("arith.divui" if unsigned else "arith.floordivsi", None, x, y)
            return quotient if a.kind == "//" else x - quotient * y

        total = None
        for monomial, coefficient in sorted(expr.terms(e), key=lambda t: self.axis in t[0]):
            factors = [constant(coefficient, I64)] * (coefficient != 1 or not monomial)
            term = functools.reduce(Lanes.__mul__, [*factors, *map(atom, monomial)])
            total = term if total is None else total + term
        return constant(0, I64) if total is None else total

    def open_conditions(self, op: ir.Operation) -> list[Size] | None:
        return kernel.open_conditions(kernel.conditions(op), self.ranges)

    def condition(self, op: ir.Operation, indices: Indices) -> Lanes | None:
        """The lanes in which an op's `when` holds, or None if that is sure to be all."""
        undecided = self.open_conditions(op)
        if undecided is None:
            return constant(0, BOOL)
        tests = [self.index(condition, indices) >= 0 for condition in undecided]
        return functools.reduce(Lanes.__and__, tests) if tests else None

    def locate(
        self, base: ir.Value, dtype: DType, at: Size, indices: Indices, mask: Lanes | None = None
    ) -> Access:
        step = expr.stride_of(at, self.axis) if self.axis else 0
        indirect = any(indices[name].width for name in expr.symbols(at).intersection(indices))
        if step == 0 and not indirect:  # read if any lane wants it
            wanted = mask.any() if mask is not None else None
            return Access(control.element(base, dtype, self.index(at, indices)), 0, wanted)
        masks = [m for m in (mask, self.mask) if m is not None]
        mask = functools.reduce(Lanes.__and__, masks) if masks else None
        is_run = step == 1 and not indirect
        address = control.element(base, dtype, self.index(at, indices, lane0=is_run))
        return Access(
            address, self.width, mask if is_run else mask or constant(1, BOOL, self.width)
        )
