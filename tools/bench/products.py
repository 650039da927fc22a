"""The product benchmark: one frozen layer at a time, against PyTorch, oneDNN and the CPU's peak.

Each family has shapes from real models, and then awkward ones that fit no tile.
"""

import copy
import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import fxmlir
from fxmlir.diagnosis import peak
from fxmlir.report import REPORT
from fxmlir.tools.bench import timing
from fxmlir.tools.bench.results import FROZEN, Product

_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 4e-3}


class _Attention(nn.Module):
    def __init__(self, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal

    def forward(self, *qkv: torch.Tensor) -> torch.Tensor:
        query, key, value = qkv
        attend = nn.functional.scaled_dot_product_attention
        return attend(query, key, value, is_causal=self.is_causal)


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[], nn.Module]
    shapes: tuple[tuple[int, ...], ...]  # of its inputs
    multiplies: int


def _linear(rows: int, depth: int, columns: int) -> Case:
    make = functools.partial(nn.Linear, depth, columns)
    return Case(f"{rows} x {depth} x {columns}", make, ((rows, depth),), rows * depth * columns)


def _conv(
    channels: int, filters: int, image: tuple[int, ...], size: int, stride: int = 1, groups: int = 1
) -> Case:
    """A negative stride stands for a transposed one."""
    kind = getattr(nn, f"Conv{'Transpose' if stride < 0 else ''}{len(image)}d")
    padding = (size - 1) // 2 if size > abs(stride) else 0
    make = functools.partial(kind, channels, filters, size, abs(stride), padding, groups=groups)
    steps = [n if stride < 0 else (n + 2 * padding - size) // stride + 1 for n in image]
    multiplies = math.prod(steps) * size ** len(image) * channels * filters // groups
    name = f"{channels} to {filters}, {' x '.join(map(str, image))}, window {size}"
    if stride != 1:
        name += f", {'transposed ' if stride < 0 else ''}stride {abs(stride)}"
    if groups != 1:
        name += f", {groups} groups"
    return Case(name, make, ((1, channels, *image),), multiplies)


def _attention(heads: int, queries: int, keys: int, width: int, is_causal: bool = False) -> Case:
    """A causal one counts only the scores that its mask keeps."""
    scores = queries * (queries + 1) // 2 if is_causal else queries * keys
    name = f"{heads} heads of {width}, {queries} x {keys}{', causal' if is_causal else ''}"
    shapes = tuple((1, heads, length, width) for length in (queries, keys, keys))
    return Case(name, functools.partial(_Attention, is_causal), shapes, 2 * heads * scores * width)


FAMILIES = {
    "linear": [
        _linear(16, 384, 1536),
        _linear(128, 576, 3072),
        _linear(257, 384, 1152),
        _linear(1024, 1536, 384),
        _linear(1024, 768, 3072),
        _linear(512, 4096, 4096),
        _linear(1, 2048, 1000),
        _linear(33, 1001, 777),
        _linear(5000, 24, 17),
        _linear(7, 10_000, 130),
        _linear(1023, 1025, 1027),
    ],
    "convolution": [
        _conv(3, 64, (224, 224), 7, 2),
        _conv(3, 384, (224, 224), 14, 14),
        _conv(64, 64, (56, 56), 3),
        _conv(64, 256, (56, 56), 1),
        _conv(256, 256, (28, 28), 3, 2),
        _conv(512, 512, (7, 7), 3),
        _conv(2048, 512, (7, 7), 1),
        _conv(16, 96, (112, 112), 1),
        _conv(384, 384, (3000,), 3, 2),
        _conv(256, 256, (28, 28), 3, groups=32),
        _conv(128, 64, (32, 32), 4, -2),
        _conv(128, 3, (64, 64), 3),
        _conv(37, 53, (31, 45), 5),
        _conv(32, 32, (8, 28, 28), 3),
    ],
    "depthwise": [
        _conv(32, 32, (112, 112), 3, groups=32),
        _conv(96, 96, (112, 112), 3, 2, groups=96),
        _conv(576, 576, (14, 14), 3, groups=576),
        _conv(240, 240, (28, 28), 5, groups=240),
        _conv(96, 96, (56, 56), 7, groups=96),
        _conv(75, 75, (19, 23), 3, groups=75),
    ],
    "attention": [
        _attention(96, 128, 128, 32),
        _attention(6, 257, 257, 64),
        _attention(6, 1500, 1500, 64),
        _attention(9, 1024, 1024, 64, is_causal=True),
        _attention(8, 1024, 77, 40),
        _attention(3, 333, 333, 72, is_causal=True),
    ],
}


def _onednn(layer: nn.Module, inputs: list[torch.Tensor]) -> timing.Call | None:
    """With its weight and its input converted beforehand, and its result left unconverted."""
    is_known = isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
    if not (is_known and torch.backends.mkldnn.is_available()):
        return None
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            from torch.utils import mkldnn

            converted = mkldnn.to_mkldnn(copy.deepcopy(layer), inputs[0].dtype)
        call = functools.partial(converted, inputs[0].to_mkldnn())
        call()
    except RuntimeError:  # it lacks this dtype on this CPU
        return None
    return call


def _with_channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@torch.no_grad()
def measure(family: str, case: Case, dtype: torch.dtype, rounds: int) -> Product:
    """Images have channels last, as they do inside a network."""
    torch.manual_seed(0)
    layer: Any = case.make().to(dtype).eval()
    inputs = [torch.randn(shape).to(dtype) for shape in case.shapes]
    onednn = _onednn(layer, inputs)
    if family in ("convolution", "depthwise"):
        inputs = list(map(_with_channels_last, inputs))
        layer.weight.data = _with_channels_last(layer.weight)
    frozen = fxmlir.compile(layer, tuple(inputs), strict=True, freeze=True)
    timing.require_agreement(case.name, frozen(*inputs), layer(*inputs), _LIMITS[dtype])
    calls: dict[str, timing.Call] = {
        FROZEN: functools.partial(frozen, *inputs),
        "eager": functools.partial(layer, *inputs),
    }
    if onednn is not None:
        calls["onednn"] = onednn
    return Product(
        name=case.name,
        group=f"{family}, {str(dtype).removeprefix('torch.')}",
        peak=peak.operations_a_second(),
        seconds=timing.race(calls, rounds, turn=0.02),
        operations=2 * case.multiplies,
        natives=len(frozen.meta[REPORT].native),
    )
