"""Reads a nest of products: which axes are rows and columns, and which load is the weight."""

from dataclasses import dataclass

from fxmlir.dialects import kernel
from fxmlir.dialects.core import expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BF16, I8, U8
from fxmlir.dialects.fx import program
from fxmlir.dialects.kernel.analysis import Nest

_MOST_IN_AN_ELEMENT = 8  # int4 in an int32


@dataclass(frozen=True)
class Dot:
    """One `kernel.reduce` of `left * right`."""

    op: ir.Operation
    left: ir.Operation
    right: ir.Operation
    weight: ir.Operation | None  # the load that brings most of the right operand's elements

    @classmethod
    def of(cls, nest: Nest, op: ir.Operation) -> "Dot":
        left, right = nest.sources(nest.sources(op)[0])
        needed = {right, *nest.cone([right])}
        loads = (load for load in nest.named("kernel.load") if load in needed)
        weight = max(
            loads, key=lambda x: program.typical(nest.volume(nest.axes[x]), {}), default=None
        )
        return cls(op, left, right, weight)


class Dots:
    def __init__(self, nest: Nest) -> None:
        self.nest, self.all = nest, [Dot.of(nest, op) for op in nest.dots]
        self.weight = self.all[0].weight
        by_left, by_right = (
            frozenset[str]().union(*(nest.axes[getattr(dot, side)] for dot in self.all))
            for side in ("left", "right")
        )
        # Rows share the weights, and columns the left operands.
        self.rows = [a for a in nest.parallel if a not in by_right and a != nest.across]
        self.columns = [a for a in nest.parallel if a in by_right - by_left]

    @property
    def is_quantised(self) -> bool:
        """Whether floats are multiplied by weights that have to be unpacked."""
        weight, op = self.weight, self.all[0].op
        is_narrow = weight is not None and kernel.dtype_moved(weight).is_quantised
        return is_narrow and kernel.dtype_moved(op).is_float

    @property
    def is_one_row(self) -> bool:
        """Of operands that are not taken in pairs. Then there are registers to spare."""
        return not (self.rows or self.are_bfloat16 or self.are_bytes)

    @property
    def within_element(self) -> list[str]:
        """The inner axes that choose among the weights that one element of memory holds."""
        nest, weight = self.nest, self.weight
        found = [
            axis
            for axis in nest.inner[:-1]
            if weight is not None and axis not in nest.axes[weight]
            if isinstance(extent := nest.extents[axis], int) and extent <= _MOST_IN_AN_ELEMENT
        ]
        return found if program.typical(nest.volume(found), {}) <= _MOST_IN_AN_ELEMENT else []

    def weight_stride(self, axis: str) -> expr.Size | None:
        """In bytes."""
        if self.weight is None:
            return None
        step = expr.stride_of(kernel.offset(self.weight), axis)
        return step and step * kernel.dtype_moved(self.weight).bytes

    def widens(self, conversions: tuple[str, ...], *dtypes: object) -> bool:
        """Whether every operand is converted straight from one of these types."""
        operands = (x for dot in self.all for x in (dot.left, dot.right))
        return all(
            x.name in conversions and kernel.dtype_moved(self.nest.sources(x)[0]) in dtypes
            for x in operands
        )

    @property
    def are_bfloat16(self) -> bool:
        return self.widens(("arith.extf",), BF16)

    @property
    def are_bytes(self) -> bool:
        return self.widens(("arith.extsi", "arith.extui"), I8, U8)
