"""Looks values up in a table that fits in registers, such as that of a 4-bit float."""

from fxmlir.backends.llvm import control, processor
from fxmlir.backends.llvm.lanes import Lanes, by_register, make, shuffle, where
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import F32, I8, I16, I32
from fxmlir.dialects.kernel.blocks import TABLE_ENTRIES


def is_possible(entries: int) -> bool:
    return entries <= TABLE_ENTRIES and processor.vector_bits() >= 256


def _permuted(table: Lanes, index: ir.Value) -> ir.Value:
    """Each lane reads as many low bits of its index as the table's width needs."""
    name = "llvm.x86.avx2.permps" if table.width == 8 else "llvm.x86.avx512.permvar.sf.512"
    return control.intrinsic(name, table.ir.type, table.ir, index)


def _look_up(table: Lanes, index: Lanes) -> Lanes:
    def bits(picks: ir.Value) -> ir.Value:
        return Lanes(_permuted(table, picks), F32, table.width).bits().ir

    return by_register(table.width, bits, index)


def look_up(table: Lanes, index: Lanes) -> Lanes:
    """`table` has 16 lanes, of up to 32 bits."""
    dtype = table.dtype
    floats = table if dtype is F32 else _to_word(table).as_float()
    index = index if index.dtype is I32 else index.convert("trunci", I32)
    if processor.has_avx512():
        found = _look_up(floats, index)
    else:
        low, high = (shuffle(floats, floats, range(start, start + 8)) for start in (0, 8))
        found = where((index << 28) < 0, _look_up(high, index), _look_up(low, index))
    if dtype is F32:
        return found.as_float()
    return found if dtype is I32 else make("arith.trunci", dtype, found.width, found.ir)


def _to_word(x: Lanes) -> Lanes:
    return x if x.dtype is I32 else x.convert("extsi", I32)


class PairTable:
    """A table of 16-bit integers, in which both halves of each word are looked up at once.

    One shuffle of bytes gives the entries' low bytes, and another their high ones. The high byte of
    an index is 0, so the first shuffle also puts the low byte of entry 0 there. The second table is
    less by that much.
    """

    def __init__(self, entries: Lanes) -> None:
        both = make("vector.bitcast", I8, 2 * entries.width, entries.ir)
        self.bytes = processor.vector_bits() // 8
        lows = [2 * (lane % TABLE_ENTRIES) for lane in range(self.bytes)]
        self.low = shuffle(both, both, lows)
        self.high = shuffle(both, both, [at + 1 for at in lows]) - both.first()

    def _shuffled(self, table: Lanes, picks: Lanes) -> Lanes:
        name = "llvm.x86.avx2.pshuf.b" if self.bytes == 32 else "llvm.x86.avx512.pshuf.b.512"
        found = control.intrinsic(name, table.ir.type, table.ir, picks.ir)
        return make("vector.bitcast", I16, self.bytes // 2, found)

    def _of_register(self, words: ir.Value) -> ir.Value:
        picks = make("vector.bitcast", I8, self.bytes, words)
        halves = self._shuffled(self.low, picks) + (self._shuffled(self.high, picks) << 8)
        return make("vector.bitcast", I32, self.bytes // 4, halves.ir).ir

    def look_up(self, words: Lanes) -> Lanes:
        return by_register(self.bytes // 4, self._of_register, words)
