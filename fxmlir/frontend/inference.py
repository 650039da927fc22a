"""Gives a `meta["val"]` to nodes that have none, such as those that `replace_pattern` makes.

Each is run on the fake values of its operands, if it is torch's own. No custom op is called, not
even its fake implementation, and a value that a node has already is trusted.
"""

import contextlib
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core import types
from fxmlir.dialects.core.ops import require
from fxmlir.frontend import copies
from fxmlir.torch_internals import OpOverload, OpOverloadPacket

_OWN_MODULES = ("torch", "torch.functional", "torch.nn.functional", operator.add.__module__)


class _OnlyATen(torch_internals.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require(func.namespace in ("aten", "prim", "prims"), "is a custom op")
        require(torch.Tag.inplace_view not in func.tags, "would change its operand's own value")
        return func(*args, **(kwargs or {}))


def untyped(root: GraphModule) -> list[Node]:
    """The calls that may compute something, and have no value."""

    def only_checks(node: Node) -> bool:
        return (
            node.target == torch_internals.GUARDS
            or "_assert" in str(node.target)
            or (
                isinstance(node.target, OpOverload)
                and not torch_internals.schema(node.target).returns
            )
        )

    calls = (node for node in root.graph.nodes if node.op.startswith("call_"))
    return [node for node in calls if "val" not in node.meta and not only_checks(node)]


def _is_torchs_own(node: Node) -> bool:
    target = node.target
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target).startswith(("aten.", "prims."))
    if node.op == "call_method":
        return hasattr(torch.Tensor, str(target)) and target not in ("requires_grad_", "backward")
    is_function = getattr(target, "__module__", None) in _OWN_MODULES
    return (
        target is getattr
        or (is_function and target is not operator.call)
        or (target is torch_internals.nn_function(getattr(target, "__name__", ""), None))
    )


def _symbols(value: Any) -> set[str]:
    return set(types.symbols_in(torch_types.type_of(value, "")))


def _value(node: Node, known: Mapping[Node, Any], root: GraphModule) -> Any:
    def operand(source: Node) -> Any:
        if source in known:
            return known[source]
        require(source.op == "get_attr", "has an operand of unknown type")
        x = operator.attrgetter(str(source.target))(root)
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), operand)
    target: Any = node.target
    with _OnlyATen():  # type: ignore[no-untyped-call]
        function = getattr(torch.Tensor, target) if node.op == "call_method" else target
        value = function(*args, **kwargs)
    given = _symbols(torch_internals.tree_leaves((args, kwargs)))
    require(_symbols(value) <= given, "has a size that depends on data")
    return value


def with_values(root: GraphModule, autocast: Mapping[str, str]) -> GraphModule:
    """The module, or a copy of it in which more nodes have a value."""
    if not (wanted := list(filter(_is_torchs_own, untyped(root)))):
        return root
    known = {node: node.meta["val"] for node in root.graph.nodes if "val" in node.meta}
    leaves = torch_internals.tree_leaves(list(known.values()))
    if (
        fake := next((x for x in leaves if isinstance(x, torch_internals.FakeTensor)), None)
    ) is None:
        return root
    graph, nodes = copies.copy_graph(root.graph)
    with (
        torch_internals.without_guards(fake),
        torch_internals.without_new_symbols(fake),
        torch_internals.python_dispatcher(),
        torch_internals.autocast_as(autocast),
        torch.no_grad(),
    ):
        for node in wanted:
            with contextlib.suppress(Exception):  # it stays as it is, and is reported
                nodes[node].meta["val"] = known[node] = _value(node, known, root)
    return copies.with_graph(root, graph, {})
