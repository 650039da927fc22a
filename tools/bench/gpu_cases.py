"""More cases for `fxmlir bench --count`: a GPU's products, and shapes that need their own schedule.

Each gives a function and its inputs. They are only compiled, so the tensors hold nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Case = tuple[Callable[..., Any], tuple[Tensor, ...]]

_HIDDEN = 4096
_GROUP = 128
_VOCABULARY = 50_257
_empty = functools.partial(torch.empty, dtype=torch.bfloat16)


def _in_groups(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes.view(*scales.shape, -1).to(scales.dtype) * scales[..., None]).flatten(1)


def _nibbles(words: Tensor) -> Tensor:
    return torch.stack([words & 15, words >> 4], -1).flatten(1)


def _linear(weight: str, rows: int) -> Case:
    """With a residual as its epilogue."""
    formats: dict[str, tuple[Callable[..., Tensor], torch.dtype, int]] = {
        "bfloat16": (lambda w, s, table: w, torch.bfloat16, 1),
        "int8": (lambda w, s, table: w.to(s.dtype) * s[:, :1], torch.int8, 1),
        "fp8": (lambda w, s, table: _in_groups(w, s), torch.float8_e4m3fn, 1),
        "int4": (lambda w, s, table: _in_groups(_nibbles(w).char() - 8, s), torch.uint8, 2),
        "table": (lambda w, s, table: _in_groups(table[_nibbles(w).int()], s), torch.uint8, 2),
    }
    unpack, dtype, per_byte = formats[weight]
    codes = _empty(_HIDDEN, _HIDDEN // per_byte, dtype=dtype)
    inputs = _empty(rows, _HIDDEN), codes, _empty(_HIDDEN, _HIDDEN // _GROUP), _empty(16)
    return lambda x, *held: x + F.linear(x, unpack(*held)), inputs


def _swiglu(rows: int) -> Case:
    inputs = _empty(rows, _HIDDEN), _empty(14_336, _HIDDEN), _empty(14_336, _HIDDEN)
    return lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up), inputs


CASES: dict[str, Callable[[], Case]] = {
    **{
        f"linear_{weight}_{rows}": functools.partial(_linear, weight, rows)
        for weight in ("bfloat16", "int8", "fp8", "int4", "table")
        for rows in (1, 2048)
    },
    **{f"swiglu_bfloat16_{rows}": functools.partial(_swiglu, rows) for rows in (1, 2048)},
    "odd_log_softmax": lambda: (lambda x: (x / 3).log_softmax(-1), (_empty(2048, _VOCABULARY),)),
    "odd_logsumexp": lambda: (lambda x: x.float().logsumexp(-1), (_empty(2048, _VOCABULARY),)),
    "softmax_transposed": lambda: (
        lambda x: x.softmax(-1).mT.contiguous(),
        (_empty(32, 1024, 1024),),
    ),
    "softmax_of_transposed": lambda: (lambda x: x.mT.softmax(-1), (_empty(32, 1024, 1024),)),
    "long_cumsum": lambda: (lambda x: x.exp().cumsum(-1), (torch.empty(4, 1 << 20),)),
}
