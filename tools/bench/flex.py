"""The benchmark of `flex_attention`: its time beside Inductor's, and its memory at two lengths."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxmlir
from fxmlir.tools.bench import serving, timing
from fxmlir.tools.bench.results import Comparison, Result

TOKENS = 4096
LENGTHS = (TOKENS, 2 * TOKENS)
_HEADS = 8
_KV_HEADS = 2
_DEPTH = 64
_WINDOW = 256
_DOCUMENT = 700


def _causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return i >= j


def _window(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (i >= j) & (i - j < _WINDOW)


def _soft_cap(score: Tensor, *_: Tensor) -> Tensor:
    return 30 * torch.tanh(score / 30)


def _mods(name: str, tokens: int, device: str) -> tuple[Any, Any]:
    slopes = 0.5 ** torch.arange(1, _HEADS + 1, device=device)
    documents = torch.arange(tokens, device=device) // _DOCUMENT
    return {
        "dense": (None, None),
        "causal": (None, _causal),
        "window": (None, _window),
        "alibi": (lambda score, b, h, i, j: score + slopes[h] * (j - i), _causal),
        "soft_cap": (_soft_cap, _causal),
        "documents": (None, lambda b, h, i, j: (documents[i] == documents[j]) & (i >= j)),
    }[name]


CASES = ("dense", "causal", "window", "alibi", "soft_cap", "documents")


def _racers(name: str, tokens: int, device: str, dtype: str) -> dict[str, timing.Call]:
    score_mod, mask_mod = _mods(name, tokens, device)
    mask = mask_mod and create_block_mask(mask_mod, None, None, tokens, tokens, device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return flex_attention(q, k, v, score_mod, mask, enable_gqa=True)

    torch.manual_seed(0)
    torch.compiler.reset()
    inputs = tuple(
        torch.randn(1, heads, tokens, _DEPTH, device=device).to(getattr(torch, dtype))
        for heads in (_HEADS, _KV_HEADS, _KV_HEADS)
    )
    compiled: dict[str, Callable[..., Any]] = {
        "fxmlir": fxmlir.compile(attend, inputs, strict=True, products="fused"),
        "inductor": torch.compile(attend, dynamic=False),
    }
    ours, theirs = (function(*inputs) for function in compiled.values())
    timing.require_agreement(name, ours, theirs, 1e-4 if dtype == "float32" else 2e-2)
    return {label: functools.partial(function, *inputs) for label, function in compiled.items()}


@torch.no_grad()
def call_time(name: str, device: str, dtype: str, rounds: int) -> Result:
    racers = _racers(name, TOKENS, device, dtype)
    if device == "cpu":
        seconds = timing.race(racers, rounds)
    else:
        seconds = timing.race_graphs({label: [call] for label, call in racers.items()}, rounds)
    return Result(name, "flex_attention", dtype, seconds)


@torch.no_grad()
def call_memory(name: str, tokens: int) -> Comparison:
    """From here on, this process gives freed blocks back at once, which makes it slower."""
    ctypes.CDLL(None).mallopt(serving.M_MMAP_THRESHOLD, 1 << 14)
    racers = _racers(name, tokens, "cpu", "float32")
    peaks = {label: serving.peak_megabytes(call) for label, call in racers.items()}
    return Comparison(f"{name}: peak MiB at {tokens} tokens", peaks)
