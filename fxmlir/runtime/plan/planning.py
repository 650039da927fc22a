"""From a graph's IR to the table of steps that a module runs, which holds no IR.

An archive has its plans as pickles, so what only planning needs is imported when it is needed.
"""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import machine, torch_internals
from fxmlir.dialects import plan
from fxmlir.dialects.core import attributes, errors, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.core.target import CPU
from fxmlir.dialects.fx import native, program, sources
from fxmlir.dialects.fx.solving import Binding, Bindings
from fxmlir.report import NativeOp
from fxmlir.runtime.kernel import kernels
from fxmlir.runtime.plan import assembler, steps
from fxmlir.runtime.plan.runs import RunSite
from fxmlir.runtime.plan.steps import Step, Table

if TYPE_CHECKING:
    from fxmlir.dumps import Dumps
    from fxmlir.runtime.plan.origins import GraphIR, Origin


@dataclass(frozen=True)
class SoleRun:
    """A plan's only step, apart from arithmetic on sizes. Its tensors are all inputs."""

    site: RunSite
    pick_tensors: Callable[[list[Any]], list[Any]]  # from the inputs
    read_integers: Callable[[steps.Registers], list[Any]]
    sizes: slice  # the registers between the inputs and its results
    gives_result: bool  # whether the graph returns just its results, in their order


@dataclass(frozen=True)
class Plan:
    table: Table
    runs: Sequence[RunSite]
    host_steps: tuple[NativeOp, ...]  # for the report
    omits_guards: bool  # whether its caller must run export's guards on the inputs
    sole_run: SoleRun | None = None


def plan_of(
    root: GraphModule,
    *,
    strict: bool,
    graph: GraphIR | None = None,
    dumps: Dumps | None = None,
    owns_inputs: bool = False,
) -> Plan | None:
    """The plan of a module's graph, which is imported unless `graph` is its IR.

    With `owns_inputs`, each input is freed after its last use. Any graph goes through, so without
    `strict` a failure is a warning, and gives None.
    """
    from fxmlir.dumps import Dumps
    from fxmlir.runtime.plan.origins import GraphIR

    dumps = dumps or Dumps(None)
    try:
        with ir_context():
            if graph is None:
                graph = GraphIR.imported(root)
                dumps.start_again(graph.module)
            return _plan(graph, dumps, verify=strict, owns_inputs=owns_inputs)
    except Exception as error:
        if strict:
            raise
        problem = f"the graph has no plan, so it runs node by node: {errors.describe(error)}"
        warnings.warn(problem, stacklevel=2)
        return None


def _plan(graph: GraphIR, dumps: Dumps, *, verify: bool, owns_inputs: bool) -> Plan:
    from fxmlir.passes import manager

    module = graph.module.operation
    code = _note_overwrites(graph)
    dumps.after_edit("overwrites")
    manager.run(module, manager.PLAN_PIPELINE, verify=verify, after=dumps.after)
    (function,) = program.plans(module)
    origins = graph.origins(ops.walk(function))
    builder = _PlanBuilder(function, origins, owns_inputs=owns_inputs)
    table = builder.build()
    del code  # from here on the table's call sites hold it
    host_steps = _host_steps(function, origins)
    if dumps.report is not None:
        dumps.report = dataclasses.replace(dumps.report, host_steps=host_steps)
    return Plan(table, builder.runs, host_steps, builder.omits_guards, builder.sole_run())


def _note_overwrites(graph: GraphIR) -> list[kernels.Code]:
    """Says on each call which inputs its kernel may overwrite, unless the module shows that."""
    from fxmlir.passes.plan import known_overwrites

    module = graph.module.operation
    if program.Settings.read(module).device != "cpu":
        return []
    target = machine.actual(CPU, torch.device("cpu"), None)
    functions = {program.name_of(function): function for function in program.kernels(module)}
    held = []
    for op, origin in graph.origins(ops.children(program.graphs(module)[0])).items():
        kernel = kernels.behind(origin.node.target)
        if kernel is not None and origin.node.kwargs.get("target", "cpu") == "cpu":
            held.append(code := kernel.code())
            pairs = code.variants(target).overwrites(kernel.example_sizes(origin.node))
            if pairs != known_overwrites(op, functions):
                attributes.put(op, plan.OVERWRITES, pairs)
    return held


