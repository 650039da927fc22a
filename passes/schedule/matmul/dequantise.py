"""Takes a quantised weight's prologue apart, and emits it without rounding it to 16 bits.

Whatever order a program writes them in, the ops that unpack a weight mostly come to

    (codes + zero) * scale + offset

in which all but the codes are shared by a *group* of terms of the sum. Then only the codes need be
multiplied term by term.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BF16, F16, F32, I8
from fxmlir.dialects.fx import bounds, program
from fxmlir.dialects.kernel.blocks import TABLE_ENTRIES
from fxmlir.passes.schedule import scalars
from fxmlir.passes.schedule.grids import BlockLowering, GridBuilder, Places
from fxmlir.passes.schedule.matmul.operands import Operands
from fxmlir.passes.space import Point, Space

_LEAST_GROUP = 8  # terms that must share a value, for it to be taken out of their sum


class OperandLowering(BlockLowering):
    def __init__(self, builder: GridBuilder, operands: Operands, places: Places) -> None:
        super().__init__(builder, operands.space, places)
        self.unpacked = operands.from_weight if operands.is_quantised else set()

    def cast(self, point: Point) -> ir.Value:
        (source,) = point.operands
        target = point.definition.type.dtype
        if source not in self.unpacked or target.bits < 32:
            return super().cast(point)
        while source.definition.type.dtype.bits < 32 and (wider := _before_cast(source)):
            source = wider
        return scalars.cast(self.values[source], source.definition.type.dtype, target)

    def index_of(self, point: Point) -> ir.Value:
        """Of a point that is looked up in a table: where."""
        point = _before_casts(point)
        if point.buffer is None:
            is_first = self.when([self.renamed(point.offset)])
            return scalars.select(is_first, *map(self.index_of, point.operands))
        self.of(point)
        return self.indices[str(point.offset)]


def _is(point: Point, *names: str) -> bool:
    """Whether it is computed here, by one of these ops."""
    return point.buffer is None and point.definition.name in names


def _before_cast(point: Point) -> Point | None:
    """What a point is a cast of, if that is the same number but for a rounding to 16 bits."""
    if not _is(point, "fx.cast"):
        return None
    (source,) = point.operands
    dtype = point.definition.type.dtype
    value = source.definition.op.result
    if dtype in (BF16, F16, F32):
        return source if source.definition.type.dtype.is_float or bounds.is_integer(value) else None
    are_integers = bounds.is_integer(value) and bounds.is_integer(point.definition.op.result)
    return source if are_integers and bounds.of(value).fit(dtype) else None


def _before_casts(point: Point) -> Point:
    while source := _before_cast(point):
        point = source
    return point


class Addend(NamedTuple):
    """`sign * point`, which is added to the codes and then multiplied by `scales`."""

    sign: int
    point: Point
    scales: tuple[Point, ...]


@dataclass
class Affine:
    """A weight as `codes`, times all of `scales`, plus all of `addends`."""

    codes: Point
    scales: tuple[Point, ...] = ()
    addends: list[Addend] = field(default_factory=list)

    @classmethod
    def of(cls, operands: Operands, *, with_addends: bool) -> Affine:
        """Peels ops off the right operand, for as long as they are shared by a group."""
        found = cls(operands.right)
        while operands.is_quantised and (more := found.peeled(operands, with_addends)):
            if program.typical(operands.space.volume(more.terms(operands)), {}) < _LEAST_GROUP:
                break
            found = more
        return found

    def terms(self, operands: Operands) -> list[str]:
        """The axes of the depth along which only the codes vary."""
        shared: Iterable[Point] = (*self.scales, *(addend.point for addend in self.addends))
        taken = frozenset().union(*(point.axes for point in shared))
        return [axis for axis in operands.depth if axis not in taken]

    def peeled(self, operands: Operands, with_addends: bool) -> Affine | None:
        point = _before_casts(self.codes)
        if _is(point, "fx.concat"):
            return self.with_scale_of_both(operands, point)
        if not _is(point, "fx.mul", "fx.add", "fx.sub"):
            return None
        codes, shared = point.operands
        if codes not in operands.from_weight and not _is(point, "fx.sub"):
            shared, codes = point.operands
        if shared in operands.from_weight:
            return None
        is_float = point.definition.type.dtype.is_float
        if _is(point, "fx.mul"):
            return Affine(codes, (*self.scales, shared), self.addends) if is_float else None
        may_wrap = not is_float and bounds.of(point.definition.op.result).magnitude >> 30
        if not with_addends or may_wrap:
            return None
        addend = Addend(-1 if _is(point, "fx.sub") else 1, shared, self.scales)
        return Affine(codes, self.scales, [*self.addends, addend])

    def with_scale_of_both(self, operands: Operands, concat: Point) -> Affine | None:
        """For a program that scales the halves of a byte before it puts them together."""
        a, b = (Affine(arm).peeled(operands, with_addends=False) for arm in concat.operands)
        if a is None or b is None or a.scales != b.scales:
            return None
        definition = replace(concat.definition, type=a.codes.definition.type)
        joined = replace(concat, definition=definition, operands=[a.codes, b.codes])
        return Affine(joined, self.scales + a.scales, self.addends)

    @property
    def plain_codes(self) -> Point:
        """The codes, as integers if they are those."""
        return _before_casts(self.codes)

    def table(self, space: Space) -> Point | None:
        """A load from the small table in which all the codes are looked up, if there is one."""
        codes = self.plain_codes
        first, *rest = map(_before_casts, codes.operands) if _is(codes, "fx.concat") else [codes]
        for load in (first, *rest):
            is_looked_up = load.buffer is not None and str(load.offset) in space.gathered
            if not is_looked_up or load.may_be_out_of_range or load.buffer not in {first.buffer}:
                return None
        shape = first.definition.type.shape
        is_small = len(shape) == 1 and shape[0] in range(2, TABLE_ENTRIES + 1)
        return first if is_small and first.definition.type.dtype in (BF16, F16, F32, I8) else None
