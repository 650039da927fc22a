"""The CPU code for each scalar op of kernel form, on any number of lanes."""

import struct
from collections.abc import Callable, Iterable, Sequence

from fxmlir.backends.llvm import exponentials, host, lanes, narrow, processor
from fxmlir.backends.llvm.control import Externals, unless
from fxmlir.backends.llvm.lanes import Lanes, constant, elementwise, lanes_type
from fxmlir.backends.llvm.transcendentals import (
    INLINE,
    MAX_ANGLE,
    PERIODIC,
    is_plain_power,
    power,
)
from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BF16, F16, F32, F64, I16
from fxmlir.dialects.fx import traits, values
from fxmlir.dialects.kernel.views import ExpOp, FoldOp

# Those that LLVM has no instruction for, by their names in C.
_LIBRARY = {
    row.on_float: "fmod" if row.name == "rem" else row.name
    for row in fx.POINTWISE.values()
    if row.cost >= 16
}
# SLEEF's overflow before the result does. For a float32 operand, its float64 ones have room.
_OVERFLOW_EARLY = ("math.sinh", "math.cosh", "math.asinh", "math.acosh")


def _adds_one(op: ir.Operation) -> bool:
    constants = (ops.producer(x, "arith.constant") for x in op.operands)
    return op.name == "arith.addf" and any(c and attributes.get(c, "value") == 1 for c in constants)


def _term_less_maximum(value: ir.Value) -> ir.Value | None:
    """x, if the value is `x - max(x)`."""
    difference = ops.producer(value, "arith.subf")
    reduction = difference and ops.producer(difference.operands[1], "kernel.reduce")
    if not (difference and reduction) or FoldOp(reduction).kind != "max":
        return None
    return difference.operands[0] if difference.operands[0] == reduction.operands[0] else None


class Instructions:
    """`body` has the scalar ops that it will be asked for, each after those that it uses."""

    def __init__(self, body: Iterable[ir.Operation], externals: Externals, *, fast: bool) -> None:
        self.externals = externals
        self.contract = (
            {"fastmath": ir.Attribute.parse("#arith.fastmath<contract>")} if fast else {}
        )
        # Arithmetic hands a NaN operand on, or makes a NaN whose low bits are 0. So only values
        # that come from wider memory, or from unknown code, can be NaNs with low bits set.
        self.plain_nans: set[ir.Value] = set()
        for op in (op for op in body if len(op.results) == 1):
            if self.makes_plain_nans(op):
                self.plain_nans.add(op.result)

    def makes_plain_nans(self, op: ir.Operation) -> bool:
        """Whether any NaN that it yields is sure to have 0 in its low 16 bits."""
        dtype = attributes.dtype_of(op.result.type)
        if not dtype.is_float or dtype is BF16:
            return True
        if op.name in ("kernel.load", "arith.bitcast", *PERIODIC) or self.calls_out(op):
            return False
        return not op.regions and self.plain_nans.issuperset(op.operands)

    def fits_bfloat16(self, value: ir.Value, depth: int = 4) -> bool:
        """Whether rounding a float32 to bfloat16 is sure to change nothing."""
        if (op := ops.producer(value)) is None:
            return False
        if op.name == "arith.extf":
            return attributes.dtype_of(op.operands[0].type) is BF16
        if op.name == "arith.constant":
            number = attributes.get(op, "value")
            return bool(values.rounded(number, BF16) == number)
        operands = list(op.operands)[1 if op.name == "arith.select" else 0 :]
        keeps = depth > 0 and op.name in traits.TABLE and traits.of(op.name).keeps_digits
        return keeps and all(self.fits_bfloat16(x, depth - 1) for x in operands)

    def calls_out(self, op: ir.Operation) -> bool:
        inline = op.name in INLINE and attributes.dtype_of(op.result.type) is F32
        return op.name in _LIBRARY and not inline

    def exponential(self, op: ir.Operation) -> Callable[[Lanes], Lanes]:
        """The cheapest form that suits its operand and its users."""
        if ExpOp(op).is_share:
            return exponentials.share
        if all(map(_adds_one, ops.users(op.result))):
            return exponentials.beside_one
        term = _term_less_maximum(op.operands[0])
        # A product that contracts with the subtraction is not rounded, and may exceed the maximum.
        if term is None or (self.contract and ops.producer(term, "arith.mulf")):
            return exponentials.exp
        return exponentials.of_nonpositive

    def emit(self, op: ir.Operation, operands: Sequence[Lanes]) -> Lanes:
        name, dtype = op.name, attributes.dtype_of(op.result.type)
        if name == "arith.constant":
            value = attributes.get(op, "value")
            if dtype is F16:
                return constant(struct.unpack("<h", struct.pack("<e", value))[0], I16)
            return constant(value, F32 if dtype is BF16 else narrow.in_memory(dtype))
        source = attributes.dtype_of(op.operands[-1].type)
        if name == "arith.extf" and source.is_narrow_float:
            return narrow.widen(operands[0], source)
        if name == "arith.truncf" and dtype.is_narrow_float:
            if dtype is BF16 and self.fits_bfloat16(op.operands[0]):
                return operands[0]
            plain = op.operands[0] in self.plain_nans
            return narrow.round_to(operands[0], dtype, plain_nans=plain)
        if name == "arith.bitcast" and dtype.bits < 32:
            return narrow.from_bits(narrow.to_bits(operands[0], source), dtype)
        if name == "arith.select":
            return lanes.where(*operands)
        if name == "arith.fptosi":  # out of range it is poison, until frozen
            return elementwise("llvm.freeze", dtype, elementwise(name, dtype, *operands))
        if name == "math.powf" and dtype is F32:
            is_rare = lanes.apply("xor", is_plain_power(*operands), 1)
            return unless(is_rare, power(*operands), lambda: self.library(name, operands))
        if self.calls_out(op):
            return self.library(name, operands)
        if name in PERIODIC:
            large = lanes.apply("abs", *operands) > MAX_ANGLE
            return unless(large, INLINE[name](*operands), lambda: self.library(name, operands))
        if name == "math.exp":
            return self.exponential(op)(*operands)
        if name in INLINE:
            return INLINE[name](*operands)
        attrs = {k: a for k, a in op.attributes.items() if not k.startswith("kernel.")}
        attrs |= lanes.flags(name)
        if name in ("arith.addf", "arith.subf", "arith.mulf"):
            attrs |= self.contract
        return elementwise(name, dtype, *operands, **attrs)

    def library(self, name: str, operands: Sequence[Lanes], *, in_range: bool = False) -> Lanes:
        """Calls SLEEF a register at a time, for a scalar too, so that both give the same bits."""
        dtype = operands[0].dtype
        if name in _OVERFLOW_EARLY and dtype is F32:
            wide = self.library(name, [operands[0].convert("extf", F64)], in_range=True)
            return wide.convert("truncf", F32)
        usable = in_range or name not in _OVERFLOW_EARLY
        found = host.sleef(_LIBRARY[name], dtype.bits, processor.vector_bits()) if usable else None
        if found is None:
            return elementwise(name, dtype, *operands)  # becomes calls to the C library
        symbol, count = found
        result = [lanes_type(dtype, count)]
        return lanes.by_register(
            count, lambda *args: self.externals.call(symbol, result, *args).result, *operands
        )
