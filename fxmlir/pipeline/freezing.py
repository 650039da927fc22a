"""`freeze=True`: gives a module new weights, in the place of those that they are made from.

The passes `freeze` and `fold-constants` find what to compute. What depends on the weights' values
is decided here: codes that fit in four bits are packed, and zero points that are all 0 are dropped.
"""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import library_ops, torch_internals, torch_types
from fxmlir.dialects.fx import native
from fxmlir.dialects.fx.products import INT4_BLOCK
from fxmlir.driver import Compilation
from fxmlir.frontend import effects
from fxmlir.options import Options
from fxmlir.pipeline import folding, graphs
from fxmlir.report import Report
from fxmlir.runtime.module import original
from fxmlir.runtime.weights import frozen
from fxmlir.torch_internals import OpOverload

_VIEWS = ("view", "reshape", "_unsafe_view", "t", "transpose", "permute", "unflatten", "alias")
_READERS = ("torchao.dequantize_affine", "to", "_to_copy")


def _is_inner_tensor(node: Node) -> bool:
    return str(node.target) == native.torch_name(native.INNER_TENSOR)


def _held(root: GraphModule) -> Iterator[tuple[Node, str, torch.Tensor]]:
    """Each node that reads a weight, or a tensor inside one, with its path and that tensor."""
    paths: dict[Node, str] = {}
    for node in root.graph.nodes:
        if node.op == "get_attr":
            paths[node] = str(node.target)
        elif _is_inner_tensor(node) and node.all_input_nodes[0] in paths:
            paths[node] = f"{paths[node.all_input_nodes[0]]}.{node.args[1]}"
    for node, path in paths.items():
        if isinstance(value := operator.attrgetter(path)(root), torch.Tensor):
            yield node, path, value


def _is_only_dequantised(node: Node) -> bool:
    def only_reads(user: Node) -> bool:
        name = effects.name_of(user.target) if isinstance(user.target, OpOverload) else None
        if name == "_assert_tensor_metadata":
            return True
        if name in _VIEWS:
            return _is_only_dequantised(user)
        return name in _READERS and user.meta["val"].is_floating_point()

    return all("val" in user.meta or not user.users for user in node.users) and all(
        map(only_reads, node.users)
    )


def _compact(root: GraphModule, name: str, codes: torch.Tensor) -> Node | None:
    """A node that gives the same codes from less memory."""
    if (
        codes.dtype not in (torch.int8, torch.uint8)
        or not codes.is_contiguous()
        or not codes.numel()
    ):
        return None
    least, most = map(int, codes.aminmax())
    if least == most == 0:
        options: dict[str, Any] = {"dtype": codes.dtype, "device": codes.device}
        return root.graph.call_function(torch.ops.aten.zeros.default, (list(codes.shape),), options)
    fits = least >= -8 and most < (8 if codes.dtype.is_signed else 16)
    if not fits or codes.dim() != 2 or codes.shape[1] % INT4_BLOCK:
        return None
    packed = folding.add_buffer(
        root, f"packed_{name}", library_ops.pack_int4(codes), persistent=True
    )
    return root.graph.call_function(torch.ops.fxmlir_library.unpack_int4.default, (packed,))


def _compact_codes(root: GraphModule) -> None:
    held = [entry for entry in _held(root) if entry[0].users and torch_types.is_ordinary(entry[2])]
    written = {
        torch_internals.storage_id(x) for node, _, x in held if not _is_only_dequantised(node)
    }
    for node, path, value in held:
        name = path.replace(".", "_")
        with root.graph.inserting_before(node.next), torch.inference_mode(False):
            is_codes = torch_internals.storage_id(value) not in written and "val" in node.meta
            made = _compact(root, name, value) if is_codes else None
            if made is None and _is_inner_tensor(node):
                made = folding.add_buffer(root, f"inner_{name}", value, persistent=True)
        if made is not None:
            node.replace_all_uses_with(made, propagate_meta=True)


def _storages(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    """The bytes of each."""
    plain = filter(torch_types.is_ordinary, tensors)
    return {torch_internals.storage_id(x): x.untyped_storage().nbytes() for x in plain}


def _drop(root: GraphModule, weights: Iterable[torch.Tensor]) -> None:
    """Under each of their names."""
    gone = set(map(id, weights))
    for module in root.modules():
        for _, table in torch_internals.attribute_tables(module):
            for name in [name for name, value in table.items() if id(value) in gone]:
                del table[name]


def freeze(
    compilation: Compilation, root: GraphModule, path: str, options: Options
) -> tuple[GraphModule, Report]:
    """The report has only the bytes of the weights that were added and dropped."""
    compilation.rewrite(root, path, "freeze", options, lambda _: True)
    marked = folding.mark(compilation, root, path, options, "freeze=True").get(path, ())
    result: GraphModule = graphs.duplicate(compilation.export(root, path))
    before = {name: value for node, name, value in _held(result) if node.users}
    nodes = [node for node in result.graph.nodes if node.name in marked]
    needed = graphs.ancestors(nodes)
    sources = {name: value for node, name, value in _held(result) if node in needed}
    folding.as_buffers(result, nodes, persistent=True)
    _compact_codes(result := graphs.clean(result))
    result = graphs.clean(result)
    result.recompile()
    after = {id(value): value for _, _, value in _held(result)}
    dropped = {name: value for name, value in before.items() if id(value) not in after}
    _drop(result, dropped.values())
    watched = {name: x for name, x in (sources | dropped).items() if torch_types.is_ordinary(x)}
    frozen.add_watch(result, watched, "freeze=True")
    result.meta.pop(original.KEY, None)  # those ops read the weights that are gone
    old, new = _storages(before.values()), _storages(after.values())
    added, removed = (
        sum(a[key] for key in a.keys() - b.keys()) for a, b in ((new, old), (old, new))
    )
    return result, Report(folded_bytes=added, dropped_bytes=removed)
