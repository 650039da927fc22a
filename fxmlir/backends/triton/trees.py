"""The arguments of `device.tree`, which spells out the order of a sum over a tile."""

import math
from collections.abc import Sequence

from fxmlir.dialects.kernel.tiles import WARP, Dim, Tile
from fxmlir.dialects.kernel.views import Style

_ROW_SPREAD = 1 << 14  # no row that a program holds is longer
_MOST_GATHERED = 16  # elements, for all the sums of a block together


def _elements(dims: Sequence[Dim]) -> int:
    return math.prod(dim.block for dim in dims)


def has_one_layout(tile: Tile, block: Sequence[Dim]) -> bool:
    """Whether a block is one line of one row, with at most an element for each thread."""
    return tile.grid[0].block == len(block) == 1 and block[0].block <= WARP * tile.warps


def order(tile: Tile, style: Style, over: Sequence[Dim], beside: Sequence[Dim]) -> str:
    """`spread`, and how many partial results of a sum lie in different warps.

    The sum is `over` some dimensions of a block, which has those `beside` them too. Triton may
    give every thread what is gathered for all of those, and all that is computed from it.
    """
    if style is Style.COLUMNS:
        return f"{WARP}, {tile.warps}"
    inside = tile.inner[tile.inner.index(over[-1]) + 1 :]
    apart = min(_elements([*over, *inside]) // (WARP * tile.vector), _elements(over))
    gathered = min(apart, _MOST_GATHERED // _elements(beside)) if beside else apart
    return f"{_ROW_SPREAD}, {gathered}"