def _host_steps(
    function: ir.Operation, origins: Mapping[ir.Operation, Origin]
) -> tuple[NativeOp, ...]:
    """Those that check inputs and read their sizes, before any work is done, do not count."""

    def only_checks(step: ir.Operation) -> bool:
        return step.name == "plan.host" and not native.makes_tensors(step)

    work = (
        op for op in ops.children(function) if op.name == "plan.run" or plan.REASON in op.attributes
    )
    return tuple(
        NativeOp(
            origins[op].node.name,
            native.torch_name(plan.callee(op)),
            attributes.get(op, plan.REASON),
            sources.model_line(op.location),
        )
        for op in itertools.dropwhile(only_checks, work)
        if op.name != "plan.run"
    )


def _is_integer(value: ir.Value) -> bool:
    return isinstance(types.type_of(value), types.SymInt)


def _needed_symbols(function: ir.Operation) -> Bindings[ir.Value]:
    """Where a plan gets the symbols of each `fx.size`, and those that they are solved with."""
    body = ops.children(function)
    found = Bindings[ir.Value]()
    sizes = (types.type_of(op.result) for op in body if op.name == "fx.size")
    if not (needed := set(types.symbols_in(tuple(sizes)))):
        return found
    found.learn_inputs((value, types.type_of(value)) for value in ops.body(function).arguments)
    for op in body:
        if op.name in ("plan.host", native.PARAMETER, native.ATTRIBUTE):
            found.learn(op.result, types.type_of(op.result))
    for name in reversed(list(found)):
        if name in needed:
            needed |= expr.symbols(found[name].size)
        else:
            del found[name]
    return found


class _TableBuilder:
    """Gives each value a register, and makes the steps that stand for one node each."""

    def __init__(self, inputs: Sequence[ir.Value], origins: Mapping[ir.Operation, Origin]) -> None:
        self.origins = origins
        self.steps: list[Step] = []
        self.register_of: dict[ir.Value, int] = {}
        self.size = steps.MODULE + 1  # how many registers there are
        self.define(inputs)
        self.first_blank = self.size

    def new_registers(self, count: int) -> range:
        self.size += count
        return range(self.size - count, self.size)

    def define(self, values: Sequence[ir.Value]) -> range:
        registers = self.new_registers(len(values))
        self.register_of.update(zip(values, registers, strict=True))
        return registers

    def registers(self, values: Iterable[ir.Value]) -> list[int]:
        return [self.register_of[value] for value in values]

    def node_registers(self, op: ir.Operation) -> dict[Node, int]:
        return {x: self.register_of[value] for x, value in self.origins[op].operands(op).items()}

    def add_node(self, op: ir.Operation) -> None:
        node = self.origins[op].node
        site = None
        if op.name == "plan.launch":
            site = kernels.named(plan.callee(op)).direct_site(**node.kwargs)
        call = steps.call_node(node, self.node_registers(op), site)
        unpacks = plan.ITEMS in op.attributes or len(op.results) > 1
        self.steps.append(steps.store(call, self.define(list(op.results)), unpacks=unpacks))

    def table(self, read_result: steps.Reader) -> Table:
        return Table(tuple(self.steps), (None,) * (self.size - self.first_blank), read_result)


