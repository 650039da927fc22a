"""Emits `kernel.product`: a call of torch's BLAS, through torch's C interface."""

from collections.abc import Sequence

from fxmlir.backends.executor import symbols
from fxmlir.backends.llvm import control, workspace
from fxmlir.backends.llvm.control import Externals
from fxmlir.backends.llvm.lanes import Lanes, apply, constant, lanes_type
from fxmlir.backends.llvm.position import Position
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import I32, I64
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import program


class _Caller:
    """Each function is called only if all before it have succeeded."""

    def __init__(
        self, op: ir.Operation, entry: ir.Operation, status: ir.Value, externals: Externals
    ) -> None:
        self.entry, self.status, self.externals = entry, status, externals
        (self.block,), first = ops.body(entry).arguments, len(ops.body(op.parent).arguments)
        declared = attributes.get(op.parent, program.KERNEL)["symbols"]
        slots = (control.element(self.block, I64, first + at) for at in range(len(declared)))
        sizes = {name: control.load(slot, I64) for name, slot in zip(declared, slots, strict=True)}
        self.here = Position(sizes, program.ranges_of(declared))
        self.handles: list[ir.Value] = []

    def call(self, name: str, *operands: ir.Value) -> None:
        with control.only_if(apply("eq", control.load(self.status, I64), 0)):
            failure = Lanes(
                self.externals.call(name, [lanes_type(I32, 0)], *operands).result, I32, 0
            )
            with control.only_if(failure > 0):
                control.store(self.status, constant(workspace.OUT_OF_MEMORY, I64))

    def words(self, values: Sequence[Size]) -> ir.Value:
        array = control.allocate(self.entry, I64, len(values))
        for at, value in enumerate(values):
            control.store(control.element(array, I64, at), self.here.index(value))
        return array

    def new_handle(self) -> ir.Value:
        self.handles.append(self.words([0]))
        return self.handles[-1]

    def matrix(
        self, buffer: ir.Value, shape: Sequence[Size], start: Size, strides: Sequence[Size]
    ) -> ir.Value:
        dtype, handle = types.tensor_of(buffer).dtype, self.new_handle()
        base = control.load_pointer(control.element(self.block, I64, buffer.arg_number))
        first = control.element(base, dtype, self.here.index(start))
        layout = constant(2, I64).ir, self.words(shape), self.words(strides), constant(0, I64).ir
        codes = symbols.code("dtype", dtype.name), symbols.code("device_type", "cpu"), -1
        kind = (constant(code, I32).ir for code in codes)
        self.call("aoti_torch_create_tensor_from_blob", first, *layout, *kind, handle)
        return control.load_pointer(handle)

    def release(self) -> None:
        """Deletes its tensors."""
        while self.handles:
            tensor = control.load_pointer(self.handles.pop())
            self.externals.call("aoti_torch_delete_tensor_object", [lanes_type(I32, 0)], tensor)


def multiply(op: ir.Operation, entry: ir.Operation, status: ir.Value, externals: Externals) -> None:
    caller, attrs = _Caller(op, entry, status, externals), attributes.get_all(op)
    rows, columns, depth = map(expr.parse, attrs["sizes"])
    (left_start, *left_strides), (right_start, *right_strides) = (
        map(expr.parse, attrs[side]) for side in ("left", "right")
    )
    result = caller.matrix(op.operands[0], (rows, columns), 0, (columns, 1))
    left = caller.matrix(op.operands[1], (rows, depth), left_start, left_strides)
    right = caller.matrix(op.operands[2], (depth, columns), right_start, right_strides[::-1])
    caller.call("aoti_torch_cpu_mm_out", result, left, right)
    caller.release()
