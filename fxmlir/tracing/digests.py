"""Tells whether two traces compute the same, whatever the order and the names of their nodes."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from fxmlir import torch_internals, torch_types
from fxmlir.freezing import writes
from fxmlir.frontend import effects
from fxmlir.tracing import signatures


def _of_text(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _has_effect(node: Node) -> bool:
    """Whether it writes, draws, or is a call that we cannot see into."""
    if not isinstance(node.target, torch_internals.OpOverload):
        return isinstance(node.target, torch_internals.HigherOrderOperator)
    return bool(effects.count_writes(node)) or effects.draws(node)


def _is_its_operand(node: Node) -> bool:
    """Whether it gives its first operand, as a write in place and an idle `to` do."""
    x: Any = node.meta.get("val")
    y: Any = node.all_input_nodes[0].meta.get("val") if node.all_input_nodes else None
    if not (torch_types.is_ordinary(x) and torch_types.is_ordinary(y)):
        return False
    layouts = {(torch_internals.storage_id(t), str(t.storage_offset())) for t in (x, y)}
    return len(layouts) == 1 and torch_types.type_of(x, "") == torch_types.type_of(y, "")


class Digests:
    """Of each value: a hash of the ops that give it. An op that writes in place is an effect."""

    def __init__(self, exported: ExportedProgram) -> None:
        self._exported = exported
        self.effects: list[str] = []  # in order
        self._of: dict[Node, str] = {}
        self._from_inputs: set[Node] = set()
        self._name_inputs()
        for node in exported.graph.nodes:
            if node.op not in ("placeholder", "output"):
                self._add(node)

    def _name_inputs(self) -> None:
        exported = self._exported
        nodes = exported.graph.find_nodes(op="placeholder")
        for node, spec in zip(nodes, exported.graph_signature.input_specs, strict=True):
            constant: Any = exported.constants.get(spec.target or "")
            if spec.kind is InputKind.USER_INPUT:
                self._of[node] = f"input {len(self._from_inputs)}"
                self._from_inputs.add(node)
            elif spec.kind is InputKind.CONSTANT_TENSOR and torch_internals.is_plain(constant):
                self._of[node] = _of_text(writes.fingerprint(constant))
            else:
                self._of[node] = str(spec.target)

    def _add(self, node: Node) -> None:
        if node.op == "get_attr":
            body = getattr(self._exported.graph_module, str(node.target), None)
            nodes: Any = body.graph.nodes if isinstance(body, GraphModule) else []
            self._of[node] = _of_text([str(n.target) for n in nodes if n.op == "call_function"])
            return
        self._of[node] = _of_text(str(node.target), self.of((node.args, node.kwargs)))
        is_size = isinstance(node.meta.get("val"), torch.SymInt)
        if not is_size and not self._from_inputs.isdisjoint(node.all_input_nodes):
            self._from_inputs.add(node)
        if _has_effect(node):
            self.effects.append(self._of[node])
        if _is_its_operand(node):
            self._of[node] = self._of[node.all_input_nodes[0]]

    def of(self, value: Any) -> Any:
        return torch.fx.map_arg(value, self._of.__getitem__)

    def depends_on_inputs(self, value: Any) -> bool:
        """On their elements, that is, and not only on their sizes."""
        leaves = torch_internals.tree_leaves(value)
        return any(isinstance(leaf, Node) and leaf in self._from_inputs for leaf in leaves)

    @property
    def outputs(self) -> Any:
        """The nodes and constants that the program returns, in the structure that it gives them."""
        return signatures.user_outputs(self._exported, self._exported.graph.output_node().args[0])

    def by_path(self, value: Any) -> Mapping[str, Any]:
        """The digest of each leaf. The order of a dict's keys does not count."""
        return {path: repr(self.of(leaf)) for path, leaf in torch_internals.leaves_by_path(value)}


def repeats(once: Sequence[str], twice: Sequence[str]) -> bool:
    return [*once, *once] == list(twice)
