"""The tiles that autotuning may put in place of the one that `schedule` chose."""

from dataclasses import dataclass, replace

from fxmlir.dialects.kernel.tiles import WARP, Tile


@dataclass(frozen=True)
class Tuning:
    """For a `flat` nest. It does not reduce, so its tile cannot change a result."""

    vectors: int  # for each thread
    warps: int

    def applied_to(self, tile: Tile) -> Tile:
        (dim,) = tile.grid
        block = WARP * self.warps * self.vectors * tile.vector
        return replace(tile, grid=(replace(dim, block=block),), warps=self.warps)


CANDIDATES = tuple(Tuning(vectors, warps) for vectors in (1, 2, 4) for warps in (2, 4, 8))
