"""From a kernel's target-independent IR to a program for one target."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable, Collection, Iterator, Mapping

from fxmlir.backends.interface import BackEnd, Interface, Program
from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.core.errors import CompileError, PassError
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.fx import program

# For each kind of target, its back end in `fxmlir.backends`. One is imported when first used.
_BACK_ENDS = {
    "cpu": "llvm.CpuProgram",
    "cuda": "triton.programs.GpuProgram",
    "simulate": "triton.simulation.SimulatedProgram",
    "interpret": "triton.programs.InterpretedProgram",
}


def _back_end(target: Target) -> BackEnd:
    module, _, name = _BACK_ENDS[target.kind].rpartition(".")
    if module.startswith("triton") and importlib.util.find_spec("triton") is None:
        raise CompileError(f'target="{target.kind}" needs Triton, which is not installed')
    back_end: BackEnd = getattr(importlib.import_module(f"fxmlir.backends.{module}"), name)
    return back_end


def _make_contiguous(function: ir.Operation, positions: Collection[int]) -> None:
    arguments = ops.body(function).arguments
    for position in positions:
        old = types.tensor_of(arguments[position])
        arguments[position].set_type(types.to_ir(types.Tensor(old.shape, old.dtype)))


def _verify(scheduled: ir.Operation) -> None:
    """A back end trusts every offset, so this is not left to `strict`."""
    try:
        scheduled.verify()
    except ir.MLIRError as invalid:
        problem = next((d.message for d in invalid.error_diagnostics), invalid.message)
        raise PassError(f"the pass 'schedule' left invalid IR: {problem}") from None


@contextlib.contextmanager
def _scheduled(
    text: str, target: Target, contiguous: Collection[int], examples: Mapping[str, int]
) -> Iterator[ir.Operation]:
    from fxmlir.passes import manager  # which a process with a filled cache does not need

    with ir_context():
        parsed = ir.Module.parse(text)
        module = parsed.operation
        source = program.kernels(module)[0]
        declared = attributes.get(source, program.KERNEL)["symbols"]
        symbols = {name: {"example": examples[name]} for name in declared if name in examples}
        settings = program.Settings(
            target=target.kind,
            vector_bits=target.vector_bits,
            features=target.features,
            cache_bytes=target.cache_bytes,
            threads=target.threads,
            arch=target.arch or "",
            symbols=symbols,
        )
        settings.write(module)
        _make_contiguous(source, contiguous)
        manager.run(module, ["schedule"], verify=False)
        scheduled = program.kernels(module)[-1]
        _verify(scheduled)
        yield scheduled


def build(
    text: str,
    target: Target,
    contiguous: Collection[int] = (),
    examples: Mapping[str, int] | None = None,
) -> Program:
    """`contiguous` lists the arguments to take as contiguous, whatever their types say.

    `examples` has the values that the kernel's symbols are expected to have in the first call.
    """
    back_end = _back_end(target)
    examples = examples or {}
    with _scheduled(text, target, contiguous, examples) as scheduled:
        return back_end(scheduled, target, examples)


def build_later(
    text: str, target: Target, examples: Mapping[str, int]
) -> tuple[Interface, Callable[[], Program]]:
    """Schedules a kernel now. The function that it gives runs the back end, at its first call."""
    with _scheduled(text, target, (), examples) as scheduled:
        interface = Interface.read(scheduled)
        kernel_form = ops.to_text(scheduled, locations=True)

    @functools.cache
    def finish() -> Program:
        with ir_context():
            parsed = ir.Module.parse(kernel_form)
            return _back_end(target)(program.kernels(parsed.operation)[0], target, examples)

    return interface, finish
