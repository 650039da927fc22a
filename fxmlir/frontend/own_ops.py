"""The ops of `torch.ops.fxmlir_library` in which `flex_attention` and random draws are written.

`decompose` has a rule for each. Here they are defined by ATen ops, which `verify` runs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxmlir import torch_internals
from fxmlir.dialects import fx

_WORD = 2**32 - 1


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
    flex_scores: "(Tensor q, Tensor k, float scale) -> Tensor",
    flex_mix: "(Tensor scores, Tensor v, Tensor? blocks, SymInt[] block_size, bool wants_sums) "
    "-> (Tensor, Tensor, Tensor)",
    uniform: "(Tensor seed, SymInt[] size, ScalarType dtype) -> Tensor",
}
_library = torch.library.Library("fxmlir_library", "FRAGMENT")
for _function, _signature in _SIGNATURES.items():
    _library.define(_function.__name__ + _signature)
    _library.impl(_function.__name__, _function, "CompositeImplicitAutograd")
