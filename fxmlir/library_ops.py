"""The ops of `torch.ops.fxmlir_library`.

With some, `freeze` packs weights as `dialects/fx/products.py` describes, and reads them again. Two
are the halves of `flex_attention`, and one stands for a random draw. Each is defined by ATen ops,
so it runs on any machine, and under any mode.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxmlir import torch_internals
from fxmlir.dialects import fx
from fxmlir.dialects.core.dtypes import I32
from fxmlir.dialects.fx.products import INT4_BLOCK, PANEL

_EACH_BYTE = 0x01010101
_WORD = 2**32 - 1


def _to_words(columns: Tensor) -> Tensor:
    words = columns.contiguous().view(torch.int32)
    if columns.is_floating_point():
        return words
    middle = (words ^ (words >> 8)) & 0xFF00  # what differs between the two bytes that trade places
    signs = I32.wrap(0x80 * _EACH_BYTE) if columns.dtype.is_signed else 0
    swapped: Tensor = words ^ (middle * 0x101) ^ signs
    return swapped


def pack_panels(weight: Tensor, order: Sequence[int], columns: int, per_word: int) -> Tensor:
    """As `[columns / 16, depth / per_word, 16]`.

    With its dimensions in `order`, the weight is `columns` rows of the depth. A `per_word` of 1
    keeps its elements as they are.
    """
    rows = weight.permute(*order).reshape(columns, -1)
    rows = _to_words(rows) if per_word > 1 else rows
    if missing := -columns % PANEL:
        rows = torch.cat([rows, rows[-1:].expand(missing, -1)])
    return rows.reshape(-1, PANEL, rows.shape[1]).mT.contiguous()


def halve_words(packed: Tensor, least: int) -> Tensor:
    """Panels of bytes, none of which exceeds `least` by more than 15, as panels of 4 bits."""
    excess = packed - I32.wrap(least * _EACH_BYTE)
    first, second = ((excess | (excess >> 4)) & 0x00FF00FF).unflatten(1, (-1, 2)).unbind(2)
    halved: Tensor = first | (second << 8)
    return halved.contiguous()


def unpack_panels(
    packed: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    order: Sequence[int],
    columns: int,
    per_word: int,
    least: int,
    dtype: torch.dtype,
) -> Tensor:
    """The weight that was packed, with its own strides. A field of 0 stands for `least`."""
    rows = packed.mT.flatten(0, 1)[:columns]
    if per_word > 1 and dtype.is_floating_point:
        rows = rows.contiguous().view(dtype)
    elif per_word > 1:
        bits = 32 // per_word
        shifts = (16 * (step % 2) + bits * (step // 2) for step in range(per_word))
        rows = torch.stack([(rows >> by) & ((1 << bits) - 1) for by in shifts], -1) + least
    weight = rows.new_empty_strided(size, stride, dtype=dtype)
    weight.permute(*order).copy_(rows.reshape([size[dim] for dim in order]))
    return weight


def pack_int4(codes: Tensor) -> Tensor:
    """Of each block of a row, a byte holds an element of the first half and one of the second."""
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


def digits_of(dtype: torch.dtype) -> int:
    """The bits of a float's significand."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def uniform(seed: Tensor, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Random numbers in [0, 1), from the low bits of `fx.philox(seed[1] + index, seed[0])`."""
    counter = seed[1] + torch.arange(math.prod(size), device=seed.device).view(size)
    first = counter & _WORD
    second = counter >> 32
    for number in range(fx.PHILOX_ROUNDS):
        product = first * fx.PHILOX_MULTIPLIER
        first = ((product >> 32) ^ second ^ (seed[0] + number * fx.PHILOX_KEY_STEP)) & _WORD
        second = product
    steps = 1 << digits_of(dtype)
    whole: Tensor = (first | (second << 32)) & (steps - 1)
    return whole.to(dtype) / steps


_SIGNATURES: dict[Callable[..., Any], str] = {
    pack_panels: "(Tensor weight, int[] order, int columns, int per_word) -> Tensor",
    unpack_panels: "(Tensor packed, int[] size, int[] stride, int[] order, int columns, "
    "int per_word, int least, ScalarType dtype) -> Tensor",
    unpack_int4: "(Tensor packed) -> Tensor",
    flex_scores: "(Tensor q, Tensor k, float scale) -> Tensor",
    flex_mix: "(Tensor scores, Tensor v, Tensor? blocks, SymInt[] block_size, bool wants_sums) "
    "-> (Tensor, Tensor, Tensor)",
    uniform: "(Tensor seed, SymInt[] size, ScalarType dtype) -> Tensor",
}
_library = torch.library.Library("fxmlir_library", "DEF")
for _function, _signature in _SIGNATURES.items():
    _library.define(_function.__name__ + _signature)
    _library.impl(_function.__name__, _function, "CompositeImplicitAutograd")
