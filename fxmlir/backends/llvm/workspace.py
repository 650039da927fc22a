"""The arrays that one thread needs while it runs a nest: cached rows, and strips of accumulators.

A thread's stack may be small, so only the first few lie there. The rest share one block of heap.
"""

import contextlib
from collections.abc import Iterator

from fxmlir.backends.llvm import control
from fxmlir.backends.llvm.control import Externals, pointer_type
from fxmlir.backends.llvm.lanes import constant, make
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, I8, I64, DType

ALLOCATOR = "aligned_alloc"
OUT_OF_MEMORY = -1  # a kernel's status
NO_ROOM = "a CPU kernel could not allocate its working memory"
_STACK_BYTES = 64 << 10
_ALIGNMENT = 64


class Workspace:
    def __init__(self, function: ir.Operation) -> None:
        self.function = function
        self.on_stack = self.on_heap = 0  # in bytes
        self.heap = ops.create("llvm.mlir.zero", [pointer_type()])  # until its size is known

    def array(self, dtype: DType, count: int) -> ir.Value:
        size = -(-count * dtype.bytes // _ALIGNMENT) * _ALIGNMENT
        if self.on_stack + size <= _STACK_BYTES:
            self.on_stack += size
            return control.allocate(self.function, dtype, count)
        start, self.on_heap = self.on_heap, self.on_heap + size
        with ir.InsertionPoint.after(self.heap):
            return control.element(self.heap.result, I8, start)


@contextlib.contextmanager
def provided(function: ir.Operation, status: ir.Value, externals: Externals) -> Iterator[Workspace]:
    """Runs the code that is emitted inside it, unless the heap has no room for its arrays."""
    workspace = Workspace(function)
    with control.only_if(constant(1, BOOL)) as guarded:
        yield workspace
    if workspace.on_heap:
        with ir.InsertionPoint(workspace.heap):
            request = (constant(n, I64).ir for n in (_ALIGNMENT, workspace.on_heap))
            block = externals.call(ALLOCATOR, [pointer_type()], *request).result
            address = make("llvm.ptrtoint", I64, 0, block)
            guarded.operands[0] = (address > 0).ir
            with control.only_if(address < 1):
                control.store(status, constant(OUT_OF_MEMORY, I64))
        workspace.heap.result.replace_all_uses_with(block)
        externals.call("free", [], block)
    workspace.heap.erase()
