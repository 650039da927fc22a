"""What the analysis finds: a space, which is a set of axes, and the points and stores on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fxmlir.dialects import expr
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.expr import Size
from fxmlir.dialects.types import Tensor
from fxmlir.passes.space.subgraph import Definition, Subgraph

Index = tuple[Size, ...]  # for each dimension of a value, an expression of axes and sizes
_NO_STRIDE = 1 << 62  # of an axis that no access steps along evenly


class Illegal(Exception):
    """These ops cannot share a kernel. The message says why."""


@dataclass(frozen=True, eq=False)
class Output:
    value: ir.Value
    type: Tensor  # with the layout that it is stored in
    target: ir.Value | None = None  # the existing tensor that it overwrites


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


@dataclass(frozen=True)
class Store:
    output: Output
    point: Point
    offset: Size
    axes: frozenset[str]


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

    @property
    def reductions(self) -> list[Point]:
        return [point for point in self.unique_points() if point.reduces]

    @property
    def products(self) -> list[Point]:
        return [point for point in self.reductions if point.definition.name == "fx.contract"]

    @property
    def only_multiplies(self) -> bool:
        """Whether its reductions are all products, which give one element for each of its own."""
        reductions, parallel = self.reductions, self.independent_axes()
        inner = self.extents.keys() - parallel
        in_one_loop = all(r.axes == parallel and set(r.reduces) == inner for r in reductions)
        return bool(reductions) and reductions == self.products and in_one_loop

    def independent_axes(self) -> frozenset[str]:
        """Those that every reduction and every store varies along. They can be parallel."""
        reductions = (point.axes for point in self.reductions)
        return frozenset(self.extents).intersection(*reductions, *(s.axes for s in self.stores))

    def accesses(self) -> list[Access]:
        """Loads and stores, those that matter most to the loop order first."""
        stores = [Access(store.offset, store.axes) for store in self.stores]
        loads = [Access(p.offset, p.axes) for p in self.unique_points() if p.buffer is not None]
        ordered = loads + stores if self.reductions else stores + loads
        return sorted(ordered, key=lambda access: -len(access.axes))

    def stride(self, axis: str) -> int:
        """How far a step along an axis moves the first access that it moves evenly."""
        strides = (expr.stride_of(access.offset, axis) for access in self.accesses())
        return next((abs(self.subgraph.typical(s)) for s in strides if s), _NO_STRIDE)