class _PlanBuilder(_TableBuilder):
    def __init__(
        self, function: ir.Operation, origins: Mapping[ir.Operation, Origin], *, owns_inputs: bool
    ) -> None:
        self.inputs = list(ops.body(function).arguments)
        super().__init__(self.inputs, origins)
        self.function = function
        self.owns_inputs = owns_inputs
        self.device = program.Settings.read(function.parent).device
        self.bindings = _needed_symbols(function)
        self.symbols: dict[str, int] = {}  # the register of each that is known by now
        self.weights: set[ir.Value] = set()
        self.borrowed = set() if owns_inputs else set(self.inputs)  # which no step can free
        self.runs: list[RunSite] = []
        self.omits_guards = False
        self.size_steps = 0  # how many steps only work out sizes

    def build(self) -> Table:
        *body, end = ops.children(self.function)
        self.solve_symbols(self.inputs)
        for at, op in enumerate(body):
            if op.name == "plan.run":
                self.add_run(op)
            elif op.name == "plan.free":
                if owned := [value for value in op.operands if value not in self.borrowed]:
                    self.steps.append(steps.free(self.registers(owned)))
            elif op.name == "fx.size":
                self.add_size(op.result)
            elif op.name in plan.LOOKUPS:
                if op.result not in self.weights and ops.is_used(op.result):
                    self.look_up_weights(body[at:])
            elif self.is_guard_of_inputs(op):
                self.omits_guards = True
                self.borrowed.add(op.result)
                self.define([op.result])
            else:
                self.add_node(op)
                self.solve_symbols(list(op.results))
        return self.table(steps.reader(self.origins[end].node.args[0], self.node_registers(end)))

    def is_guard_of_inputs(self, op: ir.Operation) -> bool:
        """A module runs it only for inputs that are unlike the last."""
        node = self.origins[op].node
        if self.owns_inputs or (node.op, node.target) != ("call_module", torch_internals.GUARDS):
            return False
        return list(node.args) == list(node.graph.find_nodes(op="placeholder"))

    def look_up_weights(self, rest: Sequence[ir.Operation]) -> None:
        """All at once, as far as the next step that could replace one."""
        paths: dict[ir.Value, str] = {}
        for op in rest:
            if attributes.get(op, native.EFFECT) == native.UNKNOWN:
                break
            if op.name in (native.PARAMETER, native.ATTRIBUTE) and ops.is_used(op.result):
                paths[op.result] = attributes.get(op, "py.target")
        self.steps.append(steps.look_up(list(paths.values()), self.define(list(paths)).start))
        self.weights.update(paths)
        self.borrowed.update(paths)
        self.solve_symbols(list(paths))

    def solve_symbols(self, holders: Sequence[ir.Value]) -> None:
        """Those that these values give. An op in place may change a shape later."""
        for name, binding in self.bindings.items():
            if binding.holder in holders:
                (result,) = self.new_registers(1)
                holder = self.register_of[binding.holder]
                others = {
                    other: self.symbols[other] for other in expr.symbols(binding.size) - {name}
                }
                without_ir = Binding(holder, binding.dim, binding.size, binding.is_stride)
                self.steps.append(steps.solve_symbol(name, without_ir, holder, others, result))
                self.size_steps += 1
                self.symbols[name] = result

    def add_size(self, value: ir.Value) -> None:
        type_ = types.type_of(value)
        assert isinstance(type_, types.SymInt)
        if (register := self.symbols.get(str(type_.value))) is not None:
            self.register_of[value] = register
            return
        symbols = {name: self.symbols[name] for name in expr.symbols(type_.value)}
        compute = steps.evaluate(type_.value, symbols)
        self.steps.append(steps.store(compute, self.define([value]), unpacks=False))
        self.size_steps += 1

    def add_run(self, run: ir.Operation) -> None:
        *body, end = ops.children(run)
        integers = list(filter(_is_integer, run.operands))
        weights = [x for x in run.operands if x in self.weights and not _is_integer(x)]
        others = [x for x in run.operands if x not in self.weights and not _is_integer(x)]
        operands = [*others, *weights, *integers]
        freed = {value for step in body if step.name == "plan.free" for value in step.operands}
        consumed = freed.intersection(others) - self.borrowed

        nodes = _TableBuilder(operands, self.origins)  # for a call that cannot be native
        for step in body:
            if step.name == "plan.free":
                nodes.steps.append(steps.free(nodes.registers(step.operands)))
            else:
                nodes.add_node(step)
        site = RunSite(
            assembler.assemble(run, self.origins, nodes.register_of, operands, consumed),
            nodes.table(steps.gather(nodes.registers(end.operands))),
            range(len(others), len(others) + len(weights)),
            self.device,
        )
        self.runs.append(site)
        self.steps.append(
            site.step(
                self.registers([*others, *weights]),
                self.registers(integers),
                self.registers(consumed),
                self.define(list(run.results)),
            )
        )

    def sole_run(self) -> SoleRun | None:
        """Once the table is built."""
        if len(self.runs) != 1 or len(self.steps) != self.size_steps + 1:
            return None
        (run,) = plan.runs(self.function)
        tensors = [x for x in run.operands if not _is_integer(x)]
        first = self.size - len(run.results)
        results = self.registers(run.results)
        if not tensors or set(tensors) - set(self.inputs) or results != [*range(first, self.size)]:
            return None
        end = ops.children(self.function)[-1]
        returned: Any = self.origins[end].node.args[0]
        register_of = self.node_registers(end)
        items = returned if isinstance(returned, tuple) else [None]
        returned_registers = [register_of[x] if isinstance(x, Node) else None for x in items]
        return SoleRun(
            self.runs[0],
            steps.gather(list(map(self.inputs.index, tensors))),
            steps.gather(self.registers(filter(_is_integer, run.operands))),
            slice(self.first_blank, first),
            gives_result=returned_registers == results,
        )
