"""Looks at a product's right operand, and arranges a space so that it is read in order."""

from collections.abc import Iterator

from fxmlir.dialects import expr, program
from fxmlir.dialects.target import Target
from fxmlir.passes.space import Point, Space

_SHORT_FOR_VECTORS = 8


def _cone(point: Point) -> Iterator[Point]:
    """Each after its operands, and perhaps more than once."""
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
