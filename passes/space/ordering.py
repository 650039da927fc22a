"""Orders the axes of a space as loops.

A reduction is finished inside the loops that its result varies along, and outside all others. So
axes that more reductions vary along go further out. Among equals, the smallest stride goes
innermost. Not every set of reductions has such an order. For a square `x[a1, a2]`:

    x - x.sum(1, keepdim=True)    for a1: { for a2: sum[a1] += x;  for a2: y = x - sum[a1] }
    x - x.sum(0, keepdim=True)    the same, with a2 outermost
    x - both of them              illegal, since each needs its own axis outermost
"""

from fxmlir.passes.space.spaces import Illegal, Point, Space

Axes = frozenset[str]


def order_loops(space: Space) -> None:
    """Sets its `parallel` and `inner` axes. Raises if a reduction has no place in that order."""
    reductions, independent = space.reductions, space.independent_axes()
    order = list(space.extents)
    if len(order) > 1:
        order.sort(key=lambda a: (-sum(a in r.axes for r in reductions), -space.stride(a)))
    order = [axis for axis in order if axis not in space.in_order] + space.in_order
    space.parallel = [axis for axis in order if axis in independent]
    space.inner = [axis for axis in order if axis not in independent]
    _check_nesting(space)
    if space.in_order or space.accumulates:
        _check_scans(space)


def _check_scans(space: Space) -> None:
    """The running value of a scan exists only in the loop along it, which must be the innermost."""
    order, scanned = (*space.parallel, *space.inner), dict[Point, frozenset[str]]()

    def check(axes: frozenset[str], enclosing: Axes) -> None:
        if axes - {max(enclosing, key=order.index, default=None)}:
            raise Illegal("a scan would have other loops inside its own")

    for point in space.unique_points():
        if space.accumulates and (point.reduces or point.scans):
            raise Illegal("a scatter adds its elements one after another")
        found = frozenset[str]().union(*(scanned[source] for source in space.sources(point)))
        found |= {point.scans} if point.scans else set()
        if point.reduces or point.scans:
            check(found, point.axes.union(point.reduces))
        is_in_a_scan = not point.axes.isdisjoint(space.in_order)
        if point.reduces and (is_in_a_scan or not found <= set(point.reduces)):
            raise Illegal("a scan would have other loops inside its own")
        scanned[point] = frozenset() if point.reduces else found
    for store in space.stores:
        for point in space.stored_points(store):
            check(scanned[point], store.axes)


def _check_nesting(space: Space) -> None:
    order = (*space.parallel, *space.inner)
    # For each point, the axes of each reduction whose result it is computed from directly.
    needed: dict[Point, frozenset[Axes]] = {}

    def check(point: Point, enclosing: Axes) -> None:
        """Within these loops, each reduction that a point needs must have the outermost ones."""
        loops = [axis for axis in order if axis in enclosing]
        if any(axes != frozenset(loops[: len(axes)]) for axes in needed[point]):
            raise Illegal("its reductions run along different axes")

    for point in space.unique_points():
        if point.reduces:
            needed[point] = frozenset([point.axes])
            for each in (point, *point.operands):
                check(each, point.axes.union(point.reduces))
        else:
            needed[point] = frozenset().union(*(needed[source] for source in space.sources(point)))
    for store in space.stores:
        for point in space.stored_points(store):
            check(point, store.axes)
