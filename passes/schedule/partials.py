"""Lets a kind split its work over two launches: one grid stores partial results, and the next
combines them and applies the epilogue.

    with partials.earlier_grid(builder) as first:
        ...                                     # tile `first`, and store to `partials.scratch(...)`
    ...                                         # tile `builder`, load those, and `builder.store`
"""

import contextlib
from collections.abc import Iterator

from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import DType
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.types import Tensor
from fxmlir.passes.schedule.grids import GridBuilder


def _current_grid() -> ir.Operation:
    return ir.InsertionPoint.current.block.owner.operation


@contextlib.contextmanager
def earlier_grid(builder: GridBuilder) -> Iterator[GridBuilder]:
    """Builds another grid over the same batch, in the phase before that of the one being built."""
    builder.attributes["phase"] = 1
    first = GridBuilder(builder.epilogue, builder.context)
    first.choose_group = builder.choose_group
    with ir.InsertionPoint(_current_grid()), first.building():
        yield first


def scratch(length: Size, dtype: DType) -> ir.Value:
    """A new buffer of the function whose grid is being built."""
    type_ = types.to_ir(Tensor((length,), dtype))
    return ops.body(_current_grid().parent).add_argument(type_, ir.Location.current)
