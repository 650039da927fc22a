"""Philox-2x32 with 10 rounds, in scalar integer ops.

It is from Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3" (2011). Each
32-bit word is held in 64 bits, so that one multiplication gives both halves of its product.
"""

from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import PHILOX_KEY_STEP, PHILOX_MULTIPLIER, PHILOX_ROUNDS
from fxmlir.passes.schedule.scalars import apply

_WORD = 2**32 - 1


def emit(counter: ir.Value, key: ir.Value) -> ir.Value:
    first = apply("and", counter, _WORD)
    second = apply("shr", counter, 32)
    for number in range(PHILOX_ROUNDS):
        product = apply("mul", first, PHILOX_MULTIPLIER)
        mixed = apply("xor", second, apply("add", key, number * PHILOX_KEY_STEP))
        first = apply("and", apply("xor", apply("shr", product, 32), mixed), _WORD)
        second = product
    return apply("or", first, apply("shl", second, 32))
