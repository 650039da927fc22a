"""The module that `compile` returns: an FX graph like any other, with a leaner `forward`.

The lean `forward` is the graph's plan: native runs, and any host steps between them, written out in
Python by `steps`. It checks only inputs that are unlike the last. Each `recompile` plans the graph
again. While torch is tracing or profiling, the plain `forward` runs.
"""

import dataclasses
import functools
import itertools
import logging
import types
import warnings
from collections.abc import Callable, Container, Sequence
from typing import Any, Self, TypeVar

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals
from fxmlir.dialects import plan
from fxmlir.dialects.core import attributes, errors, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.core.types import SymInt, type_of
from fxmlir.dialects.fx import native, program
from fxmlir.frontend import copies, modes
from fxmlir.report import REPORT, NativeOp, Report
from fxmlir.runtime.module import preconditions
from fxmlir.runtime.module.guarded import RECOVERABLE, Boundary, GuardedModule, HasMode
from fxmlir.runtime.plan import steps
from fxmlir.runtime.plan.runs import RunSite

T = TypeVar("T")
Function = Callable[..., Any]

_STRICT = "fxmlir_strict"  # in a module's `meta`: its plan is verified, and must not fail
_BOOKKEEPING = ("fx.size", "plan.free")
_log = logging.getLogger("fxmlir")


def _only_checks(step: ir.Operation) -> bool:
    return step.name == "plan.host" and not native.makes_tensors(step)


class _Functions:
    """Puts the steps of a graph's plan into the functions that callers see."""

    def __init__(self, module: GraphModule, *, verify: bool) -> None:
        self.module, self.imported = module, steps.planned(module, verify=verify)
        (self.plan,) = program.plans(self.imported.operation)
        nodes = {node.name: node for node in module.graph.nodes}
        self.writer = steps.Writer(module, nodes, ops.body(self.plan).arguments)
        self.constant, self.inputs = self.writer.constant, ", ".join(self.writer.inputs)
        self.convention = torch_internals.CallingConvention(module.graph)

    def host_steps(self) -> tuple[NativeOp, ...]:
        """Those that check inputs and read their sizes, before any work is done, do not count."""
        work = ("plan.run", "plan.launch", "plan.host")
        found = [op for op in ops.children(self.plan) if op.name in work]
        return tuple(
            NativeOp(
                native.node_of(op),
                native.torch_name(plan.callee(op)),
                attributes.get(op, plan.REASON),
                ops.source_line(op.location),
            )
            for op in itertools.dropwhile(_only_checks, found)
            if op.name != "plan.run"
        )

    def complete_report(self) -> None:
        """With what only the plan knows."""
        meta = getattr(self.module, "meta", {})
        if (report := meta.get(REPORT)) is not None:
            meta[REPORT] = dataclasses.replace(report, host_steps=self.host_steps())

    def check_inputs(self, boundary: str) -> list[Node]:
        """Checks them unless they are like the last. Returns the nodes that this covers."""
        graph = self.module.graph
        nodes = graph.find_nodes(op="call_module", target=torch_internals.GUARDS)
        covered = [n for n in nodes if list(n.args) == list(graph.find_nodes(op="placeholder"))]
        guards = self.writer.attribute(torch_internals.GUARDS) if covered else "None"
        check = f"{boundary}.check_and_remember({guards}, {self.inputs})"
        self.writer.lines.append(f"(test := {boundary}.passed)({self.inputs}) or (test := {check})")
        return covered

    def is_one_run(self, covered: Container[Node]) -> bool:
        """Whether there is no other step, and so a test of the inputs tells all about a call."""
        steps = (op for op in ops.children(self.plan)[:-1] if op.name not in _BOOKKEEPING)
        rest = [
            op.name for op in steps if op.name == "plan.run" or self.writer.node(op) not in covered
        ]
        return rest == ["plan.run"]

    def shortcut(self, result: str) -> list[str]:
        """For a plan of one run: repeats the last call, if the inputs are like its own."""
        (site,), (run,), name = self.writer.sites, plan.runs(self.plan), self.writer.value
        tensors = ", ".join(name(v) for v in run.operands if not isinstance(type_of(v), SymInt))
        is_done = f"test({self.inputs}) and type(results := last.execute([{tensors}])) is tuple"
        lines = [
            f"test, last = {self.constant(site)}.last",
            f"if {is_done}: [{', '.join(map(name, run.results))}] = results; {result}",
        ]
        returns_sizes = any(
            isinstance(type_of(v), SymInt) for v in ops.children(self.plan)[-1].operands
        )
        return lines if site.is_repeatable and not returns_sizes else []

    def body(self, *, frees_inputs: bool, without: Container[Node] = ()) -> list[str]:
        results = self.writer.body(self.plan, frees_inputs=frees_inputs, without=without)
        result = self.convention.result_source(results, self.constant)
        return [*self.writer.lines, f"return {result}"]

    def define(self, header: str, lines: list[str], unless: list[str], instead: str) -> Any:
        """A function of the lines, which does something else while torch is watching."""
        watched = torch_internals.watched_source(self.constant)
        detour = f"if {' or '.join([watched, *unless])}: return {instead}"
        name, source = header.partition("(")[0], "\n    ".join([f"def {header}:", detour, *lines])
        exec(compile(source, f"<fxmlir.{name}>", "exec"), self.writer.names)
        return self.writer.names[name]

    def methods(self, plain: Function, boundary: Boundary) -> tuple[Function, Function]:
        """`forward`, and a `__call__` that has the same body, to save three frames."""
        edge, count = self.constant(boundary), len(self.writer.inputs)
        covered = self.check_inputs(edge)
        self.writer.test = "test" * self.is_one_run(covered)
        body = self.body(frees_inputs=False, without=covered)
        body = (self.shortcut(body[-1]) if self.writer.test else []) + body
        positional = self.convention.is_positional
        simple = f"not kwargs and len(args) == {count}" if positional else "False"
        flatten = f"{self.constant(boundary.flatten)}(args, kwargs)"
        recover = f"return {edge}.recover(error, args, kwargs)"
        lines = [
            f"[{self.inputs}] = args if {simple} else {flatten}",
            "try:",
            *(f"    {line}" for line in body),
            f"except {self.constant(RECOVERABLE)} as error: {recover}",
        ]
        has_autocast = f"{self.constant(torch_internals.is_any_autocast_enabled)}()"
        maybe = f"{edge}.has_preconditions or {has_autocast}"
        other_autocast = f"({maybe}) and not {edge}.check_preconditions()"
        hooks = list(map(self.constant, torch_internals.call_hooks(self.module)))
        own, instead = self.constant(vars(self.module)), self.constant(torch.nn.Module.__call__)
        unless = [*hooks, f"'forward' in {own}", other_autocast]
        given = "(self, *args, **kwargs)"
        call = self.define(f"__call__{given}", lines, unless, instead + given)
        # The same code, so that it is compiled once, with globals in which there is no hook.
        names = self.writer.names | dict.fromkeys([*hooks, own], ()) | {instead: plain}
        code = call.__code__.replace(co_name="forward", co_filename="<fxmlir.forward>")
        return functools.wraps(plain)(types.FunctionType(code, names)), call

    def function(self) -> Function:
        """A function that empties a list of the inputs, and frees each after its last use."""
        lines = [f"[{self.inputs}] = args; args.clear()", *self.body(frees_inputs=True)]
        self.writer.names["self"] = self.module
        run: Function = self.define("run(args)", lines, [], "self.forward(*args)")
        self.complete_report()
        return run


