"""`fxmlir explain` and `fxmlir verify`, which treat an exported program as `compile` would."""

import argparse
from typing import Any

import torch
from torch.export import ExportedProgram

import fxmlir
from fxmlir import pipeline
from fxmlir.diagnosis import verify as verification
from fxmlir.dialects import errors
from fxmlir.dialects.errors import CompileError
from fxmlir.report import REPORT, Report
from fxmlir.runtime.module import lean
from fxmlir.tools import loading

_OPTIONS = ("target", "arch", "numerics", "products", "freeze", "bypass_ops", "dump_dir")


def _compile(
    exported: ExportedProgram, args: argparse.Namespace, **more: Any
) -> tuple[Any, Report]:
    given = {name: value for name in _OPTIONS if (value := getattr(args, name, None))} | more
    fused, _ = pipeline.for_options(given, None).run(exported)
    return fused, fused.meta[REPORT]


def explain(args: argparse.Namespace) -> None:
    loading.run_imports(args.imports)
    if loading.is_fused(data := args.program.read_bytes()):
        report = fxmlir.load(args.program).meta[REPORT]
    else:
        fused, _ = _compile(loading.program(data, str(args.program)), args)
        report = lean(fused, strict=False).meta[REPORT]  # which has its host steps too
    print(report.to_json() if args.json else report)


def verify(args: argparse.Namespace) -> None:
    loading.run_imports(args.imports)
    exported = loading.program(args.program.read_bytes(), name := str(args.program))
    inputs = loading.inputs(args.inputs) if args.inputs else exported.example_inputs
    if inputs is None:
        raise CompileError("it has no example inputs; give some with --inputs", where=name)
    fused, report = _compile(exported, args, verify=True, strict=True)
    try:
        with torch.no_grad():
            fused(*inputs[0], **inputs[1])
    except CompileError:
        raise
    except Exception as error:
        problem = f"it does not run on these inputs: {errors.describe(error)}"
        raise CompileError(problem, where=name) from None
    checks = [module for module in fused.modules() if isinstance(module, verification.Check)]
    if report.calls and not any(check.runs for check in checks):
        raise CompileError("no kernel ran on real tensors, so nothing was compared", where=name)
    print(verification.summary(checks))
