"""Makes one nest with a table of those that differ only in their buffers and their first extent.

An optimizer's step over 200 tensors is then compiled once, and threads share out all of its work.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.kernel.analysis import Nest
from fxmlir.dialects.kernel.tables import ROW_SIZE, Table

_FEWEST_ROWS = 3
_ALIGNED = 16  # elements; a GPU uses wide accesses only if every row's size is a multiple


def _buffers(nest: Nest) -> list[ir.Value]:
    return list(dict.fromkeys(op.operands[0] for op in nest.accesses))


def _first_extent(nest: Nest) -> Size:
    return next(iter(nest.extents.values()), 1)


def _structure(nest: Nest, target: Target) -> Hashable:
    results = (op.result for op in nest.body if op.results)
    numbers = {value: at for at, value in enumerate((*_buffers(nest), *results))}
    body = tuple(
        (
            op.name,
            *op.attributes.items(),
            *(r.type for r in op.results),
            *map(numbers.get, op.operands),
        )
        for op in nest.body
    )
    is_aligned = expr.exact_quotient(_first_extent(nest), _ALIGNED) is not None
    loops = nest.style, nest.phase, nest.parallel, nest.inner, *list(nest.extents.values())[1:]
    dtypes = tuple(types.tensor_of(buffer).dtype for buffer in _buffers(nest))
    return body, loops, dtypes, is_aligned and target.processor == "gpu"


def _joined(rows: Sequence[Nest]) -> Nest:
    positions = (tuple(buffer.arg_number for buffer in _buffers(row)) for row in rows)
    table, first = Table(tuple(positions), tuple(map(_first_extent, rows))), rows[0]
    attributes.put(first.op, "table", table.as_attribute())
    if len(set(table.sizes)) > 1:
        attributes.put(first.op, "extents", [ROW_SIZE, *list(first.extents.values())[1:]])
    for row in rows[1:]:
        row.op.erase()
    return Nest(first.op)


def tabulate(nests: Sequence[Nest], target: Target, by_value: Sequence[ir.Value]) -> list[Nest]:
    """The nests must be independent. A table cannot hold an argument that is passed `by_value`."""
    if len(nests) < _FEWEST_ROWS:
        return list(nests)
    alike: dict[Hashable, list[Nest]] = defaultdict(list)
    for nest in nests:
        stays_apart = not set(by_value).isdisjoint(_buffers(nest))
        alike[nest if stays_apart else _structure(nest, target)].append(nest)
    joined = ([_joined(rows)] if len(rows) >= _FEWEST_ROWS else rows for rows in alike.values())
    return [nest for found in joined for nest in found]


def hand_on(table: Table, phases: Sequence[Nest], scratch: Sequence[ir.Value]) -> list[Nest]:
    """To the phases that a nest was split into. Each row gets its own of their scratch buffers."""
    rows, block = list(map(list, table.buffers)), ops.body(phases[0].op.parent)
    for buffer in scratch:
        type_ = types.tensor_of(buffer)
        for row, size in zip(rows, table.sizes, strict=True):
            shape = tuple(expr.substitute(n, {ROW_SIZE: size}) for n in type_.shape)
            own = types.to_ir(replace(type_, shape=shape))
            if row is rows[0]:
                buffer.set_type(own)
            row.append(
                (buffer if row is rows[0] else block.add_argument(own, buffer.location)).arg_number
            )
    for phase in phases:
        attributes.put(
            phase.op, "table", Table(tuple(map(tuple, rows)), table.sizes).as_attribute()
        )
    return [Nest(phase.op) for phase in phases]
