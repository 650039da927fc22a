"""Finds the float32 sums that are so long that they must cascade, as eager's do."""

from fxmlir.dialects.core import attributes
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import F32
from fxmlir.dialects.kernel.analysis import Nest

RUN = 32  # the most terms that a lane adds in a row, since the error grows with each


def must_carry(nest: Nest, op: ir.Operation, lanes: int) -> bool:
    """Whether a reduction on so many lanes must set its total aside after each `RUN`."""
    if attributes.get(op, "kind") != "sum" or attributes.dtype_of(op.result.type) is not F32:
        return False
    terms = nest.sizes.upper(nest.volume(attributes.get(op, "axes")))
    return terms is None or terms > RUN * lanes
