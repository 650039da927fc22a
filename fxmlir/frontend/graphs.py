"""Copying the graphs in a module, cleaning them, and propagating shapes through them.

None of these changes its argument, and all share its parameters.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.nn import Module

from fxmlir import torch_internals
from fxmlir.frontend import copies, effects


def _with_children(module: Module, children: Mapping[str, Module]) -> Any:
    result = copies.shallow_copy(module)
    torch_internals.children(result).update(children)
    if isinstance(module, GraphModule):
        result.graph = copies.copy_graph(module.graph)[0]
    return result


def duplicate(module: Module, made: dict[Module, Module] | None = None) -> Any:
    """A module whose graphs and attributes, at any depth, can be changed freely."""
    made = {} if made is None else made
    if module not in made:
        children = torch_internals.children(module).items()
        own = {name: duplicate(child, made) for name, child in children if child is not None}
        made[module] = _with_children(module, own)
    return made[module]


def each_with_path(
    module: Module,
    function: Callable[[GraphModule, str], Module],
    path: str = "",
    *,
    nested: bool = True,
) -> Any:
    """Replaces each graph module with what a function makes of it, outer ones first."""
    if isinstance(module, GraphModule):
        module = function(module, path)
        if not nested:
            return module
    results = (
        (name, child, each_with_path(child, function, f"{path}.{name}", nested=nested))
        for name, child in torch_internals.children(module).items()
        if child is not None
    )
    changed = {name: result for name, child, result in results if result is not child}
    return _with_children(module, changed) if changed else module


def each(module: Module, function: Callable[[GraphModule], Module]) -> Any:
    return each_with_path(module, lambda graph, _: function(graph))


def ancestors(nodes: Sequence[Node]) -> set[Node]:
    """These nodes of one graph, and all that they are computed from."""
    found = set(nodes)
    for node in reversed(nodes[0].graph.nodes) if nodes else ():
        found.update(node.all_input_nodes if node in found else ())
    return found


def clean(root: GraphModule) -> GraphModule:
    """Checks that a graph is well formed, and drops the nodes that nothing needs."""
    root.graph.lint()
    if not (dead := set(effects.dead_nodes(root.graph))):
        return root
    return copies.with_graph(root, copies.copy_graph(root.graph, without=dead)[0], {})


class _Propagator(FakeTensorProp):
    def __init__(self, root: GraphModule) -> None:
        values = torch_internals.tree_leaves([node.meta.get("val") for node in root.graph.nodes])
        modes = (v.fake_mode for v in values if isinstance(v, torch_internals.FakeTensor))
        self.mode = next(modes, None) or torch_internals.FakeTensorMode()
        super().__init__(root, self.mode)
        self.extra_traceback = False

    def fake(self, value: Any, device: torch.device | None = None) -> Any:
        if not isinstance(value, torch.Tensor) or getattr(value, "fake_mode", None) is self.mode:
            return value
        return torch.empty_strided(
            value.shape, value.stride(), dtype=value.dtype, device=device or value.device
        )

    def placeholder(self, *_: Any) -> Any:
        if "val" not in self.node.meta:
            raise ValueError('the input has no meta["val"]')
        return self.fake(self.node.meta["val"])

    def get_attr(self, *_: Any) -> Any:
        value = operator.attrgetter(str(self.node.target))(self.module)
        # A weight that is not loaded yet is taken to be where the graph expects it.
        waiting = isinstance(value, torch.Tensor) and value.is_meta
        return self.fake(
            value, getattr(self.node.meta.get("val"), "device", None) if waiting else None
        )

    def run_node(self, n: Node) -> Any:
        self.node = n
        if (n.op, n.target) == ("call_module", torch_internals.GUARDS):
            return None
        try:
            return super().run_node(n)
        except Exception as error:
            raise ValueError(f"shape propagation failed at node {n.name!r}: {error}") from error


def propagate_shapes(root: GraphModule) -> GraphModule:
    """Recomputes each `meta["val"]` from those of the inputs, in their own symbols."""
    result: GraphModule = _with_children(root, {})
    with torch.no_grad(), torch_internals.python_dispatcher():
        _Propagator(result).propagate_dont_convert_inputs()
    return result
