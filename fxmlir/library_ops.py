"""The ops of `torch.ops.fxmlir_library`, with which `freeze` packs weights and reads them again.

Each is defined by ATen ops, so it runs on any machine, and under any mode.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxmlir.dialects.fx.products import INT4_BLOCK, PANEL


def pack_panels(weight: Tensor, order: Sequence[int], is_paired: bool) -> Tensor:
    """As `[columns / 16, depth, 16]`, where `order` lists the columns' dimension and then the rest.

    With `is_paired`, each element is a 32-bit word that holds two steps of the depth in bfloat16.
    """
    columns = weight.permute(*order).flatten(1)
    columns = columns.contiguous().view(torch.int32) if is_paired else columns
    if missing := -len(columns) % PANEL:
        columns = torch.cat([columns, columns.new_zeros(missing, columns.shape[1])])
    return columns.reshape(-1, PANEL, columns.shape[1]).mT.contiguous()


def unpack_panels(
    packed: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    order: Sequence[int],
    is_paired: bool,
) -> Tensor:
    """The weight that `pack_panels` was given, with its own strides."""
    columns = packed.mT.flatten(0, 1)[: size[order[0]]]
    columns = columns.contiguous().view(torch.bfloat16) if is_paired else columns
    weight = columns.new_empty_strided(size, stride)
    weight.permute(*order).copy_(columns.reshape([size[dim] for dim in order]))
    return weight


def pack_int4(codes: Tensor) -> Tensor:
    """A byte holds an element of each half of a block, along dimension 1."""
    low, high = codes.unflatten(1, (-1, 2, INT4_BLOCK // 2)).unbind(2)
    packed: Tensor = (low & 15) | (high << 4)
    return packed.flatten(1, 2).contiguous()


def unpack_int4(packed: Tensor) -> Tensor:
    """The inverse of `pack_int4`."""
    blocks = packed.unflatten(1, (-1, INT4_BLOCK // 2))
    return torch.cat([(blocks << 4) >> 4, blocks >> 4], 2).flatten(1, 2)


_ARGUMENTS = {
    pack_panels: "Tensor weight, int[] order, bool is_paired",
    unpack_panels: "Tensor packed, int[] size, int[] stride, int[] order, bool is_paired",
    unpack_int4: "Tensor packed",
}
_library = torch.library.Library("fxmlir_library", "DEF")
for _function, _arguments in _ARGUMENTS.items():
    _library.define(f"{_function.__name__}({_arguments}) -> Tensor")
    _library.impl(_function.__name__, _function, "CompositeImplicitAutograd")
