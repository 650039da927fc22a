"""Emits `kernel.product`: a call of torch's BLAS or of oneDNN, through torch's C interface."""

from collections.abc import Sequence

from fxmlir.backends.executor import symbols
from fxmlir.backends.llvm import control, host, workspace
from fxmlir.backends.llvm.control import Externals, pointer_type
from fxmlir.backends.llvm.lanes import Lanes, apply, constant, elementwise, lanes_type
from fxmlir.backends.llvm.position import Position
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import F32, I8, I32, I64
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import program
from fxmlir.torch_internals import onednn

_NO_POST_OP = int.from_bytes(b"none", "little")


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

    def empty(self, rows: Lanes, columns: Size) -> ir.Value:
        """A new matrix of float32."""
        shape = self.words([0, columns])
        control.store(shape, rows)
        layout = constant(2, I64).ir, shape, self.words([columns, 1])
        codes = symbols.code("dtype", F32.name), symbols.code("device_type", "cpu"), -1
        kind = (constant(code, I32).ir for code in codes)
        handle = self.new_handle()
        self.call("aoti_torch_empty_strided", *layout, *kind, handle)
        return control.load_pointer(handle)

    def first_rows(self, matrix: ir.Value, rows: Size, columns: Size) -> ir.Value:
        """A view of a contiguous one."""
        layout = constant(2, I64).ir, self.words([rows, columns]), self.words([columns, 1])
        handle = self.new_handle()
        self.call("aoti_torch__reinterpret_tensor", matrix, *layout, constant(0, I64).ir, handle)
        return control.load_pointer(handle)

    def copy(self, target: ir.Value, source: ir.Value) -> None:
        self.call("aoti_torch_copy_", target, source, constant(0, I32).ir)

    def release(self, keep: int = 0) -> None:
        """Deletes its tensors, except for the first few."""
        while len(self.handles) > keep:
            tensor = control.load_pointer(self.handles.pop())
            self.externals.call("aoti_torch_delete_tensor_object", [lanes_type(I32, 0)], tensor)


def _rounded_up(rows: Lanes) -> Lanes:
    """To one of eight numbers between a power of two and the next."""
    leading_zeros = elementwise("math.ctlz", I64, rows | 64)
    step = apply("shl", 1, apply("sub", 60, leading_zeros))
    return (rows + step - 1) & apply("sub", 0, step)


def _by_onednn(
    caller: _Caller, result: ir.Value, left: ir.Value, right: ir.Value, sizes: Sequence[Size]
) -> None:
    """oneDNN keeps its code for each shape, about 1 MB. So dynamic rows are padded to a few."""
    rows, columns, depth = sizes
    if not isinstance(rows, int):
        padded = caller.empty(_rounded_up(caller.here.index(rows)), depth)
        caller.copy(caller.first_rows(padded, rows, depth), left)
        left = padded
    null = ops.create("llvm.mlir.zero", [pointer_type()]).result
    made = caller.new_handle()
    post_op = caller.words([_NO_POST_OP]), null, constant(0, I64).ir, null
    caller.call("aoti_torch_cpu__linear_pointwise", left, right, null, *post_op, made)
    caller.copy(result, caller.first_rows(control.load_pointer(made), rows, columns))


def _is_onednn_enabled(externals: Externals) -> Lanes:
    """At the time of the call."""
    context = externals.call(onednn.GLOBAL_CONTEXT, [pointer_type()]).result
    flag = externals.call(onednn.IS_ENABLED, [lanes_type(I8, 0)], context).result
    return apply("ne", Lanes(flag, I8, 0), 0)


def multiply(op: ir.Operation, entry: ir.Operation, status: ir.Value, externals: Externals) -> None:
    caller, attrs = _Caller(op, entry, status, externals), attributes.get_all(op)
    rows, columns, depth = map(expr.parse, attrs["sizes"])
    (left_start, *left_strides), (right_start, *right_strides) = (
        map(expr.parse, attrs[side]) for side in ("left", "right")
    )
    result = caller.matrix(op.operands[0], (rows, columns), 0, (columns, 1))
    left = caller.matrix(op.operands[1], (rows, depth), left_start, left_strides)

    def by_blas() -> None:
        right = caller.matrix(op.operands[2], (depth, columns), right_start, right_strides[::-1])
        caller.call("aoti_torch_cpu_mm_out", result, left, right)
        caller.release(keep=2)

    can_ask = host.address(onednn.GLOBAL_CONTEXT) and host.address(onednn.IS_ENABLED)
    if attrs["library"] == "onednn" and can_ask:
        with control.only_if(_is_onednn_enabled(externals)) as branch:
            right = caller.matrix(op.operands[2], (columns, depth), right_start, right_strides)
            _by_onednn(caller, result, left, right, (rows, columns, depth))
            caller.release(keep=2)
        with control.otherwise(branch):
            by_blas()
    else:
        by_blas()
    caller.release()
