"""Decompositions written in plain PyTorch: users' own, and ours for TensorRT-LLM's norms.

They are kept by name, so one is active from whenever its op is defined.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxmlir import torch_internals
from fxmlir.torch_internals import OpOverload

F = TypeVar("F", bound=Callable[..., Any])
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def register_decomposition(op: Any) -> Callable[[F], F]:
    """Lets an op fuse with its neighbours, by saying in plain PyTorch what it computes.

    The function takes the op's arguments. It is traced on fake tensors, never run on data.
    """
    overload = torch_internals.default_overload(op)
    if not isinstance(overload, OpOverload):
        raise TypeError(f"{op!r} is not an op; write torch.ops.mylib.my_op.default")
    schema = torch_internals.schema(overload)
    if any(argument.alias_info for argument in (*schema.arguments, *schema.returns)):
        raise ValueError(f"{overload} writes to or aliases an argument, so it cannot be decomposed")
    return _decomposes(str(overload))


def _decomposes(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _normalize(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


@_decomposes("auto_deploy.torch_rmsnorm.default")
def rms_norm_rounded_before_weight(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * _normalize(x.float(), eps).to(x.dtype)


@_decomposes("auto_deploy.triton_rms_norm.default", "auto_deploy.flashinfer_rms_norm.default")
def rms_norm_rounded_once(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalize(x.float(), eps) * weight.float()


@_decomposes("auto_deploy.torch_rmsnorm_gated.default", "auto_deploy.triton_rmsnorm_gated.default")
def gated_rms_norm(
    x: Tensor,
    weight: Tensor,
    gate: Tensor | None,
    eps: float,
    group_size: int,
    norm_before_gate: bool = False,
    *sharding_hints: str,
) -> Tensor:
    factor = 1.0 if gate is None else torch.nn.functional.silu(gate.float())
    x = x.float() if norm_before_gate else x.float() * factor
    groups = x.view(*x.shape[:-1], x.shape[-1] // group_size, group_size)
    scaled = _normalize(groups, eps).view(x.shape) * weight.float()
    return scaled * factor if norm_before_gate else scaled
