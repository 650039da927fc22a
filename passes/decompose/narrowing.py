"""Conversions to narrow floats whose rounding differs among releases of torch.

A cast in the `fx` dialect has one meaning. So its operand is first changed to one for which that
gives what this release would.
"""

import functools
import math
import struct
from typing import TypeVar

import torch

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core.dtypes import E8M0, F32, F64, I32, DType
from fxmlir.dialects.fx.values import Number, Value, rounded, where

N = TypeVar("N", bound=Number)


@functools.cache
def _e8m0_rounds_subnormals_to_nearest() -> bool:
    """Some releases of torch round up all that is above the least value, 2^-127."""
    with torch_internals.without_dispatch_modes():
        probe = torch.tensor([0x500000], dtype=torch.int32, device="cpu").view(torch.float32)
        return not probe.to(torch.float8_e8m0fnu).view(torch.uint8).item()


@functools.cache
def _rounds_float64_once(dtype: DType) -> bool:
    """Some releases of torch reach a narrow float by way of float32, and so round twice."""
    if not dtype.is_narrow_float or dtype.held_as:
        return False
    narrow = torch_types.dtype_to_torch(dtype)
    above_a_tie = 1 + torch.finfo(narrow).eps / 2 + 2**-40
    with torch_internals.without_dispatch_modes():
        probe = torch.tensor([above_a_tie], dtype=torch.float64, device="cpu")
        return probe.to(narrow).item() > 1


def _rounded_to_odd(x: Value) -> Value:
    """A float64 as a float32 that a narrower type rounds as it would the float64."""
    nearest = x.to(F32)
    bits = nearest.bitcast(I32)
    towards_zero = where(abs(nearest.to(F64)) > abs(x), bits - 1, bits)
    return where(nearest.to(F64).eq(x), bits, towards_zero | 1).bitcast(F32)


def value_for(x: Value, dtype: DType) -> Value:
    """What to cast to this type in the place of `x`."""
    if x.dtype is F64 and _rounds_float64_once(dtype):
        return _rounded_to_odd(x)
    if dtype is not E8M0 or not x.dtype.is_float or not _e8m0_rounds_subnormals_to_nearest():
        return x
    x = x.to(F32)
    return where((x.bitcast(I32) & 2**31 - 1) < 0x600000, 0.0, x)


def number_for(x: N, dtype: DType) -> N | float:
    """Likewise for a Python number."""
    if not isinstance(x, float) or not _rounds_float64_once(dtype):
        return x
    nearest = rounded(x, F32)
    if nearest == x or not math.isfinite(nearest):
        return x
    (bits,) = struct.unpack("<I", struct.pack("<f", nearest))
    towards_zero = bits - 1 if abs(nearest) > abs(x) else bits
    return float(struct.unpack("<f", struct.pack("<I", towards_zero | 1))[0])
