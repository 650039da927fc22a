"""`--run` and `--verify-numerics`: runs a module's graphs, and the kernels that nothing calls."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.fx import Interpreter, Node

from fxmlir import torch_types
from fxmlir.diagnosis import examples, instrumenting, verify
from fxmlir.diagnosis.excerpts import Original
from fxmlir.dialects import kernel
from fxmlir.dialects.core import attributes, errors, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError, Unsupported
from fxmlir.dialects.fx import native, program, tables
from fxmlir.frontend import exporter
from fxmlir.frontend.exporter import Exported, Place
from fxmlir.passes.fuse.outline import kernel_name
from fxmlir.runtime.kernel import kernels
from fxmlir.runtime.kernel.signature import call_options, concrete
from fxmlir.tools import loading


def originals(module: ir.Operation) -> list[Original]:
    return [Original(module, position) for position in range(len(program.graphs(module)))]


def _placement(settings: program.Settings) -> Place:
    def place(name: str) -> torch.device:
        device = torch.device(settings.device if name == "meta" else name)
        if settings.target != "auto" and not settings.target_of(name).is_on_gpu:
            return torch.device("cpu")
        if settings.target != "cuda" and device.type != "cuda":
            return torch.device("cpu")
        if not torch.cuda.is_available():
            note = "--target=simulate runs its GPU kernels on the CPU"
            raise CompileError("this module runs on a GPU, and torch finds none", note=note)
        return torch.device("cuda") if settings.device == "cpu" or device.type == "meta" else device

    return place


def _call_unused_kernels(module: ir.Operation) -> None:
    """Adds a graph for each, as for the kernel of a reproducer."""
    called = {attributes.get(op, "callee") for op in ops.walk(module) if program.is_call(op)}
    for function in program.kernels(module):
        name = program.name_of(function)
        if name not in called and kernel.SCHEDULED not in function.attributes:
            with ir.InsertionPoint(ops.body(module)), function.location:
                whole = tables.call_type(function)
                places = [argument.location for argument in ops.body(function).arguments]
                if tables.TABLE in function.attributes:
                    places = [ir.Location.name(f"in{at}") for at in range(len(whole.inputs))]
                graph = ops.create_function(f"call_{name}", whole.inputs, places)
                with ir.InsertionPoint(ops.body(graph)):
                    results = whole.results
                    callee = {"callee": ir.FlatSymbolRefAttr.get(name)}
                    call = ops.create("func.call", results, list(ops.body(graph).arguments), callee)
            ops.finish_function(graph, [r for r in call.results if types.type_of(r) is not None])


def export_all(module: ir.Operation, place: Place, arch: str | None) -> dict[str, Exported]:
    """Each graph, by its name."""
    _call_unused_kernels(module)
    target = program.Settings.read(module).target
    functions = {program.name_of(function): function for function in program.kernels(module)}

    def resolve(call: ir.Operation) -> tuple[Any, dict[str, Any]]:
        if (function := functions.get(attributes.get(call, "callee"))) is None:
            raise Unsupported("calls a function that is not a kernel")
        copy = function.clone(ip=False).operation
        kernel_name(copy)  # the same as before, unless its IR was edited
        return kernels.register(copy).op, call_options(target, arch)

    return {
        program.name_of(f): exporter.export_graph(f, resolve=resolve, place=place)
        for f in program.graphs(module)
    }


def read_values(path: Path, module: ir.Operation) -> dict[str, Any]:
    """The contents of `--inputs`, by the names of the first function's inputs."""
    positional, named = loading.inputs(path)
    functions = (*program.graphs(module), *program.kernels(module))
    names = [native.name_of(value) for f in functions for value in exporter.inputs_of(f)]
    if unknown := [name for name in named if name not in names]:
        problem = f"the module has no input {unknown[0]!r}; it has {', '.join(names[:12])}"
        raise CompileError(problem, where=str(path))
    if len(positional) > len(names):
        problem = f"this has {len(positional)} values, and the module takes {len(names)}"
        raise CompileError(problem, where=str(path))
    return dict(zip(names, positional, strict=False)) | named


