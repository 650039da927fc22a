"""The attribute `table` of a `kernel.nest`, by which one body serves many tensors.

A nest that is written for the arguments 0 and 3, and whose first extent is `t0`, runs three times:

    {buffers = [[0, 3], [1, 4], [2, 5]], sizes = [768, 10, "2*s0"]}
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.ranges import Bounds, Ranges
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx.tables import ROW_SIZE as ROW_SIZE

_ALIGNED = 16  # elements


def is_aligned(size: Size) -> bool:
    """A GPU uses wide accesses only if this holds for the size of every row."""
    return expr.exact_quotient(size, _ALIGNED) is not None


@dataclass(frozen=True)
class Table:
    buffers: tuple[tuple[int, ...], ...]  # for each row, positions among the function's arguments
    sizes: tuple[Size, ...]

    @classmethod
    def read(cls, attribute: Mapping[str, Any]) -> Table:
        return cls(attribute["buffers"], tuple(map(expr.parse, attribute["sizes"])))

    def as_attribute(self) -> dict[str, Any]:
        return {"buffers": self.buffers, "sizes": self.sizes}

    def bounds(self, symbols: Ranges) -> Bounds:
        """Of the size in any row."""
        least, most = (list(map(end, self.sizes)) for end in (symbols.lower, symbols.upper))
        known = [end for end in most if end is not None]
        return min(end or 0 for end in least), max(known) if known == most else None

    def verify(self, arguments: Sequence[Tensor]) -> None:
        require(0 < len(self.buffers) == len(self.sizes), "needs a size for each row of its table")
        for row in self.buffers:
            require(set(row) <= set(range(len(arguments))), "has a table of what is no argument")
            dtypes = [[arguments[at].dtype for at in each] for each in (row, self.buffers[0])]
            require(dtypes[0] == dtypes[1], "needs the same dtypes in each row of its table")
