"""The rule for `fxmlir_library.uniform`, with which a kernel draws its own random numbers."""

from collections.abc import Sequence

from fxmlir import torch_types
from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.dtypes import F64, I32, DType
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import native, values
from fxmlir.dialects.fx.values import Value, iota, position
from fxmlir.library_ops import digits_of
from fxmlir.passes.decompose.products import RULES
from fxmlir.passes.decompose.rules import Site


def uniform(site: Site, seed: Value, size: Sequence[Size], dtype: DType) -> Value:
    shape = site.shape
    key, start = (seed.slice(0, at, 1).reshape(()).expand(shape) for at in range(2))
    index = expr.dot(list(map(position, range(len(shape)))), types.contiguous_strides(shape))
    bits = values.emit("fx.philox", key.type, start + iota(shape, index), key)
    steps = 1 << digits_of(torch_types.dtype_to_torch(dtype))
    whole = (bits if dtype is F64 else bits.to(I32)) & steps - 1
    fraction: Value = whole.to(dtype.widened) * (1 / steps)
    return fraction.round_to(dtype)


RULES[native.torch_name(native.UNIFORM)] = uniform
