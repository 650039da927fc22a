"""Finds, in the ops on attention's scores, the conditions that hide a key from a query."""

import functools
import math

from fxmlir.dialects.core.bindings import ir
from fxmlir.passes.schedule import scalars
from fxmlir.passes.schedule.grids import BlockLowering
from fxmlir.passes.space import Point


def _is(point: Point, name: str) -> bool:
    return point.buffer is None and point.definition.name == name


def _is_minus_infinity(point: Point) -> bool:
    """Whatever the product, as long as that is finite."""
    if _is(point, "fx.constant"):
        return bool(point.definition.attrs["value"] == -math.inf)
    passes_on = _is(point, "fx.add") or _is(point, "fx.cast")
    return passes_on and any(map(_is_minus_infinity, point.operands))


class Mask:
    def __init__(self, lowering: BlockLowering) -> None:
        self.lowering = lowering
        self.from_product = set(lowering.space.products)
        for point in lowering.space.unique_points():
            if not self.from_product.isdisjoint(point.operands):
                self.from_product.add(point)

    def _conditions(self, score: Point) -> list[ir.Value]:
        """Each is true wherever the score can be above -inf, and needs no product."""
        if score not in self.from_product or not score.definition.type.dtype.is_float:
            return []
        operands = score.operands
        if _is(score, "fx.cast"):
            return self._conditions(operands[0])
        if _is(score, "fx.add"):
            biases = (self.lowering.of(x) for x in operands if x not in self.from_product)
            found = [scalars.apply("ne", bias, -math.inf) for bias in biases]
            return found + [condition for x in operands for condition in self._conditions(x)]
        if _is(score, "fx.select") and operands[0] not in self.from_product:
            condition, if_true, if_false = operands
            if _is_minus_infinity(if_false):
                return [self.lowering.of(condition), *self._conditions(if_true)]
            if _is_minus_infinity(if_true):
                opposite = scalars.apply("xor", self.lowering.of(condition), 1)
                return [opposite, *self._conditions(if_false)]
        return []

    def visible(self, score: Point) -> ir.Value | None:
        """False where a key is hidden. None if none is known to be."""
        conditions = self._conditions(score)
        return (
            functools.reduce(functools.partial(scalars.apply, "and"), conditions)
            if conditions
            else None
        )
