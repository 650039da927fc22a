"""Marks the last op of each computation that depends on weights and on nothing else.

The weights are not in the IR, so whoever holds them computes the marked values.
"""

from fxmlir.dialects import attributes, native, ops, program, types
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.types import Tensor
from fxmlir.passes.aliasing import Aliasing

_WEIGHTS = (native.PARAMETER, native.ATTRIBUTE)


def run(module: ir.Operation) -> None:
    for function in program.graphs(module):
        body, aliasing = ops.children(function), Aliasing(function)
        roots = (ops.producer(aliasing.root(value)) for op in body for value in native.written(op))
        written = {attributes.get(op, "py.target") for op in roots if op is not None}
        constants: dict[ir.Value, bool] = {}  # and whether a weight goes into each
        for op in body:
            if op.name in _WEIGHTS:
                is_tensor = isinstance(types.type_of(op.result), Tensor)
                if is_tensor and attributes.get(op, "py.target") not in written:
                    constants[op.result] = True
            elif _can_run_early(op) and all(value in constants for value in op.operands):
                constants[op.result] = any(constants[value] for value in op.operands)
        needed: set[ir.Value] = set()
        for op in reversed(body):
            if not op.results or op.results[0] not in constants:
                needed.update(op.operands)
            elif op.result in needed and op.name not in _WEIGHTS:
                is_view = native.is_view(op) and op.name != native.GETITEM
                is_tensor = isinstance(types.type_of(op.result), Tensor)
                if constants[op.result] and is_tensor and not is_view and not _is_piece(op):
                    op.attributes[native.CONSTANT] = ir.UnitAttr.get()
                else:
                    needed.update(op.operands)


def _can_run_early(op: ir.Operation) -> bool:
    """Whether it gives the same each time, in storage that nothing changes or keeps."""
    known = op.name.startswith("aten.") or op.name == native.GETITEM
    return known and native.is_pure(op) and native.IDENTITY not in op.attributes


def _is_piece(op: ir.Operation) -> bool:
    """Whether it is one of the views that a split gives."""
    source = ops.producer(op.operands[0]) if op.name == native.GETITEM else None
    return source is not None and native.is_view(source)
