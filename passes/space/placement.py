"""Chooses for each output a space, and the index at which it is stored there.

The first output gets new axes. Each later one joins a space only if it shares work there, so its
index must be one under which the two walks meet. With `x` of shape [8, 128]:

    e = x.exp();  s = e.sum(1, keepdim=True);  return e / s, s, e * 2

    e / s    starts the space, at [a1, a2]
    e * 2    is not computed yet. The *candidates* for its index are those of the points that have
             its sizes. Under the first, [a1, a2], it finds `e` computed already, and so it stays.
    s        is computed already, at [a1, 0], and is stored from there.

An output that shares nothing with any space starts another.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.types import Shape, Tensor
from fxmlir.passes.space.indices import AxisFactored, Walk, Watcher
from fxmlir.passes.space.ordering import order_loops
from fxmlir.passes.space.spaces import Illegal, Index, Output, Space
from fxmlir.passes.space.subgraph import Subgraph

_CANDIDATES_TRIED = 2  # enough to tell the two dimensions of a square apart


class _Choice(NamedTuple):
    """How an output is placed, in terms that still hold once an axis is factored."""

    output: Output
    candidate: int | None = None  # None for the first output, and for one that is computed already


def covers(space: Space, index: Index, shape: Shape) -> bool:
    """Whether an index reaches each element of a shape exactly once."""
    position, axes = expr.dot(index, types.contiguous_strides(shape)), space.axes_of(index)
    strides = {axis: expr.stride_of(position, axis) or 0 for axis in axes}
    linear = sum(stride * expr.symbol(axis) for axis, stride in strides.items()) == position
    extents = tuple(space.extents[axis] for axis in strides)
    reached = Tensor(extents, BOOL, tuple(strides.values()))
    return linear and reached.numel == expr.product(shape) and reached.is_dense


class _Draft:
    """A space that outputs are being added to, and the choices that would make it again."""

    def __init__(self, walk: Walk) -> None:
        self.walk, self.space = walk, walk.space
        self.choices: list[_Choice] = []

    def candidates(self, shape: Shape) -> list[Index]:
        """Indices at which an output of this shape might share work, from the last point back."""
        wanted = tuple(size for size in shape if size != 1)
        points = [point for point in reversed(self.space.unique_points()) if point.axes]
        known = dict.fromkeys((point.index, point.definition.type.shape) for point in points)
        found: dict[Index, None] = {}
        for index, sizes in known:
            dims = [dim for dim, size in enumerate(sizes) if size != 1]
            for chosen in itertools.combinations(dims, len(wanted)):
                if tuple(sizes[dim] for dim in chosen) == wanted:
                    part = tuple(index[dim] for dim in chosen)
                    found[self.walk.reshaped(part, wanted, shape)] = None
        for index, sizes in known if not found else ():
            if expr.product(sizes) == expr.product(shape):
                return [self.walk.reshaped(index, sizes, shape)]
        return list(found)

    def index_for(self, choice: _Choice) -> Index | None:
        space, value, shape = self.space, choice.output.value, choice.output.shape
        if not space.stores:
            return tuple(map(self.walk.new_index, shape))
        if choice.candidate is not None:
            usable = [index for index in self.candidates(shape) if covers(space, index, shape)]
            return usable[choice.candidate] if choice.candidate < len(usable) else None
        parallel = space.independent_axes()
        computed = (r.at for r in space.points if r.value == value and not r.may_be_out_of_range)
        covering = (index for index in computed if index and covers(space, index, shape))
        return next((index for index in covering if parallel <= space.axes_of(index)), None)

    def add(self, choice: _Choice) -> bool:
        """Returns whether the output has that place, and belongs there."""
        space, output = self.space, choice.output
        if (index := self.index_for(choice)) is None:
            return False
        reuses = self.walk.reuses
        space.stores.append(self.walk.store(output, index))
        axes = space.axes_of(index)
        self.choices.append(choice)
        shares_work = choice.candidate is None or self.walk.reuses > reuses
        # Where nothing is reduced, a smaller output would only take parallelism away.
        folds = bool(space.reductions) or any(p.is_statistic for p in space.products)
        return shares_work and (axes == frozenset(space.extents) or folds)

    def varies_in_any(self, values: set[ir.Value]) -> bool:
        """Whether one of these values has a point here that is not a scalar."""
        points = self.space.points.items()
        return not values.isdisjoint(self.space.scores) or any(
            request.value in values and point.axes for request, point in points
        )

    def joined_by(self, output: Output) -> _Draft | None:
        """A draft with one more output, if that shares work with those that are here."""
        if output.accumulates or self.space.accumulates:  # which takes loops of its own
            return None
        if output.scatter is None and self.add(_Choice(output)):
            return self
        walk = self.walk
        for candidate in range(_CANDIDATES_TRIED):
            choices = [*self.choices, _Choice(output, candidate)]
            with contextlib.suppress(Illegal):
                if joined := _draft(walk.subgraph, choices, dict(walk.factors), walk.watcher):
                    order_loops(joined.space)
                    return joined
        return None


def _draft(
    subgraph: Subgraph,
    choices: Sequence[_Choice],
    factors: dict[str, Size],
    watcher: Watcher | None,
) -> _Draft | None:
    """A new space with these outputs, unless one of them does not belong where it is put."""
    while True:
        draft = _Draft(Walk(subgraph, factors, watcher))
        with contextlib.suppress(AxisFactored):
            return draft if all(map(draft.add, choices)) else None


def place(subgraph: Subgraph, outputs: Sequence[Output], watcher: Watcher | None) -> list[Space]:
    """Spaces that between them store every output. Their loops are yet to be ordered."""
    outputs = [output for output in outputs if 0 not in output.shape]
    # Those that others are computed from go last, since they will be computed by then.
    needed = subgraph.ancestors(v for o in outputs for v in o.values) if len(outputs) > 1 else set()
    outputs.sort(key=lambda o: (o.value in needed, -subgraph.typical(expr.product(o.shape))))
    drafts: list[_Draft] = []
    for output in outputs:
        cone = subgraph.ancestors(output.values).union(output.values) if drafts else set()
        for i, draft in enumerate(drafts):
            if draft.varies_in_any(cone) and (joined := draft.joined_by(output)):
                drafts[i] = joined
                break
        else:
            alone = _draft(subgraph, [_Choice(output)], {}, watcher)
            assert alone is not None
            drafts.append(alone)
    return [draft.space for draft in drafts]
