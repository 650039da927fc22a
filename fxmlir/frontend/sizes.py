"""The FX nodes that compute sizes at run time, for a graph that is being exported."""

from typing import Any

import torch
from torch.fx import Graph, Node

from fxmlir import torch_types
from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx.solving import Bindings


class SizeNodes:
    """Each symbol is read as soon as it is there, since an op in place may change a shape later."""

    def __init__(self, graph: Graph, values: dict[ir.Value, Any], *, has_meta: bool) -> None:
        self.graph, self._values, self._has_meta = graph, values, has_meta
        self.bindings = Bindings[ir.Value]()
        self.symbols: dict[str, Node] = {}
        self._made: list[Node] = []

    def add(self, function: Any, *args: Any, val: Any) -> Node:
        node = self.graph.create_node("call_function", function, args, name="fused_size")
        if self._has_meta:
            node.meta["val"] = val
        self._made.append(node)
        return node

    def compute(self, function: Any, *args: Any) -> Node:
        values = (arg.meta["val"] if isinstance(arg, Node) else arg for arg in args)
        return self.add(function, *args, val=function(*values) if self._has_meta else None)

    def learn(self, value: ir.Value) -> None:
        self._read(self.bindings.learn(value, types.type_of(value)))

    def learn_inputs(self, inputs: list[ir.Value]) -> None:
        self._read(self.bindings.learn_inputs((value, types.type_of(value)) for value in inputs))

    def _read(self, names: list[str]) -> None:
        for name in names:
            binding = self.bindings[name]
            size = holder = self._values[binding.holder]
            if binding.dim is not None:
                query = torch.ops.aten.sym_stride if binding.is_stride else torch.ops.aten.sym_size
                val = torch_types.read_size(binding, holder.meta["val"]) if self._has_meta else None
                size = self.add(query.int, holder, binding.dim, val=val)
            self.symbols[name] = torch_types.symbol_value(
                name, binding, size, self.symbols, self.compute
            )

    def of(self, size: Size) -> Node | int:
        require(expr.symbols(size) <= self.symbols.keys(), "has a size that nothing gives")
        found: Node | int = torch_types.size_to_torch(size, self.symbols, self.compute)
        return found

    def erase_unused(self) -> None:
        for node in reversed(self._made):
            if not node.users:
                self.graph.erase_node(node)
