"""What a matrix product asks of the kernel that it is in.

A product reads its left operand once for each column, so that is loaded and never computed there.
Its right operand, the weight, is read once, so whatever unpacks it is computed in its loops. What
follows it may share those loops if that needs each of its elements once:

    silu(x @ gate.T) * (x @ up.T)       one nest, with two products
    rms_norm(x) @ w.T                   two nests, which `chaining` then puts in one kernel
"""

from collections.abc import Sequence

from fxmlir.passes.fuse import limits
from fxmlir.passes.space import Illegal, Point, Space

_MOST_IN_A_NEST = 3  # each needs registers of its own


def _is_loaded(point: Point) -> bool:
    while point.buffer is None and point.definition.traits.converts:
        (point,) = point.operands
    return point.buffer is not None or point.definition.traits.is_generator


def check(spaces: Sequence[Space]) -> None:
    """Raises unless each product has loops in which it can run at the speed of memory."""
    for space in (space for space in spaces if space.products):
        if not space.only_multiplies:
            raise Illegal("a matrix product has loops of its own")
        if len(space.products) > _MOST_IN_A_NEST:
            raise Illegal(limits.TOO_LARGE)
        if not all(_is_loaded(product.operands[0]) for product in space.products):
            raise Illegal("a matrix product would compute it again for each column")
