"""One try at fusing one graph: the passes, the back ends, the report and export."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph

from fxmlir import machine
from fxmlir.backends.interface import Program
from fxmlir.backends.llvm import jit
from fxmlir.diagnosis import excerpts, instrumenting, reproducers, verify
from fxmlir.diagnosis.accounting import Ledger
from fxmlir.dialects.core import attributes, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.core.target import TARGETS, Target
from fxmlir.dialects.fx import assumptions, program, sources
from fxmlir.dialects.fx.assumptions import Case
from fxmlir.driver.open_graph import OpenGraph, Step
from fxmlir.driver.time_products import ProductTimer
from fxmlir.dumps import Dumps
from fxmlir.frontend import exporter
from fxmlir.passes import manager
from fxmlir.report import Report
from fxmlir.runtime.kernel import kernels
from fxmlir.runtime.kernel.signature import call_options
from fxmlir.runtime.plan.origins import GraphIR

_AFTER_REWRITES = manager.GRAPH_PIPELINE[manager.GRAPH_PIPELINE.index("form-tables") :]
_DEVICE_OF = torch.ops.prim.device.default  # export gives it to a kernel of a graph on `meta`


class Fusion:
    """Runs the passes and compiles the kernels. With `failed_nodes`, it is of no further use."""

    def __init__(self, graph: OpenGraph, step: Step, dumps: Dumps) -> None:
        self.graph = graph
        self.step = step
        self.options = step.options
        self.dumps = dumps
        dumps.name_model(graph.source)
        self.module = graph.module_for(step, dumps)
        self.function = program.graphs(self.module)[0]
        self.settings = program.Settings.read(self.module)
        self.check_target()
        self.ledger = Ledger(self.module)
        rewritten = excerpts.Original(self.module) if self.options.verify else None
        self.references = instrumenting.References(graph.as_imported(step), rewritten)
        self.launches: dict[str, int] = {}  # of each kernel that has been compiled
        self.failures: list[str] = []
        self._exported: exporter.Exported | None = None  # if each of its nodes is an op of the IR
        self.failed_nodes: list[str] = []
        is_timed = self.settings.tries_products and self.options.target != "simulate"
        self.timer = ProductTimer(self.module) if is_timed else None
        dumps.start_clock()
        graph.run(_AFTER_REWRITES, step, dumps)
        self.build_kernels()

    def report(self) -> Report:
        self.dumps.report = self.ledger.report(self.module, self.launches)
        return self.dumps.report

    def export(self, cases: Sequence[Case]) -> tuple[Graph, dict[str, Any]]:
        """The new graph, which stops calls that meet `cases`, and the modules that it adds."""
        source = self.graph.source
        dumps = self.dumps
        if cases:
            assumptions.write(self.function, list(cases))
            dumps.after_edit("assumptions")
            self.graph.run(["insert-checks"], self.step, dumps)
        exported = exporter.export_graph(self.function, source.graph, resolve=self.resolve)
        replay = verify.Replay(self.replay_flags(), dumps.folder)
        checks = instrumenting.instrument(exported, self.references, dir(source), replay)
        if dumps.folder is not None:
            if (target := self.target_for(self.settings.device)) and target.arch:
                attributes.put(self.module, "fx.arch", target.arch)
            dumps.after_edit("options")
            manager.run(self.module, ["schedule"], after=dumps.after)
        reads_a_device = exported.graph.find_nodes(op="call_function", target=_DEVICE_OF)
        self._exported = None if checks or reads_a_device else exported
        return exported.graph, checks

    def ir_of(self, graph: Graph) -> GraphIR | None:
        """The open module, if this is the very graph that was exported from it."""
        if self._exported is None or self._exported.graph is not graph:
            return None
        return GraphIR.exported(self.graph.module, self._exported)

    def replay_flags(self) -> list[str]:
        """With the GPU's name, so that the simulator can run the very same code."""
        target = self.target_for(self.settings.device)
        arch = [f"--arch={target.arch}"] if target and target.arch else []
        return [*reproducers.pass_flags(manager.GRAPH_PIPELINE), *arch]

    def check_target(self) -> None:
        if self.options.target != "cuda" or self.options.arch is not None:
            return
        if not torch.cuda.is_available():
            raise CompileError(
                'target="cuda" needs a GPU, and torch finds none',
                note='target="simulate" runs the GPU kernels on the CPU, '
                'and arch="sm_90" compiles them without running',
            )
        if self.settings.device == "cpu":
            raise CompileError(
                'target="cuda", but the graph\'s tensors are on the CPU',
                note="move the module and its inputs to the GPU first",
            )

    def target_for(self, device: str) -> Target | None:
        """What to compile for now. None leaves it to the first call."""
        target = self.settings.target_of(device)
        arch = self.options.arch
        target = TARGETS[target.kind]  # a graph on the meta device is compiled as for a GPU
        is_present = device.startswith(target.device) and torch.cuda.is_available()
        if target.is_on_gpu and arch is None and not is_present:
            return None
        return machine.actual(target, torch.device(device), arch)

    def build_kernels(self) -> None:
        known = {program.name_of(f): kernels.register(f) for f in program.kernels(self.module)}
        for name, label in sources.kernel_labels(program.kernels(self.module)).items():
            known[name].label = label
        functions = {program.name_of(f): f for f in program.kernels(self.module)}
        self.code = {name: kernel.code() for name, kernel in known.items()}
        examples = program.kernel_examples(self.module)
        calls: dict[str, list[ir.Operation]] = {}
        for call in filter(program.is_call, ops.children(self.function)):
            calls.setdefault(attributes.get(call, "callee"), []).append(call)
        started: list[tuple[str, Target, Program]] = []
        with jit.on_other_cores():  # the longest first, so that little is left to wait for
            for name, sites in sorted(calls.items(), key=lambda item: -len(known[item[0]].text)):
                device = attributes.get(sites[0], program.DEVICE, self.settings.device)
                if (target := self.target_for(device)) is not None:
                    with self.noting_failure(known[name], target, sites):
                        compiled = self.code[name].program(target, frozenset(), examples[name])
                        started.append((name, target, compiled))
        for name, target, compiled in started:
            with self.noting_failure(known[name], target, calls[name]):
                compiled.wait()
                if self.dumps.folder is not None:
                    cited = self.code[name].citing(functions[name], target, examples[name])
                    self.dumps.kernel(known[name].label, (cited or compiled).listings())
                self.launches[name] = compiled.interface.launches

    @contextlib.contextmanager
    def noting_failure(
        self, kernel: kernels.Kernel, target: Target, calls: Sequence[ir.Operation]
    ) -> Iterator[None]:
        """Raises under `strict`, and where leaving the kernel's nodes native has been tried."""
        try:
            yield
        except OSError:
            raise
        except Exception as error:
            nodes = attributes.get(calls[0], program.REPLACES)
            problem = f"the kernel for {', '.join(nodes)} did not compile: {error}"
            note = reproducers.of_kernel(kernel.text, target, problem, self.dumps.folder)
            failure = CompileError(problem, where=sources.model_line(calls[0].location), note=note)
            if self.options.strict or set(nodes) <= set(self.settings.failed_nodes):
                raise failure from error
            self.failures.append(str(failure))
            self.dumps.failure = failure
            self.failed_nodes += [n for c in calls for n in attributes.get(c, program.REPLACES)]

    def resolve(self, call: ir.Operation) -> tuple[Any, dict[str, Any]]:
        options = self.options
        kwargs = call_options(options.target, options.arch, autotune=options.autotune)
        return kernels.named(attributes.get(call, "callee")).op, kwargs
