"""Keeps bilinear and bicubic upsampling whole while AOTAutograd traces a graph of Dynamo's.

Torch gives these ops a Python autograd kernel that dissolves them into gathers, whose backward is a
slow scatter. Here the graph's calls get an autograd function instead, so no other trace is touched.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.nn import functional

from fxmlir import torch_internals

_MODES = ("bilinear", "bicubic")


class _Upsample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, name: str, size: list[int], *rest: Any) -> Any:
        ctx.call = name, size, list(x.shape), rest
        with torch_internals.below_autograd():
            return getattr(torch.ops.aten, name).default(x, size, *rest)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        name, size, shape, rest = ctx.call
        result = getattr(torch.ops.aten, f"{name}_backward").default(grad, size, shape, *rest)
        return result, None, None, *[None] * len(rest)


def _pair(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value, value]


def _scaled(x: torch.Tensor, scales: Sequence[float]) -> list[Any]:
    return [torch.sym_int(n * scale) for n, scale in zip(x.shape[2:], scales, strict=True)]


def _for_op(name: str) -> Callable[..., Any]:
    def upsample(
        input: torch.Tensor,
        output_size: Any,
        align_corners: bool,
        scales_h: Any = None,
        scales_w: Any = None,
        scale_factors: Any = None,
    ) -> Any:
        """Takes the arguments of either overload."""
        if output_size is None:
            scales_h, scales_w = scale_factors or scales_h
            output_size = _scaled(input, (scales_h, scales_w))
        return _Upsample.apply(input, name, list(output_size), align_corners, scales_h, scales_w)

    return upsample


def _interpolate(*args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(functional.interpolate).bind(*args, **kwargs).arguments
    x, size, scale = call["input"], call.get("size"), call.get("scale_factor")
    # On a GPU, the decomposition is what makes it deterministic.
    special = call.get("antialias") or (x.is_cuda and torch.are_deterministic_algorithms_enabled())
    if call.get("mode") not in _MODES or special or torch_internals.is_transforming():
        return functional.interpolate(*args, **kwargs)
    if size is None and call.get("recompute_scale_factor"):
        size = _scaled(x, _pair(scale))
    sizes, scales = (None, _pair(scale)) if size is None else (_pair(size), None)
    return _for_op(f"upsample_{call['mode']}2d")(x, sizes, bool(call.get("align_corners")), scales)


@functools.cache
def _replacements() -> dict[Any, Callable[..., Any]]:
    found: dict[Any, Callable[..., Any]] = {functional.interpolate: _interpolate}
    for name in (f"upsample_{mode}2d" for mode in _MODES):
        packet = getattr(torch.ops.aten, name)
        forms = (packet, packet.default, packet.vec, torch_internals.nn_function(name))
        found |= dict.fromkeys(forms, _for_op(name))
    return found


def keep_native(root: GraphModule) -> None:
    for module in (module for module in root.modules() if isinstance(module, GraphModule)):
        calls = (node for node in module.graph.nodes if node.op == "call_function")
        if found := [node for node in calls if node.target in _replacements()]:
            for node in found:
                node.target = _replacements()[node.target]
            module.recompile()
