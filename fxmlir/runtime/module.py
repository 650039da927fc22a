"""The module that `compile` returns: an FX graph like any other, with a leaner `forward`.

The lean `forward` launches kernels directly, looks parameters up without `__getattr__`, and runs
the exported graph's input guards only on inputs unlike the last. It is rebuilt from the graph by
each `recompile`. While torch is tracing or profiling, the plain one runs instead.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node
from torch.fx.graph import PythonCode

from fxmlir import torch_internals
from fxmlir.frontend import metadata
from fxmlir.runtime import kernels


class _Guards:
    """Runs the input guards, unless the inputs are like the last that passed them."""

    def __init__(self) -> None:
        self.passed: Callable[..., bool] = lambda *inputs: False

    def check(self, guards: Callable[..., None], *inputs: Any) -> None:
        guards(*inputs)
        if inputs and all(
            type(x) in metadata.PLAIN_TENSORS and metadata.is_ordinary(x) for x in inputs
        ):
            self.passed = torch_internals.matcher(inputs)


class _Writer:
    """Writes the lean `forward`. All that comes from the graph enters as a named constant."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.names: dict[str, Any] = {}
        self.locals = {node: f"v{i}" for i, node in enumerate(module.graph.nodes)}
        self.owners: dict[str, str] = {"": "self"}
        self.lines: list[str] = []

    def constant(self, value: Any) -> str:
        self.names[name := f"c{len(self.names)}"] = value
        return name

    def argument(self, value: Any) -> str:
        if isinstance(value, Node):
            return (
                self.attribute(str(value.target)) if self.is_inlined(value) else self.locals[value]
            )
        if isinstance(value, slice):
            return f"slice(*{self.argument((value.start, value.stop, value.step))})"
        if not any(isinstance(leaf, Node | slice) for leaf in torch_internals.tree_leaves(value)):
            return self.constant(list(value) if isinstance(value, list) else value)
        if isinstance(value, dict):
            return (
                "{"
                + "".join(f"{self.constant(k)}: {self.argument(v)}, " for k, v in value.items())
                + "}"
            )
        items = "".join(f"{self.argument(item)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    @staticmethod
    def is_inlined(node: Node) -> bool:
        return node.op == "get_attr"

    def attribute(self, path: str) -> str:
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

    def call(self, node: Node) -> str:
        args = [self.argument(arg) for arg in node.args]
        if (node.op, node.target) == ("call_module", "_guards_fn"):
            guards, given = self.constant(_Guards()), ", ".join(args)
            check = f"{guards}.check({self.attribute('_guards_fn')}, {given})"
            return f"{guards}.passed({given}) or {check}"
        kernel = kernels.behind(node.target)
        if kernel is not None and not any(
            isinstance(value, Node) for value in node.kwargs.values()
        ):
            return f"{self.constant(kernel.direct_site(**node.kwargs))}.run({', '.join(args)})"
        if node.target is operator.getitem:
            return f"{args[0]}[{args[1]}]"
        if node.op == "call_method":
            callee = f"getattr({args.pop(0)}, {self.constant(node.target)})"
        elif node.op == "call_module":
            callee = self.attribute(str(node.target))
        else:
            callee = self.constant(torch_internals.direct(node.target))
        args += [f"**{self.argument(dict(node.kwargs))}"] if node.kwargs else []
        return f"{callee}({', '.join(args)})"

    def write(self, plain: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """`forward`, and a `__call__` that has the same body, to save three frames."""
        graph = self.module.graph
        convention = torch_internals.CallingConvention(graph)
        last_user = {used: node for node in graph.nodes for used in (*node.all_input_nodes, node)}
        for node in graph.nodes:
            if node.op == "output":
                result = [self.argument(item) for item in cast(list[Any], node.args[0])]
                self.lines.append(f"return {convention.result_source(result, self.constant)}")
            elif node.op.startswith("call_"):
                self.lines.append(f"{self.locals[node]} = {self.call(node)}")
                done = (n for n in (*node.all_input_nodes, node) if last_user[n] is node)
                self.lines += [f"del {self.locals[n]}" for n in done if n.op.startswith("call_")]
        inputs = [self.locals[node] for node in graph.find_nodes(op="placeholder")]
        simple = (
            f"not kwargs and len(args) == {len(inputs)}" if convention.is_positional else "False"
        )
        flatten = f"{self.constant(convention.flatten)}(args, kwargs)"
        self.lines.insert(0, f"[{', '.join(inputs)}] = args if {simple} else {flatten}")
        watched = [
            f"{self.constant(test)}()"
            for test in (torch.compiler.is_compiling, torch_internals.is_profiling)
        ]
        hooked = list(map(self.constant, torch_internals.call_hooks(self.module)))
        hooked.append(f"'forward' in {self.constant(vars(self.module))}")

        def define(name: str, unless: list[str], instead: Callable[..., Any]) -> Any:
            detour = (
                f"if {' or '.join(unless)}: return {self.constant(instead)}(self, *args, **kwargs)"
            )
            source = "\n    ".join([f"def {name}(self, *args, **kwargs):", detour, *self.lines])
            exec(compile(source, f"<fxmlir.{name}>", "exec"), self.names)
            return self.names[name]

        forward = functools.wraps(plain)(define("forward", watched, plain))
        return forward, define("__call__", watched + hooked, torch.nn.Module.__call__)


class CompiledModule(GraphModule):
    def recompile(self) -> PythonCode:
        code = super().recompile()
        cls: Any = type(self)  # FX gives each instance a class of its own
        cls.forward, cls.__call__ = _Writer(self).write(cls.forward)
        return code
