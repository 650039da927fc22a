"""Writes each `flex_attention` out as ordinary ops, which `fuse` then makes one kernel of.

Its `score_mod` and `mask_mod` are graphs on single elements. They are traced under `vmap`, as eager
runs them, which gives ops on the whole matrix of scores. With ALiBi and a causal block mask:

    scores = fxmlir_library.flex_scores(q, k, scale)
    scores = where(i >= j, scores + slopes[h] * (j - i), -inf)
    blocks = a table of the blocks that the mask lists
    result, log_sum_exp, maximum = fxmlir_library.flex_mix(scores, v, blocks, [128, 128])
"""

import math
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxmlir import library_ops, torch_internals, torch_types  # noqa: F401  (it registers its ops)
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.frontend import building, copies, effects, vmaps

_ATEN = torch.ops.aten
_LIBRARY = torch.ops.fxmlir_library
_ONE_BLOCK = 1 << 30  # the block size with which torch says that there is no block mask


def _for_all_positions(body: GraphModule, scores: int, captured: int) -> Callable[..., Any]:
    """It takes `scores` tensors of four dimensions, the positions along each, and the rest."""

    def for_one(*args: Any) -> Any:
        inputs = body.graph.find_nodes(op="placeholder")
        replay = vmaps.Replay(body, dict(zip(inputs, args, strict=True)))
        for node in inputs[scores : scores + 4]:
            # It was traced with int32 positions. As an index, the `arange` is seen to be in range.
            wide = replay.known[node]
            replay.known[node] = wide.int()
            replay.as_index[id(replay.known[node])] = wide
        for node in body.graph.nodes:
            if node.op not in ("placeholder", "output"):
                replay.run(node)
        (result,) = body.graph.output_node().all_input_nodes
        return replay.known[result]

    mapped: Callable[..., Any] = for_one
    for dim in reversed(range(4)):
        positions = [0 if other == dim else None for other in range(4)]
        mapped = torch.vmap(mapped, (*[0] * scores, *positions, *[None] * captured))
    return mapped


def _listed_blocks(columns: int, *lists: Tensor) -> Tensor:
    """1 for each block in a list. `lists` has a count and the indices for each kind of block."""
    table = lists[0].new_zeros((*lists[0].shape, columns + 1), dtype=torch.int8)
    for counts, indices in zip(lists[::2], lists[1::2], strict=True):
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)
        places = torch.where(is_listed, indices.long().clamp(max=columns), columns)
        table = table.scatter(-1, places, 1)
    return table


def _as_number(size: Node | int) -> Node | int:
    """Unless it can change from call to call."""
    found = torch_types.size_from_torch(building.value_of(size))
    return found if isinstance(found, int) else size


class _Inliner:
    def __init__(
        self, root: GraphModule, builder: building.Builder, tables: dict[Any, Node]
    ) -> None:
        self.root = root
        self.call = builder.call
        self.traced = builder.traced
        self.tables = tables  # of blocks, by what they were made from

    def modified(self, scores: Node, mods: Sequence[Node], captured: Sequence[Any]) -> Node:
        score_mod, mask_mod = (operator.attrgetter(str(x.target))(self.root) for x in mods)
        for_scores, for_mask = captured
        count = len(for_scores)

        def function(x: Tensor, *rest: Any) -> Tensor:
            positions = [torch.arange(size, device=x.device) for size in x.shape]
            visible = _for_all_positions(mask_mod, 0, len(for_mask))(*positions, *rest[count:])
            changed = _for_all_positions(score_mod, 1, count)(x, *positions, *rest[:count])
            return torch.where(visible, changed.to(x.dtype), -math.inf)

        (result,) = self.traced(function, scores, *for_scores, *for_mask)
        return result

    def table(self, k: Node, lists: Sequence[Node | None], size: Node | int) -> Node:
        """With a last column for the unused entries of the lists. Layers share it."""

        def function(keys: Tensor, step: int, *tensors: Tensor) -> Tensor:
            return _listed_blocks((keys.shape[2] + step - 1) // step, *tensors)

        given = [x for x in lists if x is not None]
        key = *given, size, str(k.meta["val"].shape[2])
        if key not in self.tables:
            self.tables[key] = self.traced(function, k, size, *given)[0]
        return self.tables[key]

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        is_same = x.meta["val"].dtype == dtype
        return x if is_same else self.call(_ATEN._to_copy.default, x, dtype=dtype)

    def results(self, node: Node, used: Container[Any], autocast: Container[str]) -> list[Node]:
        args: Any = node.args
        q, k, v, score_mod, block_mask, scale, _, *captured = args
        *sizes, mask_mod = block_mask[-3:]
        block_size = list(map(_as_number, sizes))
        result = node.meta["val"][0]
        if result.device.type in autocast:
            q, k, v = (self.cast(x, result.dtype) for x in (q, k, v))
        scores = self.call(_LIBRARY.flex_scores.default, q, k, scale)
        scores = self.modified(scores, (score_mod, mask_mod), captured)
        has_blocks = block_size != [_ONE_BLOCK] * 2
        table = self.table(k, block_mask[2:6], block_size[1]) if has_blocks else None
        v = self.cast(v, result.dtype)
        mixed = self.call(_LIBRARY.flex_mix.default, scores, v, table, block_size, 1 in used)
        first, *statistics = (self.call(operator.getitem, mixed, at) for at in range(3))
        in_base_2 = (self.call(_ATEN.div.Tensor, x, math.log(2)) for x in statistics)
        return [first, *in_base_2]


def _replace(
    root: GraphModule, node: Node, tables: dict[Any, Node], autocast: Container[str]
) -> None:
    require(building.has_only_items(node), "its results are used as a tuple")
    used = [item.args[1] for item in node.users if item.users]
    with building.before(node) as builder:
        results = _Inliner(root, builder, tables).results(node, used, autocast)
        results[0] = builder.laid_out_like(results[0], node.meta["val"][0])
    building.replace(node, results)


def _is_flex_attention(node: Node) -> bool:
    return effects.is_call_of(node.target, "flex_attention")


def before_tracing(root: GraphModule) -> None:
    """Has Dynamo guard on the sizes of blocks, which `dynamic=True` would leave symbolic."""
    for node in filter(_is_flex_attention, root.graph.nodes):
        block_mask: Any = node.args[4]
        for size in block_mask[-3:-1]:
            if isinstance(size, Node):
                int(size.meta["example_value"])


def _may_write(node: Node) -> bool:
    if isinstance(node.target, torch_internals.OpOverload):
        return effects.count_writes(node) > 0
    return not effects.is_removable(node)


def inlined(root: GraphModule, autocast: Container[str]) -> GraphModule:
    """The module, or a copy of it. A call that cannot be traced stays as it is."""
    if not any(map(_is_flex_attention, root.graph.nodes)):
        return root
    graph, _ = copies.copy_graph(root.graph)
    vmaps.flatten(root, graph)
    tables: dict[Any, Node] = {}
    for node in list(graph.nodes):
        if _is_flex_attention(node):
            try:
                _replace(root, node, tables, autocast)
            except Unsupported:
                tables.clear()
        elif _may_write(node):
            tables.clear()
    return copies.with_graph(root, graph, {})
