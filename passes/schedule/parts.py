"""Schedules the parts of one kernel. Those that need nothing of each other share their phases."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.kernel.analysis import Nest
from fxmlir.passes import space
from fxmlir.passes.schedule import lowering, points
from fxmlir.passes.schedule.loop import (
    choose_chunks,
    merge_into_tables,
    reshape_nests,
    split_reductions,
    styles,
    unroll_short_axis,
)
from fxmlir.passes.schedule.loop.cpu import choose_vectors, stream_tensors, unroll_and_jam
from fxmlir.passes.schedule.loop.gpu import choose_tiles
from fxmlir.passes.space import Illegal, Output, Space, Subgraph, checks

_ARRANGE = {"cpu": choose_vectors.vectorize, "gpu": choose_tiles.tile}  # by the target's processor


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
        function: ir.Operation,
        subgraph: Subgraph,
        buffers: dict[Any, ir.Value],
        examples: Mapping[str, int],
        by_value: Sequence[ir.Value],
        *,
        fast: bool,
    ) -> None:
        self.function, self.target, self.buffers = function, subgraph.target, buffers
        self.subgraph = replace(subgraph, layout=self.layout)
        self.context = points.LoweringContext(buffers, self.target, fast)
        self.lengths = styles.Lengths({} if fast else examples)
        self.rows = styles.Lengths(
            examples, self.lengths.suits
        )  # for choices by a call's own sizes
        self.by_value = by_value
        self.phase = 0  # the first that is free

    def layout(self, value: ir.Value) -> Tensor:
        return types.tensor_of(self.buffers[value])

    def scratch(self, type_: Tensor) -> ir.Value:
        return ops.body(self.function).add_argument(types.to_ir(type_), ir.Location.current)

    def as_groups(self, found: Space) -> Nest | None:
        """In rows, if `split_reductions` will then make columns of the channels in each."""
        nest = reshape_nests.coalesce(lowering.lower(found, "rows", found.parallel, self.context))
        if choose_chunks.channel_of_groups(nest):
            return nest
        nest.op.erase()
        return None

    def nests(self, found: Space) -> list[Nest]:
        target, short = self.target, unroll_short_axis.short_axes(found, self.target)
        if short and short == found.inner[1:][-1:] and (nest := self.as_groups(found)):
            return [nest]
        style, parallel = styles.choose(found, target, self.lengths, short)
        parallel = [*parallel, *(axis for axis in short if axis in found.parallel)]
        names, op = (
            lowering.axis_names(found, parallel),
            lowering.lower(found, style, parallel, self.context),
        )
        unrolled = unroll_short_axis.unroll(op, [names[axis] for axis in short])
        return list(reshape_nests.separate(reshape_nests.coalesce(unrolled)))

    def split(self, nest: Nest) -> list[Nest]:
        arguments = ops.body(self.function).arguments
        before, phases = (
            len(arguments),
            split_reductions.split(nest, self.function, self.target, self.rows),
        )
        if nest.table is None:
            return phases
        return merge_into_tables.hand_on(
            nest.table, phases, list(ops.body(self.function).arguments)[before:]
        )

    def arrange(self, nest: Nest) -> Nest:
        """Only the op and the phase of what it returns are up to date."""
        _ARRANGE[self.target.processor](nest, self.target)
        return nest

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
        spaces = (found for outputs in parts for found in self.spaces(outputs))
        nests = [nest for found in spaces for nest in self.nests(found)]
        nests = merge_into_tables.tabulate(nests, self.target, self.by_value)
        nests = [phase for nest in nests for phase in self.split(nest)]
        if self.target.processor == "cpu":
            nests = [piece for nest in nests for piece in unroll_and_jam.jam(nest)]
            nests = stream_tensors.marked(nests)
        nests = list(map(self.arrange, nests))
        start = self.phase - min((nest.phase for nest in nests), default=0)
        for nest in nests:
            attributes.put(nest.op, "phase", start + nest.phase)
            self.phase = max(self.phase, start + nest.phase + 1)

    def add_parts(self, parts: Sequence[Sequence[Output]]) -> None:
        """Independent ones."""
        self.check_before_writing(parts)
        self.store(parts)

    def check_before_writing(self, parts: Sequence[Sequence[Output]]) -> None:
        """Makes the checks of the parts that write to arguments, in a phase of their own.

        A kernel stops after a phase that fails. So for `total.add_(table[rows])`:

            phase 0    for i:     check rows[i]
            phase 1    for i, j:  total[i, j] += table[rows[i], j]

        `fuse` leaves none there that needs a reduction, unless the caller cannot see the write.
        """
        writing = (part for part in parts if writes_visibly(part, self.target))
        due = [
            checks.only_checking(check, part, self.subgraph)
            for part in writing
            for check in checks.of(part, self.subgraph)
            if not self.subgraph.needs_a_fold(check)
        ]
        if due:
            self.store([[output] for output in due])
            self.context.passed.update(output.value for output in due)
