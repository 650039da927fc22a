"""MLIR to FX: native ops become nodes, and calls of kernels become calls of registered ops.

The IR alone is enough for that, so a dump can be run with no model at hand. What the IR does not
hold comes from the graph that it was imported from, if that is given: Python callables, nested
graphs, the calling convention, and each node's `meta`.
"""

import keyword
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError, Unsupported
from fxmlir.dialects.core.locks import cached_property
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import calls, native, program, sources
from fxmlir.frontend import callables
from fxmlir.frontend.sizes import SizeNodes

# Gives the op to call for a call of a kernel, and its keyword arguments.
Resolve = Callable[[ir.Operation], tuple[Any, dict[str, Any]]]
# Gives the device to run on for one that the IR names.
Place = Callable[[str], torch.device]

_CONSTANTS = (type(None), int, float, str, torch.dtype, torch.layout, torch.memory_format)
_PROVENANCE = ("stack_trace", "nn_module_stack")


@dataclass(frozen=True)
class Exported:
    graph: Graph
    values: dict[ir.Value, Any]  # the node, or the number, that each value became
    inputs: list[ir.Value]  # those that became placeholders
    steps: list[tuple[ir.Operation, Node]]  # each native op and call in order, with its node


def inputs_of(function: ir.Operation) -> list[ir.Value]:
    """Its arguments, and the parameters and buffers that it would get from its module."""
    held = (op for op in ops.children(function) if op.name in (native.PARAMETER, native.ATTRIBUTE))
    tensors = (op.result for op in held if types.type_of(op.result) is not None)
    return [*ops.body(function).arguments, *tensors]


def _identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    return name if name[:1].isalpha() and name != "self" else f"v{name}"


def _grouped(call: ir.Operation, args: list[Any]) -> list[Any]:
    count = len(types.tensors_in(tuple(map(types.type_of, call.operands))))
    if not calls.takes_lists(count):
        return args
    name = attributes.get(call, "callee")
    kernels = program.kernels(call.parent.parent)
    written = program.written_by(next(k for k in kernels if program.name_of(k) == name))
    return calls.in_lists(args, count, len(written))


