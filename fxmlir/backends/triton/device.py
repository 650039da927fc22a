"""What generated kernels call on a GPU, where Triton's own operation is not eager's.

`emulation` has the same names, for the interpreter.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice as libdevice

jit = triton.jit


@jit
def _minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@jit
def _maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@jit
def _multiply(a, b):
    return a * b


@jit
def reduce_sum(x, axis: tl.constexpr):
    return tl.sum(x, axis, keep_dims=True)


@jit
def reduce_prod(x, axis: tl.constexpr):
    return tl.reduce(x, axis, _multiply, keep_dims=True)


@jit
def reduce_min(x, axis: tl.constexpr):
    return tl.reduce(x, axis, _minimum, keep_dims=True)


@jit
def reduce_max(x, axis: tl.constexpr):
    return tl.reduce(x, axis, _maximum, keep_dims=True)


@jit
def fma(a, b, c):
    return tl.fma(a, b, c)


@jit
def widen(x):
    return x.to(tl.float32)


@jit
def narrow(x, dtype: tl.constexpr):
    return x.to(dtype)


@jit
def narrow_to_float8(x, dtype: tl.constexpr, limit: tl.constexpr, overflow: tl.constexpr):
    """The hardware saturates. Past `limit`, eager gives the code `overflow` instead."""
    code = x.to(dtype).to(tl.int8, bitcast=True)
    code = tl.where(tl.abs(x) > limit, (code & -128) | overflow, code)
    return code.to(tl.int8).to(dtype, bitcast=True)


@jit
def check(ok, error: tl.constexpr):
    tl.device_assert(ok, error)


@jit
def follow_previous_kernel():
    """Lets launches overlap: this kernel waits here, and the next may start up and wait too."""
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
