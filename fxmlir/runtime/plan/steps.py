"""Python source for a plan's steps: those outside of runs, and those of a run that is not native.

The plan says what runs, in what order and on which values, and when each is freed. The callables
and constants, which the IR cannot hold, are those of the node that a step was imported from. All of
them enter the source as named constants, never as text.
"""

import operator
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node

from fxmlir import machine, torch_internals, torch_types
from fxmlir.dialects import plan
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.target import CPU
from fxmlir.dialects.fx import calls, native, program
from fxmlir.dialects.fx.solving import Bindings
from fxmlir.frontend import checks, effects, importer
from fxmlir.passes import manager
from fxmlir.passes.plan import KERNEL_OP
from fxmlir.runtime.kernel import kernels
from fxmlir.runtime.plan import assembly
from fxmlir.runtime.plan.runs import PythonSteps, RunSite
from fxmlir.weights import Weights

# Quicker ways to call these ops than through their overloads.
_FUNCTIONS = {**checks.FUNCTIONS, torch.ops.aten.linear.default: torch.nn.functional.linear}


def planned(module: GraphModule, *, verify: bool) -> ir.Module:
    """A module's graph as it is now, with its plan. It is valid within the caller's context."""
    with torch_internals.without_dispatch_modes():
        imported = importer.import_graph(module, program.Settings(features=machine.features()))
    _note_overwrites(imported.operation)
    manager.run(imported.operation, manager.PLAN_PIPELINE, verify=verify)
    return imported


def _note_overwrites(module: ir.Operation) -> None:
    """The kernels are not in the module, so each call says what its kernel form would."""
    device, (graph,) = program.Settings.read(module).device, program.graphs(module)
    for op in ops.children(graph) if device == "cpu" else ():
        if op.name.startswith(KERNEL_OP) and attributes.get(op, "target", "cpu") == "cpu":
            kernel = kernels.named(op.name.removeprefix(KERNEL_OP).partition(".")[0])
            if pairs := kernel.overwrites(machine.actual(CPU, torch.device("cpu"), None)):
                attributes.put(op, plan.OVERWRITES, pairs)


def _items(texts: Iterable[str]) -> str:
    return "".join(f"{text}, " for text in texts)


def _needed_symbols(function: ir.Operation) -> Bindings[ir.Value]:
    """Where a plan gets the symbols of each `fx.size`, and those that they are solved with."""
    steps, found = ops.children(function), Bindings[ir.Value]()
    sizes = (types.type_of(op.result) for op in steps if op.name == "fx.size")
    if not (needed := set(types.symbols_in(tuple(sizes)))):
        return found
    found.learn_inputs((value, types.type_of(value)) for value in ops.body(function).arguments)
    for call in (op for op in steps if op.name == "plan.host"):
        found.learn(call.result, types.type_of(call.result))
    for name in reversed(list(found)):
        if name in needed:
            needed |= expr.symbols(found[name].size)
        else:
            del found[name]
    return found


def _read_size(value: Any, dim: int | None, is_stride: bool) -> int:
    """A value's size or stride. If it has none, as after an edit, 0: no guard passes that."""
    if dim is None:
        return value if type(value) is int else 0
    if type(value) not in torch_types.PLAIN_TENSORS:
        return 0
    try:
        return (value.stride() if is_stride else value.shape)[dim]  # type: ignore[no-any-return]
    except (IndexError, RuntimeError):  # a nested tensor has no shape, and a sparse one no strides
        return 0


