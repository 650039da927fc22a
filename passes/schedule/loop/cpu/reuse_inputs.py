"""Which of a CPU kernel's results may lie in the memory of one of its inputs.

The kernel is the same either way, so the answer must hold however LLVM moves its loads, which it
takes to be invariant. It does if each element's loads all feed the store to that very element.
"""

from fxmlir.dialects import kernel
from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.kernel import analysis
from fxmlir.dialects.kernel.analysis import Nest


def _accesses(nest: Nest, name: str, buffer: ir.Value) -> list[ir.Operation]:
    return [op for op in nest.named(name) if op.operands[0] == buffer]


def _lie_alike(a: ir.Value, b: ir.Value) -> bool:
    x, y = types.tensor_of(a), types.tensor_of(b)
    return x.runs == y.runs and x.is_dense and x.dtype.bytes == y.dtype.bytes


def _only_feed(nest: Nest, loads: list[ir.Operation], store: ir.Operation) -> bool:
    """Directly, or through reductions of the whole row, which are done before it is stored."""
    before = set(nest.cone([store]))
    for task in nest.named("kernel.store", "kernel.reduce", "kernel.check"):
        is_of_row = task in before and set(attributes.get(task, "axes", ())) == set(nest.inner)
        reads = not set(nest.cone([task], stop="kernel.reduce")).isdisjoint(loads)
        if reads and task != store and not is_of_row:
            return False
    return all(kernel.offset(load) == kernel.offset(store) for load in loads)


def pairs(function: ir.Operation) -> list[tuple[int, int]]:
    """For `kernel.OVERWRITES`."""
    nests, buffers = analysis.nests(function), list(ops.body(function).arguments)
    if len(nests) != 1 or nests[0].table is not None:
        return []
    (nest,), roles = nests, attributes.get(function, kernel.ROLES)
    # An overlapped tail would compute elements again, from what it has just stored.
    if any(piece.tail == "overlapped" for loop in nest.vectors.loops for piece in loop.pieces):
        return []
    found = []
    results = (buffer for buffer, role in zip(buffers, roles, strict=True) if role == "out")
    for number, result in enumerate(results):
        stores = _accesses(nest, "kernel.store", result)
        if len(stores) != 1 or nest.axes[stores[0]] != set(nest.extents):
            continue
        for position, (buffer, role) in enumerate(zip(buffers, roles, strict=True)):
            loads = _accesses(nest, "kernel.load", buffer)
            if role == "in" and _lie_alike(buffer, result) and _only_feed(nest, loads, stores[0]):
                found.append((number, position))
    return found
