"""Chooses the instruction of a CPU's product, and the order in which an element is summed.

The number of rows has no part in either. How the weight lies decides where the vector lanes go:

- Along the *columns*, if those lie side by side, as in a frozen weight. The depth is summed in
  groups of a few hundred terms, or of those that share a scale, which are then added in order.
- Along the *depth*, if the weight has long contiguous rows, as `nn.Linear`'s has.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from fxmlir.dialects.core import expr, multiplies
from fxmlir.dialects.core.dtypes import BF16, F16, I8, I16, U8, DType
from fxmlir.dialects.core.multiplies import Multiply
from fxmlir.dialects.fx import program
from fxmlir.passes.schedule.grids import COLUMNS, GridBuilder
from fxmlir.passes.schedule.matmul import fixed_point
from fxmlir.passes.schedule.matmul.depth import Depth
from fxmlir.passes.schedule.matmul.dequantise import Affine
from fxmlir.passes.schedule.matmul.operands import Operands
from fxmlir.passes.space import Point

GROUP = 384  # terms: a longer sum in one register loses digits, and its weights leave the cache
DEPTH_IN_LANES = 2048  # the most in one block
_LONG_ROW = 96  # elements: lanes along a shorter depth would spend their time on the last fold
_MOST_FIELDS = 16  # of one element of a weight


@dataclass(frozen=True)
class Sum:
    operands: Operands
    depth: Depth
    instruction: Multiply
    left: Point
    weight: Affine
    lanes: int
    lane_axis: str
    groups: list[str]
    terms: list[str]  # the axes of one group, as the loops are nested
    unrolled: list[str]

    @property
    def is_fixed_point(self) -> bool:
        return self.instruction.accumulator is not self.operands.dtype

    @property
    def unpacking(self) -> int:
        """Roughly how many instructions make a loaded vector of weights an operand."""
        load = self.operands.weight
        if load is None:
            return 0
        bits = load.definition.type.dtype.bits
        bits_each = bits // math.prod(map(self.size, self.unrolled))
        is_as_taken = bits_each == self.instruction.operand.bits
        if self.instruction.depth > 1 and self.lane_axis == COLUMNS:
            return 0 if self.unrolled and is_as_taken else 2  # it takes a word of each column
        if load is self.weight.codes and is_as_taken:
            return 0
        return 1 if bits_each >= 16 else 2

    def size(self, axis: str) -> int:
        return max(self.depth.size(axis) or 1, 1)


def _narrowed(point: Point, dtype: DType) -> Point | None:
    """What it is a widening of, if that is exact in this type."""
    while point.definition.name == "fx.cast" and point.buffer is None:
        wide = point.definition.type.dtype
        (point,) = point.operands
        source = point.definition.type.dtype
        if source.bits >= wide.bits or source.is_float != wide.is_float:
            return None
        if source is dtype or (dtype is I16 and source in (I8, U8)):
            return point
    return None


def _fields(operands: Operands) -> list[str]:
    """The axes of the depth that choose a part of one element, such as a half of a byte."""
    found = [axis for axis in operands.depth if operands.stride(axis) == 0]
    count = operands.space.volume(found)
    return found if isinstance(count, int) and count <= _MOST_FIELDS else []


class _Chooser:
    def __init__(self, builder: GridBuilder, operands: Operands) -> None:
        self.operands = operands
        self.depth = Depth(builder, operands)
        self.target = builder.context.target
        self.lanes = self.target.vector_bits // operands.dtype.bits
        self.fields = _fields(operands)
        self.unrolled = [self.depth.names[axis] for axis in self.fields]

    def axes(self, weight: Affine) -> tuple[list[str], list[str]]:
        """Those that count the weight's groups, and those of one group with its fields last."""
        names = self.depth.names
        terms = [names[axis] for axis in weight.terms(self.operands)]
        groups = [axis for axis in names.values() if axis not in terms]
        return groups, sorted(terms, key=self.unrolled.__contains__)

    def instruction(
        self, weight: Affine, together: int, *, along_depth: bool
    ) -> tuple[Multiply, Point, Affine]:
        """With the operands as it takes them. It may take so many steps of the depth at once."""
        operands = self.operands
        usable = multiplies.available(self.target.features)
        for row in (row for row in usable if row.accumulator is operands.dtype):
            if row.operand is operands.dtype:
                return row, operands.left, weight
            left = _narrowed(operands.left, row.operand)
            right = _narrowed(operands.right, row.operand)
            fits = row.depth <= together and (along_depth or not row.temporaries)
            is_as_stored = right is not None and right.definition.name == "fx.bitcast"
            if left and right and fits and (is_as_stored or not operands.is_quantised):
                return row, left, Affine(right)
        raise AssertionError(f"no instruction accumulates in {operands.dtype}")

    def along_depth(self, weight: Affine) -> Sum | None:
        operands = self.operands
        contiguous = next((a for a in weight.terms(operands) if operands.stride(a) == 1), None)
        if contiguous is None or operands.has_columns_in_lanes(self.lanes):
            return None
        is_long = program.typical(operands.space.volume(operands.depth), {}) >= _LONG_ROW
        fills_lanes = program.typical(operands.space.extents[contiguous], {}) >= self.lanes // 2
        if not (is_long and fills_lanes):
            return None
        lane_axis = self.depth.names[contiguous]
        groups, terms = self.axes(weight)
        terms.sort(key=lambda axis: (axis in self.unrolled, axis == lane_axis))
        outer, terms = self.depth.take(terms, DEPTH_IN_LANES, in_vectors=True)
        chosen = self.instruction(weight, 4, along_depth=True)
        return self.sum(*chosen, lane_axis, groups + outer, terms)

    def along_columns(self, weight: Affine) -> Sum:
        groups, terms = self.axes(weight)
        last = self.depth.extents[terms[-1]]
        is_one_word = self.unrolled in ([], terms[-1:])
        together = next(n for n in (4, 2, 1) if expr.mod(last, n) == 0) if is_one_word else 1
        instruction, left, weight = self.instruction(weight, together, along_depth=False)
        if instruction.depth > 1 and last != instruction.depth:
            terms.insert(-1, self.depth.split(terms[-1], instruction.depth))
        outer, terms = self.depth.take(terms, GROUP, in_vectors=True)
        return self.sum(instruction, left, weight, COLUMNS, groups + outer, terms)

    def in_fixed_point(self) -> Sum | None:
        operands = self.operands
        is_narrow = any(_narrowed(operands.left, dtype) for dtype in (BF16, F16))
        if not (is_narrow and operands.is_quantised and operands.has_columns_in_lanes(self.lanes)):
            return None
        weight = Affine.of(operands, with_addends=True)
        groups, terms = self.axes(weight)
        if (
            not fixed_point.can_multiply(weight, operands.space)
            or (pair := self.pair_among(terms)) is None
        ):
            return None
        terms = [*(axis for axis in self.depth.extents if axis not in (*groups, pair)), pair]
        terms.sort(key=lambda axis: axis in self.unrolled or axis == pair)
        outer, terms = self.depth.take(terms, fixed_point.GROUP)
        instruction = multiplies.BY_NAME["dot-i16"]
        return self.sum(instruction, operands.left, weight, COLUMNS, groups + outer, terms)

    def pair_among(self, terms: list[str]) -> str | None:
        """An axis of two terms for one lane: at best, those from the two halves of a word."""
        depth = self.depth
        fields = [axis for axis in self.fields if depth.names[axis] in terms]
        shifts = [p.offset for p in self.operands.cone(self.operands.right) if p.buffer is None]
        for axis in fields:
            is_half = any(expr.stride_of(shift, axis) == 16 for shift in shifts)
            if is_half and depth.extents[depth.names[axis]] == 2:
                return depth.names[axis]
        last = depth.names[fields[0]] if fields else terms[-1]
        if (extent := depth.extents[last]) == 2:
            return last
        if not isinstance(extent, int) or extent % 2:
            return None
        if not fields:
            depth.split(last, 2)
            return last
        self.unrolled.append(half := depth.split(last, extent // 2))
        return half

    def sum(
        self,
        instruction: Multiply,
        left: Point,
        weight: Affine,
        lane_axis: str,
        groups: list[str],
        terms: list[str],
    ) -> Sum:
        loops = self.lanes, lane_axis, groups, terms, self.unrolled
        return Sum(self.operands, self.depth, instruction, left, weight, *loops)


def choose(builder: GridBuilder, operands: Operands) -> Sum:
    chooser = _Chooser(builder, operands)
    scaled = Affine.of(operands, with_addends=False)
    return chooser.in_fixed_point() or chooser.along_depth(scaled) or chooser.along_columns(scaled)
