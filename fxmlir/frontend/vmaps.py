"""Turns what runs under `vmap` into ops on whole tensors, by tracing it with fake values.

Export leaves a call of `vmap` as Python calls around ops on single elements, which have no types
of ours. That is how `create_block_mask` reaches a graph, if the model calls it.
"""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fxmlir import torch_internals
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.frontend import building, effects
from fxmlir.torch_internals import OpOverload

_ATEN = torch.ops.aten
_IDENTITIES = ("lift_fresh_copy", "detach", "detach_", "_assert_tensor_metadata")
_NESTING = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}


def _python_name(node: Node) -> str:
    is_python = node.op == "call_function" and not isinstance(node.target, OpOverload)
    return getattr(node.target, "__name__", "") if is_python else ""


def _with_tensors_for_sizes(op: OpOverload, args: Sequence[Any]) -> Iterator[Any]:
    """`vmap` takes a Python number for a tensor, but no symbolic one."""
    like = next((x for x in args if isinstance(x, Tensor)), None)
    for x, declared in zip(args, torch_internals.schema(op).arguments, strict=False):
        if isinstance(x, torch.SymInt) and str(declared.type) == "Tensor" and like is not None:
            dtype = torch.int64 if like.dtype is torch.bool else like.dtype
            yield torch.scalar_tensor(x, dtype=dtype, device=like.device)
        else:
            yield x


class Replay:
    """Runs nodes on the values in `known`, which may be batched."""

    def __init__(self, module: GraphModule, known: dict[Node, Any]) -> None:
        self.module = module
        self.known = known
        self.as_index: dict[int, Tensor] = {}  # to use in a tensor's place, by its `id`

    def run(self, node: Node) -> None:
        if node.op == "get_attr":
            self.known[node] = self.attribute(str(node.target))
        else:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.known.__getitem__)
            self.known[node] = self.call(node.target, args, kwargs)

    def attribute(self, path: str) -> Any:
        value = operator.attrgetter(path)(self.module)
        if not isinstance(value, Tensor):
            return value
        require(value.dim() == 0, "it makes a constant tensor")
        with torch_internals.without_dispatch_modes():
            number = getattr(value, "constant", value).item()
        return torch.full((), number, dtype=value.dtype, device=value.device)

    def call(self, target: Any, args: Any, kwargs: Any) -> Any:
        if effects.is_call_of(target, "flat_apply"):
            require(str(args[2]).endswith(".ModIndex"), "it calls Python")
            return self.index(args[3], args[4:])
        if target is _ATEN.index.Tensor:
            return self.index(*args)
        if not isinstance(target, OpOverload):
            return target(*args, **kwargs)
        if effects.name_of(target) in _IDENTITIES:
            return args[0]
        return target(*_with_tensors_for_sizes(target, args), **kwargs)

    def index(self, x: Tensor, indices: Sequence[Any]) -> Any:
        """Takes single places that are not batched first, since `vmap` fails on `x[h, 0]`."""
        rest: list[Any] = []
        for index in indices:
            if isinstance(index, int | torch.SymInt):
                x = x.select(len(rest), index)
            elif index is not None and index.dim() == 0 and not torch_internals.is_wrapped(index):
                x = _ATEN.index.Tensor(x, [*(None for _ in rest), index[None]]).squeeze(len(rest))
            else:
                rest.append(self.as_index.get(id(index), index))
        return x if all(index is None for index in rest) else _ATEN.index.Tensor(x, rest)


def _regions(graph: Graph) -> Iterator[list[Node]]:
    """The calls within each outermost `vmap`, with those that enter and leave it."""
    region: list[Node] = []
    depth = 0
    for node in list(graph.nodes):
        change = _NESTING.get(_python_name(node), 0)
        depth += change
        if node.op == "call_function" and (depth or change):
            region.append(node)
        if change and not depth:
            yield region
            region = []


def _flatten(root: GraphModule, region: Sequence[Node], builder: building.Builder) -> None:
    inside = set(region)
    outer = dict.fromkeys(x for node in region for x in node.all_input_nodes if x not in inside)
    inputs = [x for x in outer if isinstance(x.meta.get("val"), Tensor | torch.SymInt)]
    objects = [x for x in outer if x not in inputs]
    require(all(x.op == "get_attr" for x in objects), "it uses a Python object")
    results = [node for node in region if not inside.issuperset(node.users)]
    leave: Any = region[-1].target

    def function(*given: Any) -> list[Any]:
        replay = Replay(root, dict(zip(inputs, given, strict=True)))
        depth = 0
        try:
            for node in (*objects, *region):
                replay.run(node)
                depth += _NESTING.get(_python_name(node), 0)
        finally:
            for _ in range(depth):
                leave()
        return [replay.known[node] for node in results]

    for old, new in list(zip(results, builder.traced(function, *inputs), strict=True)):
        old.replace_all_uses_with(new)


def flatten(root: GraphModule, graph: Graph) -> None:
    """Changes a graph, whose attributes are `root`'s. A `vmap` that cannot be traced stays."""
    for region in _regions(graph):
        with contextlib.suppress(Unsupported):
            with building.before(region[-1]) as builder:
                _flatten(root, region, builder)
            first = region[0].prev
            is_prelude = _python_name(first) == "lazy_load_decompositions"
            for node in reversed([first, *region] if is_prelude else region):
                graph.erase_node(node)
