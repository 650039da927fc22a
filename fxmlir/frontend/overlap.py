"""Whether tensors overlap in memory: in a graph's examples, and in a call."""

import operator
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core import types
from fxmlir.frontend import effects

Span = tuple[int, int]  # its first byte, and the one past its last


def _example(size: Any) -> int:
    return torch_internals.example_size(size) or 0


def span(x: torch.Tensor, start: int) -> Span:
    shape, strides = (list(map(_example, sizes)) for sizes in (x.shape, x.stride()))
    return start, start + types.span(shape, strides) * x.element_size()


def overlapping(spans: Sequence[Span], written: Container[int]) -> set[int]:
    """The positions of those that overlap another, where either of the two is written."""
    found, reaching = set[int](), list[int]()
    for at in sorted(range(len(spans)), key=spans.__getitem__):
        start, end = spans[at]
        if start < end:
            reaching = [other for other in reaching if start < spans[other][1]]
            for other in (other for other in reaching if at in written or other in written):
                found |= {at, other}
            reaching.append(at)
    return found


def _value(node: Node, root: GraphModule) -> Any:
    is_held = node.op == "get_attr"
    return operator.attrgetter(str(node.target))(root) if is_held else node.meta.get("val")


def _example_span(x: torch.Tensor) -> Span:
    start = _example(x.storage_offset()) * x.element_size()
    return span(x, (torch_internals.storage_id(x) << 64) + start)


def settings_for(root: GraphModule) -> dict[str, Any]:
    """Those that let passes take the inputs to be apart. None, where that could gain nothing."""
    if sum(map(effects.count_writes, root.graph.nodes)) < 2:
        return {}
    nodes = [node for node in root.graph.nodes if node.op in ("placeholder", "get_attr")]
    values = {(node.op, node.target): _value(node, root) for node in nodes}
    tensors = {key: x for key, x in values.items() if isinstance(x, torch.Tensor)}
    if not all(map(torch_types.is_ordinary, tensors.values())):
        return {}
    found = overlapping(list(map(_example_span, tensors.values())), range(len(tensors)))
    keys = {key for at, key in enumerate(tensors) if at in found}
    names = tuple(node.name for node in nodes if (node.op, node.target) in keys)
    return {"inputs_may_be_apart": True, "overlapping_inputs": names}
