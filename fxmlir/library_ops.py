"""`torch.ops.fxmlir_library.unpack_int4`, which `freeze` puts in a graph.

It is defined by ATen ops, so it runs on any machine, and under any mode.
"""

import torch
from torch import Tensor

from fxmlir.dialects.fx.products import INT4_BLOCK


def unpack_int4(packed: Tensor) -> Tensor:
    """The inverse of `pack_int4`."""
    blocks = packed.unflatten(1, (-1, INT4_BLOCK // 2))
    return torch.cat([(blocks << 4) >> 4, blocks >> 4], -1).flatten(1)


def pack_int4(codes: Tensor) -> Tensor:
    """Of each block of a row, a byte holds an element of the first half and one of the second."""
    low, high = codes.unflatten(1, (-1, 2, INT4_BLOCK // 2)).unbind(2)
    packed: Tensor = (low & 15) | (high << 4)
    return packed.flatten(1).contiguous()


_library = torch.library.Library("fxmlir_library", "DEF")
_library.define("unpack_int4(Tensor packed) -> Tensor")
_library.impl("unpack_int4", unpack_int4, "CompositeImplicitAutograd")
