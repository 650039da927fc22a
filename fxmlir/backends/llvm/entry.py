"""A kernel's functions: its entry point, which each thread calls, and one for each nest or grid."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxmlir.backends.interface import TEAM_BARRIER, TEAM_SIZE, TEAM_STATUS
from fxmlir.backends.llvm import blocks, control, jit, loops, tables, workspace
from fxmlir.backends.llvm.blocks.values import Values
from fxmlir.backends.llvm.control import Externals, pointer_type
from fxmlir.backends.llvm.emitter import NestEmitter
from fxmlir.backends.llvm.instructions import Instructions
from fxmlir.backends.llvm.lanes import Lanes, apply, constant, lanes_type, where
from fxmlir.backends.llvm.memory import Buffers
from fxmlir.backends.llvm.position import Position
from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import I64
from fxmlir.dialects.fx import program, traits
from fxmlir.dialects.kernel import analysis
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.blocks import Grid, grids
from fxmlir.dialects.kernel.views import FunctionOp

_MANY_ROWS = 8  # for each thread


def _shared_function(name: str) -> ir.Operation:
    """`name(block, status, share, shares, threads)`, which is to do one share of some work."""
    word = lanes_type(I64, 0)
    function = ops.create_function(name, [pointer_type(), pointer_type(), word, word, word])
    attributes.put(function, "llvm.passthrough", ["noinline"])
    return function


def _read_only(source: ir.Operation, nest: NestAnalysis) -> set[ir.Value]:
    """The nest's buffers that are inputs, in every row of its table."""
    roles, arguments = FunctionOp(source).roles, ops.body(source).arguments
    own = {op.operands[0].arg_number for op in nest.accesses}
    columns = zip(*nest.table.buffers, strict=True) if nest.table else ([at] for at in own)
    return {arguments[x[0]] for x in columns if all(roles[at] == "in" for at in x)}


def _sizes(block: ir.Value, source: FunctionOp) -> dict[str, Lanes]:
    slots = (control.element(block, I64, i) for i in itertools.count(len(source.arguments)))
    return {symbol: control.load(next(slots), I64) for symbol in source.symbols}


def _nest(function: ir.Operation, nest: NestAnalysis, externals: Externals) -> None:
    block, status, *numbers = ops.body(function).arguments
    share, shares, threads = (Lanes(number, I64, 0) for number in numbers)
    outside = Position(_sizes(block, nest.function), nest.ranges)
    instructions = Instructions(nest.body, externals, fast=nest.function.has_fast_numerics)
    with (
        workspace.provided(function, status, externals) as arrays,
        tables.over_rows(nest, function, outside, share, shares) as row,
    ):
        places = {x: control.element(block, I64, at) for x, at in row.positions.items()}
        addresses = {x: control.load_pointer(place) for x, place in places.items()}
        buffers = Buffers(nest, addresses, _read_only(nest.function.op, nest), threads)
        NestEmitter(nest, arrays, buffers, status, instructions).emit(row.outside, *row.items)
        buffers.finish(row.outside)


def _grid(function: ir.Operation, grid: Grid, externals: Externals) -> None:
    block, status, *numbers = ops.body(function).arguments
    source = grid.function
    outside = Position(_sizes(block, source), grid.ranges)
    body = grid.body
    accesses = (op for op in body if op.name in ("kernel.load", "kernel.store"))
    touched = dict.fromkeys(op.operands[0] for op in accesses)
    read_only = {x for x in touched if source.roles[x.arg_number] == "in"}
    addresses = {
        x: control.load_pointer(control.element(block, I64, x.arg_number)) for x in touched
    }
    instructions = Instructions(body, externals, fast=source.has_fast_numerics)
    values = Values(instructions, addresses, read_only)
    share = loops.share(outside.index(grid.programs), *(Lanes(n, I64, 0) for n in numbers[:2]))
    with workspace.provided(function, status, externals) as arrays:
        blocks.GridEmitter(grid, arrays, values, status).emit(outside, *share)


def _step(name: str, step: NestAnalysis | Grid, externals: Externals) -> None:
    function = _shared_function(name)
    with ir.InsertionPoint(ops.body(function)):
        if isinstance(step, Grid):
            _grid(function, step, externals)
        else:
            _nest(function, step, externals)
    ops.finish_function(function, [])


def _phase(name: str, steps: Sequence[NestAnalysis | Grid], externals: Externals) -> None:
    """Each step is a function of its own, so that the arrays on their stacks do not add up."""
    if len(steps) == 1:
        _step(name, steps[0], externals)
        return
    function = _shared_function(name)
    for number, step in enumerate(steps):
        _step(f"{name}_{number}", step, externals)
        with ir.InsertionPoint(ops.body(function)):
            control.call(f"{name}_{number}", [], *ops.body(function).arguments)
    ops.finish_function(function, [])


