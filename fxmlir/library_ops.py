"""The ops of `torch.ops.fxmlir_library`, which `products="fused"` and `freeze` put in a graph.

Each is defined by ATen ops, so it runs on any machine, and under any mode. A plan calls the fastest
library that its machine has instead. `frozen` lets it keep a packed copy of the weight.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fxmlir.dialects.fx.products import INT4_BLOCK

# By their names in ATen, each with its name as a post-op of oneDNN's. Its ReLU turns NaN into 0.
ACTIVATIONS = {"relu": None, "silu": "swish", "hardswish": "hardswish", "sigmoid": "sigmoid"}

_library = torch.library.Library("fxmlir_library", "DEF")


def _define(schema: str) -> Callable[[Callable[..., Tensor]], None]:
    def register(function: Callable[..., Tensor]) -> None:
        _library.define(function.__name__ + schema + " -> Tensor")
        _library.impl(function.__name__, function, "CompositeImplicitAutograd")

    return register


@_define("(Tensor x, Tensor weight, Tensor? bias=None, *, bool frozen=False)")
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, frozen: bool = False
) -> Tensor:
    return functional.linear(x, weight, bias).contiguous()


@_define(
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, int[] stride, int[] padding, "
    "int[] dilation, int groups, str? activation, *, bool frozen=False)"
)
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str | None,
    *,
    frozen: bool = False,
) -> Tensor:
    """`activation(conv2d(x) + residual)`, with channels last."""
    y: Tensor = torch.ops.aten.conv2d(x, weight, bias, stride, padding, dilation, groups)
    y = y if residual is None else y + residual
    if activation is not None:
        if activation not in ACTIVATIONS:
            raise ValueError(f"the activation must be one of {', '.join(ACTIVATIONS)}")
        y = getattr(torch.ops.aten, activation)(y)
    return y.contiguous(memory_format=torch.channels_last)


@_define("(Tensor packed)")
def unpack_int4(packed: Tensor) -> Tensor:
    """The inverse of `pack_int4`."""
    blocks = packed.unflatten(1, (-1, INT4_BLOCK // 2))
    return torch.cat([(blocks << 4) >> 4, blocks >> 4], -1).flatten(1)


def pack_int4(codes: Tensor) -> Tensor:
    """Of each block of a row, a byte holds an element of the first half and one of the second."""
    low, high = codes.unflatten(1, (-1, 2, INT4_BLOCK // 2)).unbind(2)
    packed: Tensor = (low & 15) | (high << 4)
    return packed.flatten(1).contiguous()
