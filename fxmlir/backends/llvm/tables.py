"""The loop over the rows of a nest's table. Threads share out the items of all rows together."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fxmlir.backends.llvm import control, loops
from fxmlir.backends.llvm.lanes import Lanes, apply, constant
from fxmlir.backends.llvm.position import Position
from fxmlir.dialects.core import attributes, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import I64
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import program
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.tables import ROW_SIZE


@dataclass(frozen=True)
class Row:
    positions: Mapping[ir.Value, Lanes | int]  # of the argument that stands for each of the nest's
    outside: Position
    items: Sequence[Lanes]  # where this thread's begin and end


def _array(function: ir.Operation, role: str, words: Sequence[Size], here: Position) -> ir.Value:
    if not all(isinstance(word, int) for word in words):
        array = control.allocate(function, I64, len(words))
        for at, word in enumerate(words):
            control.store(control.element(array, I64, at), here.index(word))
        return array
    name, count = f"{program.name_of(function)}_{role}", len(words)
    attrs = {
        "sym_name": name,
        "constant": ir.UnitAttr.get(),
        "linkage": ir.Attribute.parse("#llvm.linkage<internal>"),
        "global_type": ir.TypeAttr.get(attributes.parse_type(f"!llvm.array<{count} x i64>")),
        "value": ir.Attribute.parse(f"dense<{list(words)}> : tensor<{count}xi64>"),
    }
    with ir.InsertionPoint(function):
        ops.create("llvm.mlir.global", attrs=attrs, regions=1)
    reference = {"global_name": ir.FlatSymbolRefAttr.get(name)}
    return ops.create("llvm.mlir.addressof", [control.pointer_type()], attrs=reference).result


@contextlib.contextmanager
def over_rows(
    nest: NestAnalysis, function: ir.Operation, here: Position, thread: Lanes, threads: Lanes
) -> Iterator[Row]:
    """A nest with no table is its one row."""
    buffers, items = dict.fromkeys(op.operands[0] for op in nest.accesses), loops.items(nest)
    if (table := nest.table) is None:
        yield Row(
            {x: x.arg_number for x in buffers},
            here,
            loops.share(here.index(items), thread, threads),
        )
        return
    starts = list(itertools.accumulate(nest.for_each_row(items), initial=0))
    columns = {
        "positions": [*itertools.chain(*table.buffers)],
        "sizes": table.sizes,
        "starts": starts,
    }
    arrays = {role: _array(function, role, words, here) for role, words in columns.items()}
    begin, end = loops.share(here.index(starts[-1]), thread, threads)

    def entry(role: str, at: Lanes) -> Lanes:
        return control.load(control.element(arrays[role], I64, at), I64)

    with control.loop(constant(0, I64), constant(len(table.sizes), I64)) as row:
        first, stop, width = entry("starts", row), entry("starts", row + 1), len(table.buffers[0])
        own = apply("max", begin, first) - first, apply("min", end, stop) - first
        places = {x: row * width + table.buffers[0].index(x.arg_number) for x in buffers}
        positions = {x: entry("positions", place) for x, place in places.items()}
        yield Row(positions, here.inside({ROW_SIZE: entry("sizes", row)}), own)
