"""Keeps a norm's mean and deviation in float32 while AOTAutograd traces, where eager does.

On the CPU, a 16-bit input with float32 weights, as under autocast, gets float32 statistics. Fake
tensors give them the input's dtype, so the backward pass would get them rounded.
"""

import functools
from typing import Any

import torch

from fxmlir.torch_internals import OpOverload


def _in_float32(op: OpOverload, x: torch.Tensor, *rest: Any) -> Any:
    has_wide_weights = any(getattr(other, "dtype", None) is torch.float32 for other in rest)
    if not (x.is_cpu and x.dtype in (torch.float16, torch.bfloat16) and has_wide_weights):
        return NotImplemented
    result, *statistics = op(x.float(), *rest)
    return result.to(x.dtype), *statistics


def _without_saved_statistics(grad: torch.Tensor, x: torch.Tensor, *rest: Any) -> Any:
    """Outside training they are empty and unused, but eager still looks at their dtype."""
    weight, mean, variance, saved_mean, _, is_training, *options = rest
    if is_training or saved_mean is None or mean is None or saved_mean.dtype is mean.dtype:
        return NotImplemented
    return _BATCH_NORM_BACKWARD(grad, x, weight, mean, variance, None, None, False, *options)


_BATCH_NORM_BACKWARD = torch.ops.aten.native_batch_norm_backward.default
_NORMS = (
    ("native_layer_norm", "default"),
    ("native_group_norm", "default"),
    ("_native_batch_norm_legit_functional", "default"),
    ("_native_batch_norm_legit", "no_stats"),
)
_OPS = [getattr(getattr(torch.ops.aten, packet), overload) for packet, overload in _NORMS]
DECOMPOSITIONS: dict[OpOverload, Any] = {op: functools.partial(_in_float32, op) for op in _OPS}
DECOMPOSITIONS[_BATCH_NORM_BACKWARD] = _without_saved_statistics
