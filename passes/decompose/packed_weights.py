"""Rules for the ops of `fxmlir_library`, which undo the packing of a frozen weight.

They are views and shifts, so a kernel reads the packed weight where it lies.
"""

from collections.abc import Sequence

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.dtypes import I16, I32, U8
from fxmlir.dialects.fx import native, values
from fxmlir.dialects.fx.products import INT4_BLOCK, PANEL
from fxmlir.dialects.fx.values import Value, apply, iota, position
from fxmlir.passes.decompose.products import RULES
from fxmlir.passes.decompose.rules import Site


def unpack_int4(site: Site, packed: Value) -> Value:
    """In 32 bits throughout, since a CPU has no shifts of bytes."""
    blocks = expr.floordiv(site.shape[1], INT4_BLOCK)
    words = packed.reshape(packed.resized(1, blocks, INT4_BLOCK // 2)).widen()
    low = words & 15 if packed.dtype is U8 else apply("shr", apply("shl", words, 28), 28)
    return values.concat([low, apply("shr", words, 4)], 2).reshape(site.shape).to(packed.dtype)


def unpack_panels(
    site: Site,
    packed: Value,
    size: Sequence[int],
    stride: Sequence[int],
    order: Sequence[int],
    is_paired: bool,
) -> Value:
    columns = packed.permute((0, 2, 1))
    if is_paired:
        shape = (*columns.shape, 2)
        words = columns.reshape((*columns.shape, 1)).expand(shape)
        halves = apply("shr", words, iota(shape, 16 * position(3)).to(I32))
        columns = halves.to(I16).bitcast(site.dtype)
    arranged = [size[dim] for dim in order]
    columns = columns.reshape((PANEL * packed.shape[0], *arranged[1:])).slice(0, 0, arranged[0])
    return columns.permute([order.index(dim) for dim in range(len(order))])


RULES[native.torch_name(native.UNPACK_INT4)] = unpack_int4
RULES[native.torch_name(native.UNPACK_PANELS)] = unpack_panels
