"""Finds, in the ops on attention's scores, the conditions that hide a key from a query."""

import math
from typing import NamedTuple

from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL
from fxmlir.passes.schedule import scalars
from fxmlir.passes.schedule.grids import BlockLowering
from fxmlir.passes.space import Point, Space


def _is(point: Point, name: str) -> bool:
    return point.buffer is None and point.definition.name == name


def _is_minus_infinity(point: Point) -> bool:
    """Whatever the product, as long as that is finite."""
    if _is(point, "fx.constant"):
        return bool(point.definition.attrs["value"] == -math.inf)
    passes_on = _is(point, "fx.add") or _is(point, "fx.cast")
    return passes_on and any(map(_is_minus_infinity, point.operands))


class _Condition(NamedTuple):
    """A key can be seen only where the point does not have this value."""

    point: Point
    hiding: float


class Mask:
    def __init__(self, space: Space, score: Point) -> None:
        self.from_product = set(space.products)
        for point in space.unique_points():
            if not self.from_product.isdisjoint(point.operands):
                self.from_product.add(point)
        self.conditions = self._find(score)

    def _find(self, score: Point) -> list[_Condition]:
        """Those that need no product."""
        if score not in self.from_product or not score.definition.type.dtype.is_float:
            return []
        operands = score.operands
        if _is(score, "fx.cast"):
            return self._find(operands[0])
        if _is(score, "fx.add"):
            biases = [_Condition(x, -math.inf) for x in operands if x not in self.from_product]
            return biases + [condition for x in operands for condition in self._find(x)]
        if _is(score, "fx.select") and operands[0] not in self.from_product:
            condition, if_true, if_false = operands
            if _is_minus_infinity(if_false):
                return [_Condition(condition, hiding=False), *self._find(if_true)]
            if _is_minus_infinity(if_true):
                return [_Condition(condition, hiding=True), *self._find(if_false)]
        return []

    def visible(self, lowering: BlockLowering) -> ir.Value | None:
        """False where a key is hidden. None if none is known to be."""
        found = None
        for point, hiding in self.conditions:
            is_bool = point.definition.type.dtype is BOOL
            test = scalars.apply("xor" if is_bool else "ne", lowering.of(point), hiding)
            found = test if found is None else scalars.apply("and", found, test)
        return found
