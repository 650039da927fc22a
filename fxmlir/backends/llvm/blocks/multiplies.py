"""The code of each multiply instruction in `dialects/core/multiplies.py`.

One that takes several narrow operands in each lane is given them as a 32-bit word, with the first
in the low bits.
"""

from collections.abc import Callable

from fxmlir.backends.llvm import control
from fxmlir.backends.llvm.control import opaque
from fxmlir.backends.llvm.lanes import Lanes, fma, make, shuffle
from fxmlir.dialects.core.dtypes import BF16, I8, I16, I32


def _fma(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return fma(a, b, total)


def _fma_pairs(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    """Each half of a word becomes a float32 in one instruction."""
    total = fma((a << 16).as_float(), (b << 16).as_float(), total)
    return fma((a & 0xFFFF0000).as_float(), (b & 0xFFFF0000).as_float(), total)


def _multiply_add(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return a * b + total


def _dot_int16(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    """LLVM makes `pmaddwd` of this, or `vpdpwssd` where the processor has VNNI.

    The result is hidden from it, or it would regroup the sums of a tile, and run out of registers.
    """
    a, b = (make("vector.bitcast", I16, 2 * x.width, x.ir).convert("extsi", I32) for x in (a, b))
    terms = a * b
    even, odd = (shuffle(terms, terms, range(start, terms.width, 2)) for start in (0, 1))
    return opaque((total + (even + odd)).as_float()).bits()


def _dot_int8(total: Lanes, signed: Lanes, unsigned: Lanes) -> Lanes:
    quads = (make("vector.bitcast", I8, 4 * x.width, x.ir).ir for x in (unsigned, signed))
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.width}"
    result = control.intrinsic(name, total.ir.type, total.ir, *quads)
    return Lanes(result, total.dtype, total.width)


def _dot_bfloat16(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    """It treats subnormal operands as zeros."""
    pairs = (make("vector.bitcast", BF16, 2 * x.width, x.ir).ir for x in (a, b))
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.width}"
    result = control.intrinsic(name, total.ir.type, total.ir, *pairs)
    return Lanes(result, total.dtype, total.width)


BY_NAME: dict[str, Callable[[Lanes, Lanes, Lanes], Lanes]] = {
    "dot-bf16": _dot_bfloat16,
    "dot-i8": _dot_int8,
    "dot-i16": _dot_int16,
    "fma-bf16-pairs": _fma_pairs,
    "fma-f32": _fma,
    "fma-f64": _fma,
    "multiply-add-i32": _multiply_add,
}