class _Exporter:
    def __init__(
        self, function: ir.Operation, original: Graph | None, resolve: Resolve | None, place: Place
    ) -> None:
        self.function = function
        self.original = original
        self.resolve = resolve
        self.place = place
        self.nodes = {node.name: node for node in original.nodes} if original is not None else {}
        self.device = program.Settings.read(function.parent.operation).device
        self.graph = Graph()
        self.values: dict[ir.Value, Any] = {}
        self.steps: list[tuple[ir.Operation, Node]] = []
        self.sizes = SizeNodes(self.graph, self.values, has_meta=original is not None)
        self.calls = 0

    # Metadata, which there is only with an original graph

    @cached_property
    def fake_mode(self) -> Any:
        vals = (node.meta.get("val") for node in self.nodes.values())
        modes = (v.fake_mode for v in vals if isinstance(v, torch_internals.FakeTensor))
        return next(modes, None) or torch_internals.FakeTensorMode()

    def provenance(self, location: ir.Location) -> dict[str, Any]:
        """Of the first node that a location names."""
        while (name := ops.node_name(location)) is not None:
            if name in self.nodes:
                meta = self.nodes[name].meta
                return {key: meta[key] for key in _PROVENANCE if key in meta}
            location = location.child_loc
        return {}

    def meta_for(self, value: ir.Value, name: str) -> dict[str, Any]:
        """That of the node of this name or, for a tensor that is new, of its type."""
        if self.original is None or name in self.nodes:
            return dict(self.nodes[name].meta) if name in self.nodes else {}
        if types.type_of(value) is None:
            return {"val": None}
        type_ = types.tensor_of(value)
        symbols = {symbol: node.meta["val"] for symbol, node in self.sizes.symbols.items()}
        with self.fake_mode:
            val = torch_types.empty(type_, symbols, type_.device or self.device)
        return self.provenance(value.location) | {"val": val}

    # Nodes

    def add(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> Node:
        name = name if name in self.nodes else _identifier(name)
        return self.graph.create_node("call_function", target, tuple(args), kwargs, name)

    def copy(self, original: Node, op: ir.Operation) -> Node:
        nodes = (self.values[value] for value in op.operands)
        return self.graph.node_copy(original, lambda _: next(nodes))

    def argument(self, op: ir.Operation, value: Any) -> Any:
        match value:
            case OperandRef(position):
                return self.values[op.operands[position]]
            case tuple():
                return [self.argument(op, item) for item in value]
            case {"device": str(device)}:
                return self.place(device)
        found = torch_types.decode_constant(value)
        require(
            isinstance(found, _CONSTANTS), f"has an argument that the IR does not hold: {value}"
        )
        return found

    def build(self, op: ir.Operation) -> Node:
        """A node from a native op's name and attributes, with arguments by position if they can."""
        target = callables.named(op.name)
        named = native.arguments(op)
        leading = list(native.leading(op, named))
        order = [f"arg{i}" for i in range(len(leading) + len(named))]
        if isinstance(target, torch_internals.OpOverload):
            order = [a.name for a in torch_internals.schema(target).arguments if not a.kwarg_only]
        while len(leading) < len(order) and order[len(leading)] in named:
            leading.append(named.pop(order[len(leading)]))
        for key in named:
            require(key.isidentifier() and not keyword.iskeyword(key), f"has no argument {key!r}")
        args = [self.argument(op, value) for value in leading]
        kwargs = {key: self.argument(op, value) for key, value in named.items()}
        node = self.add(target, args, kwargs, name := native.node_of(op))
        node.meta = self.meta_for(op.result, name)
        return node

    def native(self, op: ir.Operation) -> None:
        original = self.nodes.get(native.node_of(op))
        if original is not None and native.MADE_FOR not in op.attributes:
            node = self.copy(original, op)
        elif op.result in self.values or attributes.get(op, "py.target") == torch_internals.GUARDS:
            return  # there is no module: its tensors are inputs, and its guards are left out
        else:
            node = self.build(op)
        self.values[op.result] = node
        self.steps.append((op, node))
        self.sizes.learn(op.result)

    def device_for(self, call: ir.Operation) -> torch.device | Node:
        """For a kernel that reads no tensor. In a meta graph, it follows the first input."""
        device = self.place(attributes.get(call, program.DEVICE, self.device))
        inputs = self.graph.find_nodes(op="placeholder")
        tensors = [node for node in inputs if isinstance(node.meta.get("val"), torch.Tensor)]
        if device.type != "meta" or not tensors:
            return device
        return self.sizes.add(torch.ops.prim.device.default, tensors[0], val=device)

    def call(self, op: ir.Operation) -> None:
        if self.resolve is None:
            raise Unsupported("calls a kernel")
        target, kwargs = self.resolve(op)
        if program.names_its_device(op):
            kwargs["device"] = self.device_for(op)
        self.calls += 1
        own_name = f"fused_{self.calls}"
        results = [r for r in op.results if isinstance(types.type_of(r), types.Tensor)]
        given = attributes.get(op, program.RESULTS) or [""] * len(results)
        metas = [self.meta_for(*pair) for pair in zip(results, given, strict=True)]
        names = [name or f"{own_name}_out{i}" for i, name in enumerate(given)]
        args = [self.values[value] for value in op.operands]
        is_single = len(results) == 1
        node = self.add(target, _grouped(op, args), kwargs, names[0] if is_single else own_name)
        if self.original is not None:
            vals = tuple(meta["val"] for meta in metas)
            node.meta = self.provenance(op.location) | {"val": vals or None}
        self.steps.append((op, node))
        for i, result in enumerate(results):
            item = node if is_single else self.add(operator.getitem, (node, i), {}, names[i])
            item.meta.update(metas[i])
            self.values[result] = item

    def visit(self, op: ir.Operation) -> None:
        name = op.name
        if native.is_native(name):
            self.native(op)
        elif program.is_call(op):
            self.call(op)
        elif name == "fx.after":
            self.values[op.result] = self.values[op.operands[0]]
        elif name == "fx.size":
            size = types.type_of(op.result)
            assert isinstance(size, types.SymInt)
            self.values[op.result] = self.sizes.of(size.value)
        elif name != "func.return":
            raise Unsupported("is in no kernel")
        elif self.original is None:
            self.graph.output(tuple(self.values[value] for value in op.operands))
        else:
            for output in self.original.find_nodes(op="output"):
                self.copy(output, op)
            torch_internals.share_codegen(self.original, self.graph)

    def inputs(self) -> list[ir.Value]:
        if self.original is None:
            inputs = inputs_of(self.function)
            nodes = [self.graph.placeholder(_identifier(native.name_of(x))) for x in inputs]
            for node in nodes:
                node.target = node.name
        else:
            inputs = list(ops.body(self.function).arguments)
            nodes = list(map(self.graph.node_copy, self.original.find_nodes(op="placeholder")))
        self.values.update(zip(inputs, nodes, strict=True))
        self.sizes.learn_inputs(inputs)
        return inputs

    def run(self) -> Exported:
        inputs = self.inputs()
        for op in ops.children(self.function):
            try:
                self.visit(op)
            except Unsupported as reason:
                problem = f"'{op.name}' op {reason}, so it has no FX form"
                raise CompileError(problem, where=sources.model_line(op.location)) from None
        self.sizes.erase_unused()
        return Exported(self.graph, self.values, inputs, self.steps)


def export_graph(
    function: ir.Operation,
    original: Graph | None = None,
    *,
    resolve: Resolve | None = None,
    place: Place = torch.device,
) -> Exported:
    """Without an original, the graph takes `inputs_of(function)` and returns a tuple.

    `resolve` is needed if the function calls kernels.
    """
    return _Exporter(function, original, resolve, place).run()
