"""Tables: one computation, written once, for the tensors of many rows.

In that computation a tensor is a scalar, or else flat with `t0` elements. It stands for a dense
tensor of any shape, in the order of its memory. Until `fuse`, the computation is a *row function*:

    %a, %b, %token = "graph.for_each"(%x, %y, %lr) {
        callee = @graph_row0, rows = [[0, 2], [1, 2]], sizes = [6, 40], nodes = [["mul"], ["mul_1"]]
    }
    func.func @graph_row0(%x: float32[t0], %lr: float32[]) -> float32[t0] attributes {fx.row}

A row lists the operands that it passes, and the nodes that it stands for. Each row gives the
function's results in turn, and the last result is the token of all the writes.

Afterwards it is a kernel that has the table, and the type with which a graph calls it:

    func.func @kernel_3f(%x: float32[t0], %lr: float32[]) -> float32[t0] attributes {
        fx.table = {rows = [[0, 2], [1, 2]], sizes = [6, 40]},
        fx.call_type = (float32[2, 3], float32[40], float32[]) -> (float32[2, 3], float32[40])
    }
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fxmlir.dialects.core import attributes, declared, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import Tensor

ROW_SIZE = "t0"
FOR_EACH = "graph.for_each"
NODES = "nodes"  # on that op
ROW = "fx.row"  # on a row function
TABLE, CALL_TYPE = "fx.table", "fx.call_type"  # on a kernel


@dataclass(frozen=True)
class Rows:
    positions: tuple[tuple[int, ...], ...]  # for each row, among the operands of the call
    sizes: tuple[Size, ...]

    @classmethod
    def read(cls, attrs: Mapping[str, Any]) -> Rows:
        positions = declared.list_of(declared.list_of(declared.integer))(attrs["rows"])
        return cls(positions, declared.list_of(declared.size)(attrs["sizes"]))

    def as_attribute(self) -> dict[str, Any]:
        return {"rows": self.positions, "sizes": self.sizes}


def of_kernel(kernel: ir.Operation) -> Rows | None:
    found = attributes.get(kernel, TABLE)
    return None if found is None else Rows.read(found)


def call_type(kernel: ir.Operation) -> ir.FunctionType:
    """That of any kernel, as a graph sees it."""
    return kernel.attributes[CALL_TYPE if TABLE in kernel.attributes else "function_type"].value


def row_function(for_each: ir.Operation) -> ir.Operation:
    name = attributes.get(for_each, "callee")
    for function in ops.children(for_each.parent.parent):
        if ROW in function.attributes and attributes.get(function, "sym_name") == name:
            return function
    raise ValueError(f"calls '{name}', which is no row function of this module")


def has_row_size(op: ir.Operation) -> bool:
    """Whether it is a function in which `t0` has a meaning, or stands in one."""
    function = op if op.name == "func.func" or op.parent is None else op.parent
    return ROW in function.attributes or TABLE in function.attributes


def flattened(type_: Tensor) -> Tensor:
    """The type that stands for a tensor in a row's computation."""
    return Tensor((expr.symbol(ROW_SIZE),) if type_.shape else (), type_.dtype, device=type_.device)


def _require_fit(given: ir.Type, general: ir.Type, size: Size) -> None:
    tensor = types.from_ir(given)
    if isinstance(tensor, Tensor):
        fits = flattened(tensor) == types.from_ir(general)
        fits = fits and (not tensor.shape or (tensor.is_dense and tensor.numel == size))
    else:
        fits = tensor is None and given == general
    require(fits, f"has {given} for {general} in a row of {size} elements")


def _verify_rows(
    rows: Rows, inputs: Sequence[ir.Type], results: Sequence[ir.Type], function: ir.Operation
) -> None:
    general = function.attributes["function_type"].value
    own_inputs = list(general.inputs)
    own_results = list(general.results)
    require(0 < len(rows.sizes) == len(rows.positions), "needs a size for each row of its table")
    require(len(results) == len(rows.sizes) * len(own_results), "needs the results of each row")
    remaining = iter(results)
    for row, size in zip(rows.positions, rows.sizes, strict=True):
        require(len(row) == len(own_inputs), "needs an operand for each argument in each row")
        for at, own in zip(row, own_inputs, strict=True):
            require(0 <= at < len(inputs), f"has no operand {at}")
            _require_fit(inputs[at], own, size)
        for own in own_results:
            _require_fit(next(remaining), own, size)


def verify_for_each(op: ir.Operation) -> None:
    require(op.parent.name == "func.func", "must stand directly in a function")
    function = row_function(op)
    rows = Rows.read(attributes.get_all(op))
    results = [result.type for result in op.results]
    require(results and types.from_ir(results[-1]) is None, "needs a token as its last result")
    _verify_rows(rows, [operand.type for operand in op.operands], results[:-1], function)
    nodes = declared.list_of(declared.list_of(declared.string))(attributes.get(op, NODES))
    are_alike = len(nodes) == len(rows.sizes) and len(set(map(len, nodes))) == 1
    require(are_alike, "needs as many nodes in each row")


def verify_kernel(kernel: ir.Operation) -> None:
    """Raises unless each row stays within its tensors. A kernel with no table passes."""
    if (rows := of_kernel(kernel)) is not None:
        whole = call_type(kernel)
        _verify_rows(rows, list(whole.inputs), list(whole.results), kernel)
