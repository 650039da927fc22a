"""Computes what the pass `fold-constants` marks. That takes the weights, which only FX has."""

import functools
import operator
from collections.abc import Mapping, Sequence

import torch
from torch.fx import GraphModule, Interpreter, Node

from fxmlir import torch_internals, torch_types
from fxmlir.driver import Compilation
from fxmlir.frontend import copies
from fxmlir.options import Options
from fxmlir.pipeline import graphs
from fxmlir.runtime.weights import frozen

Marked = Mapping[str, Sequence[str]]  # the names of nodes, by the path of their graph


def evaluate(root: GraphModule, wanted: Sequence[Node]) -> list[torch.Tensor]:
    needed = graphs.ancestors(wanted)
    graph, nodes = copies.copy_nodes(filter(needed.__contains__, root.graph.nodes))
    graph.output([nodes[node] for node in wanted])
    with torch.inference_mode(False), torch.no_grad(), torch_internals.without_dispatch_modes():
        return list(Interpreter(root, graph=graph).run())


def add_buffer(root: GraphModule, name: str, value: torch.Tensor, *, persistent: bool) -> Node:
    """Returns a node that reads it, at the graph's insertion point."""
    while hasattr(root, name):
        name += "_"
    root.register_buffer(name, value, persistent=persistent)
    return root.graph.get_attr(name)


def as_buffers(root: GraphModule, nodes: Sequence[Node], *, persistent: bool) -> None:
    """Changes the module. The nodes are left in its graph, unused."""
    for node, value in zip(nodes, evaluate(root, nodes), strict=True):
        with root.graph.inserting_before(node):
            held = add_buffer(root, f"folded_{node.name}", value, persistent=persistent)
        node.replace_all_uses_with(held, propagate_meta=True)


def mark(
    compilation: Compilation, root: GraphModule, path: str, options: Options, user: str
) -> Marked:
    if any(tensor.is_meta for tensor in (*root.parameters(), *root.buffers())):
        raise ValueError(f"{user} needs the weights, and some are still meta tensors")
    return compilation.rewrite(root, path, "fold-constants", options, lambda _: True)


def _fold(marked: Marked, root: GraphModule, path: str) -> GraphModule:
    if not marked.get(path):
        return root
    result: GraphModule = graphs.duplicate(root)
    nodes = [node for node in result.graph.nodes if node.name in marked[path]]
    paths = [str(node.target) for node in graphs.ancestors(nodes) if node.op == "get_attr"]
    as_buffers(result, nodes, persistent=False)
    result = graphs.clean(result)
    weights = {path: operator.attrgetter(path)(result) for path in sorted(paths)}
    watched = {path: x for path, x in weights.items() if torch_types.is_ordinary(x)}
    frozen.add_watch(result, watched, "fold_constants")
    return result


def fold(compilation: Compilation, root: GraphModule, path: str, marked: Marked) -> GraphModule:
    if not any(marked.values()):
        return root
    exported = compilation.export(root, path)
    folded: GraphModule = graphs.each_with_path(exported, functools.partial(_fold, marked), path)
    return folded
