"""Analysis: the loop nests, or iteration spaces, in which a set of primitives can be computed.

    y = x - x.sum(1, keepdim=True)        # x is [8, 128]

1. `placement` gives each output an index made of named axes: `y[a1, a2]`. Outputs that can share
   work go into one space.
2. `indices` follows that index back to the loads, and records a *point* for each value at each
   index that it is needed at: `x[a1, a2]`, and `sum[a1, 0]`, which reduces over `a2`.
3. `ordering` makes loops of the axes: `a1` is parallel, and `a2` runs within it.

`fuse` uses the spaces to judge a merge, and `schedule` to emit a kernel. Both add a space for
each check that `checks` finds to be left incomplete.
"""

from collections.abc import Sequence

from fxmlir.passes.space.indices import Walk, Watcher
from fxmlir.passes.space.ordering import order_loops
from fxmlir.passes.space.placement import place
from fxmlir.passes.space.spaces import Illegal, Index, Output, Point, Space, Store
from fxmlir.passes.space.subgraph import Definition, Definitions, Subgraph

__all__ = [
    "Definition",
    "Definitions",
    "Illegal",
    "Index",
    "Output",
    "Point",
    "Space",
    "Store",
    "Subgraph",
    "Walk",
    "plan",
]


def plan(
    subgraph: Subgraph, outputs: Sequence[Output], watcher: Watcher | None = None
) -> list[Space]:
    """Spaces that between them store every output. Each computes from the inputs alone."""
    spaces = place(subgraph, outputs, watcher)
    for space in spaces:
        order_loops(space)
        for store in space.stores:
            if store.output.target is not None:
                _check_overwrite(spaces, space, store)
    return spaces


def _check_overwrite(spaces: Sequence[Space], home: Space, store: Store) -> None:
    """A tensor that is overwritten may be read only at the element that is about to be stored."""
    for space in spaces:
        for point in space.unique_points():
            reads = point.buffer is not None and point.buffer == store.output.target
            if reads and (space is not home or point.offset != store.offset or store.place):
                raise Illegal("it would overwrite elements that are still to be read")
