"""Whether a graph depends on its model's mode, `train()` or `eval()`, or on the default dtype."""

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals
from fxmlir.frontend import effects
from fxmlir.torch_internals import OpOverload

_FLAGS = ("train", "training", "use_input_stats")


def _mode_of(node: Node) -> bool | None:
    """Whether it trains, if it would do otherwise in the other mode."""
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return None
    named = effects.named_arguments(node)
    if named.get("dropout_p"):
        return True
    flags = [named[flag] for flag in _FLAGS if flag in named]
    if effects.name_of(node.target).startswith("rrelu"):
        return any(flags)
    if "running_mean" in named:  # without one, a norm is the same in both modes
        return None if named["running_mean"] is None else any(flags)
    return any(flags) if flags and named.get("p", named.get("dropout", True)) else None


def _nodes(root: GraphModule) -> list[Node]:
    graphs = (module.graph for module in root.modules() if isinstance(module, GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def training_nodes(root: GraphModule) -> tuple[str, ...]:
    """Those that `eval()` would have changed: dropout, and norms that update their statistics."""
    return tuple(node.name for node in _nodes(root) if _mode_of(node))


def of_graph(root: GraphModule) -> tuple[bool, str] | None:
    """Whether it trains, and a node that shows it. None, if no op depends on the mode."""
    found = ((_mode_of(node), f"its node '{node.name}'") for node in _nodes(root))
    known = [(mode, name) for mode, name in found if mode is not None]
    return max(known, key=lambda pair: pair[0], default=None)


def _is_inexact(x: object) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def _uses_default_dtype(node: Node) -> bool:
    """Whether it makes floats of none, as `ones(3)`, `counts / 2` and `tensor(0.1)` do."""
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return False
    results = torch_internals.tree_leaves(node.meta.get("val"))
    if effects.name_of(node.target) == "lift_fresh_copy":
        return results[0].dtype is torch.get_default_dtype() if results else False
    if any(_is_inexact(operand.meta.get("val")) for operand in node.all_input_nodes):
        return False
    arguments = torch_internals.tree_leaves((node.args, node.kwargs))
    if any(isinstance(x, torch.dtype) for x in arguments):
        return False
    return any(map(_is_inexact, results)) or any(isinstance(x, float) for x in arguments)


def using_default_dtype(root: GraphModule) -> str | None:
    """The first node that would do otherwise under another default dtype."""
    return next((f"its node '{n.name}'" for n in _nodes(root) if _uses_default_dtype(n)), None)
