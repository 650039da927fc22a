"""Where tracing records other strides than eager gives, and what to do about it.

A kernel lays its results out as `meta["val"]` says. For a few ops the fake implementation is wrong,
and every value that follows inherits the mistake. The tests of OpInfo look for such ops.
"""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals, torch_types
from fxmlir.frontend import copies, effects
from fxmlir.torch_internals import OpOverload, OpOverloadPacket

# On the CPU these give their first operand's memory format: channels last, or else contiguous.
_KEEP_FORMAT = frozenset(
    {
        *("group_norm", "native_group_norm", "channel_shuffle", "native_channel_shuffle"),
        *("batch_norm", "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"),
        *("_native_batch_norm_legit_no_training", "_native_batch_norm_legit_functional"),
        *("reflection_pad2d", "reflection_pad3d", "replication_pad2d", "replication_pad3d"),
    }
)
_CONTIGUOUS = frozenset(
    {
        *("nll_loss_nd", "cross_entropy_loss", "max_pool1d", "normal", "one_hot"),
        *("upsample_nearest1d", "_upsample_nearest_exact1d"),
    }
)
# These lay their result out as `empty_like` does that of their first operand.
_LIKE_FIRST = frozenset({"binary_cross_entropy", "huber_loss"})
# These lay their result out as `mul` does.
_ELEMENTWISE = frozenset(
    {
        *("copysign", "floor_divide", "div", "ldexp", "logaddexp", "logaddexp2", "heaviside"),
        *("logical_and", "logical_or", "logical_xor", "xlogy", "special_xlogy", "special_xlog1py"),
        "native_dropout_backward",
    }
)
_ROLLS = frozenset({"roll", "fft_fftshift", "fft_ifftshift"})
_BY_OPERANDS = _LIKE_FIRST | _ELEMENTWISE | {"index"}
_SUSPECTS = _KEEP_FORMAT | _CONTIGUOUS | _BY_OPERANDS | _ROLLS | {"pad"}


def _example(x: torch.Tensor) -> torch.Tensor | None:
    """A meta tensor of the example sizes, unless one depends on data."""
    sizes, strides = (list(map(torch_internals.example_size, of)) for of in (x.shape, x.stride()))
    known = None not in (*sizes, *strides) and 0 not in sizes
    with torch_internals.without_dispatch_modes():
        return torch.empty_strided(sizes, strides, device="meta") if known else None


def _after_roll(x: torch.Tensor, shifts: Any, dims: Any = ()) -> torch.memory_format:
    """For each dimension eager joins two slices, whose format `cat` keeps if they agree on it."""
    shifts, dims = (
        n if isinstance(n, Sequence) else [n] for n in (shifts, () if dims is None else dims)
    )
    memory_format = torch.contiguous_format
    with torch_internals.without_dispatch_modes():
        for shift, dim in zip(map(torch_internals.example_size, shifts), dims, strict=False):
            start = -(shift if isinstance(shift, int) else 1) % x.shape[dim]
            slices = x.narrow(dim, start, x.shape[dim] - start), x.narrow(dim, 0, start)
            first, second = map(torch_internals.suggest_memory_format, slices)
            memory_format = first if first == second else torch.contiguous_format
            x = torch.empty(x.shape, device="meta", memory_format=memory_format)
    return memory_format


