"""Where a CPU's innermost loop finds the right operand of a dot whose lanes are its columns."""

from fxmlir.dialects.kernel.blocks import Placement
from fxmlir.passes.schedule.matmul.operands import Operands

WORTH_A_PANEL = 3  # tiles of rows that share it
_WORTH_CONVERTING_ONCE = 5  # likewise, for weights that lie in panels already
_NEAR = 8  # vectors, between one step of the depth and the next


def is_in_panels(operands: Operands, lanes: int) -> bool:
    """Whether a tile's weights lie close together, and so stay in the cache for the next rows."""
    steps = (operands.stride(axis) for axis in reversed(operands.depth))
    step = next((step for step in steps if step != 0), None)
    return operands.has_columns_in_lanes(lanes) and isinstance(step, int) and step <= _NEAR * lanes


def choose(
    operands: Operands, lanes: int, row_tiles: int, *, converts: bool, is_plain: bool = True
) -> Placement:
    """`is_plain` says that each step takes one element of each column."""
    if not operands.has_columns_in_lanes(lanes):
        if is_plain and operands.stride(operands.depth[-1]) == 1:
            return Placement.TRANSPOSED
        return Placement.COPIED if row_tiles > 1 else Placement.IN_PLACE
    if not is_in_panels(operands, lanes):
        return Placement.COPIED if row_tiles >= WORTH_A_PANEL else Placement.IN_PLACE
    is_worth = converts and row_tiles >= _WORTH_CONVERTING_ONCE
    return Placement.COPIED if is_worth else Placement.IN_PLACE