class Writer:
    """Writes the body of one function, whose arguments are `inputs` and whose globals `names`."""

    def __init__(
        self, module: GraphModule, nodes: Mapping[str, Node], inputs: Iterable[ir.Value]
    ) -> None:
        self.module, self.nodes = module, nodes
        self.locals = {value: f"v{at}" for at, value in enumerate(inputs)}
        self.inputs = list(self.locals.values())
        self.paths: dict[ir.Value, str] = {}  # of the attributes, which get no local
        self.owners: dict[str, str] = {"": "self"}  # the local for a submodule, by its path
        self.symbols: dict[str, str] = {}  # the local for each that is known by now
        self.names: dict[str, Any] = {}
        self.lines: list[str] = []
        self.sites: list[RunSite] = []  # of the runs so far
        self.test = ""  # the local that a run is given as its `test`

    def constant(self, value: Any) -> str:
        self.names[name := f"c{len(self.names)}"] = value
        return name

    def define(self, value: ir.Value, source: str) -> str:
        self.locals[value] = name = f"v{len(self.locals)}"
        self.lines.append(f"{name} = {source}")
        return name

    def value(self, value: ir.Value) -> str:
        return self.locals.get(value) or self.attribute(self.paths[value])

    def attribute(self, path: str) -> str:
        """Looks it up without `Module.__getattr__`."""
        parent, _, name = path.rpartition(".")
        if parent not in self.owners:
            found = self.attribute(parent)
            self.owners[parent] = f"m{len(self.owners)}"
            self.lines.append(f"{self.owners[parent]} = {found}")
        owner = operator.attrgetter(parent)(self.module) if parent else self.module
        tables = (
            torch_internals.attribute_tables(owner) if isinstance(owner, torch.nn.Module) else ()
        )
        table = next((table for table, entries in tables if name in entries), None)
        if table is None:
            return f"getattr({self.owners[parent]}, {self.constant(name)})"
        return f"{self.owners[parent]}.{table}[{self.constant(name)}]"

    def node(self, op: ir.Operation) -> Node:
        return self.nodes[native.node_of(op)]

    def operands(self, op: ir.Operation, node: Node) -> dict[Node, str]:
        """Source for each node among a node's arguments."""
        return dict(zip(effects.operands(node), map(self.value, op.operands), strict=True))

    def argument(self, value: Any, operands: Mapping[Node, str]) -> str:
        if isinstance(value, Node):
            return operands[value]
        if isinstance(value, slice):
            return f"slice(*{self.argument((value.start, value.stop, value.step), operands)})"
        if not any(isinstance(leaf, Node | slice) for leaf in torch_internals.tree_leaves(value)):
            return self.constant(list(value) if isinstance(value, list) else value)
        if isinstance(value, dict):
            pairs = (f"{self.constant(k)}: {self.argument(v, operands)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        items = _items(self.argument(item, operands) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    def call(self, op: ir.Operation) -> str:
        """Of the native op that a step stands for."""
        operands = self.operands(op, node := self.node(op))
        args = [self.argument(arg, operands) for arg in node.args]
        if node.target is operator.getitem:
            return f"{args[0]}[{args[1]}]"
        if node.op == "call_method":
            callee = f"getattr({args.pop(0)}, {self.constant(node.target)})"
        elif node.op == "call_module":
            callee = self.attribute(str(node.target))
        else:
            function = _FUNCTIONS.get(node.target) or torch_internals.direct(node.target)
            callee = self.constant(function)
        args += [f"**{self.argument(dict(node.kwargs), operands)}"] if node.kwargs else []
        return f"{callee}({', '.join(args)})"

    def define_results(self, op: ir.Operation, call: str) -> None:
        if plan.ITEMS in op.attributes:
            self.lines.append(f"results = {call}")
            for position, result in enumerate(op.results):
                is_used = op.name == "plan.launch" or types.type_of(result) is not None
                self.define(result, f"results[{position}]" if is_used else "None")
            self.lines.append("del results")
        elif op.results:
            self.define(op.result, call)
        else:
            self.lines.append(call)

    def launch(self, op: ir.Operation) -> str:
        operands = self.operands(op, node := self.node(op))
        site = kernels.named(plan.callee(op)).direct_site(**node.kwargs)
        args = ", ".join(self.argument(arg, operands) for arg in calls.flat(node.args))
        return f"{self.constant(site)}.run({args})"

    def step(self, op: ir.Operation, kept: Container[str] = ()) -> None:
        """For any but a run or a look-up."""
        if op.name == "plan.free":
            held = (self.locals[value] for value in op.operands if value in self.locals)
            self.lines += [f"del {local}" for local in held if local not in kept]
        else:
            self.define_results(op, self.launch(op) if op.name == "plan.launch" else self.call(op))

    def in_python(self, run: ir.Operation) -> PythonSteps:
        """For a writer whose inputs are that run's operands."""
        *steps, end = ops.children(run)
        starts = []
        for step in steps:
            starts.append(len(self.lines))
            self.step(step)
        starts.append(len(self.lines))
        self.lines.append(f"return ({_items(map(self.value, end.operands))})")
        return PythonSteps(self.lines, starts, self.names, self.inputs)

    def run(self, op: ir.Operation, kept: Container[str]) -> None:
        integers = [v for v in op.operands if isinstance(types.type_of(v), types.SymInt)]
        tensors = [v for v in op.operands if v not in integers and v not in self.paths]
        weights = [v for v in op.operands if v not in integers and v in self.paths]
        operands = [*tensors, *weights, *integers]
        freed = {v for step in ops.children(op) if step.name == "plan.free" for v in step.operands}
        given_up = {v: self.locals[v] for v in tensors if v in freed and self.locals[v] not in kept}
        inner = Writer(self.module, self.nodes, operands)
        python = inner.in_python(op)
        native = assembly.assemble(op, self.nodes, inner.locals, operands, given_up)
        positions = range(len(tensors), len(tensors) + len(weights))
        device = program.Settings.read(op.parent.parent).device
        site = RunSite(native, python, positions, device, self.module)
        self.sites.append(site)
        listed = list(map(self.value, tensors))
        if weights:
            found = Weights(self.module, [self.paths[value] for value in weights])
            listed.append(f"*{self.constant(found.of)}(self)")
        sizes = f"({_items(map(self.value, integers))})"
        self.lines.append(f"operands = [{_items(listed)}]")
        self.lines += [f"del {', '.join(given_up.values())}"] if given_up else []
        for result in op.results:
            self.locals[result] = f"v{len(self.locals)}"
        results = _items(map(self.value, op.results))
        self.lines += [
            f"[{results}] = {self.constant(site.call)}({sizes}, operands, {self.test})",
            "del operands",
        ]

    def apply(self, function: Callable[..., Any], *args: Any) -> str:
        return f"{self.constant(function)}({', '.join(map(str, args))})"

    def define_symbols(self, bindings: Bindings[ir.Value], holders: Container[ir.Value]) -> None:
        """Gives a local to each symbol that one of these values binds."""
        for name, binding in bindings.items():
            if binding.holder in holders:
                holder = self.value(binding.holder)
                size = self.apply(_read_size, holder, binding.dim, binding.is_stride)
                solved = torch_types.symbol_value(name, binding, size, self.symbols, self.apply)
                self.symbols[name] = local = f"s{len(self.symbols)}"
                self.lines.append(f"{local} = {solved}")

    def body(
        self, function: ir.Operation, *, frees_inputs: bool, without: Container[Node] = ()
    ) -> list[str]:
        """Writes each step but those of the nodes in `without`. Returns source for each result."""
        *steps, end = ops.children(function)
        bindings, kept = _needed_symbols(function), () if frees_inputs else self.inputs
        self.define_symbols(bindings, self.locals)
        for op in steps:
            name = op.name
            if name == "plan.run":
                self.run(op, kept)
            elif name == "fx.size":  # the plan of an imported graph has them for symbols only
                (symbol,) = types.symbols_in(types.type_of(op.result))
                self.locals[op.result] = self.symbols.get(symbol, "0")
            elif name in plan.LOOKUPS:
                self.paths[op.result] = attributes.get(op, "py.target")
            elif name == "plan.free" or self.node(op) not in without:
                self.step(op, kept)
                self.define_symbols(bindings, list(op.results))
        output = self.module.graph.output_node()
        operands, results = self.operands(end, output), cast(list[Any], output.args[0])
        return [self.argument(result, operands) for result in results]