def _memory_format(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """That of the op's first result in eager, if the op is one that chooses a memory format."""
    if name == "pad":
        mode = args[2] if len(args) > 2 else kwargs.get("mode")
        is_spatial = mode in ("reflect", "replicate") and len(args) > 1 and len(args[1]) > 2
        name = "reflection_pad2d" if is_spatial else name
    if not args or not torch_types.is_ordinary(x := args[0]) or not x.is_cpu:
        return None
    if name == "interpolate" and x.dim() == 3:
        mode = args[3] if len(args) > 3 else kwargs.get("mode", "nearest")
        name = "upsample_nearest1d" if mode.startswith("nearest") else name
    if name == "max_pool1d" and x.requires_grad and torch.is_grad_enabled():
        return None  # eager then pools in two dimensions, as tracing always does
    if name in _CONTIGUOUS:
        return torch.contiguous_format
    if name not in _KEEP_FORMAT | _ROLLS or (example := _example(x)) is None:
        return None
    if name == "roll":
        return _after_roll(example, *args[1:], **kwargs)
    if name in _ROLLS:
        dims = args[1] if len(args) > 1 else kwargs.get("dim")
        dims = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
        halves = [(example.shape[dim] + (name == "fft_ifftshift")) // 2 for dim in dims]
        return _after_roll(example, halves, dims)
    return torch_internals.suggest_memory_format(example)


def _after_indexing(x: Any, given: Any) -> torch.Tensor | None:
    """Eager treats the indices as operands of a pointwise op, and tracing ignores their strides."""
    items = given if isinstance(given, tuple | list) else [given]
    tensors = {dim: item for dim, item in enumerate(items) if torch_types.is_ordinary(item)}
    others = (item for dim, item in enumerate(items) if dim not in tensors)
    if not torch_types.is_ordinary(x) or not all(map(_takes_all, others)):
        return None
    if any(index.dtype not in (torch.int32, torch.int64) for index in tensors.values()):
        return None
    indices = [index for index in map(_example, tensors.values()) if index is not None]
    if len(indices) < len(tensors) or all(index.is_contiguous() for index in indices):
        return None
    if (source := _example(x)) is None:
        return None
    dims = list(tensors)
    at = dims[0] if dims[-1] - dims[0] < len(dims) else 0  # those that are apart come first
    with torch_internals.without_dispatch_modes():
        indices = list(torch.broadcast_tensors(*indices))
        if not x.is_cpu and len({index.stride() for index in indices}) > 1:
            return None  # a GPU makes these contiguous
        for dim in reversed(dims):
            source = source.select(dim, 0)
        before = (slice(None),) * at
        after = (None,) * (source.dim() - at)
        source = source[(*before, *[None] * indices[0].dim())]
        return torch_internals.elementwise_result([source, *(i[(..., *after)] for i in indices)])


def _takes_all(item: Any) -> bool:
    is_slice = isinstance(item, slice)
    return item is None or (is_slice and item.start is item.stop is item.step is None)


def _laid_out_by_operands(name: str, args: Sequence[Any]) -> torch.Tensor | None:
    """A meta tensor with the strides of an op's result, if its operands' strides give those."""
    if name == "index":
        return _after_indexing(args[0], args[1]) if len(args) == 2 else None
    examples = [_example(x) for x in args if torch_types.is_ordinary(x)]
    operands = [x for x in examples if x is not None]
    if not operands or len(operands) < len(examples):
        return None
    if name in _LIKE_FIRST:
        return torch.empty_like(operands[0])
    if name == "ldexp" and args[-1].is_floating_point():  # it multiplies by a new tensor of powers
        operands[-1] = operands[-1].contiguous()
    return torch_internals.elementwise_result(operands)


def _true_order(name: str, args: Sequence[Any], kwargs: Any, result: Any) -> list[int] | None:
    """The dimensions of a result from the outermost in, unless it has them so already."""
    memory_format = _memory_format(name, args, kwargs)
    if not (memory_format or name in _BY_OPERANDS) or "out" in kwargs:
        return None
    if not torch_types.is_ordinary(result) or (recorded := _example(result)) is None:
        return None
    true: torch.Tensor | None
    if memory_format:
        true = torch.empty_like(recorded, memory_format=memory_format)
    else:
        true = _laid_out_by_operands(name, [*args, *kwargs.values()])
    if true is None:
        return None
    dims = zip(true.shape, true.stride(), recorded.stride(), strict=False)
    if true.shape != recorded.shape or all(size == 1 or a == b for size, a, b in dims):
        return None
    return sorted(range(true.dim()), key=lambda dim: (-true.stride()[dim], true.shape[dim] == 1))


def _values(node: Node, changed: Mapping[Node, Any], key: str = "val") -> Any:
    return torch.fx.map_arg((node.args, node.kwargs), lambda n: changed.get(n, n.meta.get(key)))


def _true_value(node: Node, changed: Mapping[Node, Any]) -> Any:
    """Given those of the nodes before it."""
    value: Any = node.meta.get("val")
    target = node.target
    name = effects.name_of(target) if isinstance(target, OpOverload) else ""
    follows = bool(changed) and any(operand in changed for operand in node.all_input_nodes)
    if not (follows or name in _SUSPECTS):
        return value
    args, kwargs = _values(node, changed)
    is_many = isinstance(value, tuple | list)
    first = value[0] if is_many and value else value
    if follows and target is operator.getitem:
        return args[0][args[1]]
    is_aten = isinstance(target, OpOverload) and target.namespace == "aten"
    if not is_aten or not torch_types.is_ordinary(first) or "unbacked_bindings" in node.meta:
        return value
    with torch_internals.without_guards(first), torch.no_grad():
        if follows:
            value = target(*args, **kwargs)  # type: ignore[operator]
        results = list(value) if is_many else [value]
        if (order := _true_order(name, args, kwargs, results[0])) is None:
            return value
        like = {"dtype": results[0].dtype, "device": results[0].device}
        results[0] = torch.empty_permuted(results[0].shape, order, **like)
    return tuple(results) if is_many else results[0]


def corrected(root: GraphModule) -> GraphModule:
    """The module, or a copy of it whose `meta["val"]` have eager's strides.

    Only ATen ops are asked again, on fake tensors. If one of them then fails, such as a `view` that
    relies on the recorded strides, those stay.
    """
    changed: dict[Node, Any] = {}
    with contextlib.suppress(Exception), torch_internals.python_dispatcher():
        for node in root.graph.nodes:
            value, recorded = _true_value(node, changed), node.meta.get("val")
            if value is not recorded and torch_types.type_of(value, "") != torch_types.type_of(
                recorded, ""
            ):
                changed[node] = value
        if changed:
            graph, nodes = copies.copy_graph(root.graph)
            for node, value in changed.items():
                nodes[node].meta["val"] = value
            return copies.with_graph(root, graph, {})
    return root


def _name_in_dynamos_graph(node: Node) -> str:
    target = node.target
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target).removeprefix("aten.").partition(".")[0]
    if target is operator.getitem:  # in Python's indices, None adds a dimension
        index = node.args[1]
        return "" if isinstance(index, tuple) and None in index else "index"
    if target is operator.floordiv:
        return "floor_divide"
    return str(target) if node.op == "call_method" else getattr(target, "__name__", "")


def _lay_out(node: Node, order: list[int], memory_format: torch.memory_format | None) -> Node:
    call = node.graph.call_method
    if memory_format is not None:
        return call("contiguous", (node,), {"memory_format": memory_format})
    dense = call("contiguous", (call("permute", (node, order)),))
    return call("permute", (dense, [order.index(dim) for dim in range(len(order))]))


def before_tracing(root: GraphModule) -> None:
    """Says the layouts in a graph of Dynamo's, so that its backward graph has them too."""
    for node in list(root.graph.nodes):
        name = _name_in_dynamos_graph(node)
        args, kwargs = _values(node, {}, "example_value")
        if order := _true_order(name, args, kwargs, node.meta.get("example_value")):
            users = list(node.users)
            with root.graph.inserting_before(node.next):
                laid_out = _lay_out(node, order, _memory_format(name, args, kwargs))
            for user in users:
                user.replace_input_with(node, laid_out)
            root.recompile()


class KeepContiguous(torch.overrides.TorchFunctionMode):
    """For an export, which leaves `contiguous` out wherever it does nothing to the fake tensor."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_traced = func is torch.Tensor.contiguous and torch.compiler.is_exporting()
        return (torch.ops.aten.contiguous.default if is_traced else func)(*args, **(kwargs or {}))
