"""Emits the ops between a quantised weight and its product, without rounding them to 16 bits."""

from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BF16, F16, U8, Category, DType
from fxmlir.passes.schedule import scalars
from fxmlir.passes.schedule.grids import BlockLowering, GridBuilder, Places
from fxmlir.passes.schedule.matmul.operands import Operands
from fxmlir.passes.space import Point


class OperandLowering(BlockLowering):
    def __init__(self, builder: GridBuilder, operands: Operands, places: Places) -> None:
        super().__init__(builder, operands.space, places)
        self.unpacked: set[Point] = set()
        if operands.is_quantised:
            weight = operands.weight
            for point in operands.cone(operands.right):
                if point is weight or not self.unpacked.isdisjoint(point.operands):
                    self.unpacked.add(point)

    def cast(self, point: Point) -> ir.Value:
        (source,) = point.operands
        target = point.definition.type.dtype
        if source not in self.unpacked or target.bits < 32:
            return super().cast(point)
        source = _before_narrowing(source)
        return scalars.cast(self.values[source], source.definition.type.dtype, target)


def _limits(dtype: DType) -> tuple[int, int]:
    least = dtype.wrap(1 << dtype.bits - 1) if dtype is not U8 else 0
    return least, least + (1 << dtype.bits) - 1


def _bounds(point: Point) -> tuple[int, int]:
    """Of an integer, as they follow from the masks and shifts that take a field out of it."""
    limits = _limits(point.definition.type.dtype)
    categories = {x.definition.type.dtype.category for x in point.operands}
    if point.buffer is not None or categories - {Category.INT}:
        return limits
    match point.definition.name, list(map(_bounds, point.operands)):
        case "fx.constant", _:
            least = most = point.definition.attrs["value"]
        case "fx.cast", [(least, most)]:
            pass
        case "fx.concat", [(a, b), (c, d)]:
            least = min(a, c)
            most = max(b, d)
        case "fx.and", [_, (smallest, most)] if smallest >= 0:
            least = 0
        case "fx.shr", [(a, b), (by, also)] if 0 <= by == also < 32:
            least = a >> by
            most = b >> by
        case "fx.sub", [(a, b), (c, d)]:
            least = a - d
            most = b - c
        case _:
            return limits
    return (least, most) if limits[0] <= least and most <= limits[1] else limits


def _before_narrowing(point: Point) -> Point:
    """What a point is a cast of, if a product has no need of that cast."""
    dtype = point.definition.type.dtype
    if point.buffer is not None or point.definition.name != "fx.cast":
        return point
    (source,) = point.operands
    if dtype.category is source.definition.type.dtype.category is Category.INT:
        least, most = _bounds(source)
        low, high = _limits(dtype)
        return source if low <= least and most <= high else point
    if dtype not in (BF16, F16):
        return point
    return source if source.definition.type.dtype.is_float else _before_narrowing(source)
