"""Splits a large log-softmax of a joint graph, so that its result need not be saved.

    y = log_softmax(x)   ->   top = x.amax()                       may be saved
                              total = (x - top).exp().sum().log()  may be saved
                              y = x - top - total                  may be computed in both passes

A language model's step then holds its logits as the product wrote them, and no second copy in
float32. These are the primitives that `decompose` makes of the op, so no bit changes.
"""

import contextlib
import functools
import math

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxmlir import torch_internals
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.fx.program import Settings
from fxmlir.frontend import building
from fxmlir.passes.decompose import policy
from fxmlir.passes.decompose.custom import DECOMPOSITIONS

_LOG_SOFTMAX = torch.ops.aten._log_softmax.default
_LEAST_ELEMENTS = 1 << 18  # fewer stay in a core's cache, and are cheap to save


def _in_steps(x: Tensor, *, dim: int, dtype: torch.dtype) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    shifted = wide - wide.amax(dim, keepdim=True)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(dtype)


def _is_large(node: Node) -> bool:
    sizes = map(torch_internals.example_size, node.meta["val"].shape)
    return math.prod(size or 0 for size in sizes) >= _LEAST_ELEMENTS


def split(graph: Graph, settings: Settings) -> None:
    """Changes the graph. An op stays whole if the user has said how it is to run."""
    if policy.is_bypassed(str(_LOG_SOFTMAX), settings) or str(_LOG_SOFTMAX) in DECOMPOSITIONS:
        return
    for node in filter(_is_large, graph.find_nodes(op="call_function", target=_LOG_SOFTMAX)):
        wanted = node.meta["val"]
        steps = functools.partial(_in_steps, dim=node.args[1], dtype=wanted.dtype)
        with contextlib.suppress(Unsupported):
            with building.before(node) as builder:
                (result,) = builder.traced(steps, node.args[0])
                result = builder.laid_out_like(result, wanted)
            building.replace(node, [result])
