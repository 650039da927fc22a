"""Makes a table of tensors that all go through the same ops, as an optimizer's do.

    p.add_(g * lr)                          graph.for_each @row (p, g, lr), (q, h, lr), ...
    q.add_(h * lr)                ->
    ...                                     func @row(p: [t0], g: [t0], lr: []): p.add_(g * lr)

Later passes then decompose, fuse and schedule the ops of one row, however many rows there are and
whatever their shapes. `regions` finds the ops that can take part, and `rows` sorts them into rows.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import assumptions, native, program, tables
from fxmlir.passes import decompose, effects
from fxmlir.passes.aliasing import Aliasing
from fxmlir.passes.tables import rows as row_analysis
from fxmlir.passes.tables.regions import Regions, Step, count_ends
from fxmlir.passes.tables.rows import Row


def run(module: ir.Operation) -> None:
    for function in program.graphs(module):
        if tables.ROW not in function.attributes:
            _form_tables(function)


def _has_many_tensors(region: Sequence[Step]) -> bool:
    made = {step.result for step in region if not step.writes}
    given = {value for step in region for value in step.operands} - made
    return sum(map(row_analysis.is_large, given)) >= row_analysis.FEWEST


def _find(function: ir.Operation, settings: program.Settings) -> list[list[Row]]:
    body = ops.children(function)
    if count_ends(body) < row_analysis.FEWEST:
        return []
    regions = Regions(body, settings)
    wide = list(filter(_has_many_tensors, regions))
    if not wide:
        return []
    effects.assume_inputs_apart(function, settings)
    uses: dict[ir.Value, list[int]] = defaultdict(list)
    known = {step.position: step.operands for region in wide for step in region}
    for position, op in enumerate(body):
        if position in known or op.name != "fx.after":
            for value in known.get(position) or map(regions.tensor, op.operands):
                uses[value].append(position)
    aliasing = Aliasing(function)
    end = len(body) - 1
    finders = (row_analysis.Finder(region, aliasing, uses, end) for region in wide)
    return [rows for finder in finders for rows in finder.tables()]


def _with_row_size(settings: program.Settings, found: Sequence[list[Row]]) -> program.Settings:
    sizes = [settings.typical(row.size) for rows in found for row in rows if row.size != 1]
    facts = {"min": 0, "example": max(sum(sizes) // len(sizes), 2)}
    return dataclasses.replace(settings, symbols={**settings.symbols, tables.ROW_SIZE: facts})


def _free_names(graph: ir.Operation) -> Iterator[str]:
    taken = {attributes.get(op, "sym_name") for op in ops.children(graph.parent)}
    names = (f"{program.name_of(graph)}_row{number}" for number in itertools.count())
    return (name for name in names if name not in taken)


def _row_function(row: Row, name: str) -> ir.Operation:
    inputs = [row_analysis.flattened(value.type) for value in row.inputs]
    places = [ir.Location.name(native.name_of(value) or "in") for value in row.inputs]
    function = ops.create_function(name, inputs, places)
    for mark in (tables.ROW, assumptions.INPUTS_ARE_APART):
        function.attributes[mark] = ir.UnitAttr.get()
    copies = dict(zip(row.inputs, ops.body(function).arguments, strict=True))
    with ir.InsertionPoint(ops.body(function)):
        for step in row.steps:
            result = row_analysis.flattened(step.result.type)
            operands = [copies[value] for value in step.operands]
            attrs = {**dict(step.attrs), native.NODE: native.node_of(step.op)}
            with step.op.location:
                copy = ops.create(step.name, [result], operands, attrs)
            copies.setdefault(step.result, copy.result)
    ops.finish_function(function, [copies[value] for value in row.results])
    effects.update(function)
    return function


def _is_all_ours(function: ir.Operation, settings: program.Settings) -> bool:
    natives = (op for op in ops.children(function) if native.is_native(op.name))
    return all(decompose.accepts(op, settings) for op in natives)


def _for_each(rows: Sequence[Row], nodes: Sequence[list[str]], callee: str) -> ir.Operation:
    operands = list(dict.fromkeys(value for row in rows for value in row.inputs))
    positions = {value: at for at, value in enumerate(operands)}
    table = tables.Rows(
        tuple(tuple(positions[value] for value in row.inputs) for row in rows),
        tuple(row.size for row in rows),
    )
    attrs = {"callee": ir.FlatSymbolRefAttr.get(callee), tables.NODES: nodes}
    targets = {step.result for row in rows for step in row.steps if step.writes}
    if written := [at for value, at in positions.items() if value in targets]:
        attrs[native.WRITES] = written
    results = [value.type for row in rows for value in row.results]
    last = row_analysis.last_step(rows).op
    with ir.InsertionPoint(last), last.location:
        return ops.create(
            tables.FOR_EACH, [*results, types.to_ir(None)], operands, attrs | table.as_attribute()
        )


def _replace(function: ir.Operation, made: Sequence[tuple[list[Row], ir.Operation]]) -> None:
    effects.drop_versions(function)
    steps = [step for rows, _ in made for row in rows for step in row.steps]
    for step in steps:
        if step.writes:
            step.op.result.replace_all_uses_with(step.result)
    for rows, for_each in made:
        results = (value for row in rows for value in row.results)
        for old, new in zip(results, for_each.results, strict=False):
            old.replace_all_uses_with(new)
    for step in sorted(steps, key=lambda step: -step.position):
        step.op.erase()


def _form_tables(function: ir.Operation) -> None:
    module = function.parent.operation
    settings = program.Settings.read(module)
    were_apart = assumptions.takes_inputs_apart(function)
    cases = assumptions.read(function)
    found = _find(function, settings)
    if found:
        settings = _with_row_size(settings, found)
    failed = set(settings.failed_nodes)
    names = _free_names(function)
    made = []
    for rows in found:
        nodes = [[native.node_of(step.op) for step in row.steps] for row in rows]
        with ir.InsertionPoint(ops.body(module)):
            callee = _row_function(rows[0], next(names))
        if all(map(failed.isdisjoint, nodes)) and _is_all_ours(callee, settings):
            made.append((rows, _for_each(rows, nodes, program.name_of(callee))))
        else:
            callee.erase()
    if made:
        settings.write(module)
        _replace(function, made)
        effects.update(function)
    elif assumptions.takes_inputs_apart(function) and not were_apart:  # `decompose` will decide
        del function.attributes[assumptions.INPUTS_ARE_APART]
        assumptions.write(function, cases)
