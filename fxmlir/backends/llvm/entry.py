"""A kernel's functions: its entry point, which each thread calls, and one for each nest or grid."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from fxmlir.backends.interface import TEAM_BARRIER, TEAM_SIZE, TEAM_STATUS, Interface
from fxmlir.backends.llvm import blocks, control, jit, loops, tables, workspace
from fxmlir.backends.llvm.blocks.values import Values
from fxmlir.backends.llvm.control import Externals, pointer_type
from fxmlir.backends.llvm.emitter import NestEmitter
from fxmlir.backends.llvm.instructions import Instructions
from fxmlir.backends.llvm.lanes import Lanes, apply, constant, lanes_type
from fxmlir.backends.llvm.memory import Buffers
from fxmlir.backends.llvm.position import Position
from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import I64
from fxmlir.dialects.fx import traits
from fxmlir.dialects.kernel import analysis
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.blocks import Grid, grids
from fxmlir.dialects.kernel.views import FunctionOp


def _shared_function(name: str) -> ir.Operation:
    """`name(block, status, thread, threads)`, which is to do one thread's share of some work."""
    word = lanes_type(I64, 0)
    function = ops.create_function(name, [pointer_type(), pointer_type(), word, word])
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
    thread, threads = (Lanes(number, I64, 0) for number in numbers)
    outside = Position(_sizes(block, nest.function), nest.ranges)
    instructions = Instructions(nest.body, externals, fast=nest.function.has_fast_numerics)
    with (
        workspace.provided(function, status, externals) as arrays,
        tables.over_rows(nest, function, outside, thread, threads) as row,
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
    share = loops.share(outside.index(grid.programs), *(Lanes(n, I64, 0) for n in numbers))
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


def emit(source: ir.Operation, *, threaded: bool) -> Externals:
    """A module whose function `address` returns that of `entry(block, team, thread)`."""
    externals = Externals(ir.Module.create())
    writes = "inout" in Interface.read(source).roles
    with ir.InsertionPoint(externals.module.body):
        phases = {f"phase{n}": nests for n, nests in enumerate(analysis.phases(source))}
        for name, nests in phases.items():
            _phase(name, nests, externals)
        entry = ops.create_function("entry", [pointer_type(), pointer_type(), lanes_type(I64, 0)])
        block, team, thread = ops.body(entry).arguments
        with ir.InsertionPoint(ops.body(entry)):
            status = control.element(team, I64, TEAM_STATUS)
            threads = control.load(control.element(team, I64, TEAM_SIZE), I64)
            share = (thread, threads.ir) if threaded else (constant(n, I64).ir for n in (0, 1))
            arguments = block, status, *share
            for number, name in enumerate(phases):
                if number and threaded:
                    _wait_for_all(team, threads)
                with _unless_failed(status, writes=writes):
                    control.call(name, [], *arguments)
            result = control.load(status, I64)
        ops.finish_function(entry, [result.ir])
        jit.export(entry)
    return externals


def _wait_for_all(team: ir.Value, threads: Lanes) -> None:
    with control.only_if(threads > 1):
        control.call_at(control.load_pointer(control.element(team, I64, TEAM_BARRIER)), team)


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
