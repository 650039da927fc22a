"""Makes one nest with a table of those that differ only in their buffers and their first extent.

Their code is then compiled once, and threads share out all of their work. It serves what
`form-tables` leaves: nests of several axes, views, and a few tensors among other work.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.tables import ROW_SIZE, Table, is_aligned
from fxmlir.dialects.kernel.views import FunctionOp
from fxmlir.passes.schedule import functions

_FEWEST_ROWS = 3


def _buffers(nest: NestAnalysis) -> list[ir.Value]:
    return list(dict.fromkeys(op.operands[0] for op in nest.accesses))


def _first_extent(nest: NestAnalysis) -> Size:
    return next(iter(nest.axis_extents), 1)


def _structure(nest: NestAnalysis) -> Hashable:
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
    loops = nest.style, nest.parallel, nest.inner, nest.axis_extents[1:], nest.unroll
    dtypes = tuple(types.tensor_of(buffer).dtype for buffer in _buffers(nest))
    return body, loops, dtypes, nest.function.processor == "gpu" and is_aligned(_first_extent(nest))


def _merge(rows: Sequence[NestAnalysis]) -> None:
    first, *others = rows
    positions = tuple(tuple(buffer.arg_number for buffer in _buffers(row)) for row in rows)
    sizes = tuple(map(_first_extent, rows))
    first.table = Table(positions, sizes)
    if len(set(sizes)) > 1:
        first.axis_extents = (expr.symbol(ROW_SIZE), *first.axis_extents[1:])
    for row in others:
        row.op.erase()


def _merge_phase(function: FunctionOp, nests: Sequence[NestAnalysis]) -> None:
    roles = function.roles
    alike: dict[Hashable, list[NestAnalysis]] = defaultdict(list)
    for nest in nests:
        # A table holds addresses, which an argument that is passed by value does not have.
        has_addresses = all(roles[buffer.arg_number] != "value" for buffer in _buffers(nest))
        if has_addresses and nest.table is None:
            alike[_structure(nest)].append(nest)
    for rows in alike.values():
        if len(rows) >= _FEWEST_ROWS:
            _merge(rows)


def run(module: ir.Operation) -> None:
    for function in functions.in_kernel_form(module):
        for nests in functions.open_nests_by_phase(function):
            if len(nests) >= _FEWEST_ROWS:
                _merge_phase(function, nests)
