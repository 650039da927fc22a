"""A graph's IR, with the FX node behind each op.

The IR says what runs, in what order and on which values. The nodes hold what the IR cannot: the
Python callables, and constants of any type.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from fxmlir import torch_internals
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native, program
from fxmlir.frontend import effects, importer
from fxmlir.frontend.exporter import Exported


@dataclass(frozen=True)
class Origin:
    """The node that an op stands for."""

    node: Node
    inputs: Sequence[Any]  # for each of the op's operands, the node or the number that it is

    def operands(self, op: ir.Operation) -> dict[Node, ir.Value]:
        """The operand for each node among its arguments. `op` is that op, or its step."""
        pairs = zip(self.inputs, op.operands, strict=True)
        return {x: value for x, value in pairs if isinstance(x, Node)}


@dataclass(frozen=True)
class GraphIR:
    """It is valid within the MLIR context that its module was made in."""

    module: ir.Module
    by_name: Mapping[str, Origin]  # of the native ops, by their `fx.node`
    calls: Sequence[Origin]  # of each `graph.call`, in order
    output: Origin

    @classmethod
    def exported(cls, module: ir.Module, exported: Exported) -> GraphIR:
        """For the module that an FX graph was exported from."""

        def origin(op: ir.Operation, node: Node) -> Origin:
            return Origin(node, [exported.values[value] for value in op.operands])

        steps = exported.steps
        end = ops.children(program.graphs(module.operation)[0])[-1]
        return cls(
            module,
            {native.node_of(op): origin(op, n) for op, n in steps if not program.is_call(op)},
            [origin(op, node) for op, node in steps if program.is_call(op)],
            origin(end, exported.graph.output_node()),
        )

    @classmethod
    def imported(cls, root: GraphModule) -> GraphIR:
        """For a graph that has been loaded, copied or edited, and so has no IR."""
        with torch_internals.without_dispatch_modes():
            module = importer.import_graph(root, program.Settings())
        origins = {node.name: Origin(node, effects.operands(node)) for node in root.graph.nodes}
        return cls(module, origins, (), origins[root.graph.output_node().name])

    def origins(self, found: Iterable[ir.Operation]) -> dict[ir.Operation, Origin]:
        """Of those that have one, given all the ops of the graph or of its plan, in order."""
        calls = iter(self.calls)
        origins = {}
        for op in found:
            if native.NODE in op.attributes:
                if origin := self.by_name.get(native.node_of(op)):
                    origins[op] = origin
            elif program.is_call(op) or op.name == "plan.launch":
                origins[op] = next(calls)
            elif op.name == "func.return":
                origins[op] = self.output
        return origins
