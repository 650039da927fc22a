"""Lowers the parts of one kernel. Those that need nothing of each other share their phases."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.kernel.views import FunctionOp
from fxmlir.passes import space
from fxmlir.passes.schedule import kinds, points
from fxmlir.passes.schedule.example_sizes import ExampleSizes
from fxmlir.passes.schedule.loop import lower_space
from fxmlir.passes.space import Illegal, Output, Space, Subgraph, checks


def writes_visibly(part: Iterable[Output], target: Target) -> bool:
    """Whether it writes an argument, which the caller may look at after an error.

    A GPU's failed check destroys its context, and with it every tensor.
    """
    tensors = (output.target for output in part if output.target is not None)
    return target.arithmetic == "cpu" and any(ops.producer(x) is None for x in tensors)


class Scheduler:
    """Fills a function in kernel form. `buffers` has its argument for each tensor and output."""

    def __init__(
        self,
        function: FunctionOp,
        subgraph: Subgraph,
        buffers: dict[Any, ir.Value],
        examples: Mapping[str, int],
    ) -> None:
        self.function = function
        self.target = subgraph.target
        self.buffers = buffers
        self.subgraph = replace(subgraph, layout=self.layout)
        fast = function.has_fast_numerics
        self.context = points.LoweringContext(buffers, self.target, fast)
        # Under fast numerics a nest's style decides what contracts, so examples must not choose it.
        self.sizes = ExampleSizes(function, {} if fast else examples)
        self.rows = ExampleSizes(function, examples)  # they change no bit of a product
        self.phase = 0  # the first that is free

    def layout(self, value: ir.Value) -> Tensor:
        return types.tensor_of(self.buffers[value])

    def scratch(self, type_: Tensor) -> ir.Value:
        return ops.body(self.function.op).add_argument(types.to_ir(type_), ir.Location.current)

    def spaces(self, part: Sequence[Output]) -> list[Space]:
        found = space.plan(self.subgraph, part)
        for check in checks.missed_by(found, part):
            if check not in self.context.passed:
                # `fuse` has seen to it that this is legal, but for the kernels of older archives.
                with contextlib.suppress(Illegal):
                    output = checks.only_checking(check, part, self.subgraph)
                    found += space.plan(self.subgraph, [output])
        return found

    def store(self, parts: Sequence[Sequence[Output]]) -> None:
        """Gives these parts the next phase, or the next two if one has partial results."""
        spaces = [found for outputs in parts for found in self.spaces(outputs)]
        first = self.phase
        for found in spaces:
            before = len(self.function.steps)
            if found.products:
                kinds.lower(found, self.context, self.rows)
            else:
                lower_space.lower(found, self.context, self.sizes, 0)
            for step in self.function.steps[before:]:
                step.phase += first
                self.phase = max(self.phase, step.phase + 1)

    def has_products(self, part: Sequence[Output]) -> bool:
        values = [value for output in part for value in output.values]
        computed = (
            x for x in (*values, *self.subgraph.ancestors(values)) if x in self.subgraph.inside
        )
        return any(self.subgraph.definitions[x].traits.is_product for x in computed)

    def add_parts(self, parts: Sequence[Sequence[Output]]) -> None:
        """Independent ones."""
        self.check_first(parts)
        self.store(parts)

    def check_first(self, parts: Sequence[Sequence[Output]]) -> None:
        """Makes the checks of the parts that multiply or write to arguments, in their own phase.

        A kernel stops after a phase that fails. So for `total.add_(table[rows])`:

            phase 0    for i:     check rows[i]
            phase 1    for i, j:  total[i, j] += table[rows[i], j]

        `fuse` leaves none there that needs a reduction, unless the caller cannot see the write.
        """
        chosen = (p for p in parts if writes_visibly(p, self.target) or self.has_products(p))
        due = [
            checks.only_checking(check, part, self.subgraph)
            for part in chosen
            for check in checks.of(part, self.subgraph)
            if not self.subgraph.needs_a_fold(check)
        ]
        if due:
            self.store([[output] for output in due])
            self.context.passed.update(output.value for output in due)
