"""Notes which of a CPU kernel's results may lie in the memory of one of its inputs.

The kernel is the same either way, so the answer must hold however LLVM moves its loads, which it
takes to be invariant. It does if each element's loads all feed the store to that very element.
"""

from fxmlir.dialects import kernel
from fxmlir.dialects.core import types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.vectors import Tail
from fxmlir.dialects.kernel.views import FunctionOp, Style
from fxmlir.passes.schedule import functions


def _accesses(nest: NestAnalysis, name: str, buffer: ir.Value) -> list[ir.Operation]:
    return [op for op in nest.named(name) if op.operands[0] == buffer]


def _lie_alike(a: ir.Value, b: ir.Value) -> bool:
    x, y = types.tensor_of(a), types.tensor_of(b)
    return x.runs == y.runs and x.is_dense and x.dtype.bytes == y.dtype.bytes


def _only_feed(nest: NestAnalysis, loads: list[ir.Operation], store: ir.Operation) -> bool:
    """Directly, or through reductions of the whole row, which are done before it is stored."""
    before = set(nest.cone([store]))
    for task in nest.named("kernel.store", "kernel.reduce", "kernel.check"):
        is_of_row = task in before and set(kernel.reduced_axes(task)) == set(nest.inner)
        reads = not set(nest.cone([task], stop="kernel.reduce")).isdisjoint(loads)
        if reads and task != store and not is_of_row:
            return False
    return True


def _can_overwrite(nest: NestAnalysis, buffer: ir.Value, stores: list[ir.Operation]) -> bool:
    loads: dict[Size, list[ir.Operation]] = {kernel.offset(store): [] for store in stores}
    for load in _accesses(nest, "kernel.load", buffer):
        if kernel.offset(load) not in loads:
            return False
        loads[kernel.offset(load)].append(load)
    return all(_only_feed(nest, loads[kernel.offset(store)], store) for store in stores)


def _store_each_once(nest: NestAnalysis, result: ir.Value, stores: list[ir.Operation]) -> bool:
    """Several are the copies of an unrolled body, whose last step may overlap the one before."""
    if any(nest.axes[store] != set(nest.axis_names) for store in stores):
        return False
    count = len(stores) * nest.volume(nest.axis_names)
    are_rows = nest.style is Style.ROWS and count == types.tensor_of(result).numel
    return len(stores) == 1 or are_rows


def _pairs(function: FunctionOp) -> list[tuple[int, int]]:
    steps = function.steps
    if len(steps) != 1 or steps[0].op.name != "kernel.nest":
        return []
    nest = NestAnalysis(steps[0].op)
    if nest.table is not None or not nest.has_vectors:
        return []
    buffers = function.arguments
    roles = function.roles
    # An overlapped tail would compute elements again, from what it has just stored.
    if any(piece.tail is Tail.OVERLAPPED for loop in nest.vectors.loops for piece in loop.pieces):
        return []
    found = []
    results = (buffer for buffer, role in zip(buffers, roles, strict=True) if role == "out")
    for number, result in enumerate(results):
        stores = _accesses(nest, "kernel.store", result)
        alike = [
            (position, buffer)
            for position, (buffer, role) in enumerate(zip(buffers, roles, strict=True))
            if role == "in" and _lie_alike(buffer, result)
        ]
        if not alike or not _store_each_once(nest, result, stores):
            continue
        for position, buffer in alike:
            if _can_overwrite(nest, buffer, stores):
                found.append((number, position))
    return found


def run(module: ir.Operation) -> None:
    for function in functions.in_kernel_form(module, "cpu"):
        function.overwrites = tuple(_pairs(function))
