"""Choices that follow the example values of a kernel's symbolic sizes.

Each choice that would be wrong at other sizes adds a condition to the function's `tuned_for`. The
runtime schedules the kernel again for a call that does not meet them all.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import program
from fxmlir.dialects.fx.program import typical
from fxmlir.dialects.kernel.views import FunctionOp


@dataclass(frozen=True)
class ExampleSizes:
    function: FunctionOp
    examples: Mapping[str, int]

    @classmethod
    def of(cls, function: FunctionOp) -> ExampleSizes:
        """Those of the kernel that it was lowered from, or else its own."""
        examples = program.kernel_examples(function.op.parent)
        name = program.name_of(function.op)
        source = name.removesuffix(f"_{function.processor}")
        return cls(function, examples.get(source, examples[name]))

    def is_long(self, extent: Size, least: int) -> bool:
        """For a choice whose answer for a long axis is fair at any length."""
        if typical(extent, {}) < least:
            return False
        is_short = typical(extent, self.examples) < least
        if is_short:
            self._assume(least - 1 - extent)
        return not is_short

    def is_at_most(self, extent: Size, most: int) -> bool:
        """For a choice that each call's own sizes must decide, whatever the examples were."""
        is_short = typical(extent, self.examples) <= most
        if not isinstance(extent, int):
            self._assume(most - extent if is_short else extent - most - 1)
        return is_short

    def _assume(self, nonnegative: Size) -> None:
        if nonnegative not in self.function.tuned_for:
            self.function.tuned_for += (nonnegative,)
