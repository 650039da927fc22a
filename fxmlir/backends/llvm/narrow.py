"""Numbers of fewer than 32 bits.

In registers a bfloat16 is the float32 of the same value, so widening it is free. The other narrow
types are held as their bits.
"""

import math

from fxmlir.backends.interface import e4m3_saturates
from fxmlir.backends.llvm import processor
from fxmlir.backends.llvm.lanes import Lanes, apply, lanes_type, make, shuffle, where
from fxmlir.dialects.core import dtypes, ops
from fxmlir.dialects.core.dtypes import BF16, E4M3, E5M2, F16, F32, I16, I32, DType


def in_memory(dtype: DType) -> DType:
    return dtypes.INT_OF_BITS[dtype.bits] if dtype.is_narrow_float else dtype


class _Widened(Lanes):
    """A bfloat16 that remembers its bits, so that a copy need not convert them back."""

    __slots__ = ("narrow",)

    def __init__(self, narrow: Lanes) -> None:
        super().__init__((narrow.convert("extui", I32) << 16).as_float().ir, F32, narrow.width)
        self.narrow = narrow

    def spread(self, width: int) -> Lanes:
        """Straight from memory, and not by way of a general register."""
        if self.width or width < 2:
            return super().spread(width)
        twice = make("vector.bitcast", I32, width, self.narrow.spread(2 * width).ir)
        return (twice & 0xFFFF0000).as_float()


def from_bits(x: Lanes, dtype: DType) -> Lanes:
    return _Widened(x) if dtype is BF16 else x


def to_bits(x: Lanes, dtype: DType) -> Lanes:
    if dtype is not BF16:
        return x
    if isinstance(x, _Widened):
        return x.narrow
    if not x.width:
        return (x.bits() >> 16).convert("trunci", I16)
    halves = make("vector.bitcast", I16, 2 * x.width, x.ir)
    return shuffle(halves, halves, range(1, halves.width, 2))


def extended(x: Lanes, *, signed: bool) -> Lanes:
    """A narrow integer in 32 bits.

    One that was cut from 32 bits never leaves them. LLVM would otherwise narrow the ops before the
    cut, and then spend more instructions on moving lanes than on those ops.
    """
    cut = ops.producer(x.ir, "arith.trunci")
    if cut is None or cut.operands[0].type != lanes_type(I32, x.width):
        return x.convert("extsi" if signed else "extui", I32)
    wide = Lanes(cut.operands[0], I32, x.width)
    spare = 32 - x.dtype.bits
    return apply("shr", wide << spare, spare) if signed else wide & (1 << x.dtype.bits) - 1


def paired_order(width: int) -> list[int]:
    """The element in each lane, after `from_pairs`."""
    return [*range(0, width, 2), *range(1, width, 2)]


class _Paired(Lanes):
    """Likewise, in the order of `from_pairs`."""

    __slots__ = ("narrow",)

    def __init__(self, narrow: Lanes) -> None:
        pairs = make("vector.bitcast", I32, narrow.width // 2, narrow.ir)
        bits = shuffle(pairs << 16, pairs & 0xFFFF0000, range(narrow.width))
        super().__init__(bits.as_float().ir, F32, narrow.width)
        self.narrow = narrow


def from_pairs(x: Lanes) -> Lanes:
    """Like `from_bits` for bfloat16, in half the instructions, but even elements come first."""
    return _Paired(x)


def to_pairs(x: Lanes) -> Lanes:
    if isinstance(x, _Paired):
        return x.narrow
    bits, half = x.bits(), x.width // 2
    even, odd = (shuffle(bits, bits, range(start, start + half)) for start in (0, half))
    return make("vector.bitcast", I16, x.width, (even >> 16 | odd).ir)


def _widen_float16_by_bits(x: Lanes) -> Lanes:
    bits = x.convert("extui", I32)
    size = bits & 0x7FFF
    subnormal = (size.convert("sitofp", F32) * 2.0**-24).bits()
    normal = (size << 13) + ((127 - 15) << 23)
    wide = where(size < 0x0400, subnormal, where(size < 0x7C00, normal, normal | 0x7F800000))
    return (wide | (bits & 0x8000) << 16).as_float()


def widen(x: Lanes, dtype: DType) -> Lanes:
    if dtype is BF16:
        return x
    if dtype is F16 and not processor.converts_float16():  # LLVM would call a library for each lane
        return _widen_float16_by_bits(x)
    if dtype is F16:
        return x.convert("bitcast", F16).convert("extf", F32)
    if dtype is E5M2:  # the high byte of a float16
        return widen(x.convert("extui", I16) << 8, F16)
    # Placed in a float16, the fields of e4m3 give 2^-8 of its value.
    byte = x.convert("extsi", I16)
    value = widen((byte << 7) & 0xBF80, F16) * 256.0
    return where(apply("abs", value) > 448.0, math.nan, value)


def _round_bits(bits: Lanes, dropped: int) -> Lanes:
    """Adds what makes cutting off the low bits round to nearest, and ties to even."""
    return (bits | (bits >> dropped) & 1) + ((1 << dropped - 1) - 1)


def _round_high_half(bits: Lanes) -> Lanes:
    """Adding half a unit is right for all but a tie above an even number, which must stay down.

    With AVX-512, the addition is masked off there. Without, such a tie gets a low half of 0.
    Comparing halves with 0 gives 0xFFFF there, and subtracting that from the mask clears its
    bit 16. If it spoils the mask's high half, the result is 0 anyway.
    """
    if not bits.width:
        return _round_bits(bits, 16) & 0xFFFF0000
    if processor.has_avx512():
        return where(apply("ne", bits & 0x17FFF, 0), bits + 0x8000, bits) & 0xFFFF0000
    raised = bits + 0x8000
    halves = make("vector.bitcast", I16, 2 * bits.width, raised.ir)
    zeros = make("vector.bitcast", I32, bits.width, apply("eq", halves, 0).convert("extsi", I16).ir)
    return raised & apply("sub", 0xFFFF0000, zeros)


def _round_by_bits(x: Lanes, dtype: DType) -> Lanes:
    """To float16 or a float8."""
    digits, bias, too_large = {
        E4M3: (3, 7, 0x7E if e4m3_saturates() else 0x7F),
        E5M2: (2, 15, 0x7C),
        F16: (10, 15, 0x7C00),
    }[dtype]
    sign_bit = 1 << dtype.bits - 1
    size = apply("abs", x)
    normal = _round_bits(size.bits() - ((127 - bias) << 23), 23 - digits) >> 23 - digits
    # Beside this number, float32's own spacing is that of the subnormals.
    anchor = 2.0 ** (24 - bias - digits)
    subnormal = (size + anchor).bits() & (2 * sign_bit - 1)
    code = where(size < 2.0 ** (1 - bias), subnormal, apply("min", normal, too_large))
    sign = (x.bits() >> 32 - dtype.bits) & sign_bit
    return (where(x.is_nan(), sign_bit - 1, code) | sign).convert("trunci", in_memory(dtype))


def round_to(x: Lanes, dtype: DType, *, plain_nans: bool) -> Lanes:
    """`plain_nans` promises that no NaN has low bits set, which could carry into its exponent."""
    if dtype is F16 and processor.converts_float16():
        return x.convert("truncf", F16).convert("bitcast", I16)
    if dtype is not BF16:
        return _round_by_bits(x, dtype)
    rounded = _round_high_half(x.bits()).as_float()
    return rounded if plain_nans else where(x.is_nan(), math.nan, rounded)
