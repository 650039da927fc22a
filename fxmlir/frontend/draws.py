"""Under fast numerics, writes dropout and `rand` as pure functions of seeds that are drawn at once.

    seeds = randint(..., [2, 2])      the graph's one draw from torch's generator
    dropout(x, 0.1)              ->   x * (fxmlir_library.uniform(seeds[0], x.shape) >= 0.1) / 0.9
    rand(3, 4)                   ->   fxmlir_library.uniform(seeds[1], [3, 4])

A kernel computes `uniform` where it needs it. So no mask is stored, and a backward pass can compute
it again from the seed.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxmlir import library_ops, torch_internals, torch_types  # noqa: F401  (it registers its ops)
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.frontend import building, copies, effects

_ATEN = torch.ops.aten
_DROPOUTS = (_ATEN.dropout.default, _ATEN.dropout_.default, _ATEN.native_dropout.default)
_BERNOULLIS = (_ATEN.bernoulli.p, _ATEN.bernoulli_.float)
_UNIFORMS = (_ATEN.rand.default, _ATEN.rand_like.default)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _result(node: Node) -> Any:
    value = node.meta.get("val")
    return value[0] if isinstance(value, tuple | list) else value


def _can_be_fused(node: Node) -> bool:
    """A draw from a generator of the user's stays eager's, and so does one that eager refuses."""
    if node.target not in (*_DROPOUTS, *_BERNOULLIS, *_UNIFORMS):
        return False
    named = effects.named_arguments(node)
    result = _result(node)
    if not torch_types.is_ordinary(result) or result.is_meta or named.get("generator"):
        return False
    if node.target in _UNIFORMS:
        return result.dtype in _FLOATS
    if node.target is _ATEN.native_dropout.default and not building.has_only_items(node):
        return False
    p = named.get("p", 0.5)
    is_on = named.get("train") is not False and isinstance(p, float) and 0 < p < 1
    return is_on and (node.target in _BERNOULLIS or result.dtype in _FLOATS)


def _replace(node: Node, seeds: Node, number: int) -> None:
    like = _result(node)
    p = effects.named_arguments(node).get("p", 0.5)
    with building.before(node) as builder:
        call = builder.call
        seed = call(_ATEN.select.int, seeds, 0, number)
        x: Any = node.args[0]
        size = x if node.target is _ATEN.rand.default else builder.shape(x)
        dtype = like.dtype if node.target in _UNIFORMS else torch.float32
        drawn = call(torch.ops.fxmlir_library.uniform.default, seed, size, dtype)
        if node.target in _UNIFORMS:
            results = [drawn]
        elif node.target is _ATEN.bernoulli_.float:
            results = [call(_ATEN.copy_.default, x, call(_ATEN.lt.Scalar, drawn, p))]
        elif node.target is _ATEN.bernoulli.p:
            ones = call(_ATEN.lt.Scalar, drawn, p)
            results = [call(_ATEN._to_copy.default, ones, dtype=like.dtype)]
        else:
            mask = call(_ATEN.ge.Scalar, drawn, p)
            scaled = call(_ATEN.mul.Scalar, call(_ATEN.mul.Tensor, x, mask), 1 / (1 - p))
            is_in_place = node.target is _ATEN.dropout_.default
            results = [call(_ATEN.copy_.default, x, scaled) if is_in_place else scaled, mask]
        wanted = torch_internals.tree_leaves(node.meta["val"])
        results = list(map(builder.laid_out_like, results, wanted))
    building.replace(node, results)


def rewrite(graph: Graph, is_wanted: Callable[[Node], bool]) -> None:
    """Changes the graph. A draw whose layout cannot be had in this way stays."""
    by_device = defaultdict(list)
    for node in graph.nodes:
        if _can_be_fused(node) and is_wanted(node):
            by_device[_result(node).device].append(node)
    limits = torch.iinfo(torch.int64)
    for device, nodes in by_device.items():
        with contextlib.suppress(Unsupported):
            with building.before(nodes[0]) as builder:
                seeds = builder.call(
                    _ATEN.randint.low,
                    *(limits.min, limits.max, [len(nodes), 2]),
                    dtype=torch.int64,
                    device=device,
                )
            seeds.meta.pop("recompute", None)  # which activation checkpointing gave the draw
            for number, node in enumerate(nodes):
                with contextlib.suppress(Unsupported):
                    _replace(node, seeds, number)


def rewritten(root: GraphModule, is_wanted: Callable[[Node], bool]) -> GraphModule:
    """The module, or a copy of it."""
    if not any(_can_be_fused(node) and is_wanted(node) for node in root.graph.nodes):
        return root
    graph, _ = copies.copy_graph(root.graph)
    rewrite(graph, is_wanted)
    return copies.with_graph(root, graph, {})
