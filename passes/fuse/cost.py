"""The cost model. Its unit is the time that it takes to move one byte.

A kernel costs a launch, and for each of its nests the longer of moving its bytes and doing its
arithmetic, plus a part of the shorter. For `x.exp()` on 1,000 float32 elements:

    bytes         4,000 loaded + 4,000 stored                  = 8,000
    arithmetic    1,000 * (1 for the load + 16 for exp) / 8    = 2,125
    cost          the target's launch + 8,000 + 2,125 / 4
"""

from collections import defaultdict
from collections.abc import Sequence

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.target import Target
from fxmlir.passes.space import Point, Space

_BYTES_PER_ADDITION = 0.125
_NOT_OVERLAPPED = 0.25  # arithmetic and memory traffic mostly hide each other
_SHORT_ROW = 1 << 14  # elements


def _overlap(a: Point, b: Point, extents: dict[str, int]) -> bool:
    """Whether two loads are shifted by less than a contiguous run, so that one hits the cache."""
    if a.buffer != b.buffer or not isinstance(shift := a.offset - b.offset, int):
        return False
    return any(
        expr.stride_of(a.offset, axis) == 1 and abs(shift) < extents[axis] for axis in a.axes
    )


def _nest(space: Space, target: Target) -> float:
    typical = space.subgraph.typical
    extents = {axis: typical(space.extents[axis]) for axis in (*space.parallel, *space.inner)}

    def volume(axes: frozenset[str]) -> int:
        total = 1
        for axis in axes:
            total *= extents[axis]
        return total

    # A value is computed again along each parallel axis that lies outside one of its own.
    outer = {axis: frozenset(space.parallel[:i]) for i, axis in enumerate(space.parallel)}
    rows = frozenset(space.parallel)
    loaded: dict[ir.Value, int] = defaultdict(int)  # bytes, from each buffer
    held: dict[ir.Value, int] = {}  # bytes, in each buffer; to load more than that hits the cache
    loads: list[Point] = []
    additions = 0
    for point in space.unique_points():
        type_, axes = point.definition.type, point.axes.union(point.reduces)
        repeated = rows if space.inner else frozenset().union(*(outer[a] for a in axes))
        if point.buffer is None:
            additions += point.definition.traits.cost * volume(axes | repeated)
        else:
            if not any(_overlap(point, other, extents) for other in loads):
                loaded[point.buffer] += volume(axes) * type_.dtype.bytes
            loads.append(point)
            held[point.buffer] = typical(type_.numel) * type_.dtype.bytes
            additions += volume(axes | repeated)
    moved = sum(min(count, held[buffer]) for buffer, count in loaded.items())
    stores = (store for store in space.stores if store.output.is_stored)
    moved += sum(volume(store.axes) * store.output.type.dtype.bytes for store in stores)
    shorter, longer = sorted((moved, additions * _BYTES_PER_ADDITION))
    total = longer + shorter * _NOT_OVERLAPPED

    # Long rows can be shared out among threads only if all reductions run over the whole of them.
    inner = frozenset(space.inner)
    splits = all(frozenset(point.reduces) == inner for point in space.reductions)
    if not splits and volume(inner) > _SHORT_ROW:
        total *= max(1.0, target.workers / max(volume(rows), 1))
    return total


def _products(space: Space) -> float:
    """Each element of the space pays for its own sum, and nothing else hides behind that."""
    definitions = space.subgraph.definitions
    summed = [point for point in space.products if not point.is_statistic] or space.products
    depths = (definitions[point.definition.operands[0]].type.shape[2] for point in summed)
    terms = sum(depths) * space.volume(space.extents)
    for scores in map(definitions.__getitem__, space.scores):
        terms += scores.type.numel * definitions[scores.operands[0]].type.shape[2]
    return space.subgraph.typical(terms) * _BYTES_PER_ADDITION * _NOT_OVERLAPPED


def of_additions(count: int) -> float:
    """What they add to a kernel that is bound by memory."""
    return count * _BYTES_PER_ADDITION * _NOT_OVERLAPPED


def kernel(spaces: Sequence[Space], target: Target) -> float:
    return target.launch_cost + sum(_nest(space, target) + _products(space) for space in spaces)
