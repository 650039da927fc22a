"""One step of a sum of products, for each kind of `dot`. The total is one register wide."""

from collections.abc import Callable

from fxmlir.backends.llvm import control, narrow
from fxmlir.backends.llvm.lanes import Lanes, fma, make, shuffle
from fxmlir.dialects.core.dtypes import BF16


def _single(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return fma(a, b, total) if total.dtype.is_float else a * b + total


def _pairs(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    """Of integers, LLVM makes `pmaddwd`, or `vpdpwssd` where the processor has VNNI."""
    if not total.dtype.is_float:
        terms = a * b
        even, odd = (shuffle(terms, terms, range(start, terms.width, 2)) for start in (0, 1))
        return total + (even + odd)
    for start in (total.width, 0):  # the odd elements first, as the instruction takes them
        picks = range(start, start + total.width)
        total = fma(shuffle(a, a, picks), shuffle(b, b, picks), total)
    return total


def _instruction(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    """It takes the operands as they were loaded, and treats subnormal ones as zeros."""
    packed = (make("arith.bitcast", BF16, x.width, narrow.to_pairs(x).ir).ir for x in (a, b))
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return Lanes(
        control.intrinsic(name, total.ir.type, total.ir, *packed), total.dtype, total.width
    )


BY_KIND: dict[str, Callable[[Lanes, Lanes, Lanes], Lanes]] = {
    "single": _single,
    "pairs": _pairs,
    "instruction": _instruction,
}
