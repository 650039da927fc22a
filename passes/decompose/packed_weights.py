"""Rules for the ops of `fxmlir_library`, which undo the packing of a frozen weight.

They are views and shifts, so a kernel reads the packed weight where it lies.
"""

from collections.abc import Sequence

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.dtypes import I16, I32, U8, DType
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
    columns: int,
    per_word: int,
    least: int,
    dtype: DType,
) -> Value:
    rows = packed.permute((0, 2, 1))
    if per_word > 1:
        bits = 32 // per_word
        shape = (*rows.shape, per_word // 2, 2)
        words = rows.reshape((*rows.shape, 1, 1)).expand(shape)
        fields = apply("shr", words, iota(shape, bits * position(3) + 16 * position(4)).to(I32))
        if dtype.is_float:
            rows = fields.to(I16).bitcast(dtype)
        else:
            rows = ((fields & (1 << bits) - 1) + least).to(dtype)
    rows = rows.reshape((PANEL * packed.shape[0], per_word * packed.shape[1])).slice(0, 0, columns)
    arranged = rows.reshape([size[dim] for dim in order])
    return arranged.permute([order.index(dim) for dim in range(len(order))])


RULES[native.torch_name(native.UNPACK_INT4)] = unpack_int4
RULES[native.torch_name(native.UNPACK_PANELS)] = unpack_panels
