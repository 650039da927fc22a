"""Finds, in the ops on attention's scores, the conditions that hide a key from a query."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, I32
from fxmlir.dialects.kernel import blocks
from fxmlir.passes.schedule import grids, scalars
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


def _may_hide(bias: Point) -> bool:
    """Whether it is worth testing for -inf. One such as ALiBi's `slope * distance` is not."""
    if _is(bias, "fx.cast"):
        return _may_hide(bias.operands[0])
    return bias.definition.type.dtype.is_float and not _is(bias, "fx.mul")


class Condition(NamedTuple):
    """A key can be seen only where the point does not have this value."""

    point: Point
    hiding: float

    def is_visible(self, lowering: BlockLowering) -> ir.Value:
        is_bool = self.point.definition.type.dtype is BOOL
        return scalars.apply("xor" if is_bool else "ne", lowering.of(self.point), self.hiding)


def _from_products(space: Space) -> set[Point]:
    found = set(space.products)
    for point in space.unique_points():
        if not found.isdisjoint(point.operands):
            found.add(point)
    return found


def in_shares(space: Space, share: Point) -> list[Condition]:
    """Those that need no product, and make a share 0."""
    from_product = _from_products(space)
    found = []
    while _is(share, "fx.select") and share.operands[0] not in from_product:
        condition, share, otherwise = share.operands
        if not _is(otherwise, "fx.constant") or otherwise.definition.attrs["value"] != 0:
            break
        found.append(Condition(condition, hiding=False))
    return found


def in_scores(space: Space, score: Point) -> list[Condition]:
    """Those that need no product. The last to be applied comes first, which is a block mask."""
    from_product = _from_products(space)

    def find(point: Point) -> list[Condition]:
        if point not in from_product or not point.definition.type.dtype.is_float:
            return []
        operands = point.operands
        if _is(point, "fx.cast"):
            return find(operands[0])
        if _is(point, "fx.add"):
            biases = (x for x in operands if x not in from_product and _may_hide(x))
            found = [Condition(bias, -math.inf) for bias in biases]
            return found + [condition for x in operands for condition in find(x)]
        if _is(point, "fx.select") and operands[0] not in from_product:
            condition, if_true, if_false = operands
            if _is_minus_infinity(if_false):
                return [Condition(condition, hiding=False), *find(if_true)]
            if _is_minus_infinity(if_true):
                return [Condition(condition, hiding=True), *find(if_false)]
        return []

    return find(score)


def skip_unless_any(is_visible: ir.Value, axes: Sequence[str]) -> None:
    """Goes on to the loop's next step if a condition is false all along these axes.

    It looks only along those that the condition varies along. A block mask has one entry for all
    the keys of a block, and padding one for all its queries.
    """
    sources = list(blocks.cone([is_visible]))
    if not any(map(blocks.is_held, sources)):
        named = expr.symbols_of(e for x in sources for e in blocks.expressions(x.owner.operation))
        axes = [axis for axis in axes if axis in named]
    found = scalars.cast(is_visible, BOOL, I32)
    if axes:
        found = grids.reduce(found, "max", axes)
    ops.create(blocks.CONTINUE_IF, [], [scalars.apply("le", found, 0)])
