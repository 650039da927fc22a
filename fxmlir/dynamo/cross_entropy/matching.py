"""Finds, in Dynamo's graph, a linear layer whose logits go only into a cross-entropy.

logits = linear(x, weight, bias)        or x @ weight.T
logits = logits[:, :-1].float()         any slices of whole rows, which are then taken of `x`
logits = logits.view(-1, classes)       any reshapes that keep the rows whole
cross_entropy(logits, target)           perhaps with the classes moved to dimension 1
"""

import inspect
import logging
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional

from fxmlir import torch_internals
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.dynamo.cross_entropy import linear_cross_entropy

_BLOCK_BYTES = 8 << 20  # of a block's logits in float32, if that leaves it enough rows
_FEWEST_ROWS = 256  # of each of over two blocks, since every block packs the weight anew
_MOST_BLOCKS = 8  # each has kernels of its own to compile
_COPIES = ("contiguous", "float", "to")
_RESHAPES = ("view", "reshape", "flatten", "squeeze", "unsqueeze")
_TRANSPOSES = ("transpose", "permute", "movedim")
_log = logging.getLogger("fxmlir")


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _sizes(node: Node) -> list[Any]:
    return [torch_internals.example_size(size) for size in _value(node).shape]


def _is_call(node: Node, names: tuple[str, ...]) -> bool:
    """Of a tensor's method, or of torch's function with that name."""
    if node.op == "call_method":
        return node.target in names
    return any(node.target is getattr(torch, name, None) for name in names)


def _is_float(node: Node) -> bool:
    leaves = torch_internals.tree_leaves(_value(node))
    return any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in leaves)


def _source(node: Node) -> Node:
    source = node.args[0] if node.args else None
    require(isinstance(source, Node) and _is_float(source), "its logits are not a linear layer's")
    assert isinstance(source, Node)
    return source


def _moves_classes_second(node: Node) -> bool:
    """Whether it makes `[batch, classes, tokens]` of `[batch, tokens, classes]`."""
    if not _is_call(node, _TRANSPOSES) or node.kwargs or _value(node).ndim != 3:
        return False
    arguments = node.args[1:]
    if not all(isinstance(x, int) for x in torch_internals.tree_leaves(arguments)):
        return False
    probe = torch.empty((2, 3, 4), device="meta")
    name = getattr(node.target, "__name__", node.target)
    return bool(getattr(probe, str(name))(*arguments).shape == (2, 4, 3))


def _only_widens(node: Node) -> bool:
    if not _is_call(node, _COPIES):
        return False
    before, after = _value(_source(node)), _value(node)
    is_exact = torch.promote_types(before.dtype, after.dtype) is after.dtype
    return is_exact and before.device == after.device


def _keeps_rows(node: Node) -> bool:
    if not _is_call(node, _RESHAPES):
        return False
    before, after = _value(_source(node)), _value(node)
    return before.dtype is after.dtype and _sizes(node)[-1:] == _sizes(_source(node))[-1:]


def _takes_rows(node: Node) -> bool:
    if node.target is not operator.getitem or not isinstance(_value(node.args[0]), torch.Tensor):
        return False
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    if not all(x is Ellipsis or type(x) in (int, slice) for x in index):
        return False
    reaches_classes = Ellipsis in index or len(index) == _value(node.args[0]).ndim
    return not reaches_classes or index[-1] in (Ellipsis, slice(None))


def _path_to_product(logits: Node) -> list[Node]:
    """The nodes from the logits back to what should be their product."""
    path = [logits]
    if _value(logits).ndim != 2:
        require(_moves_classes_second(logits), "its classes are not a linear layer's columns")
        path.append(_source(logits))
    for moves_rows in (_keeps_rows, _takes_rows):
        while _only_widens(path[-1]) or moves_rows(path[-1]):
            path.append(_source(path[-1]))
    return path