def _check(name: str, value: Any, type_: types.Type, symbols: Mapping[str, int] | None) -> None:
    """Without the symbols, only its rank and dtype."""
    if isinstance(type_, types.Tensor):
        found = torch_types.type_of(value, "")
        fits = isinstance(found, types.Tensor) and found.dtype is type_.dtype
        fits = fits and value.dim() == len(type_.shape)
        if not fits or (symbols is not None and value.shape != concrete(type_.shape, symbols)):
            given = found or f"a {type(value).__name__}"
            raise CompileError(f"the input '{name}' is {given}, but the module takes {type_}")


def arguments(
    function: ir.Operation, settings: program.Settings, given: Mapping[str, Any], seed: int
) -> dict[str, Any]:
    """A value for each input. A seeded one depends on its own name and type alone."""
    inputs = {native.name_of(value): value for value in exporter.inputs_of(function)}
    declared = {name: types.type_of(value) for name, value in inputs.items()}
    known = [name for name in declared if name in given]
    for name in known:
        _check(name, given[name], declared[name], None)
    symbols = examples.example_sizes(settings, list(declared.values()))
    symbols |= examples.symbols_in([declared[n] for n in known], [given[n] for n in known])
    place, found = _placement(settings), {}
    for name, type_ in declared.items():
        value, source = given.get(name), ops.producer(inputs[name])
        if value is None or getattr(value, "is_meta", False):
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            is_weight = source is not None and source.name == native.PARAMETER
            value = examples.seeded(type_, symbols, generator, is_weight=is_weight)
        else:
            _check(name, value, type_, symbols)
            value = examples.duplicate(value)
        if isinstance(type_, types.Tensor):
            value = examples.conform(
                value.to(place(type_.device or settings.device)), type_, symbols
            )
        found[name] = value
    return found


class _Runner(Interpreter):
    """Reports a failure at its op, and can keep a copy of each value."""

    def __init__(
        self, exported: Exported, children: Mapping[str, torch.nn.Module], *, keep: bool
    ) -> None:
        super().__init__(torch.nn.ModuleDict(children), graph=exported.graph)
        self.origins = {node: value for value, node in reversed(exported.values.items())}
        self.extra_traceback, self.keep = False, keep
        self.values: dict[str, Any] = {}

    def run_node(self, node: Node) -> Any:
        origin = self.origins.get(node)
        try:
            with torch.no_grad():
                value = super().run_node(node)
        except CompileError:
            raise
        except Exception as error:
            problem = f"running '{node.name}' failed: {errors.describe(error)}"
            where = origin and ops.source_line(origin.location)
            raise CompileError(problem, where=where) from error
        if self.keep and origin is not None and (name := native.name_of(origin)):
            self.values[name] = examples.duplicate(value)
        return value


def all_values(module: ir.Operation, given: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """What each node gives in eager, by its name. Of IR with primitives, only what is given."""
    settings, found = program.Settings.read(module), dict(given)
    for function in program.graphs(module):
        try:
            exported = exporter.export_graph(function, place=_placement(settings))
            runner = _Runner(exported, {}, keep=True)
            runner.run(*arguments(function, settings, given, seed).values())
        except CompileError:
            continue
        found |= runner.values
    return found


def _describe(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    return f"{torch_types.type_of(value, '')}\n{value.detach().cpu()}"


def run(
    module: ir.Operation,
    given: Mapping[str, Any],
    seed: int,
    references: list[instrumenting.References],
    arch: str | None,
) -> str:
    settings = program.Settings.read(module)
    graphs, lines = export_all(module, _placement(settings), arch), []
    if not graphs:
        raise CompileError("the module has no function to run")
    for position, function in enumerate(program.graphs(module)):
        graph = graphs[name := program.name_of(function)]
        checks = instrumenting.instrument(graph, references[position]) if references else {}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            inputs = arguments(function, settings, given, seed)
            results = _Runner(graph, checks, keep=False).run(*inputs.values())
        if references:
            lines += [f"@{name}", verify.summary(checks.values())]
        else:
            lines += [f"@{name} result {i}: {_describe(value)}" for i, value in enumerate(results)]
    return "".join(f"{line}\n" for line in lines)
