"""Gives the nests of a kernel that has a table that table.

Such a kernel is lowered for one row. Its function then takes the tensors of all rows instead, and
each row gets scratch buffers of its own.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from fxmlir.dialects.core import expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import tables
from fxmlir.dialects.kernel import analysis
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.tables import Table, is_aligned
from fxmlir.dialects.kernel.views import FunctionOp


def _in_row(type_: Tensor, size: Size) -> Tensor:
    shape = tuple(expr.substitute(n, {tables.ROW_SIZE: size}) for n in type_.shape)
    return replace(type_, shape=shape)


def _arguments(
    function: FunctionOp, source: ir.Operation, rows: tables.Rows
) -> tuple[list[Tensor], list[str], list[list[int]]]:
    """The new types and roles, and for each row the positions of those that stand for the old."""
    whole = tables.call_type(source)
    inputs = types.tensors_in(tuple(map(types.from_ir, whole.inputs)))
    results = types.tensors_in(tuple(map(types.from_ir, whole.results)))
    old_roles = function.roles
    require("value" not in old_roles, "has a table, which cannot hold a scalar of another device")
    written = {row[at] for row in rows.positions for at in range(len(row)) if old_roles[at] != "in"}
    roles = ["inout" if at in written else "in" for at in range(len(inputs))]
    roles += ["out"] * len(results)
    found = [*inputs, *results]
    made = old_roles.count("out")
    pairs = zip(function.arguments, old_roles, strict=True)
    scratch = [types.tensor_of(argument) for argument, role in pairs if role == "scratch"]
    positions = []
    for number, (row, size) in enumerate(zip(rows.positions, rows.sizes, strict=True)):
        first = len(inputs) + number * made
        own_scratch = range(len(found), len(found) + len(scratch))
        positions.append([*row, *range(first, first + made), *own_scratch])
        found += [_in_row(type_, size) for type_ in scratch]
    return found, roles, positions


def _alike_rows(
    nest: NestAnalysis, buffers: Sequence[list[int]], sizes: Sequence[Size]
) -> list[list[int]]:
    """Those that can share a nest. A row may have one tensor for two of the nest's buffers."""
    is_sized = tables.ROW_SIZE in expr.symbols_of(nest.axis_extents)
    minds_alignment = is_sized and nest.function.processor == "gpu"
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for number, (row, size) in enumerate(zip(buffers, sizes, strict=True)):
        groups[minds_alignment and is_aligned(size), *map(row.index, row)].append(number)
    return list(groups.values())


def apply(function: FunctionOp, source: ir.Operation, rows: tables.Rows) -> None:
    nests = analysis.nests(function.op)
    require(len(nests) == len(function.steps), "has a table, and so cannot multiply matrices")
    found, roles, positions = _arguments(function, source, rows)
    block = ops.body(function.op)
    count = len(block.arguments)
    new = [block.add_argument(types.to_ir(type_), ir.Location.current) for type_ in found]
    for nest in nests:
        columns = dict.fromkeys(op.operands[0].arg_number for op in nest.accesses)
        buffers = [[row[at] for at in columns] for row in positions]
        for numbers in _alike_rows(nest, buffers, rows.sizes):
            copy = NestAnalysis(nest.op.clone(ip=ir.InsertionPoint(nest.op)).operation)
            for op in copy.accesses:
                op.operands[0] = new[positions[numbers[0]][op.operands[0].arg_number]]
            copy.table = Table(
                tuple(tuple(dict.fromkeys(buffers[number])) for number in numbers),
                tuple(rows.sizes[number] for number in numbers),
            )
        nest.op.erase()
    for at in reversed(range(count)):
        block.erase_argument(at)
    function.roles = tuple(roles)
    function.declare_scratch()
