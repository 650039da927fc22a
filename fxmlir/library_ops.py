"""The ops of `torch.ops.fxmlir_library`.

With some, `freeze` packs weights and reads them again. Two are the halves of `flex_attention`.
Each is defined by ATen ops, so it runs on any machine, and under any mode.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxmlir import torch_internals
from fxmlir.dialects.fx.products import INT4_BLOCK, PANEL


def pack_panels(weight: Tensor, order: Sequence[int], is_paired: bool) -> Tensor:
    """As `[columns / 16, depth, 16]`, where `order` lists the columns' dimension and then the rest.

    With `is_paired`, each element is a 32-bit word that holds two steps of the depth in bfloat16.
    """
    columns = weight.permute(*order).flatten(1)
    columns = columns.contiguous().view(torch.int32) if is_paired else columns
    if missing := -len(columns) % PANEL:
        columns = torch.cat([columns, columns.new_zeros(missing, columns.shape[1])])
    return columns.reshape(-1, PANEL, columns.shape[1]).mT.contiguous()


def unpack_panels(
    packed: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    order: Sequence[int],
    is_paired: bool,
) -> Tensor:
    """The weight that `pack_panels` was given, with its own strides."""
    columns = packed.mT.flatten(0, 1)[: size[order[0]]]
    columns = columns.contiguous().view(torch.bfloat16) if is_paired else columns
    weight = columns.new_empty_strided(size, stride)
    weight.permute(*order).copy_(columns.reshape([size[dim] for dim in order]))
    return weight


def pack_int4(codes: Tensor) -> Tensor:
    """A byte holds an element of each half of a block, along dimension 1."""
    low, high = codes.unflatten(1, (-1, 2, INT4_BLOCK // 2)).unbind(2)
    packed: Tensor = (low & 15) | (high << 4)
    return packed.flatten(1, 2).contiguous()


def unpack_int4(packed: Tensor) -> Tensor:
    """The inverse of `pack_int4`."""
    blocks = packed.unflatten(1, (-1, INT4_BLOCK // 2))
    return torch.cat([(blocks << 4) >> 4, blocks >> 4], 2).flatten(1, 2)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x.repeat_interleave(heads // x.shape[1], 1)


def flex_scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """As `[batch, heads, queries, keys]`, in float32 or float64."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    with torch_internals.without_autocast():
        return q.to(dtype) @ _for_each_head(k, q.shape[1]).to(dtype).mT * scale


def flex_mix(
    scores: Tensor, v: Tensor, blocks: Tensor | None, block_size: Sequence[int], wants_sums: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """`softmax(scores) @ v`, and each row's log-sum-exp and maximum. An empty row mixes to zeros.

    A score counts as -inf where its element of `blocks` is 0. `wants_sums` says that the
    log-sum-exp is used, and changes no result.
    """
    if blocks is not None:
        for dim, size in zip((2, 3), block_size, strict=True):
            numbers = torch.arange(scores.shape[dim], device=scores.device) // size
            blocks = blocks.index_select(dim, numbers)
        scores = torch.where(blocks != 0, scores, -math.inf)
    top = scores.amax(-1, keepdim=True)
    shares = torch.where(top == -math.inf, 0, scores.softmax(-1))
    with torch_internals.without_autocast():
        mixed = shares.to(v.dtype) @ _for_each_head(v, scores.shape[1])
    return mixed, scores.logsumexp(-1), top.squeeze(-1)


_SIGNATURES: dict[Callable[..., Any], str] = {
    pack_panels: "(Tensor weight, int[] order, bool is_paired) -> Tensor",
    unpack_panels: "(Tensor packed, int[] size, int[] stride, int[] order, bool is_paired) "
    "-> Tensor",
    unpack_int4: "(Tensor packed) -> Tensor",
    flex_scores: "(Tensor q, Tensor k, float scale) -> Tensor",
    flex_mix: "(Tensor scores, Tensor v, Tensor? blocks, SymInt[] block_size, bool wants_sums) "
    "-> (Tensor, Tensor, Tensor)",
}
_library = torch.library.Library("fxmlir_library", "DEF")
for _function, _signature in _SIGNATURES.items():
    _library.define(_function.__name__ + _signature)
    _library.impl(_function.__name__, _function, "CompositeImplicitAutograd")
