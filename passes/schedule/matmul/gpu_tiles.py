"""How much of a product one program of a GPU takes, and in which type it multiplies.

What fixes the order of a sum, the depth of a step and the number of pieces, follows from the weight
alone. The number of rows chooses only the rest.
"""

from __future__ import annotations

from dataclasses import dataclass

from fxmlir.dialects.core.dtypes import BF16, E4M3, E5M2, F16, F32, I8, U8, DType
from fxmlir.dialects.core.target import GPU_DOTS, Target
from fxmlir.passes.space import Point

ROW_COUNTS = (16, 64, 128)  # of a block. A tensor core takes 16 at a time.
_NARROW_COLUMNS = 64  # of a block with the fewest rows
_STEP_BYTES = 128  # of a row of the left operand: one cache line
_UNPACKED_DEPTH = 128  # of a step, for codes: at 4 bits, that is still two sectors of each column
_SHORT_DEPTH = 4  # of a step with no matrix instruction, all of whose products are held at once
_SUM_REGISTERS = 64  # of each thread, for all the sums of a block
_MOST_PIECES = 8
_LEAST_STEPS = 4  # in a piece, to fill its pipeline
# The types whose every value a type of operand holds exactly.
_HOLDS = {I8: (I8,), BF16: (BF16, I8, U8, E4M3, E5M2), F16: (F16, I8, U8, E4M3, E5M2)}


def power_of_two(count: int) -> int:
    """The least that is not below the count."""
    return 1 << max(count - 1, 0).bit_length()


def before_widening(point: Point) -> Point:
    """The narrowest point that this one is an exact conversion of."""
    while point.buffer is None and point.definition.name == "fx.cast":
        (source,) = point.operands
        wide = point.definition.type.dtype
        narrow = source.definition.type.dtype
        is_alike = narrow.category is wide.category and narrow.bits < 32 <= wide.bits
        if not (is_alike or (narrow.bits == 8 and (wide is F32 or narrow in _HOLDS.get(wide, ())))):
            break
        point = source
    return point


def operand_type(left: Point, right: Point) -> DType:
    """The narrowest in which a tensor core gives the very products of these operands."""
    sums = left.definition.type.dtype
    own = [before_widening(x).definition.type.dtype for x in (left, right)]
    for dtype, holds in _HOLDS.items():
        if GPU_DOTS[dtype][0] is sums and all(x in holds for x in own):
            return dtype
    return sums


def step_depth(dtype: DType, *, is_quantised: bool) -> int:
    if dtype not in GPU_DOTS:
        return _SHORT_DEPTH
    return _UNPACKED_DEPTH if is_quantised and dtype.bits == 16 else _STEP_BYTES // dtype.bytes


def count_pieces(target: Target, columns: int, steps: int) -> int:
    """Into how many equal pieces to cut the depth, so that one block of rows keeps a GPU busy."""
    programs = max(-(-columns // _NARROW_COLUMNS), 1)
    most = min(target.workers // programs, steps // _LEAST_STEPS, _MOST_PIECES)
    return next((count for count in range(most, 1, -1) if steps % count == 0), 1)


@dataclass(frozen=True)
class Block:
    rows: int
    columns: int
    warps: int
    stages: int


def block(target: Target, rows: int, columns: int, dtype: DType, depth: int, sums: int) -> Block:
    """`sums` is how many blocks of sums a program holds at once, and `depth` that of a step."""
    if dtype.bits >= 32:  # which may have no tensor core, and then hold operands in registers too
        rows = min(rows, ROW_COUNTS[1] if dtype in GPU_DOTS else ROW_COUNTS[0])
        sums *= dtype.bytes // 2
    warps = 8 if rows == ROW_COUNTS[-1] else 4
    widest = _SUM_REGISTERS * warps * target.warp_size // (rows * sums)
    wanted = min(max(rows, _NARROW_COLUMNS), power_of_two(columns), 1 << widest.bit_length() - 1)
    columns = max(wanted, ROW_COUNTS[0])
    stage_bytes = (rows + columns) * depth * dtype.bytes
    stages = min(target.shared_bytes // stage_bytes, 4 if rows == ROW_COUNTS[0] else 3)
    return Block(rows, columns, warps, max(stages, 1))
