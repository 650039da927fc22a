"""What is done to one module: its passes, and then printing it, emitting code or running it."""

import argparse
import io
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.core.target import TARGETS
from fxmlir.dialects.fx import native, program, sources, tables, traits
from fxmlir.passes import manager
from fxmlir.tools.opt import validation

_GPU_CODE = ("triton", "ttir", "ptx")


def executes(args: argparse.Namespace) -> bool:
    return bool(args.run or args.verify_numerics)


def _needs_kernels(args: argparse.Namespace) -> bool:
    return executes(args) or args.emit != "mlir"


def _op_names(module: ir.Operation) -> set[str]:
    return {op.name for function in program.graphs(module) for op in ops.children(function)}


def _has_primitives(module: ir.Operation) -> bool:
    return any(traits.is_primitive(name) or name in fx.WRITES for name in _op_names(module))


def passes_for(module: ir.Operation, args: argparse.Namespace) -> list[str]:
    """Those given. To emit or run with none given, the rest of the compiler's own."""
    if args.passes is not None or not _needs_kernels(args) or program.kernels(module):
        return list(args.passes or ())
    pipeline = list(manager.GRAPH_PIPELINE)
    return pipeline[pipeline.index("decompose") + 1 :] if _has_primitives(module) else pipeline


def name_nodes(module: ir.Operation) -> None:
    """Gives the inputs and native ops of hand-written IR the distinct names that import would."""
    for function in (*program.graphs(module), *program.kernels(module)):
        natives = (op for op in ops.children(function) if native.is_native(op.name))
        taken: set[str] = set()
        for value in (*ops.body(function).arguments, *(op.result for op in natives)):
            op, name = ops.producer(value), native.name_of(value)
            if not name or name in taken:
                stem = "arg" if op is None else f"{native.torch_name(op.name).split('.')[1]}_"
                place = ir.Location.name(name := f"{stem}{len(taken)}", value.location)
                value.set_location(place) if op is None else setattr(op, "location", place)
            if op is not None:
                attributes.put(op, native.NODE, name)
            taken.add(name)


def _retarget(module: ir.Operation, args: argparse.Namespace) -> None:
    wants_gpu = args.arch is not None or args.emit in _GPU_CODE
    if args.target is None and wants_gpu and program.Settings.read(module).target == "auto":
        attributes.put(module, "fx.target", "cuda")
    elif args.target is not None:
        attributes.put(module, "fx.target", args.target)
        follows_cpu = args.target in TARGETS and TARGETS[args.target].arithmetic == "cpu"
        if follows_cpu and "fx.device" in module.attributes:
            del module.attributes["fx.device"]


def printed(module: ir.Operation, args: argparse.Namespace) -> str:
    if args.mlir_print_op_generic:
        text = module.get_asm(
            print_generic_op_form=True, enable_debug_info=args.mlir_print_debuginfo
        )
    elif args.mlir_print_debuginfo:
        text = sources.listing(module)
    else:
        text = ops.to_text(module, locations=False)
    return f"{text.rstrip()}\n"


def _timing(times: Sequence[tuple[str, float]]) -> str:
    total, rule = sum(seconds for _, seconds in times) or 1e-9, f"==={'-' * 73}==="
    rows = [f"  {t:8.4f} ({t / total:6.1%})  {name}" for name, t in (*times, ("Total", total))]
    head = [rule, f"{'... Execution time report ...':^79}".rstrip(), rule]
    return "\n".join([*head, "  ----Wall Time----  ----Name----", *rows])


def _run_passes(
    module: ir.Operation,
    names: Sequence[str],
    args: argparse.Namespace,
    before_decompose: Callable[[], None] = lambda: None,
) -> None:
    def show(when: str, name: str) -> None:
        header = f"// -----// IR Dump {when} {manager.name_of(name)} //----- //"
        print(header, printed(module, args), sep="\n", file=sys.stderr)

    times = []
    for name in (step for text in names for step in manager.steps_of(text)):
        if args.mlir_print_ir_before_all:
            show("Before", name)
        before = printed(module, args) if args.mlir_print_ir_after_change else None
        if manager.name_of(name) == "fuse":
            validation.check_memory(module)
        elif manager.name_of(name) == "decompose" and not _has_primitives(module):
            before_decompose()
        manager.load(name)  # so that Python's imports are not in its time
        started = time.perf_counter()
        manager.run(module, [name])
        times.append((manager.name_of(name), time.perf_counter() - started))
        if printed(module, args) != before if before else args.mlir_print_ir_after_all:
            show("After", name)
    if args.mlir_timing:
        print(_timing(times), file=sys.stderr)


def perform(module: ir.Operation, args: argparse.Namespace, values: Mapping[str, Any]) -> bytes:
    """The output. `values` has inputs by name, for a run."""
    _retarget(module, args)
    if not _needs_kernels(args):
        _run_passes(module, args.passes or (), args)
        if not args.emit_bytecode:
            return printed(module, args).encode()
        module.write_bytecode(stream := io.BytesIO())
        return stream.getvalue()

    from fxmlir.diagnosis.instrumenting import References  # these import torch
    from fxmlir.tools.opt import emitting, running

    validation.check_compilable(module)
    name_nodes(module)
    is_lowered = _has_primitives(module) or tables.FOR_EACH in _op_names(module)
    if args.verify_numerics and (is_lowered or program.kernels(module)):
        note = "give it 00-import.mlir, an exported program or a reproducer"
        raise CompileError("--verify-numerics needs the ops from before decompose", note=note)
    references = list(map(References, running.originals(module))) if args.verify_numerics else []

    def keep_rewritten() -> None:
        for at, original in enumerate(running.originals(module) if references else ()):
            references[at] = References(references[at].for_rewrites, original)

    _run_passes(module, passes_for(module, args), args, keep_rewritten)
    if _has_primitives(module):
        _run_passes(module, ["fuse"], args)
    if executes(args):
        return running.run(module, values, args.seed, references, args.arch).encode()
    return emitting.emit(module, args.emit, args.arch).encode()