def _between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def _require_private(path: list[Node], loss: Node) -> None:
    """Nothing else reads the logits, and nothing can change the layer's operands meanwhile."""
    for node, reader in zip(path, [loss, *path], strict=False):
        others = (user for user in node.users if user is not reader)
        require(all(_is_call(x, ("size",)) for x in others), "its logits have another use")
    for node in _between(path[-1], loss):
        is_harmless = node in path or _is_call(node, ("size",))
        is_harmless = is_harmless or not any(map(_is_float, node.all_input_nodes))
        require(is_harmless, "other arithmetic comes between the linear layer and it")


def _operands(product: Node) -> tuple[Node, Node, Node | None]:
    is_linear = product.target is functional.linear
    is_matmul = product.target in (operator.matmul, torch.matmul)
    require((is_linear or is_matmul) and not product.kwargs, "its logits are not a linear layer's")
    x, weight, bias, *_ = given = [*product.args, None]
    tensors = [_value(node) for node in given if node is not None]
    are_plain = all(type(each) is torch_internals.FakeTensor for each in tensors)
    require(are_plain, "its operands are not plain tensors")
    require([each.ndim for each in tensors[1:]] in ([2], [2, 1]), "its weight is not a matrix")
    return x, weight, bias  # type: ignore[return-value]


def _count_blocks(product: Node, target: Node) -> int:
    sizes = [*_sizes(target), _sizes(product)[-1]]
    require(None not in sizes, "its size depends on data")
    wanted = math.ceil(4 * math.prod(sizes) / _BLOCK_BYTES)
    afforded = math.prod(sizes[:-1]) // _FEWEST_ROWS
    require(wanted > 1 and afforded > 0, "its logits are few")
    return int(min(wanted, max(afforded, 2), _MOST_BLOCKS))


def _rewrite(loss: Node) -> int:
    """Returns the number of blocks, or raises the reason to leave the loss as it is."""
    bound = inspect.signature(functional.cross_entropy).bind(*loss.args, **loss.kwargs)
    bound.apply_defaults()
    logits, target, *options = bound.arguments.values()
    class_weights, size_average, ignore_index, reduce, reduction, smoothing = options
    require(_value(target).dtype is torch.int64, "its targets are not class indices")
    require(class_weights is size_average is reduce is None, "it has weights or old arguments")
    require(type(ignore_index) is int and type(smoothing) is float, "its arguments vary")
    path = _path_to_product(logits)
    product = path[-1]
    x, weight, bias = _operands(product)
    _require_private(path, loss)
    dtype = _value(product).dtype
    require(dtype is not torch.float16, "a float16 gradient needs its scale before the product")
    is_tracked = _value(loss).requires_grad
    require(is_tracked == _value(product).requires_grad, "gradients are switched off for it")
    trains_layer = is_tracked and any(n and _value(n).requires_grad for n in (weight, bias))
    require(reduction != "none" or not trains_layer, "each row's gradient has a scale of its own")
    blocks = _count_blocks(product, target)

    graph = loss.graph
    old = set(graph.nodes)
    with graph.inserting_before(loss):
        for node in filter(_takes_rows, reversed(path)):
            x = graph.call_function(operator.getitem, (x, node.args[1]))
        if product.target is not functional.linear:
            weight = graph.call_method("t", (weight,))
        operands = [node and graph.call_method("to", (node, dtype)) for node in (x, weight, bias)]
        how = reduction, _value(loss).dtype, ignore_index, smoothing, blocks
        replacement = graph.call_function(linear_cross_entropy, (*operands, target, *how))
    for node in set(graph.nodes) - old:
        node.stack_trace = loss.stack_trace
    replacement.meta = loss.meta
    loss.replace_all_uses_with(replacement)
    graph.erase_node(loss)
    for node in path:
        if not node.users:
            graph.erase_node(node)
    return blocks


def before_tracing(root: GraphModule) -> None:
    losses = root.graph.find_nodes(op="call_function", target=functional.cross_entropy)
    for loss in losses:
        try:
            _log.info("%s: works in %d blocks of rows", loss.name, _rewrite(loss))
        except Unsupported as reason:
            _log.info("%s: holds all its logits, since %s", loss.name, reason)
    if losses:
        root.recompile()
