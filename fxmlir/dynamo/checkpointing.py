"""Keeps the random draws of checkpointed layers out of Python.

AOTAutograd would save the generator's state before each such draw, and draw again from that state
in the backward pass. Both need Python. So the draw is made once, and its mask is saved as bits:

    y, mask = native_dropout(x, 0.1)   ->   _, mask = native_dropout(x, 0.1)
                                            bits = pack(mask)                saved
                                            y = x * unpack(bits) / 0.9       computed in both passes

That holds a thirty-second of what a float32 activation would. A draw of numbers has no such form.
It is saved if it is small, and is otherwise still replayed.
"""

import contextlib
import ctypes
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.frontend import building, effects
from fxmlir.frontend.building import Builder, value_of

_ATEN = torch.ops.aten
_BERNOULLIS = (_ATEN.bernoulli.p, _ATEN.bernoulli.default, _ATEN.bernoulli.Tensor)
_AGAIN = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_BITS = 8
_STATE_BYTES = 5056  # of a CPU's generator, which a replay saves


def _save(*nodes: Node) -> None:
    for node in nodes:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _is_checkpointed_draw(node: Node) -> bool:
    is_draw = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_draw and node.meta.get("recompute") in _AGAIN


def _packed_dim(mask: Tensor) -> int | None:
    """The first of those with a fixed size that fill their bytes best."""
    sizes = enumerate(map(torch_types.size_from_torch, mask.shape))
    filled = {dim: n / math.ceil(n / _BITS) for dim, n in sizes if isinstance(n, int) and n > 1}
    return max(filled, key=filled.__getitem__, default=None)


def _through_bits(builder: Builder, mask: Node) -> Node:
    """The same mask, computed from bits that are saved.

    One dimension is cut into eighths, and each bit of a byte is from another of them. Neighbouring
    elements are thus in neighbouring bytes, as vectors need them.
    """
    call = builder.call
    like = value_of(mask)
    _save(mask)
    if (dim := _packed_dim(like)) is None:
        return mask
    size = int(like.shape[dim])
    later = like.dim() - dim - 1

    def bit_values() -> Node:
        places = call(_ATEN.arange.default, _BITS, dtype=torch.uint8, device=like.device)
        ones = call(_ATEN.ones_like.default, places)
        values = call(_ATEN.bitwise_left_shift.Tensor, ones, places)
        return call(_ATEN.view.default, values, [_BITS, 1] + [1] * later)

    if missing := -size % _BITS:
        mask = call(_ATEN.constant_pad_nd.default, mask, [0, 0] * later + [0, missing])
    eighths = call(_ATEN.unflatten.int, mask, dim, [_BITS, (size + missing) // _BITS])
    terms = call(_ATEN.mul.Tensor, eighths, bit_values())
    packed = call(_ATEN.sum.dim_IntList, terms, [dim], True, dtype=torch.uint8)
    _save(packed)
    bits = call(_ATEN.ne.Scalar, call(_ATEN.bitwise_and.Tensor, packed, bit_values()), 0)
    unpacked = call(_ATEN.flatten.using_ints, bits, dim, dim + 1)
    return call(_ATEN.slice.Tensor, unpacked, dim, 0, size) if missing else unpacked


def _dropout_scale(x: Tensor, p: float) -> float:
    """A GPU's kernel rounds the share that it keeps to float32 before it divides."""
    is_rounded = x.device.type != "cpu" and x.dtype is not torch.float64
    return 1 / (ctypes.c_float(1 - p).value if is_rounded else 1 - p)


def _save_dropout(node: Node) -> None:
    named = effects.named_arguments(node)
    x, p = node.all_input_nodes[0], named["p"]
    is_on = named.get("train") is not False and isinstance(p, float) and 0 < p < 1
    require(is_on and building.has_only_items(node), "it has no mask to save")
    with building.before(node) as builder:
        draw = builder.call(node.target, *node.args, **node.kwargs)
        mask = _through_bits(builder, builder.call(operator.getitem, draw, 1))
        scale = _dropout_scale(value_of(x), p)
        scaled = builder.call(_ATEN.native_dropout_backward.default, x, mask, scale)
        results = list(map(builder.laid_out_like, (scaled, mask), node.meta["val"]))
    _save(draw)
    building.replace(node, results)


def _save_flags(node: Node) -> None:
    """Of a node whose every element is 0 or 1."""
    like = node.meta["val"]
    with building.before(node) as builder:
        flags = builder.call(node.target, *node.args, **node.kwargs)
        mask = _through_bits(builder, builder.call(_ATEN.ne.Scalar, flags, 0))
        result = builder.call(_ATEN._to_copy.default, mask, dtype=like.dtype)
        result = builder.laid_out_like(result, like)
    _save(flags)
    building.replace(node, [result])


def _is_small(x: Any) -> bool:
    size = torch_internals.example_size(x.numel()) if isinstance(x, Tensor) else None
    return size is not None and size * x.element_size() <= _STATE_BYTES


def _path_to_comparison(node: Node) -> list[Node]:
    """From a draw to its only use, if that gives flags, as in `rand_like(x) > p`."""
    path = [node]
    while len(path[-1].users) == 1:
        path += path[-1].users
        if path[-1].target is not _ATEN.detach.default:
            break
    is_flags = getattr(path[-1].meta.get("val"), "dtype", None) is torch.bool
    return path if is_flags and path[-1].meta.get("recompute") in _AGAIN else []


def save_draws(joint: Graph) -> None:
    """Changes a joint graph, so that its backward pass repeats as few draws as it can."""
    for node in list(filter(_is_checkpointed_draw, joint.nodes)):
        with contextlib.suppress(Unsupported):
            if node.target is _ATEN.native_dropout.default:
                _save_dropout(node)
            elif node.target in _BERNOULLIS:
                _save_flags(node)
            elif path := _path_to_comparison(node):
                _save_flags(path.pop())
                _save(*path)
            elif _is_small(node.meta.get("val")):
                _save(node)
