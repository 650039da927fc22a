"""Takes a graph, and those nested in it, through import, the passes, the back ends and export."""

import dataclasses
import operator
import warnings
from typing import Any

import torch
from torch.fx import GraphModule

from fxmlir import torch_internals
from fxmlir.dialects import attributes, native, ops, program, types
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.context import ir_context
from fxmlir.dialects.errors import CompileError
from fxmlir.dumps import Dumps
from fxmlir.frontend import effects, exporter, importer
from fxmlir.frontend.importer import Imported
from fxmlir.options import Options
from fxmlir.passes import manager
from fxmlir.report import KernelCall, NativeOp, Report
from fxmlir.runtime import kernels
from fxmlir.targets import Target, gpu_arch


def _has_values(root: GraphModule) -> bool:
    calls = [node for node in root.graph.nodes if node.op.startswith("call_")]
    return not calls or any("val" in node.meta for node in root.graph.nodes)


def _calls(module: ir.Operation) -> list[ir.Operation]:
    return [op for op in ops.children(program.graphs(module)[0]) if op.name == "func.call"]


def _report(imported: Imported) -> Report:
    calls, left = [], []
    for op in ops.children(program.graphs(imported.module.operation)[0]):
        if op.name == "func.call":
            attrs = attributes.get_all(op)
            targets = {name: imported.nodes[name].target for name in attrs[program.REPLACES]}
            names = {n: str(t) for n, t in targets.items() if t is not operator.getitem}
            reasons = attrs.get(program.BOUNDARY, ())
            calls.append(KernelCall(attrs["callee"], tuple(names), tuple(names.values()), reasons))
        elif (reason := attributes.get(op, native.REASON)) and (
            types.tensors_in(types.type_of(op.result)) or native.written(op)
        ):
            node, line = ops.node_name(op.location) or "", ops.source_line(op.location)
            left.append(NativeOp(node, native.torch_name(op.name), reason, line))
    return Report(tuple(calls), tuple(left))


class Compilation:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.failures: list[str] = []

    def run(self, root: GraphModule, cls: type | None = None) -> tuple[GraphModule, Report]:
        if not _has_values(root):
            raise ValueError(
                'no node of the graph has meta["val"], so its shapes and dtypes are unknown. '
                "Make it with torch.export.export or make_fx, or run FakeTensorProp on it."
            )
        with ir_context(), torch_internals.without_dispatch_modes():
            result = self.transform(root, cls)
        if self.failures:
            warnings.warn(
                f"{len(self.failures)} kernel(s) failed to compile, so their ops run unfused; "
                f"strict=True raises instead. The first failure: {self.failures[0]}",
                stacklevel=3,
            )
        return result

    def transform(self, root: GraphModule, cls: type | None = None) -> tuple[GraphModule, Report]:
        options, dumps = self.options, Dumps(self.options.dump_dir)
        settings = options.settings
        while True:
            imported = importer.import_graph(root, settings)
            module = imported.module.operation
            self.check_target(program.Settings.read(module))
            dumps.start(module)
            manager.run(module, manager.GRAPH_PIPELINE, verify=options.strict, after=dumps.after)
            failed = self.build_kernels(module, dumps)
            if not failed:
                break
            settings = dataclasses.replace(settings, failed_nodes=(*settings.failed_nodes, *failed))
        report = _report(imported)
        graph = exporter.export_graph(imported, root.graph, self.resolve)
        if options.dump_dir is not None:
            manager.run(module, ["schedule"], after=dumps.after)
        bodies = {}
        for node in root.graph.nodes:
            for path, body in effects.bodies(node, root).items():
                if path not in bodies and _has_values(body):
                    bodies[path], inner = self.transform(body)
                    report += inner
        return exporter.with_graph(root, graph, bodies, cls), report

    def check_target(self, settings: program.Settings) -> None:
        if self.options.target != "cuda" or self.options.arch is not None:
            return
        if not torch.cuda.is_available():
            raise CompileError(
                'target="cuda" needs a GPU, and torch finds none',
                note='target="interpret" runs the GPU kernels on the CPU, '
                'and arch="sm_90" compiles them without running',
            )
        if settings.device == "cpu":
            raise CompileError(
                'target="cuda", but the graph\'s tensors are on the CPU',
                note="move the module and its inputs to the GPU first",
            )

    def target_for(self, device: str, settings: program.Settings) -> Target | None:
        """What to compile for now. None leaves it to the first call."""
        options, kind = self.options, settings.device_kind(device)
        if options.target == "interpret" or kind == "cpu":
            return Target("interpret" if options.target == "interpret" else "cpu")
        if options.arch is not None:
            return Target("cuda", options.arch)
        ready = device.startswith("cuda") and torch.cuda.is_available()
        return Target("cuda", gpu_arch(torch.device(device))) if ready else None

    def build_kernels(self, module: ir.Operation, dumps: Dumps) -> list[str]:
        """Registers and compiles each kernel. Returns the nodes of those that fail."""
        settings = program.Settings.read(module)
        known = {program.name_of(f): kernels.register(f) for f in program.kernels(module)}
        broken: dict[str, bool] = {}
        failed: list[str] = []
        for call in _calls(module):
            name, nodes = attributes.get(call, "callee"), attributes.get(call, program.REPLACES)
            target = self.target_for(
                attributes.get(call, program.DEVICE, settings.device), settings
            )
            if name not in broken and target is not None:
                broken[name] = False
                try:
                    compiled = known[name].program(target)
                    if self.options.dump_dir is not None:
                        dumps.kernel(name, compiled.listings())
                except OSError:
                    raise
                except Exception as error:
                    problem = f"the kernel for {', '.join(nodes)} did not compile: {error}"
                    if self.options.strict or set(nodes) <= set(settings.failed_nodes):
                        raise CompileError(problem, where=ops.source_line(call.location)) from error
                    self.failures.append(problem)
                    broken[name] = True
            failed += nodes if broken.get(name) else ()
        return failed

    def resolve(self, call: ir.Operation) -> tuple[Any, dict[str, Any]]:
        given = {"target": self.options.target, "autotune": self.options.autotune}
        kwargs = {key: value for key, value in given.items() if value not in ("auto", False)}
        return kernels.named(attributes.get(call, "callee")).op, kwargs
