"""Picks a user's own inputs and outputs from those of an exported graph."""

from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from fxmlir import torch_internals


def user_inputs(exported: ExportedProgram) -> list[Node]:
    nodes = exported.graph.find_nodes(op="placeholder")
    specs = zip(nodes, exported.graph_signature.input_specs, strict=True)
    return [node for node, spec in specs if spec.kind is InputKind.USER_INPUT]


def user_outputs(exported: ExportedProgram, flat: Any) -> Any:
    """In the structure that the program gives them. `flat` has one item for each of the graph's."""
    spec: Any = exported.call_spec.out_spec
    return torch_internals.tree_unflatten(flat[len(flat) - spec.num_leaves :], spec)
