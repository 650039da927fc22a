"""What generated kernels call on a GPU, where Triton's own operation is not eager's.

`emulation` has the same names, for the interpreter.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice as libdevice

jit = triton.jit


@jit
def _minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@jit
def _maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@jit
def reduce_sum(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.sum(x, axis, keep_dims=True)


@jit
def reduce_prod(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.reduce(x, axis, _multiply, keep_dims=True)


@jit
def reduce_min(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.reduce(x, axis, _minimum, keep_dims=True)


@jit
def reduce_max(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.reduce(x, axis, _maximum, keep_dims=True)


@jit
def scalar(x: tl.tensor) -> tl.tensor:
    """The one element of a block."""
    return tl.sum(x)


@jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.fma(a, b, c)


@jit
def widen(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


@jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype)


@jit
def narrow_to_float8(
    x: tl.tensor, dtype: tl.constexpr, limit: tl.constexpr, overflow: tl.constexpr
) -> tl.tensor:
    """The hardware saturates. Past `limit`, eager gives the code `overflow` instead."""
    code = x.to(dtype).to(tl.int8, bitcast=True)
    code = tl.where(tl.abs(x) > limit, (code & -128) | overflow, code)
    return code.to(tl.int8).to(dtype, bitcast=True)


@jit
def check(ok: tl.tensor, error: tl.constexpr) -> None:
    tl.device_assert(ok, error)


@jit
def follow_previous_kernel() -> None:
    """Lets launches overlap: this kernel waits here, and the next may start up and wait too."""
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