def _unless_failed(status: ir.Value, *, writes: bool) -> contextlib.AbstractContextManager[Any]:
    """Around a phase. A kernel that `writes` to its arguments must not go on after a failure."""
    if not writes:
        return contextlib.nullcontext()
    return control.only_if(apply("eq", control.load(status, I64), 0))


@dataclass(frozen=True)
class _Phase:
    name: str  # of its function
    group: tuple[int, int] | None  # its nests' `by_row`, if all its steps have the same
    rows: expr.Size

    @classmethod
    def of(cls, name: str, steps: Sequence[NestAnalysis | Grid]) -> "_Phase":
        first = steps[0]
        groups = {step.by_row if isinstance(step, NestAnalysis) else None for step in steps}
        if len(groups) > 1 or not isinstance(first, NestAnalysis) or first.by_row is None:
            return cls(name, None, 0)
        return cls(name, first.by_row, first.volume(first.parallel[: first.by_row[1]]))


class _Entry:
    """Emits the calls of a kernel's phases, as one thread makes them."""

    def __init__(self, function: ir.Operation, source: ir.Operation, *, threaded: bool) -> None:
        self.block, self.team, thread = ops.body(function).arguments
        self.source = FunctionOp(source)
        self.status = control.element(self.team, I64, TEAM_STATUS)
        team_size = control.load(control.element(self.team, I64, TEAM_SIZE), I64)
        self.thread = Lanes(thread, I64, 0) if threaded else constant(0, I64)
        self.threads = team_size if threaded else constant(1, I64)

    def wait_for_all(self) -> None:
        with control.only_if(self.threads > 1):
            barrier = control.load_pointer(control.element(self.team, I64, TEAM_BARRIER))
            control.call_at(barrier, self.team)

    def call(self, phase: _Phase, share: Lanes, shares: Lanes) -> None:
        with _unless_failed(self.status, writes="inout" in self.source.roles):
            numbers = share.ir, shares.ir, self.threads.ir
            control.call(phase.name, [], self.block, self.status, *numbers)

    def call_by_row(self, phases: Sequence[_Phase]) -> None:
        """A share is one row if the threads get about as many each, and else one thread's."""
        ranges = program.ranges_of(self.source.symbols)
        rows = Position(_sizes(self.block, self.source), ranges).index(phases[0].rows)
        is_even = apply("eq", apply("rem", rows, self.threads), 0)
        by_row = is_even | (rows >= self.threads * _MANY_ROWS)
        shares = where(by_row, rows, self.threads)
        begin, end = loops.share(shares, self.thread, self.threads)
        with control.loop(begin, end) as share:
            for phase in phases:
                if phase is not phases[0]:
                    with control.only_if(apply("xor", by_row, 1)):
                        self.wait_for_all()
                self.call(phase, share, shares)

    def emit(self, phases: Sequence[_Phase]) -> Lanes:
        """Returns the status."""
        for _, grouped in itertools.groupby(phases, lambda phase: phase.group or phase.name):
            first, *others = grouped
            if first is not phases[0]:
                self.wait_for_all()
            if others:
                self.call_by_row([first, *others])
            else:
                self.call(first, self.thread, self.threads)
        return control.load(self.status, I64)


def emit(source: ir.Operation, *, threaded: bool) -> Externals:
    """A module whose function `address` returns that of `entry(block, team, thread)`."""
    externals = Externals(ir.Module.create())
    with ir.InsertionPoint(externals.module.body):
        phases = []
        for number, steps in enumerate(analysis.phases(source)):
            phases.append(_Phase.of(f"phase{number}", steps))
            _phase(phases[-1].name, steps, externals)
        entry = ops.create_function("entry", [pointer_type(), pointer_type(), lanes_type(I64, 0)])
        with ir.InsertionPoint(ops.body(entry)):
            status = _Entry(entry, source, threaded=threaded).emit(phases)
        ops.finish_function(entry, [status.ir])
        jit.export(entry)
    return externals


def _nest_work(nest: NestAnalysis) -> expr.Size:
    """Roughly how many scalar ops a nest performs."""
    costs = {op: traits.of(op.name).cost for op in nest.body}
    costs |= dict.fromkeys(nest.named("arith.truncf"), 4)
    for op in nest.accesses:
        costs[op] = 4 if nest.lane_stride(op) in (0, 1) else 32
    each = sum(nest.reach(op) * cost for op, cost in costs.items() if nest.axes[op])
    return sum(nest.for_each_row(each))


def work(function: ir.Operation) -> expr.Size:
    """Likewise for a whole kernel."""
    return sum(map(_nest_work, analysis.nests(function))) + sum(map(blocks.work, grids(function)))
