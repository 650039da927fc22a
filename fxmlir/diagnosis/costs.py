"""Estimates the launches and the bytes of a native op or of a kernel, at given sizes."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

from fxmlir.dialects.core import expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native, program, tables, traits
from fxmlir.report import Cost

_FREE = re.compile(r"py\.(getitem|parameter|attribute)$|aten\.(new_)?empty|aten\._assert")
_READS_NOTHING = re.compile(r"aten\.(new_\w+|\w+_like)\.")
_LOOKS_UP = re.compile(r"aten\.(embedding|gather|take|index|index_select)\.")
_SCATTERS = re.compile(r"aten\.(index_\w+|scatter\w*|put)_\.")


class Costs:
    def __init__(self, symbols: Mapping[str, int]) -> None:
        """`symbols` has the values of those that are known."""
        self._symbols = symbols
        self._sizes: dict[ir.Type, int] = {}

    def _bytes(self, value: ir.Value) -> int:
        return self._type_bytes(value.type)

    def _type_bytes(self, type_: ir.Type) -> int:
        """Of its distinct elements."""
        if type_ not in self._sizes:
            self._sizes[type_] = sum(
                t.dtype.bytes
                * math.prod(program.typical(n, self._symbols) for n, step in t.runs if step)
                for t in types.tensors_in(types.from_ir(type_))
            )
        return self._sizes[type_]

    def accesses_of_op(self, op: ir.Operation) -> tuple[int, dict[ir.Value, int]]:
        """The bytes that a native op stores, and those that it reads of each operand."""
        name = op.name
        if not native.is_native(name) or _FREE.match(name) or native.is_view(op):
            return 0, {}
        written = sum(map(self._bytes, native.written(op) or op.results))
        if not written or _READS_NOTHING.match(name):
            return written, {}
        operands = list(dict.fromkeys(op.operands))
        read = list(map(self._bytes, operands))
        if _LOOKS_UP.match(name):
            read[0] = min(read[0], written)
        elif _SCATTERS.match(name) and len(read) > 1:
            read[0], written = 0, min(written, max(read[1:]))
        return written, dict(zip(operands, read, strict=True))

    def of_op(self, op: ir.Operation) -> Cost:
        written, reads = self.accesses_of_op(op)
        return Cost(int(bool(written or reads)), written + sum(reads.values()))

    def traffic(self, kernel: ir.Operation, symbols: Mapping[str, str]) -> int:
        stored, reads = self.accesses(kernel, symbols)
        return stored + round(sum(reads))

    def accesses(self, kernel: ir.Operation, symbols: Mapping[str, str]) -> tuple[int, list[float]]:
        """What a kernel stores, and as much of each argument as that can depend on.

        `symbols` has the graph's name for each of the kernel's.
        """
        if (rows := tables.of_kernel(kernel)) is None:
            return self._of_one_row(kernel, symbols)
        fixed, fixed_reads = Costs({tables.ROW_SIZE: 0})._of_one_row(kernel, {})
        unit, unit_reads = Costs({tables.ROW_SIZE: 1})._of_one_row(kernel, {})
        stored = 0
        reads = [0.0] * len(tables.call_type(kernel).inputs)
        for positions, size in zip(rows.positions, rows.sizes, strict=True):
            count = program.typical(expr.rename(size, symbols), self._symbols)
            stored += fixed + count * (unit - fixed)
            for at, least, of_one in zip(positions, fixed_reads, unit_reads, strict=True):
                reads[at] += least + count * (of_one - least)
        return stored, reads

    def _of_one_row(
        self, kernel: ir.Operation, symbols: Mapping[str, str]
    ) -> tuple[int, list[float]]:
        def size(value: ir.Value) -> int:
            return self._type_bytes(types.rename_symbols(value.type, symbols))

        def extent(value: ir.Value, dim: int) -> int:
            (type_,) = types.tensors_in(types.from_ir(types.rename_symbols(value.type, symbols)))
            return program.typical(type_.shape[dim], self._symbols)

        share: dict[ir.Value, float] = defaultdict(float)  # of a value's elements
        stored = 0
        for op in reversed(ops.children(kernel)[:-1]):
            if traits.is_store(op.name):
                share[op.operands[-1]] = 1
                stored += size(op.operands[-1]) * (1 + round(share[op.result]))  # scratch is read
                continue
            for operand in dict.fromkeys(op.operands):
                part = share[op.result]
                if traits.of(op.name).reads_part and operand == op.operands[0]:
                    part *= size(op.result) / max(size(operand), 1)
                if op.name == "fx.grouped_contract" and operand == op.operands[1]:
                    part *= min(1, extent(op.result, 1) / extent(operand, 0))  # a group for a row
                share[operand] = min(1, share[operand] + part)
        return stored, [share[a] * size(a) for a in ops.body(kernel).arguments]
