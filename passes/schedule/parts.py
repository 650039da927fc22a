"""Schedules the parts of one kernel. Those that need nothing of each other share their phases."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fxmlir.dialects import kernel
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BF16, F32
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import products
from fxmlir.dialects.kernel.analysis import Nest
from fxmlir.passes import space
from fxmlir.passes.schedule import lowering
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
from fxmlir.passes.schedule.matmul import block_registers, stage_left_operand, weights
from fxmlir.passes.space import Illegal, Output, Space, Subgraph, checks
from fxmlir.passes.space.indices import AxisFactored

_ARRANGE = {"cpu": choose_vectors.vectorize, "gpu": choose_tiles.tile}  # by the target's processor
_ARRANGE_BLOCKED = {**_ARRANGE, "cpu": choose_vectors.vectorize_blocked}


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
        self.context = lowering.LoweringContext(buffers, self.target, fast)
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
        if found.only_multiplies:
            style, parallel = weights.arrange(found, target)
        else:
            style, parallel = styles.choose(found, target, self.lengths, short)
        parallel = [*parallel, *(axis for axis in short if axis in found.parallel)]
        names, op = (
            lowering.axis_names(found, parallel),
            lowering.lower(found, style, parallel, self.context),
        )
        nests = [
            reshape_nests.coalesce(unroll_short_axis.unroll(op, [names[axis] for axis in short]))
        ]
        if found.only_multiplies and target.processor == "cpu":
            nests = stage_left_operand.stage_left(nests[0], self.function)
        return [piece for nest in nests for piece in reshape_nests.separate(nest)]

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
        arrange = (_ARRANGE_BLOCKED if nest.dots else _ARRANGE)[self.target.processor]
        nest = block_registers.block(nest, self.target, self.rows) if nest.dots else nest
        arrange(nest, self.target)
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

    def has_many_rows(self, value: ir.Value) -> bool:
        """Whether it is a product whose number of rows is chosen at run time, and is large now."""
        definition = self.subgraph.definitions[value]
        if definition.name != "fx.contract" or self.target.processor != "cpu":
            return False
        batch, rows, columns = definition.type.shape
        depth = self.subgraph.definitions[definition.operands[0]].type.shape[2]
        is_plain = batch == 1 and isinstance(columns * depth, int) and columns != 0
        may_be_many = not self.subgraph.sizes.nonnegative(products.FEW_ROWS - rows)
        is_choice = is_plain and may_be_many and definition.type.dtype.is_float
        return is_choice and not self.rows.is_at_most(rows, products.FEW_ROWS)

    def narrowed(self, value: ir.Value) -> ir.Value | None:
        """The bfloat16 value that it widens, if the processor can multiply those."""
        definition = self.subgraph.definitions[value]
        is_cast = definition.name == "fx.cast" and products.BFLOAT16_DOT in self.target.features
        source = definition.operands[0] if is_cast else None
        return source if source and types.tensor_of(source).dtype is BF16 else None

    def in_memory(self, value: ir.Value, copies: list[Output]) -> tuple[ir.Value, list[Size]]:
        """A buffer that holds a matrix, with its offset and strides. It may add to `copies`."""
        type_, walk = types.tensor_of(value), space.Walk(self.subgraph, {}, None)
        try:
            point = walk.visit(value, index := tuple(map(walk.new_index, type_.shape)))
        except AxisFactored:
            point = None
        if point and point.buffer is not None and not walk.space.gathered:
            steps = [expr.stride_of(point.offset, str(i)) or 0 for i in index[1:]]
            start = point.offset - expr.dot(index[1:], steps)
            is_forward = all(self.subgraph.sizes.nonnegative(step) for step in steps)
            if is_forward and not walk.space.axes_of([start]):
                return self.buffers[point.buffer], [start, *steps]
        copies.append(copy := Output(value, type_))
        self.buffers[copy] = self.scratch(type_)
        return self.buffers[copy], [0, *type_.strides[1:]]

    def call_library(self, value: ir.Value) -> None:
        """Leaves a product in scratch memory, from where its users then load it."""
        definition, copies = self.subgraph.definitions[value], list[Output]()
        narrow = [x for x in map(self.narrowed, definition.operands) if x is not None]
        operands = narrow if len(narrow) == 2 else definition.operands
        with definition.op.location:
            (left, left_at), (right, right_at) = (self.in_memory(x, copies) for x in operands)
            self.store([copies])
            _, rows, depth = (type_ := types.tensor_of(operands[0])).shape
            result = self.buffers[value] = self.scratch(replace(definition.type, dtype=type_.dtype))
            is_onednn = products.FAST_ONEDNN in self.target.features and type_.dtype is F32
            attrs = {"sizes": [rows, definition.type.shape[2], depth], "phase": self.phase}
            attrs |= {"left": left_at, "right": right_at, "library": kernel.LIBRARIES[is_onednn]}
            ops.create("kernel.product", [], [result, left, right], attrs)
        self.phase += 1

    def add_parts(self, parts: Sequence[Sequence[Output]], values: dict[ir.Value, None]) -> None:
        """Independent ones. `values` is the subgraph's `inside`, less any library's products."""
        wanted = {value for outputs in parts for output in outputs for value in output.values}
        wanted |= self.subgraph.ancestors(wanted)
        for value in [v for v in values if v in wanted and self.has_many_rows(v)]:
            self.call_library(value)
            del values[value]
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
