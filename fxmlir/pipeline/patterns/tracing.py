"""Traces a pattern's two functions on given types, and checks that one can stand for the other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core import errors, types
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import program
from fxmlir.frontend import effects
from fxmlir.torch_internals import OpOverload

Signature = tuple[types.Tensor | bool | int | float | None, ...]


def signature(inputs: Sequence[Any]) -> Signature:
    """Of numbers, and of tensors or their nodes. None stands for what is no plain tensor."""

    def describe(x: Any) -> Any:
        if not isinstance(x, Node | torch.Tensor):
            return x
        type_ = torch_types.type_of(x.meta.get("val") if isinstance(x, Node) else x, "")
        return type_ if isinstance(type_, types.Tensor) else None

    return tuple(map(describe, inputs))


def inputs_of(graph: GraphModule) -> list[Node]:
    return list(graph.graph.find_nodes(op="placeholder"))


def results_of(graph: GraphModule) -> list[Node]:
    return effects.operands(graph.graph.output_node())


def is_assert(node: Node) -> bool:
    return node.target is torch.ops.aten._assert_tensor_metadata.default


@dataclass(frozen=True)
class Trace:
    """Both graphs take only the tensors. Their sizes are in symbols of their own."""

    signature: Signature
    is_composite: bool  # its ops are whole, as export leaves them and AOTAutograd does not
    autocast: Mapping[str, str]
    symbols: Mapping[str, torch.SymInt]  # for each of the signature's
    search: GraphModule
    replacement: GraphModule


def _storages(nodes: Sequence[Node]) -> list[int]:
    values = torch_internals.tree_leaves([node.meta.get("val") for node in nodes])
    return [torch_internals.storage_id(x) for x in values if torch_types.is_ordinary(x)]


def _check(graph: GraphModule, role: str) -> None:
    given = set(_storages(inputs_of(graph)))
    for node in graph.graph.nodes:
        require(node.op != "get_attr", f"{role} holds a tensor or a branch; pass tensors as inputs")
        if node.op != "call_function" or is_assert(node) or effects.is_removable(node):
            continue
        require(role != "search", f"search may not write or draw random numbers: {node.target}")
        require(isinstance(node.target, OpOverload), f"{role} calls {node.target}, which is no op")
        named, schema = effects.named_arguments(node), torch_internals.schema(node.target)
        written = [
            named.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write
        ]
        targets = [x for x in torch_internals.tree_leaves(written) if isinstance(x, Node)]
        require(given.isdisjoint(_storages(targets)), f"{role} writes to an input: {node.target}")


def _like(got: torch.Tensor, want: torch.Tensor, taken: set[int]) -> torch.Tensor:
    """With the strides of `want`, and a storage of its own, on which the ops after it rely."""
    ours, theirs = torch_types.type_of(got, ""), torch_types.type_of(want, "")
    assert isinstance(ours, types.Tensor) and isinstance(theirs, types.Tensor)
    same = (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
    require(same, f"replacement gives {ours} where search gives {theirs}")
    if ours != theirs or torch_internals.storage_id(got) in taken:
        steps = [program.typical(stride, {}) for stride in theirs.strides]
        order = sorted(range(got.dim()), key=lambda dim: -steps[dim])
        copy = got.permute(order).clone(memory_format=torch.contiguous_format)
        got = copy.permute([order.index(dim) for dim in range(got.dim())])
        require(torch_types.type_of(got, "") == theirs, "a result of search has gaps in memory")
    taken.add(torch_internals.storage_id(got))
    return got


@dataclass(frozen=True)
class Tracer:
    search: Callable[..., Any]
    replacement: Callable[..., Any]

    def _call(self, role: str, signature: Signature, tensors: Sequence[Any]) -> list[Any]:
        given = iter(tensors)
        args = [next(given) if isinstance(x, types.Tensor) else x for x in signature]
        try:
            result = getattr(self, role)(*args)
        except Exception as error:  # such as a branch on a dynamic size
            raise Unsupported(f"{role} cannot be traced: {errors.describe(error)}") from error
        results = list(result) if isinstance(result, tuple | list) else [result]
        are_tensors = results and all(map(torch_types.is_ordinary, results))
        require(are_tensors, f"{role} must return a tensor, or a tuple of tensors")
        return results

    def trace(
        self, signature: Signature, autocast: Mapping[str, str], *, is_composite: bool
    ) -> Trace:
        """Raises `Unsupported` unless the replacement suits these inputs, at any of their sizes."""
        require(None not in signature, "an input is not a plain tensor")
        tensors = tuple(x for x in signature if isinstance(x, types.Tensor))
        mode, symbols = torch_internals.symbolic_mode(sorted(types.symbols_in(tensors)))

        def traced(function: Callable[..., Any], *, is_composite: bool) -> GraphModule:
            with mode, torch_internals.autocast_as(autocast), torch.no_grad():
                fakes = [torch_types.empty(type_, symbols, type_.device) for type_ in tensors]
                return torch_internals.trace(function, fakes, is_composite=is_composite)

        search = traced(lambda *x: self._call("search", signature, x), is_composite=is_composite)
        _check(search, "search")
        made = _storages(results_of(search))
        are_new = len(set(made) - set(_storages(inputs_of(search)))) == len(made)
        require(are_new, "a result of search is, or is a view of, an input or another result")

        def conforming(*x: torch.Tensor) -> list[torch.Tensor]:
            results, wanted = self._call("replacement", signature, x), results_of(search)
            counts = f"{len(results)} result(s) where search gives {len(wanted)}"
            require(len(results) == len(wanted), f"replacement gives {counts}")
            taken, pairs = (
                set(map(torch_internals.storage_id, x)),
                zip(results, wanted, strict=True),
            )
            return [_like(got, want.meta["val"], taken) for got, want in pairs]

        _check(replacement := traced(conforming, is_composite=True), "replacement")
        return Trace(signature, is_composite, autocast, symbols, search, replacement)
