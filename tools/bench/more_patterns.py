"""Patterns with scatters, scans, windows, top-k, complex numbers, block formats and lists.

They are built as those of `patterns` are, but some write their inputs. Each should take at most its
`LAUNCHES`, with no ATen op beside them.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmlir.tools.bench.patterns import Builder, Case, randn

PATTERNS: dict[str, Builder] = {}
LAUNCHES: dict[str, int] = {}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_ATEN = torch.ops.aten
_PARAMETERS = 60


def pattern(launches: int) -> Callable[[Builder], Builder]:
    def register(build: Builder) -> Builder:
        PATTERNS[build.__name__], LAUNCHES[build.__name__] = build, launches
        return build

    return register


@pattern(1)
def rope_cache_write(rows: int, dtype: torch.dtype) -> Case:
    def f(qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, keys: Tensor, vals: Tensor) -> Any:
        q, k, v = qkv.view(rows, 48, 128).split((32, 8, 8), 1)
        q, k = (t * cos + torch.cat((-t[..., 64:], t[..., :64]), -1) * sin for t in (q, k))
        keys.index_copy_(0, slots, k)
        vals[slots] = v
        return q

    given = randn(dtype, (rows, 6144), (rows, 1, 128), (rows, 1, 128))
    caches = (torch.zeros(2 * rows, 8, 128, dtype=dtype) for _ in range(2))
    return f, (*given, torch.randperm(2 * rows)[:rows], *caches)


@pattern(1)
def moe_route(rows: int, dtype: torch.dtype) -> Case:
    def f(logits: Tensor) -> Any:
        weights, experts = logits.float().softmax(-1).topk(8, -1)
        return (weights / weights.sum(-1, keepdim=True)).to(dtype), experts

    without_ties = torch.rand(rows, 128).argsort(-1) / 32 - 2
    return f, (without_ties.to(dtype),)


@pattern(2)
def moe_combine(rows: int, dtype: torch.dtype) -> Case:
    def f(outputs: Tensor, weights: Tensor, token: Tensor, residual: Tensor) -> Any:
        weighted = outputs * weights[:, None]
        return residual + torch.zeros_like(residual).index_add_(0, token, weighted)

    outputs, weights, residual = randn(dtype, (2 * rows, 2048), (2 * rows,), (rows, 2048))
    return f, (outputs, weights, torch.randperm(2 * rows) // 2, residual)


@pattern(1)
def state_space_decay(rows: int, dtype: torch.dtype) -> Case:
    def f(step: Tensor, bias: Tensor, rate: Tensor) -> Any:
        total = (F.softplus(step.float() + bias) * -rate.exp()).cumsum(-1)
        return (total[..., -1:] - total).exp().to(dtype)

    return f, (*randn(dtype, (rows, 16, 256)), torch.randn(16, 1) - 4, torch.randn(16, 1))


@pattern(1)
def complex_rope(rows: int, dtype: torch.dtype) -> Case:
    def f(x: Tensor, turns: Tensor) -> Any:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns[:, None]).flatten(-2).to(dtype)

    turns = torch.polar(torch.ones(rows, 64), torch.randn(rows, 64))
    return f, (*randn(dtype, (rows, 32, 128)), turns)


@pattern(1)
def norm_relu_max_pool(rows: int, dtype: torch.dtype) -> Case:
    def f(x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return F.max_pool2d(F.batch_norm(x, mean, variance, weight, bias).relu(), 3, 2, 1)

    x, mean, weight, bias = randn(dtype, (1, 64, 2 * max(1, rows // 2), 64), *[(64,)] * 3)
    variance = (torch.rand(64) + 0.5).to(dtype)
    return f, (x.contiguous(memory_format=torch.channels_last), mean, variance, weight, bias)


@pattern(2)
def upsample_cat_group_norm(rows: int, dtype: torch.dtype) -> Case:
    def f(low: Tensor, skip: Tensor, weight: Tensor, bias: Tensor) -> Any:
        joined = torch.cat((F.interpolate(low, scale_factor=2.0), skip), 1)
        return F.silu(F.group_norm(joined, 32, weight, bias))

    height = max(1, rows // 4)
    return f, randn(dtype, (1, 64, height, 32), (1, 64, 2 * height, 64), (128,), (128,))


@pattern(2)
def batch_norm_training(rows: int, dtype: torch.dtype) -> Case:
    def f(x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return F.batch_norm(x, mean, variance, weight, bias, training=True).relu()

    x, weight, bias = randn(dtype, (rows, 64, 8, 8), (64,), (64,))
    return f, (x, torch.zeros(64, dtype=dtype), torch.ones(64, dtype=dtype), weight, bias)


@pattern(1)
def mxfp4_quantise(rows: int, dtype: torch.dtype) -> Case:
    def f(x: Tensor) -> Any:
        blocks = x.float().unflatten(-1, (-1, 32))
        largest = blocks.abs().amax(-1, keepdim=True)
        exponent = ((largest.view(torch.int32) >> 23) - 2).clamp(1, 254)
        scaled = blocks / (exponent << 23).view(torch.float32)
        above = ((scaled.abs() > (a + b) / 2).to(torch.uint8) for a, b in itertools.pairwise(_E2M1))
        code = (sum(above) | (scaled < 0).to(torch.uint8) << 3).flatten(-2)
        packed = (code[..., ::2] | code[..., 1::2] << 4).view(torch.float4_e2m1fn_x2)
        return packed, exponent.to(torch.uint8).view(torch.float8_e8m0fnu)

    return f, randn(dtype, (rows, 4096))


@pattern(1)
def mxfp4_dequantise(rows: int, dtype: torch.dtype) -> Case:
    def f(packed: Tensor, scales: Tensor, table: Tensor) -> Any:
        values = table[torch.stack((packed & 15, packed >> 4), -1).long()].view(rows, -1, 32)
        return (values * scales.to(torch.float32)).flatten(1).to(dtype)

    scales = torch.randint(120, 130, (rows, 128, 1), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    table = torch.tensor(_E2M1 + tuple(-value for value in _E2M1))
    return f, (torch.randint(256, (rows, 2048), dtype=torch.uint8), scales, table)


@pattern(3)
def clipped_adam_step(rows: int, dtype: torch.dtype) -> Case:
    """Parameters of many sizes, through the list ops that torch.optim uses."""

    def f(*tensors: Tensor) -> Any:
        weights, grads, means, squares = (list(tensors[i::4]) for i in range(4))
        norm = torch.linalg.vector_norm(torch.stack(_ATEN._foreach_norm(grads)))
        grads = _ATEN._foreach_mul(grads, (1 / (norm + 1e-6)).clamp(max=1))
        _ATEN._foreach_lerp_(means, grads, 0.1)
        _ATEN._foreach_mul_(squares, 0.999)
        _ATEN._foreach_addcmul_(squares, grads, grads, 0.001)
        roots = _ATEN._foreach_add(_ATEN._foreach_sqrt(squares), 1e-8)
        _ATEN._foreach_addcdiv_(weights, means, roots, -1e-3)
        return norm

    shapes = ((rows, 8 + 3 * i) if i % 2 else (5 + i,) for i in range(_PARAMETERS))
    fours = (randn(dtype, *[shape] * 4) for shape in shapes)
    return f, tuple(x for *others, root in fours for x in (*others, root.square() + 0.1))
