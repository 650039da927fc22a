"""Emits one nest: its stages in order, and each value where it is first needed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

from fxmlir.backends.llvm import control, loops
from fxmlir.backends.llvm.cached import CachedValue
from fxmlir.backends.llvm.instructions import Instructions
from fxmlir.backends.llvm.lanes import Lanes, apply, constant
from fxmlir.backends.llvm.memory import Buffers
from fxmlir.backends.llvm.position import Position
from fxmlir.backends.llvm.reductions import Reductions
from fxmlir.backends.llvm.scans import Scans
from fxmlir.backends.llvm.workspace import Workspace
from fxmlir.dialects import fx, kernel
from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, I64
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.fx import traits
from fxmlir.dialects.kernel import stages
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.stages import Loop, Stage
from fxmlir.dialects.kernel.views import CheckOp, ScalarOp, Style


class NestEmitter:
    def __init__(
        self,
        nest: NestAnalysis,
        workspace: Workspace,
        buffers: Buffers,
        status: ir.Value,
        instructions: Instructions,
    ) -> None:
        self.nest, self.workspace, self.buffers = nest, workspace, buffers
        self.status, self.instructions = status, instructions
        self.vectors, self.outermost = nest.vectors, stages.of(nest)
        looped = stages.vector_stages(nest, self.outermost)
        self.vector_loops = dict(zip(looped, self.vectors.loops, strict=True))
        self.reductions = Reductions(nest, self.vectors, workspace)
        self.scans = Scans(self.reductions, instructions)
        self.finished: set[ir.Operation] = set()  # reductions whose results lie in a strip
        row_loops = stages.all_loops(self.outermost)
        self.cached_by = {
            op: row_loops[number]
            for op in nest.body
            if (number := ScalarOp(op).cached_by) is not None
        }
        self.cached_rows: dict[ir.Operation, CachedValue] = {}
        self.hoisted: dict[ir.Operation, CachedValue] = {}  # those that are computed by now
        self.hoisted_for = control.allocate(workspace.function, I64, 1)  # a position, or -1
        self.open_loops: list[Loop] = []  # those that are being emitted

    def emit(self, outside: Position, begin: Lanes, end: Lanes) -> None:
        """A range of the nest's items."""
        control.store(self.hoisted_for, constant(-1, I64))
        with loops.over_items(self.nest, outside, begin, end) as here:
            self.run(self.outermost, here)

    # Stages

    def run(self, level: Sequence[Stage], here: Position) -> None:
        for stage in level:
            if level is self.outermost:
                self.hoist_strips(list(stages.tasks_in([stage])), here)
            for op in stage.reductions:
                self.reductions.start(op, here, self.lanes_of(op))
                self.finished.discard(op)
            for loop in stage.loops:
                self.open_loops.append(loop)
                self.loop(loop, here)
                self.open_loops.pop()
            for op in stage.reductions:
                self.reductions.accumulators[op].finish()
                if self.nest.across is None:
                    here.values[op] = self.reductions.result(op, here)
                else:
                    self.finished.add(op)
            guards = [task for task in stage.tasks if task.name == "kernel.guard"]
            with contextlib.ExitStack() as guarded:
                for guard in guards:
                    (condition,) = self.nest.sources(guard)
                    guarded.enter_context(control.only_if(self.value(condition, here)))
                tasks = [task for task in stage.tasks if task not in guards]
                self.run_tasks(stage, tasks, here.inside({}) if guards else here)
            for op in (task for task in stage.tasks if traits.of(task.name).reduces):
                self.reductions.accumulators[op].step()

    def run_tasks(self, stage: Stage, tasks: Sequence[ir.Operation], here: Position) -> None:
        if tasks and self.nest.across is None:
            self.perform_all(tasks, here)
        elif tasks:
            self.hoist(tasks, here)
            body = functools.partial(self.perform_all, tasks)
            loops.in_vectors(self.nest, self.vectors, self.vector_loops[stage], here, body)

    def lanes_of(self, reduction: ir.Operation) -> int:
        """Of the vector loop in which it takes in its terms, or 0 if it takes them one by one."""
        found = (loop for stage, loop in self.vector_loops.items() if reduction in stage.tasks)
        return next((self.vectors.lanes[loop.axis] for loop in found), 0)

    def loop(self, loop: Loop, here: Position) -> None:
        self.hoist(tasks := list(stages.tasks_in(loop.stages)), here)
        for op in self.nest.scans_in(loop.axis, tasks) if loop.is_innermost else ():
            self.scans.start(op, here)
        if self.nest.style is Style.ROWS and loop.is_innermost:
            (stage,) = loop.stages
            body = functools.partial(self.pass_over_row, stage)
            loops.in_vectors(self.nest, self.vectors, self.vector_loops[stage], here, body)
        else:
            with loops.over_axis(self.nest, loop.axis, here) as inside:
                self.run(loop.stages, inside)

    def pass_over_row(self, stage: Stage, here: Position) -> None:
        """One vector of it."""
        domain = self.nest.domain(stage.tasks[0])
        passes = [x for x in self.vector_loops if self.nest.domain(x.tasks[0]) == domain]
        self.buffers.prefetch_next_row(here, domain, passes.index(stage), len(passes))
        self.run([stage], here)

    # Tasks

    def perform_all(self, tasks: Sequence[ir.Operation], here: Position) -> None:
        nest, domain = self.nest, self.nest.domain(tasks[0])
        cached = [op for op in self.cached_by if nest.domain(op) == domain]
        for op in cached:
            if op in self.cached_rows and self.cached_by[op] not in self.open_loops:
                here.values[op] = self.cached_rows[op].load(here)
        needed = self.recall(tasks, here)
        here.values.update(self.buffers.load_transposed(here))
        for op in (op for op in cached if op in needed and self.cached_by[op] in self.open_loops):
            self.cache(op, here)
        # Every load comes before a store that may overwrite it.
        operands = {task: [self.value(x, here) for x in nest.sources(task)] for task in tasks}
        for group in self.buffers.interleaved([x for x in tasks if x.name == "kernel.store"], here):
            self.buffers.store_together(group, here, [operands.pop(task)[0] for task in group])
        for task, values in operands.items():
            with task.location:
                self.perform(task, here, *values)

    def recall(self, roots: Sequence[ir.Operation], here: Position) -> set[ir.Operation]:
        """Loads what these ops need from strips. Returns all that they need."""
        needed = set(self.nest.cone(roots, stop="kernel.reduce"))
        for op in (op for op in self.nest.reductions if op in needed and op in self.finished):
            here.values[op] = self.reductions.result(op, here)
        for op in (op for op in self.hoisted if op in needed):
            here.values[op] = self.hoisted[op].load(here)
        return needed

    def cache(self, op: ir.Operation, here: Position) -> None:
        if op not in self.cached_rows:
            self.cached_rows[op] = CachedValue(self.nest, op, self.workspace)
        self.cached_rows[op].store(here, self.value(op, here))

    def perform(self, task: ir.Operation, here: Position, x: Lanes, *indices: Lanes) -> None:
        match task.name:
            case "kernel.store":
                self.buffers.store(
                    task, here, x, dict(zip(kernel.index_operands(task), indices, strict=True))
                )
            case "kernel.reduce":
                self.reductions.accumulate(task, here, x)
            case "kernel.check":
                failed = apply("xor", x, 1)
                with control.only_if((failed if here.mask is None else failed & here.mask).any()):
                    code = 1 + fx.ERRORS.index(CheckOp(task).error)
                    control.store(self.status, constant(code, I64))
            case name:
                raise Unsupported(f"the CPU back end has no code for '{name}'")

    # Values

    def hoist(self, tasks: Sequence[ir.Operation], here: Position) -> None:
        """Emits, outside the coming loop, what does not vary in it."""
        nest, bound = self.nest, here.names.keys()
        needed = set(nest.cone(tasks, stop="kernel.reduce")).difference(nest.reductions)
        for op in nest.body:
            if op in needed and nest.axes[op] <= bound:
                self.value(op, here)

    def hoist_strips(self, tasks: Sequence[ir.Operation], here: Position) -> None:
        """Computes their hoisted values. Without inner loops, the last item's may still hold."""
        nest, needed = self.nest, self.nest.cone(tasks, stop="kernel.reduce")
        due = (op for op in needed if ScalarOp(op).hoisted and op not in self.hoisted)
        arrays = {op: CachedValue(nest, op, self.workspace) for op in due}
        if not arrays:
            return

        def fill(at: Position) -> None:
            self.recall(list(arrays), at)
            for op, array in arrays.items():
                array.store(at, self.value(op, at))

        axes = [a for a in nest.parallel[:-1] if any(a in nest.axes[op] for op in arrays)]
        strides = types.contiguous_strides([nest.extents[axis] for axis in axes])
        place = here.index(expr.dot(list(map(expr.symbol, axes)), strides))
        is_stale = apply("ne", place, control.load(self.hoisted_for, I64))
        with contextlib.nullcontext() if nest.inner else control.only_if(is_stale):
            control.store(self.hoisted_for, place)
            loops.in_vectors(nest, self.vectors, self.vectors.loops[0], here, fill)
        self.hoisted |= arrays

    def value(self, op: ir.Operation, here: Position) -> Lanes:
        compute = functools.partial(self.compute, here)
        return self.nest.evaluate(op, here.values, compute, here.open_conditions)

    def compute(self, here: Position, op: ir.Operation, operands: list[Lanes]) -> Lanes:
        if not op.name.startswith("kernel."):
            return self.instructions.emit(op, operands)
        if op.name == "kernel.scan":
            return self.scans.advance(op, here, operands[0])
        indices = dict(zip(kernel.index_operands(op), operands, strict=True))
        match op.name:
            case "kernel.index":
                return here.index(kernel.offset(op), indices)
            case "kernel.when":
                return here.condition(op, indices) or constant(1, BOOL)
            case "kernel.load":
                return self.buffers.load(op, here, indices)
        raise Unsupported(f"the CPU back end has no code for '{op.name}'")
