"""The attribute `tile` of a `kernel.nest`: how much of it one program of a GPU's grid takes on.

For a softmax over rows of unknown length, one row to a program and 1,024 elements at a time:

    {grid = [{axes = ["i0"], block = 1, name = "x"}],
     inner = [{axes = ["r0"], block = 1024, looped = true, name = "r0"}], vector = 4, warps = 4}
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require

WARP = 32  # threads
_NAME = re.compile(r"[a-z][0-9]*")


@dataclass(frozen=True)
class Dim:
    """One dimension of a tile."""

    name: str
    axes: tuple[str, ...]  # several parallel axes may be flattened into it
    extent: Size
    block: int
    looped: bool = False  # whether a program loops over blocks of it, or else holds it whole

    def as_attribute(self) -> dict[str, Any]:
        found = {"name": self.name, "axes": self.axes, "block": self.block}
        return found | ({"looped": True} if self.looped else {})


@dataclass(frozen=True)
class Tile:
    grid: tuple[Dim, ...]  # the parallel axes, of which each program takes one block
    inner: tuple[Dim, ...]
    warps: int
    vector: int  # how many neighbouring elements a thread moves with one instruction

    @classmethod
    def read(cls, attribute: Mapping[str, Any], extents: Mapping[str, Size]) -> Tile:
        def dim(entry: Mapping[str, Any]) -> Dim:
            axes, looped = entry["axes"], entry.get("looped", False)
            require(extents.keys() >= set(axes), "has a tile over an axis that it lacks")
            extent = expr.product(extents[axis] for axis in axes)
            return Dim(entry["name"], axes, extent, entry["block"], looped)

        grid, inner = (tuple(map(dim, attribute[part])) for part in ("grid", "inner"))
        return cls(grid, inner, attribute["warps"], attribute["vector"])

    def as_attribute(self) -> dict[str, Any]:
        grid, inner = ([dim.as_attribute() for dim in part] for part in (self.grid, self.inner))
        return {"grid": grid, "inner": inner, "warps": self.warps, "vector": self.vector}

    @property
    def programs(self) -> Size:
        return expr.product(expr.ceildiv(dim.extent, dim.block) for dim in self.grid)

    def verify(self, parallel: Sequence[str], inner: Sequence[str]) -> None:
        for dims, axes in ((self.grid, parallel), (self.inner, inner)):
            covered = [axis for dim in dims for axis in dim.axes]
            require(covered == list(axes), "needs a tile that covers each axis once, in order")
        dims = (*self.grid, *self.inner)
        require(all(_NAME.fullmatch(dim.name) for dim in dims), "needs a tile with names like x")
        for count in (self.warps, self.vector, *(dim.block for dim in dims)):
            require(count > 0 and count.bit_count() == 1, "needs a tile made of powers of two")
