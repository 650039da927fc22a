"""Arranges a scatter that accumulates, so that duplicates meet in one order and with no atomics.

The axes along which two elements can meet run in order. Where that leaves few others, as in
`out.index_add_(0, rows, x)`, the rows of `out` are dealt out to *owners*. Each reads every index:

    for owner, in parallel:
      for j:
        if rows[j] % owners == owner:   out[rows[j], :] += x[j, :]
"""

from fxmlir.dialects.core.target import Target
from fxmlir.dialects.fx import program
from fxmlir.dialects.fx.scatters import FEW_STEPS_ON_GPU, ROW_FOR_AN_OWNER
from fxmlir.dialects.kernel.views import Style
from fxmlir.passes.space import Space

OWNER = "o"


def owners(space: Space, target: Target) -> int:
    """A power of two. It changes no bit of the result."""
    if not (space.accumulates and space.inner and space.parallel):
        return 1
    (store,) = space.stores
    if not space.gathered[str(store.place)].point.axes.isdisjoint(space.parallel):
        return 1
    row, steps = (program.typical(space.volume(x), {}) for x in (space.parallel, space.inner))
    if target.processor == "gpu":
        return 1 if steps <= FEW_STEPS_ON_GPU else min(1 << (steps // 16).bit_length(), 128)
    wanted = min(row // ROW_FOR_AN_OWNER, steps // 4, target.workers)
    return 1 << max(wanted, 1).bit_length() - 1


def style(space: Space) -> Style:
    """Lanes run across the axes that are apart, unless memory runs along those that are not."""
    across = space.parallel and space.stride(space.parallel[-1]) < space.stride(space.inner[-1])
    return Style.COLUMNS if across else Style.SCALAR
