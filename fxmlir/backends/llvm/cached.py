"""The arrays in which a thread keeps values from one loop for another."""

import math

from fxmlir.backends.llvm import control, narrow
from fxmlir.backends.llvm.lanes import Lanes
from fxmlir.backends.llvm.position import STRIP, Access, Position
from fxmlir.backends.llvm.workspace import Workspace
from fxmlir.dialects import kernel
from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BF16, F32
from fxmlir.dialects.kernel.analysis import NestAnalysis


class CachedValue:
    """One value of a nest, at each point of the inner axes that it has, and of a strip of lanes."""

    def __init__(self, nest: NestAnalysis, op: ir.Operation, workspace: Workspace) -> None:
        shape = {axis: nest.sizes.upper(nest.extents[axis]) or 0 for axis in nest.domain(op)}
        self.across, dtype, spare = nest.across, kernel.dtype_moved(op), 0
        if self.across is not None:
            length, spare = nest.strip_length(nest.vectors.strip), nest.vectors.lanes[self.across]
            shape[self.across] = length + -length % spare
        self.dtype = F32 if dtype is BF16 else narrow.in_memory(dtype)
        self.base = workspace.array(self.dtype, math.prod(shape.values()) + spare)
        strides = types.contiguous_strides(list(shape.values()))
        self.at = expr.dot(list(map(expr.symbol, shape)), strides)

    def _locate(self, here: Position) -> Access:
        shift = here.names[STRIP] * -1 if self.across else 0
        return here.locate(control.element(self.base, self.dtype, shift), self.dtype, self.at, {})

    def load(self, here: Position) -> Lanes:
        access = self._locate(here)
        return control.load(access.address, self.dtype, access.width, access.mask)

    def store(self, here: Position, x: Lanes) -> None:
        """The tail of a strip runs over into elements that are stored later, or are spare."""
        access = self._locate(here)
        control.store(access.address, x.spread(access.width), None if self.across else access.mask)
