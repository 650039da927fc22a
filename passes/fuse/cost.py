"""The cost model. Its unit is the time that it takes to move one byte."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from fxmlir.dialects import expr, fx
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.expr import Size
from fxmlir.passes.space import Definition, Point, Space

# A launch takes a few microseconds on either device, and their bandwidths differ a hundredfold.
_LAUNCH = {"cpu": 128 << 10, "cuda": 4 << 20}
_ROWS_TO_FILL = {"cpu": 16, "cuda": 256}
_BYTES_PER_ADDITION = 0.125
_NOT_OVERLAPPED = 0.25  # arithmetic and memory traffic mostly hide each other
_SHORT_ROW = 1 << 14  # elements


def work(definition: Definition) -> int:
    """For each element, in additions."""
    if row := fx.POINTWISE.get(definition.name):
        return row.cost
    free = definition.name in fx.INDEX_MAPS or definition.name in ("fx.constant", "fx.read")
    return 0 if free else 1


def launch(device: str) -> int:
    return _LAUNCH.get(device, _LAUNCH["cuda"])


def _overlap(a: Point, b: Point, extents: dict[str, int]) -> bool:
    """Whether two loads are shifted by less than a contiguous run, so that one hits the cache."""
    if a.buffer != b.buffer or not isinstance(shift := a.offset - b.offset, int):
        return False
    return any(
        expr.stride_of(a.offset, axis) == 1 and abs(shift) < extents[axis] for axis in a.axes
    )


def _nest(space: Space, device: str, typical: Callable[[Size], int]) -> float:
    extents = {axis: typical(space.extents[axis]) for axis in (*space.parallel, *space.inner)}

    def volume(axes: frozenset[str]) -> int:
        total = 1
        for axis in axes:
            total *= extents[axis]
        return total

    # A value is computed again along each parallel axis that lies outside one of its own.
    outer = {axis: frozenset(space.parallel[:i]) for i, axis in enumerate(space.parallel)}
    rows = frozenset(space.parallel)
    loaded: dict[ir.Value, int] = defaultdict(int)
    limits: dict[ir.Value, int] = {}
    loads: list[Point] = []
    additions = 0
    for point in space.unique_points():
        type_, axes = point.definition.type, point.axes.union(point.reduces)
        repeated = rows if space.inner else frozenset().union(*(outer[a] for a in axes))
        if point.buffer is None:
            additions += work(point.definition) * volume(axes | repeated)
        else:
            if not any(_overlap(point, other, extents) for other in loads):
                loaded[point.buffer] += volume(axes) * type_.dtype.bytes
            loads.append(point)
            limits[point.buffer] = typical(type_.numel) * type_.dtype.bytes
            additions += volume(axes | repeated)
    moved = sum(min(count, limits[buffer]) for buffer, count in loaded.items())
    moved += sum(volume(store.axes) * store.output.type.dtype.bytes for store in space.stores)
    shorter, longer = sorted((moved, additions * _BYTES_PER_ADDITION))
    total = longer + shorter * _NOT_OVERLAPPED

    # Long rows can be shared out among threads only if all reductions run over the whole of them.
    inner = frozenset(space.inner)
    splits = all(frozenset(point.reduces) == inner for point in space.reductions)
    if not splits and volume(inner) > _SHORT_ROW:
        total *= max(1.0, _ROWS_TO_FILL.get(device, _ROWS_TO_FILL["cuda"]) / max(volume(rows), 1))
    return total


def kernel(spaces: Sequence[Space], device: str, typical: Callable[[Size], int]) -> float:
    return launch(device) + sum(_nest(space, device, typical) for space in spaces)
