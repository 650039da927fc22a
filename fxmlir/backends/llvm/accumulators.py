"""The running values of a reduction."""

import contextlib
from collections.abc import Iterator

from fxmlir.backends.llvm import control
from fxmlir.backends.llvm.lanes import Lanes, constant
from fxmlir.backends.llvm.workspace import Workspace
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import F32, F64, I64


class Accumulator:
    """One vector or, given `room`, a strip of up to so many elements, of which `used` count."""

    def __init__(
        self, workspace: Workspace, identity: Lanes, room: int = 0, used: Lanes | None = None
    ) -> None:
        self.workspace, self.room, self.used = workspace, room, used
        self.dtype, self.width = identity.dtype, identity.width
        self.address = self._filled(identity)

    def _filled(self, value: Lanes) -> ir.Value:
        if self.used is None:
            base = control.allocate(self.workspace.function, value.dtype, 1, self.width)
            control.store(base, value)
            return base
        base = self.workspace.array(value.dtype, self.room + 2 * self.width)
        stop = self.used + self.width  # a tail reads a whole vector
        with control.loop(constant(0, I64), stop, self.width) as at:
            control.store(control.element(base, value.dtype, at), value)
        return base

    def scale(self, factor: Lanes) -> None:
        """Multiplies each lane of a sum that is one vector."""
        control.store(self.address, control.load(self.address, self.dtype, self.width) * factor)

    def step(self) -> None:
        """Follows each term."""

    def finish(self) -> None:
        """Follows the last term, and leaves the totals at `address`."""


class CascadingSum(Accumulator):
    """A float32 sum that is emptied into a float64 one after each `run` of terms."""

    def __init__(
        self, workspace: Workspace, identity: Lanes, room: int, used: Lanes | None, run: int
    ) -> None:
        super().__init__(workspace, identity, room, used)
        self.run = run
        self.zero = identity
        self.wide_total = self._filled(constant(0, F64, self.width))
        self.steps = control.allocate(workspace.function, I64, 1)
        control.store(self.steps, constant(0, I64))

    @contextlib.contextmanager
    def _each_vector(self) -> Iterator[tuple[ir.Value, ir.Value, Lanes]]:
        """Its two addresses, and the sum of what they hold."""
        with (
            contextlib.nullcontext(0)
            if self.used is None
            else control.loop(constant(0, I64), self.used, self.width)
        ) as at:
            narrow = control.element(self.address, F32, at)
            wide = control.element(self.wide_total, F64, at)
            run = control.load(narrow, F32, self.width).convert("extf", F64)
            yield narrow, wide, control.load(wide, F64, self.width) + run

    def scale(self, factor: Lanes) -> None:
        super().scale(factor)
        total = control.load(self.wide_total, F64, self.width)
        control.store(self.wide_total, total * factor.convert("extf", F64))

    def step(self) -> None:
        steps = control.load(self.steps, I64) + 1
        control.store(self.steps, steps)
        is_due = (steps & self.run - 1) < 1
        with control.only_if(is_due), self._each_vector() as (narrow, wide, total):
            control.store(wide, total)
            control.store(narrow, self.zero)

    def finish(self) -> None:
        has_cascaded = control.load(self.steps, I64) >= self.run
        with control.only_if(has_cascaded), self._each_vector() as (narrow, _, total):
            control.store(narrow, total.convert("truncf", F32))
