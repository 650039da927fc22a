"""`--emit`: a module as FX code, or its kernels as a back end writes them."""

from collections.abc import Mapping

import torch
from torch.fx import GraphModule

from fxmlir import machine, targets
from fxmlir.backends import disassembly
from fxmlir.dialects import kernel
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.core.target import CPU, CUDA, INTERPRET, UNPLACED, Target
from fxmlir.dialects.fx import program, sources
from fxmlir.tools.opt import running

_EXTENSIONS = {
    "triton": ("py",),
    "ttir": ("ttir",),
    "ptx": ("ptx",),
    "llvm": ("ll", "llir"),
    "asm": ("o", "cubin", "amdgcn"),
}
_COMMENTS = {"triton": "#", "ttir": "//", "ptx": "//", "llvm": ";", "asm": "#"}


def _target(settings: program.Settings, form: str, arch: str | None) -> Target:
    if arch is None and form == "triton":
        return INTERPRET  # the source is wanted even if it does not compile
    if arch is None and form in ("llvm", "asm") and settings.target_of(None) in (CPU, UNPLACED):
        return machine.actual(CPU, torch.device("cpu"))
    if form == "ptx" and (arch or "").startswith("gfx"):
        raise CompileError(f"{arch} has no PTX; --emit=asm gives its AMDGCN")
    return CUDA.with_arch(arch or CUDA.arch)


def _as_text(extension: str, content: str | bytes) -> str:
    if isinstance(content, str):
        return content
    text = (disassembly.of_object if extension == "o" else disassembly.of_cubin)(content)
    if text is None:
        tool = "objdump or llvm-objdump on PATH" if extension == "o" else "Triton's nvdisasm"
        raise CompileError(f"--emit=asm needs {tool} to read this code; --emit=llvm does not")
    return text


def _code(function: ir.Operation, form: str, target: Target, examples: Mapping[str, int]) -> str:
    name = sources.printable(program.name_of(function))
    text = ops.to_text(function, locations=True)
    try:
        listings = targets.build(text, target, (), examples).listings()
    except Exception as error:
        where = ops.source_line(function.location)
        raise CompileError(f"{name} did not compile: {error}", where=where) from error
    return "\n".join(
        f"{_COMMENTS[form]} ----- {name} -----\n{_as_text(key, content).strip()}\n"
        for key, content in listings.items()
        if key.rpartition(".")[2] in _EXTENSIONS[form]
    )


def emit(module: ir.Operation, form: str, arch: str | None) -> str:
    settings = program.Settings.read(module)
    if form == "fx":
        graphs = running.export_all(module, torch.device, arch)
        codes = (
            GraphModule(torch.nn.Module(), each.graph).code.strip() for each in graphs.values()
        )
        return "\n\n\n".join(codes) + "\n"
    functions = [f for f in program.kernels(module) if kernel.SCHEDULED not in f.attributes]
    if not functions:
        raise CompileError("there is no kernel to emit: no op of the module was fused")
    target, examples = _target(settings, form, arch), program.kernel_examples(module)
    return "\n".join(_code(f, form, target, examples[program.name_of(f)]) for f in functions)
