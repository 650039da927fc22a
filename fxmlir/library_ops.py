"""The ops of `torch.ops.fxmlir_library`, with which `freeze` packs weights and reads them again.

Each is defined by ATen ops, so it runs on any machine, and under any mode. `dialects/fx/products.py`
describes the layout.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxmlir.dialects.core.dtypes import I32
from fxmlir.dialects.fx.products import INT4_BLOCK, PANEL

_EACH_BYTE = 0x01010101


def _to_words(columns: Tensor) -> Tensor:
    words = columns.contiguous().view(torch.int32)
    if columns.is_floating_point():
        return words
    middle = (words ^ (words >> 8)) & 0xFF00  # what differs between the two bytes that trade places
    signs = I32.wrap(0x80 * _EACH_BYTE) if columns.dtype.is_signed else 0
    swapped: Tensor = words ^ (middle * 0x101) ^ signs
    return swapped


def pack_panels(weight: Tensor, order: Sequence[int], columns: int, per_word: int) -> Tensor:
    """As `[columns / 16, depth / per_word, 16]`.

    With its dimensions in `order`, the weight is `columns` rows of the depth. A `per_word` of 1
    keeps its elements as they are.
    """
    rows = weight.permute(*order).reshape(columns, -1)
    rows = _to_words(rows) if per_word > 1 else rows
    if missing := -columns % PANEL:
        rows = torch.cat([rows, rows[-1:].expand(missing, -1)])
    return rows.reshape(-1, PANEL, rows.shape[1]).mT.contiguous()


def halve_words(packed: Tensor, least: int) -> Tensor:
    """Panels of bytes, none of which exceeds `least` by more than 15, as panels of 4 bits."""
    excess = packed - I32.wrap(least * _EACH_BYTE)
    first, second = ((excess | (excess >> 4)) & 0x00FF00FF).unflatten(1, (-1, 2)).unbind(2)
    halved: Tensor = first | (second << 8)
    return halved.contiguous()


def unpack_panels(
    packed: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    order: Sequence[int],
    columns: int,
    per_word: int,
    least: int,
    dtype: torch.dtype,
) -> Tensor:
    """The weight that was packed, with its own strides. A field of 0 stands for `least`."""
    rows = packed.mT.flatten(0, 1)[:columns]
    if per_word > 1 and dtype.is_floating_point:
        rows = rows.contiguous().view(dtype)
    elif per_word > 1:
        bits = 32 // per_word
        shifts = (16 * (step % 2) + bits * (step // 2) for step in range(per_word))
        rows = torch.stack([(rows >> by) & ((1 << bits) - 1) for by in shifts], -1) + least
    weight = rows.new_empty_strided(size, stride, dtype=dtype)
    weight.permute(*order).copy_(rows.reshape([size[dim] for dim in order]))
    return weight


def pack_int4(codes: Tensor) -> Tensor:
    """Of each block of a row, a byte holds an element of the first half and one of the second."""
    low, high = codes.unflatten(1, (-1, 2, INT4_BLOCK // 2)).unbind(2)
    packed: Tensor = (low & 15) | (high << 4)
    return packed.flatten(1, 2).contiguous()


def unpack_int4(packed: Tensor) -> Tensor:
    """The inverse of `pack_int4`."""
    blocks = packed.unflatten(1, (-1, INT4_BLOCK // 2))
    return torch.cat([(blocks << 4) >> 4, blocks >> 4], 2).flatten(1, 2)


_LAYOUT = "int[] order, int columns, int per_word"
_ARGUMENTS = {
    pack_panels: f"Tensor weight, {_LAYOUT}",
    unpack_panels: f"Tensor packed, int[] size, int[] stride, {_LAYOUT}, int least, ScalarType dtype",
    unpack_int4: "Tensor packed",
}
_library = torch.library.Library("fxmlir_library", "DEF")
for _function, _arguments in _ARGUMENTS.items():
    _library.define(f"{_function.__name__}({_arguments}) -> Tensor")
    _library.impl(_function.__name__, _function, "CompositeImplicitAutograd")
