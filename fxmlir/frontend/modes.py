"""Whether a graph was traced from a model in training mode."""

from torch.fx import GraphModule, Node

from fxmlir.frontend import effects
from fxmlir.torch_internals import OpOverload


def _trains(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return False
    named = effects.named_arguments(node)
    is_on = any(named.get(flag) for flag in ("train", "training", "use_input_stats"))
    if "running_mean" in named:  # without one, a norm is the same in both modes
        return is_on and named["running_mean"] is not None
    return bool(named.get("dropout_p") or (is_on and named.get("p", named.get("dropout", True))))


def training_nodes(root: GraphModule) -> tuple[str, ...]:
    """Those that `eval()` would have changed: dropout, and norms that update their statistics."""
    graphs = (module.graph for module in root.modules() if isinstance(module, GraphModule))
    return tuple(node.name for graph in graphs for node in graph.nodes if _trains(node))
