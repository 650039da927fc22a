"""What generated kernels call on a GPU, where Triton's own operation is not eager's.

`emulation` has the same names, for the interpreter.
"""

import math
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice as libdevice

from fxmlir.backends.triton import division, unaligned

jit = triton.jit
load_unaligned = unaligned.load  # the interpreter has no vectors, and so no need of it
_DIVIDE, _DIVIDE_OPERANDS = tl.constexpr(division.ASSEMBLY), tl.constexpr(division.CONSTRAINTS)
_PACK, _FURTHEST_DIVISOR = tl.constexpr(division.PACK), tl.constexpr(division.FURTHEST_DIVISOR)


@jit
def _minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@jit
def _maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.constexpr_function
def _kept(shape: Any, first: int, last: int) -> list[int]:
    return [1 if first <= axis <= last else size for axis, size in enumerate(shape)]


@triton.constexpr_function
def _volume(shape: Any, start: int, stop: int) -> int:
    return int(math.prod(shape[start:stop]))


@triton.constexpr_function
def _long_axis(shape: Any, first: int, last: int, end: int) -> int:
    """The first (`end` 0) or the last (-1) of these axes that has more than one element."""
    return [axis for axis in range(first, last + 1) if shape[axis] > 1][end]


@triton.constexpr_function
def _halved(shape: Any, axis: int, two_at: int) -> list[int]:
    sizes = [size // 2 if at == axis else size for at, size in enumerate(shape)]
    return [*sizes[:two_at], 2, *sizes[two_at:]]


@triton.constexpr_function
def _levels(size: int) -> int:
    return size.bit_length() - 1


@jit
def reduce(x: tl.tensor, kind: tl.constexpr, axis: tl.constexpr) -> tl.tensor:
    """In an order that follows the layout, which Triton picks by alignment."""
    if kind == "sum":
        return tl.sum(x, axis, keep_dims=True)
    elif kind == "prod":
        return tl.reduce(x, axis, _multiply, keep_dims=True)
    elif kind == "min":
        return tl.reduce(x, axis, _minimum, keep_dims=True)
    else:
        return tl.reduce(x, axis, _maximum, keep_dims=True)


@jit
def logaddexp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    low, high = _minimum(a, b), _maximum(a, b)
    total = high + libdevice.log1p(libdevice.exp(low - high))
    return tl.where(tl.abs(high) == float("inf"), high, total)


@jit
def scan(x: tl.tensor, kind: tl.constexpr, axis: tl.constexpr) -> tl.tensor:
    if x.shape[axis] == 1:
        return x
    elif kind == "sum":
        return tl.cumsum(x, axis)
    elif kind == "prod":
        return tl.associative_scan(x, axis, _multiply)
    elif kind == "min":
        return tl.associative_scan(x, axis, _minimum)
    elif kind == "max":
        return tl.associative_scan(x, axis, _maximum)
    else:
        return tl.associative_scan(x, axis, logaddexp)


@jit
def _level(
    x: tl.tensor, kind: tl.constexpr, axis: tl.constexpr, of_neighbours: tl.constexpr
) -> tl.tensor:
    """Combines an axis's neighbours, or else its halves.

    No axes are merged. The warps of one axis could then lie on both sides of those of another, and
    for such a layout Triton 3.6 makes a reduction whose warps overwrite each other's results.
    """
    two_at: tl.constexpr = axis + 1 if of_neighbours else axis
    pairs = x.reshape(_halved(x.shape, axis, two_at))
    return tl.sum(pairs, two_at) if kind == "sum" else tl.reduce(pairs, two_at, _multiply)


@jit
def tree(
    x: tl.tensor,
    kind: tl.constexpr,
    first: tl.constexpr,
    last: tl.constexpr,
    spread: tl.constexpr,
    gathered: tl.constexpr,
) -> tl.tensor:
    """A sum or product over the axes `first` to `last`, in one order whatever the layout.

    It combines halves until `spread` elements are left, and then neighbours. `gathered` changes no
    bit: the last so many go through shared memory together, rather than once for each level.
    """
    kept: tl.constexpr = _kept(x.shape, first, last)
    outer: tl.constexpr = _volume(x.shape, 0, first)
    size: tl.constexpr = _volume(x.shape, first, last + 1)
    inner: tl.constexpr = x.numel // outer // size
    for level in tl.static_range(_levels(size)):
        if size >> level > spread:
            x = _level(x, kind, _long_axis(x.shape, first, last, 0), False)
        elif size >> level > gathered:
            x = _level(x, kind, _long_axis(x.shape, first, last, -1), True)
        else:
            a, b = x.reshape(outer, size >> level + 1, 2, inner).permute(0, 1, 3, 2).split()
            x = a + b if kind == "sum" else a * b
    return x.reshape(kept)


@jit
def scalar(x: tl.tensor) -> tl.tensor:
    """The one element of a block."""
    return tl.sum(x)


@jit
def squeeze(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Drops an axis of size 1. Unlike a reshape, this keeps the layout of the others."""
    return tl.sum(x, axis)


@jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, total, input_precision=precision, out_dtype=total.dtype)


@jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.fma(a, b, c)


@jit
def divide_by_shared(x: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Only for NVIDIA's GPUs, and so not emulated. `division` explains it."""
    r = tl.div_rn(1.0, d)
    r = tl.where(tl.maximum(tl.abs(d), tl.abs(r)) <= _FURTHEST_DIVISOR, r, float("nan"))
    return tl.inline_asm_elementwise(_DIVIDE, _DIVIDE_OPERANDS, [x, d, r], tl.float32, True, _PACK)


@jit
def widen(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


@jit
def widen_by_bits(x: tl.tensor) -> tl.tensor:
    """For bfloat16. LLVM takes one that it sees widened to fit in float16, whatever its range."""
    return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype)


@triton.constexpr_function
def _is_e5m2(dtype: Any) -> bool:
    return bool(dtype == tl.float8e5)


@jit
def widen_float8(code: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return code.to(dtype, bitcast=True).to(tl.float32)


@jit
def widen_float8_by_bits(code: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """An e5m2 is the high byte of a float16. There, the fields of e4m3 give 2^-8 of its value."""
    if _is_e5m2(dtype):
        return (code.to(tl.int16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        half = ((code.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True)
        return tl.where(code & 0x7F == 0x7F, float("nan"), half.to(tl.float32) * 256.0)


@jit
def narrow_to_float8(x: tl.tensor, dtype: tl.constexpr, overflow: tl.constexpr) -> tl.tensor:
    """The hardware saturates, where eager gives the code `overflow` to what is too large."""
    code = x.to(dtype).to(tl.int8, bitcast=True)
    if overflow != 0x7E:
        limit: tl.constexpr = 61439.99609375 if _is_e5m2(dtype) else 464.0
        code = tl.where(tl.abs(x) > limit, (code & -128) | overflow, code).to(tl.int8)
    return code


@jit
def narrow_to_float8_by_bits(
    x: tl.tensor, dtype: tl.constexpr, overflow: tl.constexpr
) -> tl.tensor:
    """Rounds to nearest, and ties to even. Before sm_90, Triton's own conversion does not."""
    dropped: tl.constexpr = 21 if _is_e5m2(dtype) else 20
    bias: tl.constexpr = 15 if _is_e5m2(dtype) else 7
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    rebiased = size - ((127 - bias) << 23)
    normal = (rebiased + ((1 << dropped - 1) - 1) + ((size >> dropped) & 1)) >> dropped
    # Beside this number, float32's own spacing is that of the subnormals.
    anchor: tl.constexpr = 2.0 ** (dropped + 1 - bias)
    subnormal = (size.to(tl.float32, bitcast=True) + anchor).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(rebiased < 1 << 23, subnormal, tl.minimum(normal, overflow))
    code = tl.where(size > 0x7F800000, 0x7F, code)
    return (code | ((bits >> 24) & 0x80)).to(tl.int8)


@jit
def check(ok: tl.tensor, error: tl.constexpr) -> None:
    tl.device_assert(ok, error)


@jit
def follow_previous_kernel() -> None:
    """Lets launches overlap: this kernel waits here, and the next may start up and wait too."""
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
