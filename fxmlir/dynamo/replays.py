"""Types the draws that AOTAutograd replays for checkpointing, which it leaves without values.

    state, y = run_and_save_rng_state(op, x)            in the forward graph
    y = run_with_rng_state(state, op, x)                in the backward graph
    y = graphsafe_run_with_rng_state(op, x, rng_state=generator)      in both, on a GPU

Some releases of torch replay every attention op so. One without dropout becomes a plain call.
"""

import contextlib
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.fx import native
from fxmlir.frontend import building, effects


def _draws_nothing(node: Node) -> bool:
    is_attention = "scaled_dot_product" in str(node.target)
    return is_attention and not effects.named_arguments(node).get("dropout_p")


def _plain_call(node: Node) -> Node:
    """Added before the replay."""
    args: list[Any] = list(node.args)
    op, *operands = args[1:] if isinstance(args[0], Node) else args
    kwargs = {key: value for key, value in node.kwargs.items() if key != "rng_state"}
    with building.before(node) as builder:
        return builder.call(op, *operands, **kwargs)


def _settle_forward(node: Node, plain: Node) -> None:
    items: dict[Any, dict[str, Any]] = {item.args[1]: item.meta for item in node.users}
    if (like := items.get(0, {}).get("val")) is None:
        return
    plain.meta = items.get(1, {}) | plain.meta
    node.meta = plain.meta | {"val": (like, plain.meta["val"])}
    if _draws_nothing(plain):
        with building.before(node) as builder:  # the backward graph still takes one
            empty = torch.ops.aten.empty.memory_format
            size = [torch_internals.example_size(like.numel())]
            blank = builder.call(empty, size, dtype=like.dtype, device=like.device)
        building.replace(node, [blank, plain])


def _is_replay(node: Node) -> bool:
    name = f"py.{getattr(node.target, '__name__', '')}"
    return name in native.REPLAYS and "val" not in node.meta


def settle(module: GraphModule) -> None:
    """Changes a forward or a backward graph."""
    graph = module.graph
    replays = list(filter(_is_replay, graph.nodes))
    for node in replays:
        with contextlib.suppress(Unsupported):
            plain = _plain_call(node)
            if node.target.__name__ == "run_and_save_rng_state":
                _settle_forward(node, plain)
            elif _draws_nothing(plain):
                node.replace_all_uses_with(plain)
                graph.erase_node(node)
            else:
                node.meta["val"] = plain.meta["val"]
            if not plain.users:
                graph.erase_node(plain)
    if replays:
        module.recompile()
