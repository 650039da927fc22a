"""Finds the steps of a fused module, and makes a twin of it that marks a lap after each.

A step is a kernel call or a native op that computes. A lap has its step's position. The twin is
planned like any compiled module, and so calls the same kernels and native ops.
"""

import operator
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from fxmlir import torch_internals
from fxmlir.diagnosis import examples, work
from fxmlir.diagnosis.costs import Costs
from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.fx import native, program, sources
from fxmlir.frontend import copies, effects, importer
from fxmlir.report import REPORT, KernelCall, NativeOp, Report
from fxmlir.runtime.kernel import kernels
from fxmlir.runtime.module.compiled import planned
from fxmlir.runtime.plan import replay

Lap = Callable[[int], None]
ENTRY = -1  # the lap before a graph's first step, in which it checks inputs and finds weights


@dataclass(frozen=True)
class Step:
    path: str  # of its graph; the outermost has the empty one
    node: str  # in that graph
    name: str
    kernel: str | None
    replaces: tuple[str, ...]
    computes: tuple[str, ...]  # those of them for which it does more than move data
    sources: tuple[str, ...]
    reason: str | None  # why it is left to PyTorch; empty if the report lacks it
    work: work.Work


def _weights(function: ir.Operation) -> set[ir.Value]:
    """The parameters and buffers, and their views."""
    found: set[ir.Value] = set()
    for op in ops.children(function)[:-1]:
        is_part = op.name == native.INNER_TENSOR or native.is_view(op)
        if op.name in (native.PARAMETER, native.ATTRIBUTE) or (is_part and op.operands[0] in found):
            found.add(op.result)
    return found


def _listed(source: str | None) -> tuple[str, ...]:
    return (source,) if source else ()


class _Finder:
    """The report lists calls and ops in the order in which this meets them.

    That order is all that joins the two, since saving a module renames its nodes.
    """

    def __init__(self, report: Report) -> None:
        self.steps: list[Step] = []
        self.symbols: dict[str, int] = {}
        self.calls: dict[str, deque[KernelCall]] = defaultdict(deque)
        self.native: dict[str, deque[NativeOp]] = defaultdict(deque)
        self.knows_computes = any(call.computes for call in report.calls)  # since format 3
        for call in report.calls:
            self.calls[call.kernel].append(call)
        for left in report.native:
            self.native[left.op].append(left)

    def step(self, path: str, node: Node, op: ir.Operation, weights: set[ir.Value]) -> Step | None:
        if kernel := kernels.behind(node.target):
            name = kernel.signature.name
            done = work.of_call(kernel, op, self.symbols, weights)
            call = self.calls[name].popleft() if self.calls[name] else None
            line = sources.model_line(op.location)
            if call is None:
                call = KernelCall(name, (node.name,), (), sources=_listed(line), label=kernel.label)
            is_assumed = done.products and not self.knows_computes
            nodes = call.nodes, call.nodes if is_assumed else call.computes
            return Step(path, node.name, call.label, name, *nodes, call.sources, None, done)
        if not Costs(self.symbols).of_op(op).launches:
            return None
        name = native.torch_name(op.name)
        done = work.of_native(node, op, self.symbols, weights)
        unreported = NativeOp(node.name, name, "", sources.model_line(op.location))
        left = self.native[name].popleft() if self.native[name] else unreported
        own = (left.node,)
        return Step(path, node.name, name, None, own, own, _listed(left.source), left.reason, done)

    def visit(self, module: GraphModule, path: str, inputs: Sequence[Any] | None = None) -> None:
        imported = importer.import_graph(module, program.Settings())
        (function,) = program.graphs(imported.operation)
        if inputs is not None:
            declared = list(map(types.type_of, ops.body(function).arguments))
            self.symbols = examples.symbols_in(declared, inputs)
        weights = _weights(function)
        nodes = {node.name: node for node in module.graph.nodes}
        for op in ops.children(function)[:-1]:
            if step := self.step(path, nodes[native.node_of(op)], op, weights):
                self.steps.append(step)
        bodies = {p: b for node in nodes.values() for p, b in effects.bodies(node, module).items()}
        for inner, body in bodies.items():
            self.visit(body, f"{path}.{inner}".removeprefix("."))


def steps_of(module: GraphModule, inputs: Sequence[Any]) -> list[Step]:
    """With their work at the sizes of these flat inputs."""
    finder = _Finder(module.meta.get(REPORT, Report()))
    with ir_context(), torch_internals.without_dispatch_modes():
        finder.visit(module, "", inputs)
    return finder.steps


def fused_twin(root: GraphModule, steps: Sequence[Step], lap: Lap) -> GraphModule:
    positions = {(step.path, step.node): at for at, step in enumerate(steps)}

    def mark_lap(position: int) -> None:  # FX cannot name a bound method
        lap(position)

    def twin(module: GraphModule, path: str) -> GraphModule:
        graph, copied = copies.copy_graph(module.graph)
        bodies = {}
        first = next((n for n in copied if (path, n.name) in positions), None)
        if first is not None:
            with graph.inserting_before(copied[first]):
                graph.call_function(mark_lap, (ENTRY,))
        for node, copy in copied.items():
            for inner, body in effects.bodies(node, module).items():
                bodies[inner] = twin(body, f"{path}.{inner}".removeprefix("."))
            if (position := positions.get((path, node.name))) is not None:
                while copy.next.target is operator.getitem and copy.next.args[0] is copied[node]:
                    copy = copy.next
                with graph.inserting_after(copy):
                    graph.call_function(mark_lap, (position,))
        return copies.with_graph(module, graph, bodies)

    result = twin(root, "")
    result.meta[replay.ENABLED] = False
    return planned(result, strict=False)
