"""Saves images for the backward pass with their channels last, as our kernels hold them.

No caller sees a tensor that is only saved, so the two graphs may agree on any layout for it. Each
gets a copy, which fusion then dissolves:

    forward     return ..., y           return ..., y.clone(memory_format=channels_last)
    backward    y = placeholder()       y = placeholder().clone(memory_format=contiguous_format)

So every other node keeps its strides, and an op that stays PyTorch's gets what it was traced with.
"""

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals
from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx.program import Settings
from fxmlir.dynamo import previews
from fxmlir.passes.layouts import Layouts
from fxmlir.passes.space import Definitions

_ATEN = torch.ops.aten
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank


def _is_better_with_channels_last(store: ir.Operation, layouts: Layouts) -> bool:
    traced = types.tensor_of(store.result)
    is_image = len(traced.shape) in _CHANNELS_LAST and traced.layout is None
    return is_image and layouts.innermost(store.operands[0]) == 1


def _find_images(forward: GraphModule, settings: Settings) -> set[str | None]:
    """The nodes that a kernel would transpose only in order to return them."""
    with previews.decomposed(forward, settings) as (body, imported):
        layouts = Layouts(Definitions(), imported)
        results = body[-1].operands
        stores = (ops.producer(x, "fx.materialize") for x in results if len(list(x.uses)) == 1)
        return {
            ops.node_name(store.location)
            for store in stores
            if store is not None and _is_better_with_channels_last(store, layouts)
        }


def _copy(x: Node, memory_format: torch.memory_format) -> Node:
    """A new node, at the insertion point."""
    value = x.meta["val"]
    node = x.graph.call_function(_ATEN.clone.default, (x,), {"memory_format": memory_format})
    with torch_internals.without_guards(value), torch.no_grad():
        node.meta["val"] = value.clone(memory_format=memory_format)
    return node


def _take_as(placeholder: Node, value: torch.Tensor) -> None:
    """Gives a placeholder this value's strides. Its users still get those that it had."""
    with placeholder.graph.inserting_before(min(placeholder.users)):
        as_traced = _copy(placeholder, torch.contiguous_format)
    placeholder.replace_all_uses_with(as_traced, lambda user: user is not as_traced)
    placeholder.meta["val"] = value
    placeholder.meta.pop("tensor_meta", None)


def choose(forward: GraphModule, backward: GraphModule, results: int, settings: Settings) -> None:
    """Edits both graphs. The forward one returns so many `results`, and then what it saves."""
    convolutions = forward.graph.find_nodes(op="call_function", target=_ATEN.convolution.default)
    if settings.products != "fused" or not convolutions:
        return
    output = forward.graph.output_node()
    saved = {node.name: node for node in output.all_input_nodes}
    for node in output.args[0][:results]:  # type: ignore[index, union-attr]
        saved.pop(getattr(node, "name", ""), None)
    placeholders = {x.name: x for x in backward.graph.find_nodes(op="placeholder") if x.users}
    images = _find_images(forward, settings)
    for name, node in saved.items():
        if name in images and name in placeholders and node.meta["val"].is_cpu:
            with forward.graph.inserting_after(node):
                copy = _copy(node, _CHANNELS_LAST[node.meta["val"].dim()])
            output.replace_input_with(node, copy)
            _take_as(placeholders[name], copy.meta["val"])
    forward.recompile()
    backward.recompile()
