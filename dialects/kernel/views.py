"""The attributes of kernel form, each declared once. A view holds nothing but its op."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from typing import Any

from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.declared import (
    Declared,
    OpView,
    flag,
    integer,
    list_of,
    one_of,
    optional,
    pair,
    size,
    string,
)
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import program
from fxmlir.dialects.kernel import sum_exp
from fxmlir.dialects.kernel.tables import ROW_SIZE, Table
from fxmlir.dialects.kernel.tiles import Tile
from fxmlir.dialects.kernel.vectors import Vectors

SCHEDULED = "kernel.target"  # a function that has this attribute is in kernel form
ROLE_NAMES = ("in", "inout", "out", "scratch", "value")  # a `value` is an input passed by value


class Style(enum.StrEnum):
    """How a nest maps to hardware."""

    FLAT = "flat"  # it has no inner axes
    TILED = "tiled"  # likewise, and each of its last two axes is contiguous for some operand
    ROWS = "rows"  # vector lanes run along the innermost inner axis
    COLUMNS = "columns"  # they run along the last parallel axis
    SCALAR = "scalar"  # it has no lanes


class FunctionOp(OpView):
    """A `func.func` in kernel form."""

    processor = Declared(string, name=SCHEDULED)  # `cpu` or `gpu`
    roles = Declared(list_of(string), name="kernel.roles", default=())  # one for each argument
    # In each entry, one of the expressions must be at least 0.
    requires = Declared(list_of(list_of(size)), name="kernel.requires", default=())
    # Expressions that are at least 0 at the sizes for which this schedule is the one to use.
    tuned_for = Declared(list_of(size), name="kernel.tuned_for", default=())
    # Pairs of positions: of a result, and of an input whose memory it may take if that is free.
    overwrites = Declared(list_of(pair), name="kernel.overwrites", default=())

    @property
    def symbols(self) -> program.Symbols:
        found: program.Symbols = attributes.get(self.op, program.KERNEL, {}).get("symbols", {})
        return found

    @property
    def has_fast_numerics(self) -> bool:
        return bool(attributes.get(self.op, program.KERNEL)["numerics"] == "fast")

    @property
    def arguments(self) -> list[ir.Value]:
        return list(ops.body(self.op).arguments)

    @property
    def steps(self) -> list[StepOp]:
        """Its nests, and whatever else stands beside them in a phase."""
        return [StepOp(op) for op in ops.children(self.op) if op.name != "func.return"]

    def declare_scratch(self) -> None:
        """Makes scratch buffers of the arguments that have been added to its block."""
        arguments = self.arguments
        self.roles += ("scratch",) * (len(arguments) - len(self.roles))
        signature = ir.FunctionType.get([argument.type for argument in arguments], [])
        self.op.attributes["function_type"] = ir.TypeAttr.get(signature)


class StepOp(OpView):
    """An op that stands directly in a function. Those of one phase are independent."""

    phase = Declared(integer)

    @property
    def function(self) -> FunctionOp:
        return FunctionOp(self.op.parent)


class NestOp(StepOp):
    axis_names = Declared(list_of(string), name="axes")
    axis_extents = Declared(list_of(size), name="extents")
    parallel_count = Declared(integer, name="parallel")
    style = Declared(one_of(Style, "a style"))
    unroll = Declared(list_of(string), default=())  # short axes that are still to be unrolled
    table = Declared(optional(Table.read), default=None)
    # Its group, and how many of its first axes number the rows. Within a group, a row needs only
    # the same row of earlier phases.
    by_row = Declared(optional(pair), default=None)
    vectors = Declared(Vectors.read)
    _tile = Declared[Any](dict, name="tile")

    @classmethod
    def create(cls, extents: Mapping[str, Size], parallel: int, style: Style, phase: int) -> NestOp:
        """With an empty body, at the current insertion point."""
        nest = cls(ops.create("kernel.nest", regions=1))
        nest.op.regions[0].blocks.append()
        nest.axis_names = tuple(extents)
        nest.axis_extents = tuple(extents.values())
        nest.parallel_count = parallel
        nest.style = style
        nest.phase = phase
        return nest

    @property
    def extents(self) -> dict[str, Size]:
        return dict(zip(self.axis_names, self.axis_extents, strict=True))

    @property
    def parallel(self) -> tuple[str, ...]:
        return self.axis_names[: self.parallel_count]

    @property
    def inner(self) -> tuple[str, ...]:
        return self.axis_names[self.parallel_count :]

    @property
    def tile(self) -> Tile:
        return Tile.read(self._tile, self.extents)

    @tile.setter
    def tile(self, tile: Tile) -> None:
        self._tile = tile

    @property
    def has_vectors(self) -> bool:
        return "vectors" in self.op.attributes

    @property
    def has_tile(self) -> bool:
        return "tile" in self.op.attributes

    @property
    def across(self) -> str | None:
        """The parallel axis that a CPU's lanes run along, if they run along one."""
        if self.style in (Style.ROWS, Style.SCALAR):
            return None
        return next(reversed(self.parallel), None)

    @property
    def lane_axis(self) -> str:
        """The axis that a CPU's innermost loop runs along; empty if it has no axes."""
        return self.across or next(reversed(self.axis_names), "")

    def volume(self, axes: Iterable[str]) -> Size:
        return expr.product(map(self.extents.__getitem__, axes))

    def is_chunked(self, extent: Size) -> bool:
        """Whether an extent depends on a parallel axis, as the length of a chunk does."""
        return not isinstance(extent, int) and not expr.symbols(extent).isdisjoint(self.parallel)

    def for_each_row(self, e: Size) -> list[Size]:
        """An expression of its sizes, in each row of its table."""
        table = self.table
        return [expr.substitute(e, {ROW_SIZE: n}) for n in (table.sizes if table else [0])]


class ScalarOp(OpView):
    """Any op in a nest's body."""

    # The number of the loop of its row that stores its value, for later ones to load.
    cached_by = Declared(optional(integer), name="kernel.cached_by", default=None)
    # Whether it is computed for a whole strip of lanes, ahead of the loops that it is invariant in.
    hoisted = Declared(flag, name="kernel.hoisted", default=False)


class AddressedOp(ScalarOp):
    """A load, a store, a `kernel.index` or a `kernel.when`. The last has no `at`."""

    at = Declared(size)
    when = Declared(list_of(size), default=())  # each must be at least 0
    prefetch = Declared(size, default=0)  # how many bytes ahead to ask for memory
    next_row = Declared(size, default=0)  # how many bytes ahead the row lies that a load asks for
    traffic = Declared(size, default=0)  # a store is non-temporal if so many bytes exceed the cache


class FoldOp(ScalarOp):
    """A reduction or a scan."""

    kind = Declared(string)

    @property
    def combiner(self) -> str:
        """The kind by which its accumulator takes in a term."""
        return "sum" if self.kind == sum_exp.KIND else self.kind


class ReduceOp(FoldOp):
    axes = Declared(list_of(string))
    within = Declared(list_of(string), default=())  # the inner axes that its result varies along
    # After so many terms, a sum moves its total to a second accumulator.
    cascade_every = Declared(optional(integer), default=None)


class ScanOp(FoldOp):
    axis = Declared(string)


class ExpOp(ScalarOp):
    # Whether its operand is at most 0, and a subnormal result may be 0, as in attention's softmax.
    is_share = Declared(flag, name="kernel.share", default=False)


class CheckOp(ScalarOp):
    error = Declared(string)
