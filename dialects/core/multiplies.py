"""The instructions with which a CPU multiplies and accumulates."""

from collections.abc import Collection
from dataclasses import dataclass

from fxmlir.dialects.core.dtypes import BF16, F32, F64, I8, I16, I32, DType

# What a CPU may have, beyond the width of its vectors.
BFLOAT16_DOT = "bfloat16-dot"  # AVX512-BF16
INT8_DOT = "int8-dot"  # VNNI, at the width of its vectors
MATRIX_UNIT = "matrix-unit"  # AMX, which no kernel of ours uses


@dataclass(frozen=True)
class Multiply:
    name: str
    operand: DType
    accumulator: DType
    depth: int = 1  # how many products each lane of the accumulator takes in
    feature: str | None = None  # that a processor must have for it
    has_unsigned_right: bool = False  # whether it reads its right operand's bits with no sign
    temporaries: int = 0  # registers for taking its operands apart, which pays only along the depth


# The best first. `backends/llvm/blocks/multiplies.py` has the code of each.
TABLE = (
    Multiply("dot-bf16", BF16, F32, depth=2, feature=BFLOAT16_DOT),
    Multiply("dot-i8", I8, I32, depth=4, feature=INT8_DOT, has_unsigned_right=True),
    Multiply("dot-i16", I16, I32, depth=2),
    Multiply("fma-bf16-pairs", BF16, F32, depth=2, temporaries=4),
    Multiply("fma-f32", F32, F32),
    Multiply("fma-f64", F64, F64),
    Multiply("multiply-add-i32", I32, I32),
)
BY_NAME = {row.name: row for row in TABLE}


def available(features: Collection[str]) -> list[Multiply]:
    return [row for row in TABLE if row.feature is None or row.feature in features]
