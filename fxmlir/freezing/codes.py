"""Packs quantised codes that fit in four bits, and drops zero points that are all 0."""

from collections.abc import Container
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import library_ops, torch_internals, torch_types
from fxmlir.dialects.fx.products import INT4_BLOCK
from fxmlir.freezing import folding, sharing
from fxmlir.frontend import effects
from fxmlir.torch_internals import OpOverload

_VIEWS = ("view", "reshape", "_unsafe_view", "t", "transpose", "permute", "unflatten", "alias")
_READERS = ("torchao.dequantize_affine", "to", "_to_copy")


def _is_only_dequantised(node: Node) -> bool:
    def only_reads(user: Node) -> bool:
        name = effects.name_of(user.target) if isinstance(user.target, OpOverload) else None
        if name == "_assert_tensor_metadata":
            return True
        if name in _VIEWS or user.target is torch.ops.fxmlir_library.unpack_panels.default:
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
    if not fits or codes.dim() not in (2, 3) or codes.shape[1] % INT4_BLOCK:
        return None
    halves = sharing.shared(library_ops.pack_int4(codes), [codes])
    packed = folding.add_buffer(root, f"packed_{name}", halves, persistent=True)
    return root.graph.call_function(torch.ops.fxmlir_library.unpack_int4.default, (packed,))


def compact(root: GraphModule, unfrozen: Container[str]) -> None:
    """Changes the module. It also takes each inner tensor out of its subclass."""
    used = (entry for entry in folding.weights(root) if entry[0].users and entry[1] not in unfrozen)
    held = [entry for entry in used if torch_types.is_ordinary(entry[2])]
    needed_as_is = {
        torch_internals.storage_id(x) for node, _, x in held if not _is_only_dequantised(node)
    }
    for node, path, value in held:
        name = path.replace(".", "_")
        with root.graph.inserting_before(node.next), torch.inference_mode(False):
            is_codes = torch_internals.storage_id(value) not in needed_as_is and "val" in node.meta
            made = _compact(root, name, value) if is_codes else None
            if made is None and folding.is_inner_tensor(node):
                made = folding.add_buffer(root, f"inner_{name}", value, persistent=True)
        if made is not None:
            node.replace_all_uses_with(made, propagate_meta=True)
