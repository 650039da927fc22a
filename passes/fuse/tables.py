"""Turns a `graph.for_each` into a call of one kernel, which has the table.

By then its row function is one call. That call's kernel gets the table, and what the call says of
the first row's nodes is said of every row's.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import program, tables
from fxmlir.passes.aliasing import unversioned
from fxmlir.passes.fuse import limits, outline, symbols


class _Row(NamedTuple):
    operands: list[ir.Value]  # for each of the kernel's arguments
    results: dict[int, ir.Value]  # of the `graph.for_each`, by their places among the kernel's
    size: Size
    nodes: Mapping[str, str]  # its own, for each of the first row's


def _rows(for_each: ir.Operation, call: ir.Operation) -> list[_Row]:
    attrs = attributes.get_all(for_each)
    table = tables.Rows.read(attrs)
    nodes = attrs[tables.NODES]
    operands = list(for_each.operands)
    columns = [unversioned(value).arg_number for value in call.operands]
    returned = [unversioned(x).result_number for x in ops.children(call.parent)[-1].operands]
    results = iter(for_each.results)
    return [
        _Row(
            [operands[positions[column]] for column in columns],
            {place: next(results) for place in returned},
            size,
            dict(zip(nodes[0], names, strict=True)),
        )
        for positions, size, names in zip(table.positions, table.sizes, nodes, strict=True)
    ]


def _result_types(call: ir.Operation, row: _Row) -> list[types.Type]:
    """One that only the kernel's own parts use stays flat."""
    found: list[types.Type] = []
    for place, result in enumerate(call.results):
        type_ = types.type_of(row.results.get(place, result))
        if place not in row.results and isinstance(type_, Tensor) and type_.shape:
            type_ = Tensor((row.size,), type_.dtype, device=type_.device)
        found.append(type_)
    return found


def _describe(call: ir.Operation, rows: Sequence[_Row], table: tables.Rows) -> dict[str, Any]:
    own = attributes.get_all(call)
    found = {key: own[key] for key in (program.DEVICE,) if key in own}
    of_nodes = program.REPLACES, program.COMPUTES, program.RESULTS, program.WRITTEN
    for key in filter(own.__contains__, of_nodes):
        found[key] = [row.nodes.get(name, "") for row in rows for name in own[key]]
    if targets := own.get(program.WRITTEN_TO):
        found[program.WRITTEN_TO] = [row[at] for row in table.positions for at in targets]
    return found


def _call(
    general: ir.Operation, call: ir.Operation, rows: Sequence[_Row], settings: program.Settings
) -> ir.Operation:
    """Of a new kernel, which is `general` with these rows."""
    written = {row.operands[at] for at in program.written_by(general) for row in rows}
    tensors = dict.fromkeys(value for row in rows for value in row.operands)
    operands = sorted(tensors, key=written.__contains__)
    positions = {value: at for at, value in enumerate(operands)}
    inputs = list(map(types.tensor_of, operands))
    results = tuple(type_ for row in rows for type_ in _result_types(call, row))
    sizes = [row.size for row in rows]
    names = symbols.canonical_names([*inputs, *types.tensors_in(results)], [], sizes)
    operands += outline.size_operands(inputs, names)
    table = tables.Rows(
        tuple(tuple(positions[value] for value in row.operands) for row in rows),
        tuple(expr.rename(size, names) for size in sizes),
    )
    result_types = list(map(types.to_ir, results))
    signature = ir.FunctionType.get(
        [types.rename_symbols(value.type, names) for value in operands],
        [types.rename_symbols(type_, names) for type_ in result_types],
    )
    module = general.parent.operation
    taken = set(map(program.name_of, program.kernels(module)))
    kernel = general.clone(ip=ir.InsertionPoint(ops.body(module))).operation
    outline.mark_as_kernel(kernel, names, settings)
    attributes.put(kernel, tables.TABLE, table.as_attribute())
    attributes.put(kernel, tables.CALL_TYPE, ir.TypeAttr.get(signature))
    if (name := outline.kernel_name(kernel)) in taken:
        kernel.erase()
    attrs = {"callee": ir.FlatSymbolRefAttr.get(name), **_describe(call, rows, table)}
    if names:
        attrs[program.SYMBOLS] = {own: theirs for theirs, own in names.items()}
    return ops.create(program.CALL, result_types, operands, attrs)


def _launches(rows: Sequence[_Row], general: ir.Operation) -> list[Sequence[_Row]]:
    """As few as can take all the tensors, and of like length."""
    made = sum(op.name == "fx.materialize" for op in ops.children(general))
    most = max(limits.LAUNCH_TENSORS // (len(rows[0].operands) + made), 1)
    count = -(-len(rows) // most)
    length = -(-len(rows) // count)
    return [rows[start : start + length] for start in range(0, len(rows), length)]


def replace(for_each: ir.Operation, settings: program.Settings) -> None:
    (call,) = filter(program.is_call, ops.children(tables.row_function(for_each)))
    name = attributes.get(call, "callee")
    kernels = program.kernels(for_each.parent.parent)
    general = next(kernel for kernel in kernels if program.name_of(kernel) == name)
    width = len(call.results)
    for rows in _launches(_rows(for_each, call), general):
        with ir.InsertionPoint(for_each), for_each.location:
            results = list(_call(general, call, rows, settings).results)
        for number, row in enumerate(rows):
            for place, old in row.results.items():
                old.replace_all_uses_with(results[number * width + place])
    if tokens := [value for value in results if types.type_of(value) is None]:
        for_each.results[-1].replace_all_uses_with(tokens[-1])
    for_each.erase()
