"""Follows an index from a value back to the loads that it is computed from.

An elementwise op asks its operands for the same index, and an index map only changes the index.
A reduction runs over axes that its own index leaves unused, so that a row's statistics and the row
itself share a loop. For `y = x.t() - x.sum(0)[:, None]`, with `x` of shape [128, 8]:

    y[a1, a2]  needs  x.t()[a1, a2]  which is  x[a2, a1]
                and   sum[a1]        which needs  x[a2, a1] for every a2

Where a reshape divides an axis evenly, the axis is *factored* into two, and the walk starts again.
That is how groups of 128 come to nest within a row of 512:

    row[a1]             is  groups[a1 // 128, a1 % 128],  so a1 is factored:
    row[128*a1h + a1l]  is  groups[a1h, a1l]
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fxmlir.dialects.core import expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.types import Shape
from fxmlir.passes.space.spaces import (
    GatheredIndex,
    Illegal,
    Index,
    Output,
    Point,
    Request,
    Space,
    Store,
)
from fxmlir.passes.space.subgraph import Definition, Subgraph

# Is told of each value that is about to be computed at a new index. It may raise, to stop the walk.
Watcher = Callable[["Walk", Definition, Index], None]


class AxisFactored(Exception):
    """A walk has added to its `factors`, and must start again with them."""


class _MatchingDims(NamedTuple):
    """Runs of dimensions, on the two sides of a reshape, that hold the same elements."""

    result: range
    operand: range


@functools.lru_cache(maxsize=1 << 10)
def _matching_dims(result: Shape, operand: Shape) -> list[_MatchingDims]:
    """As short as can be seen: of [6, 5, 4] and [2, 3, 20], 6 matches 2*3 and 5*4 matches 20."""
    ends = {expr.product(operand[:j]): j for j in range(1, len(operand))}
    found, start, operand_start = [], 0, 0
    for end in range(1, len(result)):
        operand_end = ends.get(expr.product(result[:end]), 0)
        if operand_end > operand_start:
            found.append(_MatchingDims(range(start, end), range(operand_start, operand_end)))
            start, operand_start = end, operand_end
    return [*found, _MatchingDims(range(start, len(result)), range(operand_start, len(operand)))]


class Walk:
    """Fills one space with axes and points."""

    def __init__(
        self, subgraph: Subgraph, factors: dict[str, Size], watcher: Watcher | None
    ) -> None:
        self.subgraph, self.watcher = subgraph, watcher
        self.factors = factors  # for each axis that is factored, the extent of its low part
        self.space = Space(subgraph)
        self.computed: set[ir.Value] = set()  # the values that have a point
        self.reuses = 0  # how often a point that varies was found to exist already
        self.open_concats = 0  # those that the walk is in an arm of, and that have two arms
        self._dimensions = 0
        self._whole: set[str] = set()  # the axes that are never factored
        self.depth_axes: frozenset[str] = frozenset()  # of the product whose weight it is in

    # Axes and indices

    def new_index(self, size: Size) -> Size:
        """An index that runs over a dimension of this size, on axes of its own."""

        def axis(name: str, extent: Size) -> Size:
            if extent == 1:
                return 0
            if (low := self.factors.get(name)) is not None:
                high = axis(f"{name}h", expr.floordiv(extent, low))
                return high * low + axis(f"{name}l", low)
            self.space.extents[name] = extent
            self.space.ranges.add_index(name, extent)
            return expr.symbol(name)

        self._dimensions += 1
        return axis(f"a{self._dimensions}", size)

    def whole_index(self, name: str, size: Size) -> Size:
        """Like `new_index`, on one axis that will be replaced by an expression."""
        self.space.extents[name] = size
        self.space.ranges.add_index(name, size)
        self._whole.add(name)
        return 0 if size == 1 else expr.symbol(name)

    def _unravel(self, position: Size, shape: Shape) -> Index:
        """The index at a row-major position. Raises if factoring an axis would spare a division."""
        index = self.space.ranges.unravel(position, shape)
        self._factor_for(index)
        return index

    def _factor_for(self, index: Index, *, allow_shift: bool = False) -> None:
        extents = self.space.extents
        for atom in (atom for i in index for atom in expr.atoms(i) if atom.kind in ("//", "%")):
            inner = expr.as_atom(atom.args[0])
            axis, low = inner.args if inner and inner.kind == "//" else atom.args
            shift = dict(expr.terms(axis)).get((), 0) if allow_shift else 0
            name = expr.as_atom(axis - shift)
            is_whole = name in self._whole or name in self.space.in_order
            if name is not None and name in extents and not is_whole:
                high = expr.exact_quotient(extents[name], low)
                if high not in (None, 1):
                    self.factors[name] = low
                    raise AxisFactored

    def reshaped(self, index: Index, shape: Shape, operand: Shape) -> Index:
        """The index into `operand` of the element that a reshape to `shape` has at `index`."""
        kept = [i for i, size in zip(index, shape, strict=True) if size != 1]
        have, want = (tuple(size for size in s if size != 1) for s in (shape, operand))
        found: list[Size] = []
        for dims in _matching_dims(have, want) if have != want else ():
            strides = types.contiguous_strides([have[d] for d in dims.result])
            position = expr.dot([kept[d] for d in dims.result], strides)
            found += self._unravel(position, tuple(want[d] for d in dims.operand))
        pending = iter(kept if have == want else found)
        return tuple(0 if size == 1 else next(pending) for size in operand)

    def _mapped(self, index_map: Definition, index: Index, operand: Shape) -> Index:
        """The index into an index map's operand."""
        moved = list(index)
        match index_map.name:
            case "fx.reshape":
                return self.reshaped(index, index_map.type.shape, operand)
            case "fx.permute":
                for i, dim in zip(index, index_map.attrs["dims"], strict=True):
                    moved[dim] = i
            case "fx.slice":
                dim, start, step = (index_map.attrs[key] for key in ("dim", "start", "step"))
                moved[dim] = expr.parse(start) + expr.parse(step) * index[dim]
            case "fx.broadcast":
                pass
            case name:
                raise _no_rule(name)
        return tuple(0 if size == 1 else i for i, size in zip(moved, operand, strict=True))

    def _shape(self, value: ir.Value) -> Shape:
        return self.subgraph.definitions[value].type.shape

    def _may_be_out_of_range(self, value: ir.Value, index: Index) -> bool:
        return not all(map(self.space.ranges.within, index, self._shape(value)))

    # Points

    def visit(self, value: ir.Value, index: Index, may_be_out_of_range: bool = False) -> Point:
        """The point for a value at an index, after those of all that it needs.

        It stops at a product, whose operands are for the schedule of its kind to visit.
        """
        subgraph, space = self.subgraph, self.space
        definition = subgraph.definitions[value]
        name, traits = definition.name, definition.traits
        if name == "fx.constant":
            index, may_be_out_of_range = (), False
        request = Request(value, index, may_be_out_of_range)
        if (point := space.points.get(request)) is not None:
            self.reuses += bool(point.axes)
            return point
        is_inside = value in subgraph.inside
        if is_inside and self.watcher is not None:
            self.watcher(self, definition, index)
        point = Point(definition, index, may_be_out_of_range=may_be_out_of_range)
        if not is_inside or traits.is_load:
            point.buffer = definition.operands[0] if is_inside else value
            memory = types.tensor_of(point.buffer) if is_inside else subgraph.layout(value)
            point.offset, point.axes = expr.dot(index, memory.strides), space.axes_of(index)
        elif traits.is_index_map:
            (operand,) = definition.operands
            moved = self._mapped(definition, index, self._shape(operand))
            unsure = may_be_out_of_range and self._may_be_out_of_range(operand, moved)
            point = self.visit(operand, moved, unsure)
        elif name == "fx.per_device":
            chosen = definition.operands[0 if subgraph.target.arithmetic == "cpu" else 1]
            point = self.visit(chosen, index, may_be_out_of_range)
        elif traits.is_elementwise:
            operands = point.operands = []
            for operand in definition.operands:
                operands.append(self.visit(operand, index, may_be_out_of_range))
                point.axes |= operands[-1].axes
            if name == "fx.check" and may_be_out_of_range:  # it fails only within range
                point.axes |= space.axes_of(index)
        elif name == "fx.iota":
            places = {f"d{dim}": i for dim, i in enumerate(index)}
            number = expr.substitute(expr.parse(definition.attrs["value"]), places)
            point.offset = expr.recombine(number)
            point.axes = space.axes_of([point.offset])
        elif name == "fx.concat":
            point = self._concat(point)
        elif name == "fx.gather":
            point = self._gather(point)
        elif name == "fx.reduce":
            self._reduce(point)
        elif traits.is_product:
            self._place_fold(point)
            self._note_scores(point)
        elif name == "fx.scan":
            self._scan(point)
        elif name != "fx.constant":
            raise _no_rule(name)
        space.points[request] = point
        self.computed.add(value)
        return point

    def _concat(self, point: Point) -> Point:
        """Visits the arms that the index can reach. If that is one, its point stands for both."""
        dim, pieces, arms = point.definition.attrs["dim"], point.definition.operands, []
        first = self._shape(pieces[0])[dim]
        if self._unpack_halves(point, dim):
            return point
        point.offset = first - 1 - point.index[dim]
        reached = [not self.space.ranges.nonnegative(e) for e in (-point.offset - 1, point.offset)]
        self.open_concats += all(reached)
        for piece, start, wanted in zip(pieces, (0, first), reached, strict=True):
            if wanted:
                at = 0 if self._shape(piece)[dim] == 1 else point.index[dim] - start
                index = (*point.index[:dim], at, *point.index[dim + 1 :])
                arms.append(self.visit(piece, index, self._may_be_out_of_range(piece, index)))
        self.open_concats -= all(reached)
        if len(arms) == 1:
            return arms[0]
        point.operands = arms
        point.axes = self.space.axes_of([point.offset]).union(*(arm.axes for arm in arms))
        return point

    def _unpack_halves(self, point: Point, dim: int) -> bool:
        """In a weight such as `cat([w & 15, w >> 4], -1)`, gives the choice of half an axis.

        Both halves are then read at one index, so that each byte of `w` is loaded once.
        """
        pieces, along = point.definition.operands, self.space.axes_of([point.index[dim]])
        first, second = (self._shape(piece)[dim] for piece in pieces)
        if point.may_be_out_of_range or first != second or not along or along - self.depth_axes:
            return False
        half, at = self._unravel(point.index[dim], (2, first))
        if expr.as_atom(half) not in along:
            return False
        index = (*point.index[:dim], at, *point.index[dim + 1 :])
        point.offset, point.operands = -half, [self.visit(piece, index) for piece in pieces]
        point.axes = along.union(*(arm.axes for arm in point.operands))
        return True

    def _gather(self, point: Point) -> Point:
        """Visits the table at the gathered index: an iota's expression, or else a symbol."""
        (table, indices), ranges = point.definition.operands, self.space.ranges
        dim, rank = point.definition.attrs["dim"], len(self._shape(indices))
        inner, limit = point.index[dim : dim + rank], self._shape(table)[dim]
        unsure = point.may_be_out_of_range and self._may_be_out_of_range(indices, inner)
        source = self.visit(indices, inner, unsure)
        if source.definition.name == "fx.iota" and source.buffer is None:
            self._factor_for((at := ranges.substitute(source.offset, {}),), allow_shift=True)
            at = ranges.maximum(ranges.minimum(at, limit - 1), 0)
        else:
            at = expr.symbol(self._symbol_for(GatheredIndex(source, limit)))
        index = (*point.index[:dim], 0 if limit == 1 else at, *point.index[dim + rank :])
        unsure = point.may_be_out_of_range and self._may_be_out_of_range(table, index)
        return self.visit(table, index, unsure)

    def _symbol_for(self, wanted: GatheredIndex) -> str:
        gathered = self.space.gathered
        name = next((n for n, known in gathered.items() if known == wanted), f"v{len(gathered)}")
        gathered[name] = wanted
        self.space.ranges.add_index(name, wanted.limit)
        return name

    def store(self, output: Output, index: Index) -> Store:
        """Visits all that an output needs, at an index into its value."""
        space, shape, place = self.space, output.type.shape, None
        point, axes = self.visit(output.value, index), space.axes_of(index)
        if output.scatter is not None:
            position, follows, kind = output.scatter
            indexed = [size for size, dim in zip(shape, follows, strict=True) if dim is None]
            wanted = GatheredIndex(self.visit(position, index), expr.product(indexed) + 1)
            chosen = iter(
                space.ranges.unravel(expr.symbol(place := self._symbol_for(wanted)), indexed)
            )
            if kind is not None:
                apart = space.axes_of(index[dim] for dim in follows if dim is not None)
                space.in_order += [axis for axis in space.extents if axis in axes - apart]
            index = tuple(next(chosen) if dim is None else index[dim] for dim in follows)
        return Store(output, point, expr.dot(index, output.type.strides), axes, place)

    def _scan(self, point: Point) -> None:
        space, dim = self.space, point.definition.attrs["dim"]
        axis, others = expr.as_atom(point.index[dim]), point.index[:dim] + point.index[dim + 1 :]
        is_own = axis is not None and axis in space.extents and axis not in space.axes_of(others)
        if point.may_be_out_of_range or not is_own:
            raise Illegal("a scan's result is read in another order than it is made in")
        point.scans, point.axes = str(axis), space.axes_of(point.index)
        space.in_order += [str(axis)] * (axis not in space.in_order)
        point.operands = [self.visit(point.definition.operands[0], point.index)]

    def _place_fold(self, point: Point) -> None:
        """Gives a reduction or a product the axes of its result."""
        is_gathered = not expr.symbols_of(point.index).isdisjoint(self.space.gathered)
        if point.may_be_out_of_range or is_gathered:
            raise Illegal("a reduction's result is concatenated or gathered")
        point.axes = self.space.axes_of(point.index)

    def _note_scores(self, point: Point) -> None:
        """Two `fx.attend`s share work if their scores come from one product, at the same rows."""
        if point.definition.name != "fx.attend":
            return
        sources = self.subgraph.ancestors(point.definition.operands[:1])
        for value in sources.union(point.definition.operands[:1]):
            if value in self.subgraph.inside and ops.producer(value, "fx.contract"):
                rows = self.space.scores.setdefault(value, set())
                self.reuses += point.index[:2] in rows
                rows.add(point.index[:2])

    def _reduce(self, point: Point) -> None:
        space = self.space
        (operand,) = point.definition.operands
        dims = point.definition.attrs["dims"]
        self._place_fold(point)
        unused = [axis for axis in space.extents if axis not in point.axes]
        along = self._index_over(tuple(self._shape(operand)[dim] for dim in dims), unused)
        point.reduces = tuple(axis for axis in space.extents if axis in space.axes_of(along))
        places = dict(zip(dims, along, strict=True))
        index = tuple(places.get(dim, i) for dim, i in enumerate(point.index))
        point.operands = [self.visit(operand, index)]

    def _index_over(self, shape: Shape, axes: Sequence[str]) -> Index:
        """An index that runs over a shape: on the last run of `axes` that fits, or on new ones."""
        for run in (axes[i:j] for j in range(len(axes), 0, -1) for i in range(j)):
            if self.space.volume(run) == expr.product(shape):
                extents = tuple(self.space.extents[axis] for axis in run)
                return self.reshaped(tuple(map(expr.symbol, run)), extents, shape)
        return tuple(map(self.new_index, shape))


def _no_rule(name: str) -> Unsupported:
    return Unsupported(f"'{name}' has no rule for the indices at which it reads its operands")
