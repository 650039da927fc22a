"""Computes what the pass `fold-constants` marks. That takes the weights, which only FX has."""

import fnmatch
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from fxmlir import torch_internals
from fxmlir.dialects.fx import native
from fxmlir.freezing import sharing, watches
from fxmlir.frontend import copies, graphs

Marked = Mapping[str, Sequence[str]]  # the names of nodes, by the path of their graph


def require_weights(root: GraphModule, option: str) -> None:
    if any(tensor.is_meta for tensor in (*root.parameters(), *root.buffers())):
        raise ValueError(f"{option} needs the weights, and some are still meta tensors")


def is_inner_tensor(node: Node) -> bool:
    return str(node.target) == native.torch_name(native.INNER_TENSOR)


def weights(root: GraphModule) -> Iterator[tuple[Node, str, torch.Tensor]]:
    """Each node that reads a weight, or a tensor inside one, with its path and that tensor."""
    paths: dict[Node, str] = {}
    for node in root.graph.nodes:
        if node.op == "get_attr":
            paths[node] = str(node.target)
        elif is_inner_tensor(node) and node.all_input_nodes[0] in paths:
            paths[node] = f"{paths[node.all_input_nodes[0]]}.{node.args[1]}"
    for node, path in paths.items():
        if isinstance(value := operator.attrgetter(path)(root), torch.Tensor):
            yield node, path, value


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def unfrozen(root: GraphModule, patterns: Sequence[str]) -> tuple[str, ...]:
    """The paths by which a graph reads the weights that match, under any of their names."""
    if not patterns:
        return ()
    held = list(weights(root))
    named = [(path, x) for _, path, x in held]
    named += root.named_parameters(remove_duplicate=False)
    named += root.named_buffers(remove_duplicate=False)
    live = {id(x) for name, x in named if matches(name, patterns)}
    paths: dict[Node, str] = {}
    for node, path, x in held:
        if id(x) in live or (is_inner_tensor(node) and node.all_input_nodes[0] in paths):
            paths[node] = path
    return tuple(dict.fromkeys(paths.values()))


class _Evaluator(Interpreter):
    """Shares each result as soon as it is made, so a second graph needs room for only one."""

    def __init__(self, root: GraphModule, wanted: Sequence[Node]) -> None:
        needed = graphs.ancestors(wanted)
        graph, nodes = copies.copy_nodes(filter(needed.__contains__, root.graph.nodes))
        graph.output([nodes[node] for node in wanted])
        super().__init__(root, graph=graph)
        self.wanted = {nodes[node] for node in wanted}
        self.held = {nodes[node]: x for node, _, x in weights(root) if node in needed}
        self.sources: dict[Node, set[Node]] = {}  # those of `held` that each node depends on

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        earlier = set[Node]().union(*(self.sources[x] for x in n.all_input_nodes))
        self.sources[n] = {n} if n in self.held else earlier
        if n not in self.wanted:
            return value
        return sharing.shared(value, [self.held[node] for node in self.sources[n]])


def evaluate(root: GraphModule, wanted: Sequence[Node]) -> list[torch.Tensor]:
    with torch.inference_mode(False), torch.no_grad(), torch_internals.without_dispatch_modes():
        return list(_Evaluator(root, wanted).run())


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


def _fold(marked: Marked, root: GraphModule, path: str) -> GraphModule:
    if not marked.get(path):
        return root
    result: GraphModule = graphs.duplicate(root)
    nodes = [node for node in result.graph.nodes if node.name in marked[path]]
    paths = [str(node.target) for node in graphs.ancestors(nodes) if node.op == "get_attr"]
    as_buffers(result, nodes, persistent=False)
    result = graphs.clean(result)
    sources = {path: operator.attrgetter(path)(result) for path in sorted(paths)}
    watches.add(result, sources, "fold_constants")
    return result


def fold(root: GraphModule, path: str, marked: Marked) -> GraphModule:
    """A copy in which the marked nodes are buffers, in nested graphs too. It keeps each weight."""
    folded: GraphModule = graphs.each_with_path(root, functools.partial(_fold, marked), path)
    return folded
