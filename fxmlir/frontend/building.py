"""Puts new nodes, each with its fake value, in the place of one of a graph's."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core import errors
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.frontend import effects

_ATEN = torch.ops.aten
# Where a node comes from, and what AOTAutograd's partitioner is to do with it.
_INHERITED = ("stack_trace", "nn_module_stack", "partitioner_tag", "recompute", "ac_graph_id")


def value_of(argument: Any) -> Any:
    return torch.fx.map_arg(argument, lambda node: node.meta["val"])


class Builder:
    def __init__(self, origin: Node) -> None:
        self.graph = origin.graph
        self.inherited = {key: origin.meta[key] for key in _INHERITED if key in origin.meta}

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        value = target(*value_of(args), **value_of(kwargs))
        name = getattr(target, "overloadpacket", target).__name__  # as tracing would name it
        node = self.graph.create_node("call_function", target, args, kwargs, name)
        node.meta = {**self.inherited, "val": value}
        return node

    def shape(self, x: Node) -> list[Node | int]:
        sizes = enumerate(map(torch_types.size_from_torch, value_of(x).shape))
        return [n if isinstance(n, int) else self.call(_ATEN.sym_size.int, x, d) for d, n in sizes]

    def laid_out_like(self, x: Node, wanted: Tensor) -> Node:
        def has_its_type(node: Node) -> bool:
            return torch_types.type_of(value_of(node), "") == torch_types.type_of(wanted, "")

        if has_its_type(x):
            return x
        strides = [torch_internals.example_size(stride) for stride in wanted.stride()]
        order = sorted(range(wanted.dim()), key=lambda dim: -strides[dim])
        x = self.call(_ATEN.permute.default, x, order)
        x = self.call(_ATEN.clone.default, x, memory_format=torch.contiguous_format)
        x = self.call(_ATEN.permute.default, x, [order.index(dim) for dim in sorted(order)])
        require(has_its_type(x), "its result has gaps in memory")
        return x

    def traced(self, function: Callable[..., Any], *inputs: Any) -> list[Node]:
        """The ATen ops of a function. Returns the nodes of its results."""
        given = value_of(inputs)
        device = next(x.device for x in given if isinstance(x, Tensor))
        trace = torch_internals.trace(function, given, is_composite=False).graph
        require(not trace.find_nodes(op="get_attr"), "it makes a constant tensor")
        made = dict(zip(trace.find_nodes(op="placeholder"), inputs, strict=True))
        dead = set(effects.dead_nodes(trace))
        for node in (n for n in trace.nodes if n.op == "call_function" and n not in dead):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), made.__getitem__)
            target = node.target
            if target is _ATEN._to_copy.default and not isinstance(value_of(args[0]), Tensor):
                target = _ATEN.scalar_tensor.default  # as `vmap` converts a number
                kwargs = {**kwargs, "device": device}
            made[node] = self.call(target, *args, **kwargs)
        return [made[node] for node in effects.operands(trace.output_node())]


@contextlib.contextmanager
def before(node: Node) -> Iterator[Builder]:
    """In the graph's fake mode. A failure erases what was added, and raises `Unsupported`."""
    graph = node.graph
    values = (x.meta.get("val") for x in graph.nodes)
    fake = next((x for x in values if isinstance(x, torch_internals.FakeTensor)), None)
    require(fake is not None, "its types are unknown")
    assert fake is not None
    last = node.prev
    try:
        with (
            graph.inserting_before(node),
            torch_internals.without_guards(fake),
            torch_internals.python_dispatcher(),
            torch_internals.without_autocast(),
            torch.no_grad(),
        ):
            yield Builder(node)
    except Exception as error:
        while node.prev is not last:
            graph.erase_node(node.prev)
        raise Unsupported(errors.describe(error)) from error


def has_only_items(node: Node) -> bool:
    return all(user.target is operator.getitem for user in node.users)


def replace(node: Node, results: Sequence[Node]) -> None:
    """Erases a node. If it has several results, its users must be their items."""
    if isinstance(node.meta["val"], Tensor):
        node.replace_all_uses_with(results[0])
    for item in list(node.users):
        number: Any = item.args[1]
        item.replace_all_uses_with(results[number])
        node.graph.erase_node(item)
    node.graph.erase_node(node)
