"""Looks at a product's right operand, and arranges a space so that it is read in order."""

from collections.abc import Iterator

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.dtypes import BF16, F16, U8, Category, DType
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.fx import program
from fxmlir.passes.space import Point, Space

_SHORT_FOR_VECTORS = 8


def _cone(point: Point) -> Iterator[Point]:
    """Each after its operands."""
    seen: set[Point] = set()

    def visit(point: Point) -> Iterator[Point]:
        if point not in seen:
            seen.add(point)
            for operand in point.operands:
                yield from visit(operand)
            yield point

    return visit(point)


def _weight(space: Space, product: Point) -> Point | None:
    """The load that brings most of the right operand's elements."""
    loads = (point for point in _cone(product.operands[1]) if point.buffer is not None)
    return max(loads, key=lambda p: program.typical(space.volume(p.axes), {}), default=None)


def _limits(dtype: DType) -> tuple[int, int]:
    least = dtype.wrap(1 << dtype.bits - 1) if dtype is not U8 else 0
    return least, least + (1 << dtype.bits) - 1


def _bounds(point: Point) -> tuple[int, int]:
    """Of an integer, as they follow from the masks and shifts that take a field out of it."""
    name, limits = point.definition.name, _limits(point.definition.type.dtype)
    if point.buffer is not None or any(
        x.definition.type.dtype.category != Category.INT for x in point.operands
    ):
        return limits
    match name, list(map(_bounds, point.operands)):
        case "fx.constant", _:
            least = most = point.definition.attrs["value"]
        case "fx.cast", [(least, most)]:
            pass
        case "fx.concat", [(a, b), (c, d)]:
            least, most = min(a, c), max(b, d)
        case "fx.and", [_, (smallest, most)] if smallest >= 0:
            least = 0
        case "fx.shr", [(a, b), (by, also)] if 0 <= by == also < 32:
            least, most = a >> by, b >> by
        case "fx.sub", [(a, b), (c, d)]:
            least, most = a - d, b - c
        case _:
            return limits
    return (least, most) if limits[0] <= least and most <= limits[1] else limits


def before_narrowing(point: Point) -> Point:
    """For one of `unpacked`: what it is a cast of, if a product has no need of that cast."""
    dtype = point.definition.type.dtype
    if point.buffer is not None or point.definition.name != "fx.cast":
        return point
    (source,) = point.operands
    if dtype.category is source.definition.type.dtype.category is Category.INT:
        (least, most), limits = _bounds(source), _limits(dtype)
        return source if limits[0] <= least and most <= limits[1] else point
    if dtype not in (BF16, F16):
        return point
    return source if source.definition.type.dtype.is_float else before_narrowing(source)


def unpacked(space: Space) -> set[Point]:
    """The points between quantised weights and their products."""
    found: set[Point] = set()
    for product in space.products:
        weight = _weight(space, product)
        if weight is not None and weight.definition.type.dtype.is_quantised:
            found.add(weight)
            found.update(p for p in _cone(product.operands[1]) if not found.isdisjoint(p.operands))
    return found


def arrange(space: Space, target: Target) -> tuple[str, list[str]]:
    """For a space that only multiplies: its style and its parallel axes. It orders the inner ones.

    Vectors run along the depth or along the columns, whichever the weight is contiguous in.
    """
    weight = _weight(space, space.products[0])

    def stride(axis: str) -> float:
        step = weight and expr.stride_of(weight.offset, axis)
        return abs(program.typical(step, {})) if step else float("inf")

    space.inner.sort(key=stride, reverse=True)
    parallel = sorted(space.parallel, key=stride, reverse=True)
    depth = program.typical(space.volume(space.inner), {})
    is_short = target.processor == "cpu" and depth < _SHORT_FOR_VECTORS
    across = bool(parallel) and (is_short or stride(parallel[-1]) < stride(space.inner[-1]))
    return "columns" if across else "rows", parallel
