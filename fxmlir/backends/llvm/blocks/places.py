"""A place in the loops over a block, and the arrays in which a thread holds blocks.

Each block axis is bound to an expression of loop counters. Sixteen lanes along `n` make it
`16*t + lane`, so a packed weight's offset `4096*(n // 16) + n % 16` simplifies to `4096*t + lane`,
which is one vector load.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fxmlir.backends.llvm import control, narrow
from fxmlir.backends.llvm.control import FirstLanes
from fxmlir.backends.llvm.lanes import Lanes, constant, lanes_type
from fxmlir.backends.llvm.position import Position
from fxmlir.backends.llvm.workspace import Workspace
from fxmlir.dialects.core import expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, I8, I64, DType
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.kernel.blocks import Axis
from fxmlir.dialects.kernel.vectors import CACHE_LINE, TRANSPOSED

LANE = "<lane>"  # no size or axis can have these names
_MERGED = "<merged>"
_COUNTER = "<counter{}>"
_CACHE_SETS_APART = 512  # bytes: rows a multiple of this apart would share few sets of a cache


def remainders(extent: Size, step: int) -> set[int | None]:
    """What may be left of an extent after whole steps. None stands for any amount."""
    atom = expr.as_atom(extent)
    if atom is not None and atom.kind == "min":
        return remainders(atom.args[0], step) | remainders(atom.args[1], step)
    rest = expr.mod(extent, step)
    return {rest if isinstance(rest, int) else None}


def clamped(at: Size, extent: Size, step: int) -> Size:
    """A row or column of a tile. Only a last tile can reach past the extent."""
    return at if remainders(extent, step) == {0} else expr.minimum(at, extent - 1)


@dataclass(frozen=True)
class Place:
    position: Position  # has the sizes, the grid's and loops' axes, and the counters
    axes: Mapping[str, Size] = field(default_factory=dict)  # the block axes that are bound
    # What has been emitted in this scope and those around it, by what it was computed from.
    emitted: ChainMap[Hashable, Lanes] = field(default_factory=ChainMap)

    def resolve(self, e: Size) -> Size:
        """In terms of the counters."""
        if expr.symbols(e).isdisjoint(self.axes):
            return e
        return self.position.ranges.substitute(e, self.axes)

    def index(self, e: Size) -> Lanes:
        """The value of a resolved expression in the first lane."""
        if isinstance(e, int):
            return constant(e, I64)
        if shift := dict(e.terms).get(()):
            return self.index(e - shift) + shift
        if e not in self.emitted:
            self.emitted[e] = self.position.index(e, lane0=True)
        return self.emitted[e]

    def at(self, **axes: Size) -> Place:
        return replace(self, axes={**self.axes, **axes})

    def scope(self) -> Place:
        """For the body of a branch, whose values cannot be used after it."""
        return replace(self, emitted=self.emitted.new_child())

    def in_lanes(
        self, axis: str, first: Size, width: int, mask: FirstLanes | None = None, step: Size = 1
    ) -> Place:
        """With `width` lanes along an axis. Vectors of another width or mask need another scope."""
        here = self.position
        if (here.width, here.mask) != (width, mask):
            names = {**here.names, LANE: constant(0, I64)}
            ranges = here.ranges.with_indices({LANE: width})
            here = Position(names, ranges, axis=LANE, width=width, mask=mask)
        return Place(here, {**self.axes, axis: first + step * expr.symbol(LANE)}, self.emitted)

    def naming(self, name: str, value: Lanes, limit: Size | None) -> Place:
        """A scope with one more name, which is below `limit`."""
        ranges = self.position.ranges.with_indices({} if limit is None else {name: limit})
        names = {**self.position.names, name: value}
        here = replace(self.position, names=names, ranges=ranges)
        return Place(here, self.axes, self.emitted.new_child())

    def _counting(self, value: Lanes, limit: int) -> tuple[Place, Size]:
        name = _COUNTER.format(len(self.position.names))
        return self.naming(name, value, limit), expr.symbol(name)

    @contextlib.contextmanager
    def loop(self, start: Size, stop: Size, limit: int) -> Iterator[tuple[Place, Size]]:
        """Gives its counter. The bounds are resolved, and `stop` is at most `limit`."""
        if (start, stop) == (0, 1):
            yield self.scope(), 0
            return
        with control.loop(self.index(start), self.index(stop)) as counter:
            yield self._counting(counter, limit)

    @contextlib.contextmanager
    def along(self, axes: Sequence[Axis]) -> Iterator[Place]:
        """Loops over each point of these axes."""
        with contextlib.ExitStack() as loops:
            here = self
            for axis in axes:
                loop = here.loop(0, here.resolve(axis.extent), axis.size)
                here, counter = loops.enter_context(loop)
                here = here.at(**{axis.name: counter})
            yield here

    def in_vectors(self, axis: Axis, width: int, body: Callable[[Place, Size], None]) -> None:
        """Calls `body` for the whole vectors, and for a masked one. It gets the vector's number."""
        extent = self.resolve(axis.extent)
        whole = expr.floordiv(extent, width)
        if axis.size >= width:
            with self.loop(0, whole, axis.size // width) as (inside, number):
                body(inside.in_lanes(axis.name, width * number, width), number)
        if not (left_over := remainders(extent, width) - {0}):
            return
        if isinstance(extent, int):
            tail = FirstLanes(extent % width, width)
            body(self.scope().in_lanes(axis.name, width * whole, width, tail), whole)
            return
        count = self.index(extent - width * whole)
        with control.only_if(count > 0):
            inside, number = self._counting(self.index(whole), -(-axis.size // width))
            known = left_over.pop() if len(left_over) == 1 else None
            tail = FirstLanes(known or count, width)
            body(inside.in_lanes(axis.name, width * number, width, tail), number)

    def apart(self, axes: Sequence[Axis]) -> Place:
        """Binds these axes, given the place along `as_one` of them."""
        index = self.position.ranges.unravel(self.axes[_MERGED], [axis.size for axis in axes])
        return self.at(**{axis.name: at for axis, at in zip(axes, index, strict=True)})

    def each(
        self,
        axes: Sequence[Axis],
        lanes: int,
        body: Callable[[Place], None],
        *,
        merged: int = 1,
    ) -> None:
        """Calls `body` for all of a block, with vectors along its last `merged` axes."""
        if merged > 1:
            whole = as_one(axes[-merged:])
            self.each([*axes[:-merged], whole], lanes, lambda at: body(at.apart(axes[-merged:])))
        elif not axes or axes[-1].size == 1:
            with self.along(axes) as point:
                body(point)
        else:
            with self.along(axes[:-1]) as inside:
                inside.in_vectors(axes[-1], width_for(axes[-1], lanes), lambda at, _: body(at))


def as_one(axes: Sequence[Axis]) -> Axis:
    """All but the first must be whole."""
    inside_each = math.prod(axis.size for axis in axes[1:])
    return Axis(_MERGED, axes[0].extent * inside_each, axes[0].size * inside_each)


def width_for(axis: Axis, lanes: int) -> int:
    """A short axis takes a short vector."""
    return min(lanes, 1 << (axis.size - 1).bit_length())


class Array:
    """A block in a thread's own memory. It has room for whole last vectors, both ways round."""

    def __init__(
        self, workspace: Workspace, dtype: DType, axes: Sequence[Axis], lanes: int
    ) -> None:
        self.dtype = dtype
        self.axes = list(axes)
        shape = [axis.size for axis in axes]
        if shape:
            shape[-1] += -shape[-1] % width_for(axes[-1], lanes)
        strides = list(types.contiguous_strides(shape))
        if len(shape) > 1 and expr.mod(strides[0] * dtype.bytes, _CACHE_SETS_APART) == 0:
            strides[0] += CACHE_LINE // dtype.bytes
        self.offset = expr.dot([expr.symbol(axis.name) for axis in axes], strides)
        self.row_length = expr.evaluate(strides[0], {}) if shape else 1
        if len(shape) > 1:
            shape[0] += -shape[0] % TRANSPOSED
        count = self.row_length * shape[0] if shape else 1
        self.base = workspace.array(narrow.in_memory(dtype), count + lanes)

    def _address(self, place: Place, offset: Size) -> ir.Value:
        return control.element(self.base, narrow.in_memory(self.dtype), place.index(offset))

    def _locate(self, place: Place) -> tuple[Size, Size]:
        """The distance between lanes, and the offset of the first."""
        step, first = expr.factor_out(place.resolve(self.offset), LANE)
        require(LANE not in expr.symbols(first), "a block's lanes must be evenly spaced")
        return step, first

    def clear(self, place: Place, start: Size, stop: Size) -> None:
        """Sets a range of its first axis to 0."""
        length = place.index((stop - start) * self.row_length * self.dtype.bytes)
        operands = self._address(place, start * self.row_length), constant(0, I8).ir, length.ir
        not_volatile = ir.IntegerAttr.get(lanes_type(BOOL, 0), 0)
        ops.create("llvm.intr.memset", [], operands, {"isVolatile": not_volatile})

    def load(self, place: Place) -> Lanes:
        stored = narrow.in_memory(self.dtype)
        step, first = self._locate(place)
        address = self._address(place, first)
        width = place.position.width
        if step in (0, 1):
            bits = control.load(address, stored, width if step else 0)
        else:
            tail = place.position.mask
            addresses = control.lane_addresses(address, stored, place.index(step), width, tail)
            bits = control.load_lanes(addresses, stored, width)
        return narrow.from_bits(bits, self.dtype)

    def store(self, place: Place, x: Lanes) -> None:
        step, first = self._locate(place)
        address = self._address(place, first)
        bits = narrow.to_bits(x.spread(place.position.width) if step else x, self.dtype)
        if step in (0, 1):
            control.store(address, bits.first() if bits.width and not step else bits)
        else:
            apart = place.index(step)
            tail = place.position.mask
            lanes = control.lane_addresses(address, bits.dtype, apart, bits.width, tail)
            control.store_lanes(lanes, bits)


def unrolled(place: Place, axes: Sequence[Axis]) -> Iterator[Place]:
    """Each point of axes whose extents are their sizes."""
    for point in itertools.product(*(range(axis.size) for axis in axes)):
        yield place.at(**{axis.name: at for axis, at in zip(axes, point, strict=True)})
