"""FX to MLIR: one op for each node, whatever it is."""

import dataclasses
import operator
import re
from collections import Counter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core import context, ops, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native, program, sources
from fxmlir.dialects.fx.solving import Bindings
from fxmlir.frontend import effects, squeezes
from fxmlir.torch_internals import OpOverload

ONLY_READS = "fxmlir_only_reads"  # in the `meta` of a call of Python that is known to write nothing
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)


@context.cached
def _stack_location(stack_trace: str) -> ir.Location:
    frames = _FRAME.findall(stack_trace)
    # Frames inside torch say less than the user's line that called it.
    frames = [f for f in frames if not f[0].startswith(torch.__path__[0] + "/")] or frames
    places = [ir.Location.file(path, int(line), 0) for path, line in reversed(frames)]
    if len(places) > 1:
        return ir.Location.callsite(places[0], places[1:])
    return places[0] if places else ir.Location.unknown()


def _location(node: Node) -> ir.Location:
    return ir.Location.name(node.name, _stack_location(node.meta.get("stack_trace") or ""))


def source_line(node: Node) -> str | None:
    return sources.model_line(_location(node))


def _value(node: Node, root: GraphModule) -> Any:
    if node.op == "get_attr" and "val" not in node.meta:
        return operator.attrgetter(str(node.target))(root)
    return node.meta.get("val")


def _main_device(root: GraphModule) -> str:
    values = (node.meta.get("val") for node in root.graph.nodes)
    devices = Counter(str(value.device) for value in values if isinstance(value, torch.Tensor))
    return max(devices, key=lambda device: (device != "cpu", devices[device]), default="cpu")


def _op_name(node: Node, value: Any) -> str:
    if isinstance(node.target, OpOverload):
        return native.op_name(str(node.target))
    if node.op == "get_attr":
        return native.PARAMETER if isinstance(value, torch.nn.Parameter) else native.ATTRIBUTE
    name = getattr(node.target, "__name__", "call") if node.op == "call_function" else node.op
    known = node.target is operator.getitem or f"py.{name}" not in (
        native.GETITEM,
        native.PARAMETER,
    )
    return f"py.{name}" if known else f"py.{name}_"


class _Importer:
    def __init__(self, root: GraphModule) -> None:
        self.root = root
        self.device = _main_device(root)
        self.unranked = squeezes.unranked_nodes(root.graph)
        self.types: dict[Node, types.Type] = {}
        self.values: dict[Node, ir.Value] = {}
        self.bindings = Bindings[Node]()
        self.symbols: dict[str, dict[str, int]] = {}

    def type_of(self, node: Node) -> ir.Type:
        value = None if node in self.unranked else _value(node, self.root)
        type_ = self.types[node] = torch_types.type_of(value, self.device)
        return types.to_ir(type_)

    def describe_symbols(self, names: list[str]) -> None:
        for name in names:
            binding = self.bindings[name]
            size = torch_types.read_size(binding, binding.holder.meta["val"])
            self.symbols[name] = _facts(size, name, is_size=binding.dim is not None)

    def call(self, node: Node) -> None:
        result, named = self.type_of(node), effects.named_arguments(node)
        operand_nodes = effects.operands(node)
        operands = [self.values[n] for n in operand_nodes]
        positions = iter(range(len(operands)))
        attrs = {key: torch_types.encode_argument(value, positions) for key, value in named.items()}
        for i, key in enumerate(list(attrs)[: len(node.args)]):
            if attrs[key] != OperandRef(i):
                break
            del attrs[key]
        if node.op != "call_function":
            attrs["py.target"] = node.target
        if node.meta.get(ONLY_READS):
            attrs[native.EFFECT] = native.ORDERED
        elif node.op != "get_attr":
            attrs |= effects.describe(node, named, self.root, self.types)
        if new_symbols := self.bindings.learn(node, self.types[node]):
            self.describe_symbols(new_symbols)
            attrs.setdefault(native.EFFECT, native.ORDERED)  # kernels may need it for a size alone
        is_tensor = isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
        if is_tensor and not self.unranked.isdisjoint([node, *operand_nodes]):
            attrs[native.UNRANKED] = ir.UnitAttr.get()
        attrs[native.NODE] = node.name
        is_attribute = node.op == "get_attr"
        value = operator.attrgetter(str(node.target))(self.root) if is_attribute else None
        with _location(node):
            self.values[node] = ops.create(_op_name(node, value), [result], operands, attrs).result

    def graph(self) -> None:
        inputs = list(self.root.graph.find_nodes(op="placeholder"))
        input_types = [self.type_of(node) for node in inputs]
        function = ops.create_function("graph", input_types, [_location(n) for n in inputs])
        self.values.update(zip(inputs, ops.body(function).arguments, strict=True))
        self.describe_symbols(self.bindings.learn_inputs((n, self.types[n]) for n in inputs))
        outputs: list[Node] = []
        with ir.InsertionPoint(ops.body(function)):
            for node in self.root.graph.nodes:
                if node.op == "output":
                    outputs = effects.operands(node)
                elif node.op != "placeholder":
                    self.call(node)
        ops.finish_function(function, [self.values[node] for node in outputs])


def _facts(symint: torch.SymInt, name: str, *, is_size: bool) -> dict[str, int]:
    symbol = next(s for s in torch_internals.sympy_of(symint).free_symbols if str(s) == name)
    lower, upper, example = torch_internals.symbol_facts(symint, symbol)
    # Export assumes that sizes are at least 2, and then accepts 0 and 1, so we assume less.
    facts = {"min": 0} if is_size or (lower is not None and lower >= 0) else {}
    for key, value in (("max", upper), ("example", example)):
        if getattr(value, "is_Integer", False) and abs(value) < 2**48:
            facts[key] = int(value)
    return facts


def import_graph(root: GraphModule, settings: program.Settings) -> ir.Module:
    """Translates one graph. Graphs nested in it are referred to, not translated."""
    module, importer = ir.Module.create(), _Importer(root)
    with ir.InsertionPoint(module.body):
        importer.graph()
    settings = dataclasses.replace(settings, device=importer.device, symbols=importer.symbols)
    settings.write(module.operation)
    return module
