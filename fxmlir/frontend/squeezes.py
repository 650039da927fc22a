"""Finds the nodes whose rank depends on data, which no type can say.

Tracing takes `x[x > 0].squeeze()` to have one dimension, and it has none if one element is chosen.
That is known only in the middle of a call, too late to run other ops instead. So such a node gets
no type, and nor do those that take their shape from it: PyTorch runs them.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxmlir import torch_internals
from fxmlir.frontend import effects
from fxmlir.torch_internals import OpOverload

_SQUEEZES = ("squeeze", "squeeze_copy")
_RESHAPES = ("view", "reshape", "_unsafe_view")  # to a shape that an argument gives
_INDEXERS = ("index_select", "index_add", "index_copy", "index_fill", "index_put")


def _name(node: Node) -> str:
    is_op = isinstance(node.target, OpOverload)
    return effects.name_of(node.target).removesuffix("_") if is_op else ""  # type: ignore[arg-type]


def _may_drop_a_dimension(node: Node) -> bool:
    if _name(node) not in _SQUEEZES:
        return False
    named = effects.named_arguments(node)
    x = named["self"].meta.get("val")
    if not isinstance(x, torch.Tensor):
        return False
    dims: Any = named.get("dim", range(x.dim()))
    dims = [dims] if isinstance(dims, int) else dims
    sizes = [x.shape[dim] for dim in dims if -x.dim() <= dim < x.dim()]
    from_data = (size for size in sizes if torch_internals.example_size(size) is None)
    return not all(statically_known_true(size != 1) for size in from_data)


def _keeps_its_shape(node: Node, unranked: set[Node]) -> bool:
    """Whatever dimensions of size 1 its unranked operands have lost."""
    value = node.meta.get("val")
    if not _name(node) or not isinstance(value, torch.Tensor):
        return False
    first, *others = effects.operands(node)
    if _name(node) in _RESHAPES:
        return unranked.isdisjoint(others)
    return value.dim() == 0 or (_name(node) in _INDEXERS and first not in unranked)


def unranked_nodes(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in graph.nodes:
        follows = bool(found) and not found.isdisjoint(node.all_input_nodes)
        if (follows and not _keeps_its_shape(node, found)) or _may_drop_a_dimension(node):
            found.add(node)
    return found