def _from_plan(module: GraphModule, make: Callable[[_Functions], T], *, strict: bool) -> T | None:
    """Any graph goes through, so without `strict` a failure is only a warning."""
    try:
        with ir_context():
            return make(_Functions(module, verify=strict))
    except Exception as error:
        if strict:
            raise
        problem = f"the graph has no plan, so it runs node by node: {errors.describe(error)}"
        warnings.warn(problem, stacklevel=2)
        return None


class CompiledModule(GuardedModule, HasMode):
    native_runs: Sequence[RunSite]

    def install(self, boundary: Boundary) -> None:
        super().install(boundary)
        cls: Any = type(self)
        plain, meta = cls.forward, getattr(self, "meta", {})

        def follow(lean: _Functions) -> None:
            cls.forward, cls.__call__ = lean.methods(plain, boundary)
            cls.native_runs = lean.writer.sites
            lean.complete_report()

        cls.native_runs = ()
        _from_plan(self, follow, strict=meta.get(_STRICT, False))

    def train(self, mode: bool = True) -> Self:
        """Sets only the flag. If the model would compute something else, a call then raises."""
        fused = self.meta.get(REPORT, Report()).training_nodes
        if not mode and (nodes := fused or modes.training_nodes(self)):
            raise RuntimeError(
                f"this module was compiled in training mode, and eval() cannot change its node "
                f"'{nodes[0]}'; call eval() on the model, and then compile it"
            )
        for module in self.modules():
            module.training = mode
        return self


def _log_report(module: GraphModule) -> None:
    if (report := module.meta.get(REPORT)) is not None:
        _log.debug("%s", report, extra={"report": report})


def lean(module: GraphModule, *, strict: bool = True, is_training: bool = False) -> GraphModule:
    """An exported module as a `CompiledModule`, without the hooks that export gave it.

    It starts in the mode that it needs and, if it needs neither, as `is_training` says.
    """
    result: GraphModule = copies.shallow_copy(module, CompiledModule)
    for name in ("train", "eval"):  # export's own, which raise
        vars(result).pop(name, None)
    result.meta[_STRICT] = strict
    result.meta.setdefault(REPORT, Report())
    if (mode := preconditions.of(module).mode) is not None:
        is_training = mode.is_training
    result.training = is_training
    result.graph = module.graph  # which recompiles it
    torch_internals.drop_call_hooks(result)  # its own `forward` checks the inputs
    torch_internals.make_guards_thread_safe(result)
    _log_report(result)
    return result


def boxed(module: GraphModule, *, strict: bool) -> Callable[[list[Any]], Any]:
    """A graph of AOTAutograd's, as it likes to call one."""
    run = _from_plan(module, _Functions.function, strict=strict) or (lambda args: module(*args))
    _log_report(module)

    def without_autocast(args: list[Any]) -> Any:
        """Its casts are in the graph already, and a backward pass may come under any state."""
        if not torch_internals.is_any_autocast_enabled():
            return run(args)
        with torch_internals.without_autocast():
            return run(args)

    return without_autocast
