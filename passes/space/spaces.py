"""What the analysis finds: a space, which is a set of axes, and the points and stores on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, expr, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.types import Shape, Tensor
from fxmlir.dialects.fx import program
from fxmlir.passes.space.subgraph import Definition, Subgraph

Index = tuple[Size, ...]  # for each dimension of a value, an expression of axes and sizes
_NO_STRIDE = 1 << 62  # of an axis that no access steps along evenly


class Illegal(Exception):
    """These ops cannot share a kernel. The message says why."""


class Scatter(NamedTuple):
    """Where an `fx.scatter` puts its elements, and how."""

    position: ir.Value
    follows: tuple[int | None, ...]
    kind: str | None


@dataclass(frozen=True, eq=False)
class Output:
    value: ir.Value
    type: Tensor  # with the layout that it is stored in
    target: ir.Value | None = None  # the existing tensor that it overwrites
    scatter: Scatter | None = None
    # For one that is computed only for its checks, and not stored: the elements that rest on them.
    checked_for: Size | None = None

    @property
    def is_stored(self) -> bool:
        return self.checked_for is None

    @classmethod
    def of(cls, store: ir.Operation) -> Output:
        tensor, scatter = program.stored_to(store), None
        if store.name == "fx.scatter":
            how = (attributes.get(store, key) for key in ("follows", "kind"))
            scatter = Scatter(store.operands[1], *how)
        target = tensor if store.name in fx.WRITES else None
        return cls(store.operands[-1], types.tensor_of(tensor), target, scatter)

    @property
    def values(self) -> tuple[ir.Value, ...]:
        """All that must be computed to store it."""
        return (self.scatter.position, self.value) if self.scatter else (self.value,)

    @property
    def shape(self) -> Shape:
        return types.tensor_of(self.value).shape if self.scatter else self.type.shape

    @property
    def accumulates(self) -> bool:
        return self.scatter is not None and self.scatter.kind is not None


class Request(NamedTuple):
    """A value that is needed at an index."""

    value: ir.Value
    at: Index
    may_be_out_of_range: bool  # both arms of a concat are computed, the one that is not taken too


@dataclass(eq=False)
class Point:
    """One value at one index. It becomes one scalar in the loops."""

    definition: Definition
    index: Index
    operands: Sequence[Point] = ()
    axes: frozenset[str] = frozenset()  # that it varies along
    may_be_out_of_range: bool = False  # see `Request`
    buffer: ir.Value | None = None  # for a load
    # A load's offset, or an iota's value. For a concat, at least 0 where the first arm is taken.
    offset: Size = 0
    reduces: tuple[str, ...] = ()  # the axes that a reduction folds
    scans: str | None = None  # the axis that a scan runs along

    @property
    def is_statistic(self) -> bool:
        """Whether it is an `fx.attend` that gives one number for each row of its scores."""
        return "statistic" in self.definition.attrs


@dataclass(frozen=True)
class Store:
    output: Output
    point: Point
    offset: Size
    axes: frozenset[str]
    place: str | None = None  # for a scatter, the symbol of its index


class Access(NamedTuple):
    """A load or a store."""

    offset: Size
    axes: frozenset[str]


class GatheredIndex(NamedTuple):
    """An index that comes from data. Expressions refer to it by a symbol, such as `v0`."""

    point: Point
    limit: Size  # it is clamped to less than this


@dataclass(eq=False)
class Space:
    """One loop nest: its axes, and the points that are computed in it."""

    subgraph: Subgraph
    extents: dict[str, Size] = field(default_factory=dict)  # of each axis
    points: dict[Request, Point] = field(default_factory=dict)  # a view has its operand's point
    gathered: dict[str, GatheredIndex] = field(default_factory=dict)
    stores: list[Store] = field(default_factory=list)
    # The products inside its attentions, each with the batches and rows at which it is needed.
    scores: dict[ir.Value, set[Index]] = field(default_factory=dict)
    in_order: list[str] = field(default_factory=list)  # the axes of scans, or of duplicates
    # The axes in loop order, outermost first. Threads share out the parallel ones.
    parallel: list[str] = field(default_factory=list)
    inner: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.ranges = self.subgraph.sizes.with_indices(self.extents)

    def axes_of(self, index: Iterable[Size]) -> frozenset[str]:
        names = expr.symbols_of(index)
        indirect = (self.gathered[name].point.axes for name in names if name in self.gathered)
        return names.intersection(self.extents).union(*indirect)

    def volume(self, axes: Iterable[str]) -> Size:
        return expr.product(self.extents[axis] for axis in axes)

    def unique_points(self) -> list[Point]:
        """Each after its operands."""
        return list(dict.fromkeys(self.points.values()))

    def sources(self, point: Point) -> list[Point]:
        """Its operands, and the indices from data that it is read at."""
        indirect = expr.symbols_of((point.offset, *point.index)) & self.gathered.keys()
        return [*point.operands, *(self.gathered[name].point for name in indirect)]

    def stored_points(self, store: Store) -> list[Point]:
        return [store.point, *([self.gathered[store.place].point] if store.place else [])]

    @property
    def reductions(self) -> list[Point]:
        return [point for point in self.unique_points() if point.reduces]

    @property
    def products(self) -> list[Point]:
        computed = (point for point in self.unique_points() if point.buffer is None)
        return [point for point in computed if point.definition.traits.is_product]

    @property
    def accumulates(self) -> bool:
        return any(store.output.accumulates for store in self.stores)

    def independent_axes(self) -> frozenset[str]:
        """Those that every reduction and every store varies along. They can be parallel."""
        reductions = (point.axes for point in self.reductions)
        unordered = frozenset(self.extents).difference(self.in_order)
        return unordered.intersection(*reductions, *(s.axes for s in self.stores))

    def accesses(self) -> list[Access]:
        """Loads and stores, those that matter most to the loop order first."""
        stores = [Access(store.offset, store.axes) for store in self.stores]
        loads = [Access(p.offset, p.axes) for p in self.unique_points() if p.buffer is not None]
        ordered = loads + stores if self.reductions or self.in_order else stores + loads
        return sorted(ordered, key=lambda access: -len(access.axes))

    def walks_on(self, axis: str, outer: str) -> bool:
        """Whether two axes could be one, since everything steps along them as if they were."""
        extent, points = self.extents[axis], self.unique_points()
        offsets = [point.offset for point in points] + [store.offset for store in self.stores]
        steps = ((expr.stride_of(at, axis), expr.stride_of(at, outer)) for at in offsets)
        are_alike = (axis in self.parallel) == (outer in self.parallel)
        are_alike &= all((axis in p.reduces) == (outer in p.reduces) for p in points)
        return are_alike and all(step is not None and step * extent == on for step, on in steps)

    def run_of(self, axes: Sequence[str]) -> Sequence[str]:
        """The last of these axes, with those before it that could be one with it."""
        start = len(axes) - 1
        while start > 0 and self.walks_on(axes[start], axes[start - 1]):
            start -= 1
        return axes[start:]

    def stride(self, axis: str) -> int:
        """How far a step along an axis moves the first access that it moves evenly."""
        strides = (expr.stride_of(access.offset, axis) for access in self.accesses())
        return next((abs(self.subgraph.typical(s)) for s in strides if s), _NO_STRIDE)
