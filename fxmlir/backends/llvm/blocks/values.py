"""Computes the scalar ops of a grid at a place in a block, each where it is first needed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass

from fxmlir.backends.llvm import control, lookups, narrow
from fxmlir.backends.llvm.blocks.places import LANE, Array, Place
from fxmlir.backends.llvm.instructions import Instructions
from fxmlir.backends.llvm.lanes import Lanes, constant, make, shuffle
from fxmlir.backends.llvm.position import Indices
from fxmlir.dialects import kernel
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, I8, I16, I32, DType
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel import blocks
from fxmlir.dialects.kernel.vectors import CACHE_LINE
from fxmlir.dialects.kernel.views import AddressedOp

# Bytes: a line that is needed within so many belongs in the nearest cache. That cache can wait for
# only a few lines at once, so a stream from memory is faster by way of the next one.
_SOON = 512


@dataclass(frozen=True)
class _Definition:
    """What is read of an op, once for all the places at which it is computed."""

    op: ir.Operation
    name: str
    operands: list[ir.Value]
    expressions: list[Size]  # its offset, if it has one, and then its conditions

    @classmethod
    def of(cls, op: ir.Operation) -> _Definition:
        return cls(op, op.name, blocks.scalar_operands(op), blocks.expressions(op))


class Values:
    def __init__(
        self,
        instructions: Instructions,
        addresses: Mapping[ir.Value, ir.Value],
        read_only: Container[ir.Value],
    ) -> None:
        self.instructions = instructions
        self.addresses = addresses  # of the kernel's buffers
        self.read_only = read_only
        self.held: dict[ir.Value, Array] = {}
        self._definitions: dict[ir.Value, _Definition] = {}

    def at(self, place: Place, root: ir.Value) -> Lanes:
        done: dict[ir.Value, Lanes] = {}
        pending = [root]
        while pending:
            value = pending[-1]
            if value in self.held:
                done[value] = self._load_held(place, value)
            elif value not in done:
                if value not in self._definitions:
                    self._definitions[value] = _Definition.of(value.owner.operation)
                definition = self._definitions[value]
                if missing := [x for x in definition.operands if x not in done]:
                    pending += reversed(missing)
                    continue
                operands = [done[x] for x in definition.operands]
                done[value] = self._shared(place, value, definition, operands)
            pending.pop()
        return done[root]

    def _load_held(self, place: Place, value: ir.Value) -> Lanes:
        array = self.held[value]
        key = value, place.resolve(array.offset)
        if key not in place.emitted:
            place.emitted[key] = array.load(place)
        return place.emitted[key]

    def _shared(
        self, place: Place, value: ir.Value, definition: _Definition, operands: Sequence[Lanes]
    ) -> Lanes:
        """Unrolled copies share what they compute alike, such as a word that holds two weights."""
        resolved = [place.resolve(e) for e in definition.expressions]
        key: Hashable = value, *operands, *resolved
        if key not in place.emitted:
            with definition.op.location:
                place.emitted[key] = self._compute(place, definition, operands, resolved)
        return place.emitted[key]

    def _compute(
        self, place: Place, definition: _Definition, operands: Sequence[Lanes], resolved: list[Size]
    ) -> Lanes:
        if definition.name == "arith.select" and not operands[0].width:  # it can be a branch
            if known := ops.producer(operands[0].ir, "arith.constant"):
                return operands[1 if attributes.get(known, "value") else 2]
            width = max(x.width for x in operands)
            arms = [x.spread(width).ir for x in operands[1:]]
            return make("arith.select", operands[1].dtype, width, operands[0].ir, *arms)
        if definition.name in ("arith.extui", "arith.extsi") and operands[0].dtype in (I8, I16):
            wanted = attributes.dtype_of(definition.op.result.type)
            if wanted.bits >= 32:
                word = narrow.extended(operands[0], signed=definition.name == "arith.extsi")
                return word if wanted is I32 else word.convert("extsi", wanted)
        if not definition.name.startswith("kernel."):
            return self.instructions.emit(definition.op, operands)
        indices = _named(operands)
        if definition.name == "kernel.index":
            return place.position.index(resolved[0], indices)
        if definition.name == "kernel.when":
            return _condition(place, resolved, indices) or constant(1, BOOL)
        dtype = attributes.dtype_of(definition.op.result.type)
        offset, *conditions = resolved
        mask = _condition(place, conditions, indices)
        if mask is None and (found := self._look_up(definition.op, dtype, offset, indices)):
            return found
        load = functools.partial(self._load, place, definition.op, dtype, offset, indices)
        if mask is not None and not mask.width:
            return narrow.from_bits(control.or_zeros(mask, lambda: load(None)), dtype)
        return narrow.from_bits(load(mask), dtype)

    def _look_up(
        self, op: ir.Operation, dtype: DType, offset: Size, indices: Indices
    ) -> Lanes | None:
        """For a load from a small table, at an index that differs from lane to lane."""
        buffer = op.operands[0]
        index = indices.get(str(offset))
        if index is None or not index.width or buffer not in self.read_only or dtype.bits > 32:
            return None
        type_ = types.tensor_of(buffer)
        entries = type_.numel
        if not (isinstance(entries, int) and type_.is_dense and lookups.is_possible(entries)):
            return None
        bits = control.load_input(self.addresses[buffer], narrow.in_memory(dtype), entries)
        padded = shuffle(bits, bits, [lane % entries for lane in range(blocks.TABLE_ENTRIES)])
        return lookups.look_up(narrow.from_bits(padded, dtype), index)

    def _load(
        self,
        place: Place,
        op: ir.Operation,
        dtype: DType,
        offset: Size,
        indices: Indices,
        mask: Lanes | None,
    ) -> Lanes:
        here = place.position
        stored = narrow.in_memory(dtype)
        base = self.addresses[op.operands[0]]
        if mask is None and (addresses := _far_apart(place, base, stored, offset, indices)):
            return control.load_lanes(addresses, stored, here.width)
        access = here.locate(base, stored, offset, indices, mask)
        if isinstance(access.address.type, ir.VectorType):
            return control.load(access.address, stored, access.width, access.mask)
        ahead = AddressedOp(op).prefetch
        if ahead != 0 and _starts_a_line(offset, dtype):
            distance = here.index(place.resolve(ahead), lane0=True)
            level = 1 if isinstance(ahead, int) and ahead <= _SOON else 2
            control.prefetch(
                control.element(access.address, I8, distance), write=False, level=level
            )
        if access.mask is None and op.operands[0] in self.read_only:
            return control.load_input(access.address, stored, access.width)
        return control.load(access.address, stored, access.width, access.mask)

    def store(self, place: Place, stores: Sequence[ir.Operation]) -> None:
        """Every load comes before a store that may overwrite it."""
        operands = [[self.at(place, x) for x in blocks.scalar_operands(op)] for op in stores]
        for op, (x, *indices) in zip(stores, operands, strict=True):
            with op.location:
                self._store(place, op, x, _named(indices))

    def _store(self, place: Place, op: ir.Operation, x: Lanes, indices: Indices) -> None:
        dtype = attributes.dtype_of(op.operands[1].type)
        stored = narrow.in_memory(dtype)
        base = self.addresses[op.operands[0]]
        offset, *conditions = map(place.resolve, blocks.expressions(op))
        mask = _condition(place, conditions, indices)
        with contextlib.ExitStack() as branch:
            if mask is not None and not mask.width:
                branch.enter_context(control.only_if(mask))
                mask = None
            if mask is None and (addresses := _far_apart(place, base, stored, offset, indices)):
                control.store_lanes(
                    addresses, narrow.to_bits(x.spread(place.position.width), dtype)
                )
                return
            access = place.position.locate(base, stored, offset, indices, mask)
            x = x.first() if x.width > access.width else x.spread(access.width)
            control.store(access.address, narrow.to_bits(x, dtype), access.mask)


def _named(indices: Sequence[Lanes]) -> Indices:
    return {f"g{number}": index for number, index in enumerate(indices)}


def _condition(place: Place, conditions: Sequence[Size], indices: Indices) -> Lanes | None:
    """The lanes in which they all hold, or None if that is sure to be all."""
    undecided = kernel.open_conditions(conditions, place.position.ranges)
    if undecided is None:
        return constant(0, BOOL)
    tests = [place.position.index(condition, indices) >= 0 for condition in undecided]
    return functools.reduce(Lanes.__and__, tests) if tests else None


def _far_apart(
    place: Place, base: ir.Value, dtype: DType, offset: Size, indices: Indices
) -> list[ir.Value]:
    """The address of each lane, if they are evenly spaced. Those are best moved one by one."""
    here = place.position
    step = expr.stride_of(offset, LANE)
    if step is None or step in (0, 1) or any(index.width for index in indices.values()):
        return []
    first = control.element(base, dtype, here.index(offset, indices, lane0=True))
    return control.lane_addresses(first, dtype, here.index(step, indices), here.width, here.mask)


def _starts_a_line(offset: Size, dtype: DType) -> bool:
    """False for the later vectors of a tile that lie in one cache line."""
    return dict(expr.terms(offset)).get((), 0) * dtype.bytes % CACHE_LINE == 0
