"""What a depthwise convolution or a pool asks of the kernel that it is in, on a CPU.

It is fast with vectors along its channels and with its pixels parallel, since only then do its
borders get loops of their own. A norm or a mean that shared those loops would take that away.
"""

from collections import Counter
from collections.abc import Sequence

from fxmlir.dialects.core import expr
from fxmlir.passes.space import Illegal, Space

_FEWEST_TAPS = 4


def _is_stencil(space: Space) -> bool:
    """Whether it loads one tensor at several offsets that move alike along every axis."""
    loads = (point for point in space.unique_points() if point.buffer is not None and point.axes)
    taps = Counter(
        (point.buffer, *(expr.stride_of(point.offset, axis) for axis in space.extents))
        for point in loads
    )
    return max(taps.values(), default=0) >= _FEWEST_TAPS


def check(spaces: Sequence[Space]) -> None:
    for space in spaces:
        stores_within = any(not store.axes.isdisjoint(space.inner) for store in space.stores)
        if stores_within and not space.products and _is_stencil(space):
            raise Illegal("a sum over a window has loops of its own")
