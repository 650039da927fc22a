"""Twins of a fused module, and of its ops from before fusion, that mark a lap after each step.

A step is a kernel call or a native op that computes. Both twins give a lap its step's position, so
their times can be set side by side. The fused twin is planned like any compiled module, and so
calls the same kernels and native ops.
"""

import ast
import dataclasses
import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from fxmlir import torch_internals, torch_types
from fxmlir.diagnosis import examples
from fxmlir.diagnosis.costs import Costs
from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.fx import native, program, sources
from fxmlir.frontend import copies, effects, importer
from fxmlir.report import REPORT, KernelCall, NativeOp, Report
from fxmlir.runtime.kernel import kernels
from fxmlir.runtime.module.compiled import planned
from fxmlir.runtime.module.original import Code, Original
from fxmlir.runtime.plan import replay

Lap = Callable[[int], None]
ENTRY = -1  # the lap before the first step, in which a call checks its inputs and finds its weights
_LAP = "_fxmlir_lap"  # its name in the source of the original ops


@dataclass(frozen=True)
class Step:
    path: str  # of its graph; the outermost has the empty one
    node: str  # in that graph
    name: str
    kernel: str | None
    replaces: tuple[str, ...]
    sources: tuple[str, ...]
    bytes: int


def _kernel_bytes(kernel: kernels.Kernel, call: ir.Operation, symbols: Mapping[str, int]) -> int:
    def example(type_: types.Type) -> Any:
        sizes = dict.fromkeys(types.symbols_in(type_), program.UNKNOWN_SIZE) | dict(symbols)
        if isinstance(type_, types.Tensor):
            return torch_types.empty(type_, sizes, "meta")
        return program.typical(type_.value, sizes) if isinstance(type_, types.SymInt) else None

    args = [example(types.type_of(value)) for value in call.operands]
    parsed = ir.Module.parse(kernel.text)
    own = torch_types.symbol_values(kernel.signature.bindings, args)
    return Costs(own).traffic(program.kernels(parsed.operation)[0], {})


class _Finder:
    """The report lists calls and ops in the order in which this meets them.

    That order is all that joins the two, since saving a module renames its nodes.
    """

    def __init__(self, report: Report) -> None:
        self.steps: list[Step] = []
        self.symbols: dict[str, int] = {}
        self.entries: dict[str, deque[KernelCall | NativeOp]] = defaultdict(deque)
        for call in report.calls:
            self.entries[call.kernel].append(call)
        for left in report.native:
            self.entries[left.op].append(left)

    def step(self, path: str, node: Node, op: ir.Operation, costs: Costs) -> Step | None:
        kernel = kernels.behind(node.target)
        name = kernel.signature.name if kernel else native.torch_name(op.name)
        if kernel is None and not costs.of_op(op).launches:
            return None
        moved = _kernel_bytes(kernel, op, self.symbols) if kernel else costs.of_op(op).bytes
        unreported = NativeOp(node.name, name, "", sources.model_line(op.location))
        entry = self.entries[name].popleft() if self.entries[name] else unreported
        if isinstance(entry, KernelCall):
            return Step(path, node.name, entry.label, name, entry.nodes, entry.sources, moved)
        label = kernel.label if kernel else name
        lines = (entry.source,) if entry.source else ()
        return Step(path, node.name, label, name if kernel else None, (entry.node,), lines, moved)

    def visit(self, module: GraphModule, path: str, inputs: Sequence[Any] | None = None) -> None:
        imported = importer.import_graph(module, program.Settings())
        (function,) = program.graphs(imported.operation)
        if inputs is not None:
            declared = list(map(types.type_of, ops.body(function).arguments))
            self.symbols = examples.symbols_in(declared, inputs)
        costs = Costs(self.symbols)
        nodes = {node.name: node for node in module.graph.nodes}
        for op in ops.children(function)[:-1]:
            if step := self.step(path, nodes[native.node_of(op)], op, costs):
                self.steps.append(step)
        bodies = {p: b for node in nodes.values() for p, b in effects.bodies(node, module).items()}
        for inner, body in bodies.items():
            self.visit(body, f"{path}.{inner}".removeprefix("."))


def steps_of(module: GraphModule, inputs: Sequence[Any]) -> list[Step]:
    """With their bytes at the sizes of these flat inputs."""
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
        if first is not None and not path:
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


def _with_laps(code: Code, owners: Mapping[str, int], lap: Lap, *, is_root: bool) -> Code:
    """A node that no step stands for, such as a view, counts towards the first step to use it."""
    tree = ast.parse(code.source)
    forward = next(s for s in tree.body if isinstance(s, ast.FunctionDef))
    lines = [list(line) for _, line in itertools.groupby(forward.body, lambda s: s.lineno)]
    found = dict(owners)
    first = list[ast.stmt]()
    for line in reversed(lines):  # each is a node, and then what can be freed
        match line[0]:
            case ast.Assign([ast.Name(node)], value) | ast.AnnAssign(ast.Name(node), _, value) if (
                value is not None and node in found
            ):
                used = (part.id for part in ast.walk(value) if isinstance(part, ast.Name))
                found |= {name: found[node] for name in used if name not in owners}
                if isinstance(value, ast.Call):
                    line += ast.parse(f"{_LAP}({found[node]})").body
                    first = line
    if is_root:
        first[:0] = ast.parse(f"{_LAP}({ENTRY})").body
    forward.body = [statement for line in lines for statement in line]
    return Code(ast.unparse(tree), code.names | {_LAP: lap})


def eager_twin(original: Original, steps: Sequence[Step], lap: Lap) -> Original:
    """A node that several kernels compute counts towards the first, as in the report."""
    owners: dict[str, dict[str, int]] = defaultdict(dict)
    for position, step in reversed(list(enumerate(steps))):
        owners[step.path] |= dict.fromkeys(step.replaces, position)
    graphs = {
        path: _with_laps(code, owners[path], lap, is_root=not path)
        for path, code in original.graphs.items()
    }
    return dataclasses.replace(original, graphs=graphs)
