"""Makes the report: what each node cost in eager, what became of it, and what that costs."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from fxmlir.diagnosis.costs import Costs
from fxmlir.dialects.core import attributes, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.target import CPU
from fxmlir.dialects.fx import assumptions, native, program, solving
from fxmlir.dialects.fx.sources import kernel_labels, model_line
from fxmlir.frontend import checks
from fxmlir.passes.decompose import policy
from fxmlir.report import Cost, Fallback, KernelCall, NativeOp, Report, Split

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

    @property
    def in_eager(self) -> Cost:
        """Eager has no packed weight to unpack."""
        return Cost() if self.op == native.torch_name(native.UNPACK_PANELS) else self.cost


class Ledger:
    """Remembers a graph of native ops, to report on it once the passes are done."""

    def __init__(self, module: ir.Operation) -> None:
        self._settings = program.Settings.read(module)
        self._costs = costs = Costs(self._settings.examples)
        self.origins = {
            name: Origin(native.torch_name(op.name), model_line(op.location), costs.of_op(op))
            for op in ops.children(program.graphs(module)[0])
            if (name := native.node_of(op))
        }

    def _call(
        self, op: ir.Operation, label: str, after: Cost, counted: set[str], products: set[str]
    ) -> KernelCall:
        """`products` has the nodes that any call multiplies for."""
        attrs = attributes.get_all(op)
        elsewhere = products.difference(attrs.get(program.MULTIPLIES, ()))
        origins = {name: self.origins[name] for name in attrs[program.REPLACES]}
        origins = {name: origin for name, origin in origins.items() if origin.op != native.GETITEM}
        reasons = attrs.get(program.BOUNDARY, ())
        splits = (
            Split(node, reason, self.origins[node].source if node else None)
            for node, reason in zip(attrs.get(program.CUTS, ()), reasons, strict=True)
        )
        before = sum((o.in_eager for name, o in origins.items() if name not in counted), Cost())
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
            label,
            tuple(name for name in attrs[program.COMPUTES] if name not in elsewhere),
        )

    def report(self, module: ir.Operation, launches: Mapping[str, int]) -> Report:
        """`launches` has the phases of those kernels that have been compiled."""
        kernels = {program.name_of(kernel): kernel for kernel in program.kernels(module)}
        labels = kernel_labels(kernels.values())

        @functools.cache
        def cost(name: str, *symbols: tuple[str, str]) -> Cost:
            return Cost(launches.get(name, 1), self._costs.traffic(kernels[name], dict(symbols)))

        calls, left, after = [], [], Cost()
        counted: set[str] = set()
        in_products = 0  # bytes
        body = ops.children(program.graphs(module)[0])
        products = {name for op in body for name in attributes.get(op, program.MULTIPLIES, ())}
        for op in body:
            if program.is_call(op):
                name = attributes.get(op, "callee")
                own = cost(name, *attributes.get(op, program.SYMBOLS, {}).items())
                calls.append(self._call(op, labels.get(name, name), own, counted, products))
                after += calls[-1].after
            elif reason := attributes.get(op, native.REASON):
                node = native.node_of(op)
                origin = self.origins[node]
                after += origin.cost
                in_products += origin.cost.bytes * (policy.family(op.name) in _PRODUCTS)
                if native.makes_tensors(op):
                    left.append(NativeOp(node, origin.op, reason, origin.source))
        before = sum((origin.in_eager for origin in self.origins.values()), Cost())
        cases = assumptions.read(program.graphs(module)[0])
        bindings = solving.of_graph(program.graphs(module)[0]) if cases else solving.Bindings()
        fallbacks = tuple(
            Fallback(checks.describe(case, bindings), case.node, self.origins[case.node].source)
            for case in cases
        )
        can_gain = self._settings.products == "native" and self._settings.target_of(None) == CPU
        hints = (_HINT,) if can_gain and 2 * in_products > after.bytes else ()
        return Report(tuple(calls), tuple(left), before, after, fallbacks, hints=hints)
