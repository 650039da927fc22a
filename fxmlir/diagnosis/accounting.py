"""Makes the report: what each node cost in eager, what became of it, and what that costs."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from fxmlir.dialects import assumptions, attributes, native, ops, program, solving, traits, types
from fxmlir.dialects.bindings import ir
from fxmlir.frontend import checks
from fxmlir.passes.decompose import policy
from fxmlir.report import Cost, Fallback, KernelCall, NativeOp, Report, Split

_FREE = re.compile(r"py\.(getitem|parameter|attribute)$|aten\.(new_)?empty|aten\._assert")
_READS_NOTHING = re.compile(r"aten\.(new_\w+|\w+_like)\.")
_LOOKS_UP = re.compile(r"aten\.(embedding|gather|take|index|index_select)\.")
_SCATTERS = re.compile(r"aten\.(index_\w+|scatter\w*|put)_\.")
_PRODUCTS = ("matrix product", "convolution", "attention")
_HINT = (
    'products move most of the bytes; products="fused" fuses through them, '
    "and freeze=True also folds and packs their weights"
)


@dataclass(frozen=True)
class Origin:
    """A node of the graph as it was before fusion."""

    op: str
    source: str | None
    cost: Cost


class Ledger:
    """Remembers a graph of native ops, to report on it once the passes are done."""

    def __init__(self, module: ir.Operation) -> None:
        self._settings = program.Settings.read(module)
        self._sizes: dict[ir.Type, int] = {}
        self.origins = {
            name: Origin(native.torch_name(op.name), ops.source_line(op.location), self._cost(op))
            for op in ops.children(program.graphs(module)[0])
            if (name := native.node_of(op))
        }

    def _bytes(self, value: ir.Value) -> int:
        return self._type_bytes(value.type)

    def _type_bytes(self, type_: ir.Type) -> int:
        """Of its distinct elements."""
        if type_ not in self._sizes:
            self._sizes[type_] = sum(
                t.dtype.bytes * math.prod(self._settings.typical(n) for n, step in t.runs if step)
                for t in types.tensors_in(types.from_ir(type_))
            )
        return self._sizes[type_]

    def _cost(self, op: ir.Operation) -> Cost:
        name = op.name
        if not native.is_native(name) or _FREE.match(name) or native.is_view(op):
            return Cost()
        written = sum(map(self._bytes, native.written(op) or op.results))
        read = [self._bytes(value) for value in dict.fromkeys(op.operands)]
        if not written or _READS_NOTHING.match(name):
            return Cost(int(written > 0), written)
        if _LOOKS_UP.match(name):
            read[0] = min(read[0], written)
        elif _SCATTERS.match(name) and len(read) > 1:
            read[0], written = 0, min(written, max(read[1:]))
        return Cost(1, sum(read) + written)

    def _traffic(self, kernel: ir.Operation, symbols: Mapping[str, str]) -> int:
        """What a kernel stores, and as much of each argument as that can depend on.

        `symbols` has the graph's name for each of the kernel's.
        """

        def size(value: ir.Value) -> int:
            return self._type_bytes(types.rename_symbols(value.type, symbols))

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
                share[operand] = min(1, share[operand] + part)
        return stored + round(sum(share[a] * size(a) for a in ops.body(kernel).arguments))

    def _call(self, op: ir.Operation, after: Cost, counted: set[str]) -> KernelCall:
        attrs = attributes.get_all(op)
        origins = {name: self.origins[name] for name in attrs[program.REPLACES]}
        origins = {name: origin for name, origin in origins.items() if origin.op != native.GETITEM}
        reasons = attrs.get(program.BOUNDARY, ())
        splits = (
            Split(node, reason, self.origins[node].source if node else None)
            for node, reason in zip(attrs.get(program.CUTS, ()), reasons, strict=True)
        )
        before = sum((o.cost for name, o in origins.items() if name not in counted), Cost())
        counted.update(origins)
        return KernelCall(
            attrs["callee"],
            tuple(origins),
            tuple(origin.op for origin in origins.values()),
            tuple(dict.fromkeys(reasons)),
            tuple(splits),
            tuple(dict.fromkeys(origin.source for origin in origins.values() if origin.source)),
            before,
            after,
        )

    def report(self, module: ir.Operation, launches: Mapping[str, int]) -> Report:
        """`launches` has the phases of those kernels that have been compiled."""
        kernels = {program.name_of(kernel): kernel for kernel in program.kernels(module)}

        @functools.cache
        def cost(name: str, *symbols: tuple[str, str]) -> Cost:
            return Cost(launches.get(name, 1), self._traffic(kernels[name], dict(symbols)))

        calls, left, after = [], [], Cost()
        counted: set[str] = set()
        in_products = 0  # bytes
        for op in ops.children(program.graphs(module)[0]):
            if program.is_call(op):
                symbols = attributes.get(op, program.SYMBOLS, {}).items()
                calls.append(self._call(op, cost(attributes.get(op, "callee"), *symbols), counted))
                after += calls[-1].after
            elif reason := attributes.get(op, native.REASON):
                node = native.node_of(op)
                origin = self.origins[node]
                after += origin.cost
                in_products += origin.cost.bytes * (policy.family(op.name) in _PRODUCTS)
                if native.makes_tensors(op):
                    left.append(NativeOp(node, origin.op, reason, origin.source))
        before = sum((origin.cost for origin in self.origins.values()), Cost())
        cases = assumptions.read(program.graphs(module)[0])
        bindings = solving.of_graph(program.graphs(module)[0]) if cases else solving.Bindings()
        fallbacks = tuple(
            Fallback(checks.describe(case, bindings), case.node, self.origins[case.node].source)
            for case in cases
        )
        can_gain = self._settings.products == "native" and self._settings.device == "cpu"
        hints = (_HINT,) if can_gain and 2 * in_products > after.bytes else ()
        return Report(tuple(calls), tuple(left), before, after, fallbacks, hints=hints)
