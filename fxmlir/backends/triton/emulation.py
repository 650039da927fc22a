"""The names of `device`, for Triton's interpreter, with the corrections to its arithmetic.

The interpreter has no libdevice, misrounds to narrow floats, does not fuse `fma`, and multiplies
matrices of bfloat16 as integers. Here those single operations are computed on the blocks that it
holds; the rest of a kernel is its own work.
"""

import builtins
import ctypes
import ctypes.util
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl

from fxmlir.backends.triton.internals import from_array, to_array

_NARROW = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp16": (torch.float16, torch.float16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.int8),
    "fp8e5": (torch.float8_e5m2, torch.int8),
}
_COMBINE = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


class FailedCheck(Exception):
    pass


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def range(*bounds: Any) -> builtins.range:
    return builtins.range(*(b if isinstance(b, int) else to_array(b).item() for b in bounds))


def tree(x: Any, kind: str, first: int, last: int, spread: int = 1, gathered: int = 1) -> Any:
    shape, combine = to_array(x).shape, _COMBINE[kind]
    block = to_array(x).reshape(math.prod(shape[:first]), -1, math.prod(shape[last + 1 :]))
    while block.shape[1] > spread:
        block = combine(*np.split(block, 2, axis=1))
    while block.shape[1] > 1:
        block = combine(block[:, ::2], block[:, 1::2])
    kept = [1 if first <= axis <= last else size for axis, size in enumerate(shape)]
    return from_array(block.reshape(kept), x.dtype)


def reduce(x: Any, kind: str, axis: int) -> Any:
    return tree(x, kind, axis, axis)


def scan(x: Any, kind: str, axis: int) -> Any:
    block, combine = to_array(x), _COMBINE.get(kind, np.logaddexp)
    return from_array(combine.accumulate(block, axis, dtype=block.dtype), x.dtype)


def logaddexp(a: Any, b: Any) -> Any:
    return from_array(np.logaddexp(to_array(a), to_array(b)), a.dtype)


def scalar(x: Any) -> Any:
    return from_array(to_array(x).reshape(1), x.dtype, scalar=True)


def squeeze(x: Any, axis: int) -> Any:
    block = to_array(x).squeeze(axis)
    return from_array(block, x.dtype) if block.ndim else scalar(x)


def dot(a: Any, b: Any, total: Any, precision: str) -> Any:
    """Term by term, since BLAS would sum a row in an order that depends on the number of rows."""
    left, right = (to_array(widen(x) if x.dtype.name in _NARROW else x) for x in (a, b))
    start = to_array(total)
    wide = np.float64 if total.dtype.is_floating() else np.int64
    sums = start.astype(wide)
    for column, row in zip(left.T.astype(wide), right.astype(wide), strict=True):
        sums += np.outer(column, row)
    return from_array(sums.astype(start.dtype), total.dtype)


def _like(result: Any, dtype: Any, *operands: Any) -> Any:
    return from_array(result, dtype, scalar=not any(x.type.is_block() for x in operands))


@functools.cache
def _fma64() -> Any:
    prototype = ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)
    return np.vectorize(prototype(("fma", ctypes.CDLL(ctypes.util.find_library("m")))), "d")


def fma(a: Any, b: Any, c: Any) -> Any:
    x, y, z = (to_array(v).astype(np.float64) for v in (a, b, c))
    if a.dtype == tl.float64:
        return _like(_fma64()(x, y, z), a.dtype, a, b, c)
    # The product is exact. Rounding the sum to odd makes the second rounding harmless.
    product = x * y
    total = product + z
    rest = total - product
    error = (product - (total - rest)) + (z - rest)
    nudge = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    total = np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)
    return _like(total.astype(np.float32), a.dtype, a, b, c)


def widen(x: Any, dtype: Any = None) -> Any:
    held = torch.from_numpy(to_array(x).copy()).view(_NARROW[(dtype or x.dtype).name][0])
    return _like(held.float().numpy(), tl.float32, x)


def narrow(x: Any, dtype: Any, *_: Any) -> Any:
    rounded, held = _NARROW[dtype.name]
    bits = torch.from_numpy(to_array(x).copy()).to(rounded).view(held).numpy()
    return _like(bits, tl.int8 if held is torch.int8 else dtype, x)


narrow_to_float8_by_bits = narrow
widen_by_bits = widen_float8_by_bits = widen


def check(ok: Any, error: str) -> None:
    if not to_array(ok).all():
        raise FailedCheck(error)


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(torch, {"nearbyint": "round"}.get(name, name))

        def call(*operands: Any) -> Any:
            # In float64, so that no result depends on where in a block its element lies.
            blocks = [to_array(x) for x in operands]
            wide = [torch.from_numpy(block.astype(np.float64)) for block in blocks]
            return _like(
                function(*wide).numpy().astype(blocks[0].dtype), operands[0].dtype, *operands
            )

        return call


libdevice = _Libdevice()
