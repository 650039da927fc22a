"""Loads and stores: of a kernel's buffers, and of the rows that it keeps between loops."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

from fxmlir.backends.llvm import control, narrow
from fxmlir.backends.llvm.lanes import Lanes, shuffle
from fxmlir.backends.llvm.position import Access, Indices, Position
from fxmlir.backends.llvm.workspace import Workspace
from fxmlir.dialects import expr, kernel, types
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.dtypes import BF16, F32, I8, DType
from fxmlir.dialects.kernel import Nest

_MAX_SPACING = 4  # elements
_CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class Buffers:
    """Emits `kernel.load` and `kernel.store`."""

    addresses: Mapping[ir.Value, ir.Value]  # of each of the kernel's arguments
    read_only: Container[ir.Value]
    paired: bool

    def load(self, op: ir.Operation, here: Position, indices: Indices) -> Lanes:
        mask, dtype = here.condition(op, indices), kernel.dtype_moved(op)
        stored, base = narrow.in_memory(dtype), self.addresses[op.operands[0]]
        if mask is None and not indices and (loaded := _load_spaced(op, here, base, stored)):
            return narrow.from_bits(loaded, dtype)
        access = here.locate(base, stored, kernel.offset(op), indices, mask)
        _prefetch(op, here, access, stored, write=False)
        if access.mask is None and op.operands[0] in self.read_only:
            loaded = control.load_input(access.address, stored, access.width)
        else:
            loaded = control.load(access.address, stored, access.width, access.mask)
        in_pairs = access.width and self.paired
        return narrow.from_pairs(loaded) if in_pairs else narrow.from_bits(loaded, dtype)

    def store(self, op: ir.Operation, here: Position, x: Lanes) -> None:
        dtype = kernel.dtype_moved(op)
        stored = narrow.in_memory(dtype)
        access = here.locate(self.addresses[op.operands[0]], stored, kernel.offset(op), {})
        _prefetch(op, here, access, stored, write=True)
        x = x.first() if x.width > access.width else x.spread(access.width)
        bits = narrow.to_pairs(x) if access.width and self.paired else narrow.to_bits(x, dtype)
        control.store(access.address, bits, access.mask)


def _prefetch(
    op: ir.Operation, here: Position, access: Access, dtype: DType, *, write: bool
) -> None:
    distance = kernel.prefetch_distance(op)
    if distance != 0 and not isinstance(access.address.type, ir.VectorType):
        for line in range(0, access.width * dtype.bytes, _CACHE_LINE):
            ahead = control.element(access.address, I8, here.index(distance + line, lane0=True))
            control.prefetch(ahead, write=write)


def _load_spaced(op: ir.Operation, here: Position, base: ir.Value, dtype: DType) -> Lanes | None:
    """For elements that run backwards or skip a few, a shuffle beats a gather."""
    at = kernel.offset(op)
    step = expr.stride_of(at, here.axis) if here.axis and here.mask is None else None
    if not isinstance(step, int) or step in (0, 1) or abs(step) > _MAX_SPACING:
        return None
    places = [step * lane for lane in range(here.width)]
    first = control.element(base, dtype, here.index(at + min(places), lane0=True))
    run = control.load(first, dtype, max(places) - min(places) + 1)
    return shuffle(run, run, [place - min(places) for place in places])


class KeptRow:
    """An array that holds one value of a nest, for each point of the inner axes that it has."""

    def __init__(self, nest: Nest, op: ir.Operation, workspace: Workspace) -> None:
        axes, dtype = nest.domain(op), kernel.dtype_moved(op)
        shape = [nest.sizes.upper(nest.extents[axis]) or 0 for axis in axes]
        self.dtype = F32 if dtype is BF16 else narrow.in_memory(dtype)
        self.base = workspace.array(self.dtype, expr.evaluate(expr.product(shape), {}))
        self.at = expr.dot([expr.symbol(axis) for axis in axes], types.contiguous_strides(shape))

    def locate(self, here: Position) -> Access:
        return here.locate(self.base, self.dtype, self.at, {})

    def load(self, here: Position) -> Lanes:
        access = self.locate(here)
        return control.load(access.address, self.dtype, access.width, access.mask)
