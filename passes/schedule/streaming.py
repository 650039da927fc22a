"""Chooses how a CPU moves the tensors that a nest streams through, by how many bytes they have.

The hardware's prefetcher stops at the end of each page, and a stream does not. An ordinary store
first reads its cache line, which is wasted if the line leaves the cache before its next use.
"""

from collections.abc import Iterator

from fxmlir.dialects import expr, kernel, vectors
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.expr import Size
from fxmlir.dialects.kernel import Nest

_AHEAD = 1024  # bytes
_NEAR_CACHE = 1 << 20  # bytes; with no more than these, a prefetch only takes a load's turn


def _fills_lines(nest: Nest, op: ir.Operation) -> bool:
    """Whether it is a store of whole runs, to memory that the nest does not read."""
    along = nest.across or next(reversed(nest.extents), "")
    is_plain = not (kernel.index_operands(op) or kernel.conditions(op) or nest.is_in_place(op))
    is_run = nest.axes[op] == set(nest.extents) and expr.stride_of(kernel.offset(op), along) == 1
    return op.name == "kernel.store" and is_plain and is_run


def marks(nest: Nest) -> Iterator[tuple[ir.Operation, str, Size]]:
    """Accesses, each with the name and value of an attribute for it."""
    streams = [op for op in nest.accesses if nest.axes[op].issuperset(nest.parallel)]
    each = {op.operands[0]: nest.reach(op) * kernel.dtype_moved(op).bytes for op in streams}
    traffic = sum(nest.for_each_row(sum(each.values())))  # a buffer counts once
    for op in () if nest.sizes.nonnegative(_NEAR_CACHE - traffic) else streams:
        yield op, kernel.PREFETCH, _AHEAD
        if _fills_lines(nest, op) and not nest.sizes.nonnegative(vectors.CACHE - 1 - traffic):
            yield op, kernel.TRAFFIC, traffic
