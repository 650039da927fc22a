"""Loads a run of elements that starts at any address, 16 bytes to an instruction.

A row of 50,257 bfloat16 starts anywhere in an aligned vector, so Triton would load it an element at
a time. Here each thread loads the two aligned vectors that its 16 bytes lie in, and shifts them:

    memory      | a b c d e f g h | i j k l m n o p | q r ...      a row starts at d
    thread 0          d e f g h     i j k                          from vectors 0 and 1
    thread 1                              l m n o p   q r s        from vectors 1 and 2

The second load hits the cache. Each element ends in the lane that it has in an aligned row, so no
sum depends on where its row lies. No byte outside the tensor is read: a last vector that is not
whole is loaded by elements.
"""

import triton
import triton.language as tl


@triton.jit
def _last_vector(
    pointer: tl.tensor, whole: tl.tensor, span: tl.tensor, end: tl.tensor, vector: tl.constexpr
) -> tl.tensor:
    """The 4 words from `whole` on, if the run reaches them."""
    at = whole + tl.arange(0, 4)[None, :] * (vector // 4)
    limit = tl.minimum(span, end)
    if vector == 4:
        return tl.load(pointer + at, mask=at < limit).to(tl.uint32, bitcast=True)
    else:
        low = tl.load(pointer + at, mask=at < limit).to(tl.uint16, bitcast=True)
        high = tl.load(pointer + at + 1, mask=at + 1 < limit).to(tl.uint16, bitcast=True)
        return low.to(tl.uint32) | high.to(tl.uint32) << 16


@triton.jit
def _words(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    even, odd = x.reshape(x.shape[0], 2, 2).split()
    w0, w2 = even.split()
    w1, w3 = odd.split()
    return w0, w1, w2, w3


@triton.jit
def load(
    pointer: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    span: tl.tensor,
    block: tl.constexpr,
    ends_whole: tl.constexpr,
) -> tl.tensor:
    """A block whose first `count` elements are those from `start` on. They have 2 or 4 bytes.

    The tensor has `span` elements. `ends_whole` promises that those fill its last vector.
    """
    dtype: tl.constexpr = pointer.dtype.element_ty
    vector: tl.constexpr = 128 // dtype.primitive_bitwidth
    end = start + count
    whole = span & -vector
    first = (start // vector + tl.arange(0, block // vector))[:, None]
    words = pointer.to(tl.pointer_type(tl.uint32)) + 4 * first + tl.arange(0, 4)[None, :]
    at = vector * first
    low = tl.load(words, mask=at < tl.minimum(end, whole))
    high = tl.load(words + 4, mask=at + vector < tl.minimum(end, whole))
    if not ends_whole:
        last = _last_vector(pointer, whole, span, end, vector)
        low = tl.where(at == whole, last, low)
        high = tl.where(at + vector == whole, last, high)
    w0, w1, w2, w3 = _words(low)
    w4, w5, w6, w7 = _words(high)
    shift = (start % vector) * (16 // vector)  # in bytes
    if shift & 8:
        w0, w1, w2, w3, w4, w5 = w2, w3, w4, w5, w6, w7
    if shift & 4:
        w0, w1, w2, w3, w4 = w1, w2, w3, w4, w5
    if vector == 8:  # noqa: SIM102, since this test is made at compile time
        if shift & 2:
            w0 = w0 >> 16 | w1 << 16
            w1 = w1 >> 16 | w2 << 16
            w2 = w2 >> 16 | w3 << 16
            w3 = w3 >> 16 | w4 << 16
    found = tl.join(tl.join(w0, w2), tl.join(w1, w3))
    if vector == 8:
        found = tl.join(found.to(tl.uint16), (found >> 16).to(tl.uint16))
    return found.reshape(block).to(dtype, bitcast=True)
