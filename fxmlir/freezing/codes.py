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


def _zeros(root: GraphModule, like: torch.Tensor) -> Node:
    options: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
    return root.graph.call_function(torch.ops.aten.zeros.default, (list(like.shape),), options)


def _compact_panels(root: GraphModule, name: str, words: torch.Tensor, unpack: Node) -> None:
    """Of a weight whose words hold four bytes each."""
    layout = unpack.normalized_arguments(root, normalize_to_only_use_kwargs=True)
    assert layout is not None
    least, most = map(int, words.view(torch.uint8).aminmax())
    if most - least < 16 and words.shape[1] % 2 == 0:
        # The usual ranges keep their usual start, so that a model's layers share their kernels.
        zero = -layout.kwargs["least"]
        least = next(n for n in (zero - 8, zero, least) if 0 <= n <= least and most < n + 16)
        halved = sharing.shared(library_ops.halve_words(words, least), [words])
        packed = folding.add_buffer(root, f"packed_{name}", halved, persistent=True)
        unpack.args = ()
        unpack.kwargs = layout.kwargs | {"packed": packed, "per_word": 8, "least": least - zero}


def _compact(root: GraphModule, name: str, codes: torch.Tensor) -> Node | None:
    """A node that gives the same codes from less memory."""
    is_bytes = codes.dtype in (torch.int8, torch.uint8)
    if not (is_bytes and codes.is_contiguous() and codes.numel()):
        return None
    least, most = map(int, codes.aminmax())
    if least == most == 0:
        return _zeros(root, codes)
    fits = least >= -8 and most < (8 if codes.dtype.is_signed else 16)
    if not fits or codes.dim() != 2 or codes.shape[1] % INT4_BLOCK:
        return None
    halves = sharing.shared(library_ops.pack_int4(codes), [codes])
    packed = folding.add_buffer(root, f"packed_{name}", halves, persistent=True)
    return root.graph.call_function(torch.ops.fxmlir_library.unpack_int4.default, (packed,))


def _unpacker_of_bytes(node: Node) -> Node | None:
    user, *others = node.users
    is_unpacker = user.target is torch.ops.fxmlir_library.unpack_panels.default and not others
    is_in_words = is_unpacker and node.meta["val"].dtype is not user.meta["val"].dtype
    return user if is_in_words and user.meta["val"].element_size() == 1 else None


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
            if unpack := _unpacker_of_bytes(node):
                _compact_panels(root, name, value, unpack)
                continue
            is_codes = torch_internals.storage_id(value) not in needed_as_is and "val" in node.meta
            made = _compact(root, name, value) if is_codes else None
            if made is None and folding.is_inner_tensor(node):
                made = folding.add_buffer(root, f"inner_{name}", value, persistent=True)
        if made is not None:
            node.replace_all_uses_with(made, propagate_meta=True)
