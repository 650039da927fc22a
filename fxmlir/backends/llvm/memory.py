"""Loads and stores of a kernel's buffers."""

import contextlib
import functools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fxmlir.backends.llvm import control, narrow
from fxmlir.backends.llvm.lanes import (
    Lanes,
    apply,
    constant,
    joined,
    make,
    shuffle,
    transposed,
    where,
)
from fxmlir.backends.llvm.position import Access, Indices, Position
from fxmlir.dialects import kernel
from fxmlir.dialects.core import expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, I8, I64, DType
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel import vectors
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.vectors import CACHE_LINE, LEAST_REPEATED, MOST_INTERLEAVED, TRANSPOSED
from fxmlir.dialects.kernel.views import AddressedOp, Style


@dataclass(frozen=True)
class Buffers:
    """Emits `kernel.load` and `kernel.store`."""

    nest: NestAnalysis
    addresses: Mapping[ir.Value, ir.Value]  # of each of the kernel's arguments that it touches
    read_only: Container[ir.Value]
    threads: Lanes

    def load(self, op: ir.Operation, here: Position, indices: Indices) -> Lanes:
        mask, dtype = here.condition(op, indices), kernel.dtype_moved(op)
        if mask is not None and not mask.width and here.axis in self.nest.axes[op]:
            bits = control.or_zeros(mask, lambda: self._load_bits(op, here, indices, None))
        else:
            bits = self._load_bits(op, here, indices, mask)
        in_pairs = bits.width and self.nest.vectors.paired
        return narrow.from_pairs(bits) if in_pairs else narrow.from_bits(bits, dtype)

    def _load_bits(
        self, op: ir.Operation, here: Position, indices: Indices, mask: Lanes | None
    ) -> Lanes:
        stored, base = narrow.in_memory(kernel.dtype_moved(op)), self.addresses[op.operands[0]]
        if not indices and (step := _spacing(op, here)):
            return self._load_spaced(op, here, step, mask)
        if not indices and mask is None and (repeats := _repeats(op, here)):
            return self._load_repeated(op, here, repeats)
        if mask is None and (addresses := self._far_apart(op, here, indices)):
            return control.load_lanes(addresses, stored, here.width)
        access = here.locate(base, stored, kernel.offset(op), indices, mask)
        _prefetch(op, here, access, stored, write=False)
        return self._load(op, access)

    def _load_repeated(self, op: ir.Operation, here: Position, repeats: int) -> Lanes:
        """Each piece takes the element of its first lane, and from some lane on its last one's."""
        stored, base = narrow.in_memory(kernel.dtype_moved(op)), self.addresses[op.operands[0]]
        axis, count = str(here.axis), min(here.width, LEAST_REPEATED)

        def at_lane(e: Size, lane: int) -> Lanes:
            return here.inside({axis: here.names[axis] + lane}).index(e, lane0=True)

        pieces = []
        for start in range(0, here.width, count):
            offsets = (at_lane(kernel.offset(op), lane) for lane in (start, start + count - 1))
            first, last = (control.load(control.element(base, stored, x), stored) for x in offsets)
            left = at_lane(repeats - expr.mod(expr.symbol(axis), repeats), start)
            pieces.append(where(control.FirstLanes(left, count), first, last))
        return joined(pieces)

    def _far_apart(self, op: ir.Operation, here: Position, indices: Indices) -> list[ir.Value]:
        """The address of each lane, if they are evenly spaced. Those are best moved one by one.

        Even with AVX-512, a gather or a scatter takes up to three times as long on a Zen 4.
        """
        at, tail = kernel.offset(op), here.mask
        step = expr.stride_of(at, here.axis) if here.axis else None
        is_indirect = any(index.width for index in indices.values())
        if step is None or step in (0, 1) or is_indirect:
            return []
        stored, base = narrow.in_memory(kernel.dtype_moved(op)), self.addresses[op.operands[0]]
        first = control.element(base, stored, here.index(at, indices, lane0=True))
        return control.lane_addresses(first, stored, here.index(step, indices), here.width, tail)

    def load_transposed(self, here: Position) -> Iterator[tuple[ir.Operation, Lanes]]:
        """The loads of a tile that read neighbouring elements for each lane, and their values."""
        is_tile = self.nest.style is Style.TILED and here.width >= TRANSPOSED
        loads = (
            op
            for op in self.nest.named("kernel.load")
            if is_tile and here.axis in self.nest.axes[op]
        )
        direct = (op for op in loads if not (kernel.conditions(op) or kernel.index_operands(op)))
        places = {(op.operands[0], kernel.offset(op)): op for op in direct}
        for (buffer, at), first in list(places.items()):
            keys = [(buffer, at + gap) for gap in range(TRANSPOSED)]
            step = expr.stride_of(at, str(here.axis))
            if step is None or step == 1 or not all(key in places for key in keys):
                continue
            dtype = kernel.dtype_moved(first)
            stored = narrow.in_memory(dtype)
            start = control.element(self.addresses[buffer], stored, here.index(at, lane0=True))
            starts = control.lane_addresses(start, stored, here.index(step), here.width, here.mask)
            rows = [control.load(address, stored, TRANSPOSED) for address in starts]
            rows += rows[-1:] * (here.width - len(rows))
            blocks = (rows[i : i + TRANSPOSED] for i in range(0, here.width, TRANSPOSED))
            for key, *pieces in zip(keys, *map(transposed, blocks), strict=True):
                yield places.pop(key), narrow.from_bits(joined(pieces), dtype)

    def _load(self, op: ir.Operation, access: Access) -> Lanes:
        stored = narrow.in_memory(kernel.dtype_moved(op))
        if access.mask is None and op.operands[0] in self.read_only:
            return control.load_input(access.address, stored, access.width)
        loaded = control.load(access.address, stored, access.width, access.mask)
        is_updated = any(x.operands[0] == op.operands[0] for x in self.nest.named("kernel.store"))
        return control.for_update(loaded) if is_updated else loaded

    def _load_spaced(
        self, op: ir.Operation, here: Position, step: int, mask: Lanes | None
    ) -> Lanes:
        """For elements that run backwards or skip a few, a shuffle beats a gather."""
        groups = self.interleaved(self.nest.named("kernel.load"), here)
        if group := next((group for group in groups if op in group), None):
            whole = self._load(op, self._together(group, here))
            return shuffle(whole, whole, range(group.index(op), whole.width, step))
        places, stored = (
            [step * lane for lane in range(here.width)],
            narrow.in_memory(kernel.dtype_moved(op)),
        )
        start = here.index(kernel.offset(op) + min(places), lane0=True)
        places = [place - min(places) for place in places]
        width, masks = (
            max(places) + 1,
            [m.spread(here.width) for m in (mask, here.mask) if m is not None],
        )
        if masks:
            width, lanes = (
                abs(step) * here.width,
                {place: lane for lane, place in enumerate(places)},
            )
            wanted, none = functools.reduce(Lanes.__and__, masks), constant(0, BOOL, here.width)
            mask = shuffle(wanted, none, [lanes.get(place, here.width) for place in range(width)])
        first = control.element(self.addresses[op.operands[0]], stored, start)
        run = self._load(op, Access(first, width, mask))
        return shuffle(run, run, places)

    def interleaved(
        self, accesses: Sequence[ir.Operation], here: Position
    ) -> list[list[ir.Operation]]:
        """Groups of them that between them cover a run of memory, each from its first element."""
        spaced = {
            (op.operands[0], tuple(kernel.conditions(op)), kernel.offset(op)): op
            for op in accesses
            if _spacing(op, here) > 1 and _is_for_all_lanes(op, here)
        }
        found = []
        for first in sorted(spaced, key=lambda key: dict(expr.terms(key[2])).get((), 0)):
            count = _spacing(spaced[first], here) if first in spaced else 0
            keys = [(first[0], first[1], first[2] + gap) for gap in range(count)]
            if keys and all(key in spaced for key in keys):
                found.append(list(map(spaced.pop, keys)))
        return found

    def _together(self, group: Sequence[ir.Operation], here: Position) -> Access:
        first, width = group[0], len(group) * here.width
        stored, start = (
            narrow.in_memory(kernel.dtype_moved(first)),
            here.index(kernel.offset(first), lane0=True),
        )
        mask = here.mask and control.FirstLanes(here.mask.count * len(group), width)
        return Access(
            control.element(self.addresses[first.operands[0]], stored, start), width, mask
        )

    def store_together(
        self, group: Sequence[ir.Operation], here: Position, values: Sequence[Lanes]
    ) -> None:
        dtype, count, access = kernel.dtype_moved(group[0]), len(group), self._together(group, here)
        bits = [narrow.to_bits(x, dtype).spread(here.width) for x in values]
        whole = joined([*bits, *bits[: -count % MOST_INTERLEAVED if count > 2 else 0]])
        picks = [at % count * here.width + at // count for at in range(access.width)]
        _prefetch(group[0], here, access, whole.dtype, write=True)
        control.store(access.address, shuffle(whole, whole, picks), access.mask)

    def store(self, op: ir.Operation, here: Position, x: Lanes, indices: Indices) -> None:
        dtype, mask = kernel.dtype_moved(op), here.condition(op, indices)
        stored, base = narrow.in_memory(dtype), self.addresses[op.operands[0]]
        is_for_all = mask is not None and not mask.width
        with control.only_if(mask) if mask and is_for_all else contextlib.nullcontext():
            mask = None if is_for_all else mask
            if mask is None and (addresses := self._far_apart(op, here, indices)):
                control.store_lanes(addresses, narrow.to_bits(x.spread(here.width), dtype))
                return
            access = here.locate(base, stored, kernel.offset(op), indices, mask)
            x = x.first() if x.width > access.width else x.spread(access.width)
            in_pairs = access.width and self.nest.vectors.paired
            bits = narrow.to_pairs(x) if in_pairs else narrow.to_bits(x, dtype)
            self._store_run(op, here, access, bits)

    def _store_run(self, op: ir.Operation, here: Position, access: Access, bits: Lanes) -> None:
        with contextlib.ExitStack() as usual:
            size = min(bits.width * bits.dtype.bytes, CACHE_LINE)
            if AddressedOp(op).traffic != 0 and access.mask is None and size >= CACHE_LINE // 2:
                must_be_clear = where(self._overflows(op, here), constant(size - 1, I64), -1)
                low_bits = make("llvm.ptrtoint", I64, 0, access.address) & must_be_clear
                with control.only_if(apply("eq", low_bits, 0)) as branch:
                    control.store_past_caches(access.address, bits, size)
                usual.enter_context(control.otherwise(branch))
            _prefetch(op, here, access, bits.dtype, write=True)
            control.store(access.address, bits, access.mask)

    def prefetch_next_row(
        self, here: Position, axes: Sequence[str], number: int, passes: int
    ) -> None:
        """Each of the passes over a row along these axes asks for an equal part of the next."""
        for op in self.nest.named("kernel.load"):
            distance = AddressedOp(op).next_row
            if distance == 0 or self.nest.domain(op) != axes:
                continue
            at, size = kernel.offset(op), kernel.dtype_moved(op).bytes
            start = expr.substitute(at, dict.fromkeys(axes, 0))
            done = (number * self.nest.volume(axes) + at - start) * size
            ahead = start * size + distance + expr.floordiv(done, passes)
            for line in range(0, math.ceil(here.width * size / passes), CACHE_LINE):
                place = here.index(ahead + line, lane0=True)
                address = control.element(self.addresses[op.operands[0]], I8, place)
                control.prefetch(address, write=False, level=2)

    def _overflows(self, op: ir.Operation, here: Position) -> Lanes:
        cache = apply("max", self.threads * vectors.CACHE_PER_THREAD, vectors.CACHE)
        return here.index(AddressedOp(op).traffic) >= cache

    def finish(self, here: Position) -> None:
        """After a thread's last store."""
        if tests := [
            self._overflows(op, here) for op in self.nest.accesses if AddressedOp(op).traffic != 0
        ]:
            with control.only_if(functools.reduce(Lanes.__or__, tests)):
                control.fence()


def _is_for_all_lanes(op: ir.Operation, here: Position) -> bool:
    """Whether it is direct, and has no condition but those that `Buffers.load` branches on."""
    needed = expr.symbols_of(conditions := kernel.conditions(op))
    is_plain = not conditions or (op.name == "kernel.load" and here.axis not in needed)
    return is_plain and not kernel.index_operands(op)


def _spacing(op: ir.Operation, here: Position) -> int:
    """The stride of an access along the lanes, if it is a small one other than 1. Otherwise 0."""
    step = expr.stride_of(kernel.offset(op), here.axis) if here.axis else None
    return step if isinstance(step, int) and step != 1 and abs(step) <= MOST_INTERLEAVED else 0


def _repeats(op: ir.Operation, here: Position) -> int:
    """n, if a whole vector's offset follows the lanes only by `axis // n` for a large n. Or 0."""
    if not here.width or here.mask is not None:
        return 0
    atoms = {atom for monomial, _ in expr.terms(kernel.offset(op)) for atom in monomial}
    varying = [atom for atom in atoms if here.axis in expr.symbols(expr.of(atom))]
    if len(varying) != 1 or varying[0].kind != "//":
        return 0
    index, n = varying[0].args
    is_of_axis = index == expr.symbol(str(here.axis))
    return n if is_of_axis and isinstance(n, int) and LEAST_REPEATED <= n < 1 << 31 else 0


def _prefetch(
    op: ir.Operation, here: Position, access: Access, dtype: DType, *, write: bool
) -> None:
    distance = AddressedOp(op).prefetch
    if distance != 0 and not isinstance(access.address.type, ir.VectorType):
        for line in range(0, access.width * dtype.bytes, CACHE_LINE):
            ahead = control.element(access.address, I8, here.index(distance + line, lane0=True))
            control.prefetch(ahead, write=write)
