"""Looks values up in a table that fits in registers, such as that of a 4-bit float."""

from fxmlir.backends.llvm import control, processor
from fxmlir.backends.llvm.lanes import Lanes, by_register, make, shuffle, where
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import F32, I32

ENTRIES = 16


def is_possible(entries: int) -> bool:
    return entries <= ENTRIES and processor.vector_bits() >= 256


def _permuted(table: Lanes, index: ir.Value) -> ir.Value:
    """Each lane reads as many low bits of its index as the table's width needs."""
    name = "llvm.x86.avx2.permps" if table.width == 8 else "llvm.x86.avx512.permvar.sf.512"
    return control.intrinsic(name, table.ir.type, table.ir, index)


def _look_up(table: Lanes, index: Lanes) -> Lanes:
    def bits(picks: ir.Value) -> ir.Value:
        return Lanes(_permuted(table, picks), F32, table.width).bits().ir

    return by_register(table.width, bits, index)


def look_up(table: Lanes, index: Lanes) -> Lanes:
    """`table` has `ENTRIES` lanes, of up to 32 bits."""
    dtype = table.dtype
    floats = table if dtype is F32 else _to_word(table).as_float()
    index = index.convert("trunci", I32)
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
