"""`fxmlir explain`, `verify` and `profile`, which treat an exported program as `compile` would."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

import fxmlir
from fxmlir import options, profiling, torch_internals
from fxmlir.diagnosis import verify as verification
from fxmlir.dialects.core import errors
from fxmlir.dialects.core.errors import CompileError
from fxmlir.report import REPORT, Report
from fxmlir.tools import loading

_OPTIONS = ("target", "arch", "numerics", "products", "freeze", "bypass_ops", "dump_dir")

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def _options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _OPTIONS if (value := getattr(args, name))}


def _compile(
    exported: ExportedProgram, args: argparse.Namespace, **more: Any
) -> tuple[Any, Report]:
    fused = fxmlir.compile(exported, pipeline=args.pipeline, **_options(args) | more)
    return fused, fused.meta[REPORT]


def _inputs(args: argparse.Namespace, exported: ExportedProgram) -> Inputs:
    inputs = loading.inputs(args.inputs) if args.inputs else exported.example_inputs
    if inputs is None:
        problem = "it has no example inputs; give some with --inputs"
        raise CompileError(problem, where=str(args.program))
    return inputs


def _made_up_inputs(module: GraphModule) -> Inputs:
    """An archive keeps only its examples' shapes. Floats become normal, and all else zero."""

    def example(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return torch_internals.example_size(value)
        layout = (list(map(torch_internals.example_size, n)) for n in (value.shape, value.stride()))
        tensor = torch.empty_strided(*layout, dtype=value.dtype, device=value.device)
        whole = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1])
        whole.copy_(torch.randn(len(whole)) * tensor.is_floating_point())
        return tensor

    flat = [example(node.meta.get("val")) for node in module.graph.find_nodes(op="placeholder")]
    return torch_internals.CallingConvention(module.graph).unflatten(flat)


@contextlib.contextmanager
def _running(args: argparse.Namespace) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except (CompileError, OSError):
        raise
    except Exception as error:
        problem = f"it does not run on these inputs: {errors.describe(error)}"
        note = None if args.inputs else "give others with --inputs"
        raise CompileError(problem, where=str(args.program), note=note) from None


def _load_fused(args: argparse.Namespace) -> GraphModule:
    given = [name for name in ("pipeline", *_OPTIONS) if getattr(args, name)]
    if flags := [f"--{name.replace('_', '-')}" for name in given if name != "dump_dir"]:
        problem = f"fxmlir.save wrote this, so it is fused already, and {flags[0]} cannot apply"
        raise CompileError(problem, where=str(args.program))
    loaded = fxmlir.load(args.program)
    modules: dict[Any, GraphModule] = loaded if isinstance(loaded, dict) else {None: loaded}
    if args.module not in modules:
        problem = f"give --module one of its keys: {', '.join(map(str, modules))}"
        problem = "it holds one module, so --module cannot apply" if None in modules else problem
        raise CompileError(problem, where=str(args.program))
    return modules[args.module]


def explain(args: argparse.Namespace) -> None:
    loading.run_imports(args.imports)
    if loading.is_fused(data := args.program.read_bytes()):
        report = _load_fused(args).meta[REPORT]
    else:
        _, report = _compile(loading.program(data, str(args.program)), args)
    print(report.to_json() if args.json else report)


def verify(args: argparse.Namespace) -> None:
    loading.run_imports(args.imports)
    exported = loading.program(args.program.read_bytes(), name := str(args.program))
    inputs = _inputs(args, exported)
    fused, report = _compile(exported, args, verify=True, strict=True)
    with _running(args):
        fused(*inputs[0], **inputs[1])
    checks = [module for module in fused.modules() if isinstance(module, verification.Check)]
    if report.calls and not any(check.runs for check in checks):
        raise CompileError("no kernel ran on real tensors, so nothing was compared", where=name)
    print(verification.summary(checks))


def profile(args: argparse.Namespace) -> None:
    loading.run_imports(args.imports)
    with profiling.compiling() as compiled:
        if loading.is_fused(data := args.program.read_bytes()):
            fused = _load_fused(args)
            inputs = loading.inputs(args.inputs) if args.inputs else _made_up_inputs(fused)
        else:
            inputs = _inputs(args, exported := loading.program(data, str(args.program)))
            fused, _ = _compile(exported, args)
    with _running(args):
        found = profiling.of_fused(fused, *inputs, compiled, options.parse(_options(args)).dump_dir)
    print(found.to_json() if args.json else found)
