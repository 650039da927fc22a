"""What the passes on kernel form share: finding their functions, nests and target in a module."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from fxmlir.dialects import kernel
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.core.target import CPU, CUDA, Target
from fxmlir.dialects.fx import program
from fxmlir.dialects.kernel import analysis
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.views import FunctionOp, NestOp

_VECTOR_BITS = (128, 256, 512)


def actual(target: Target, settings: program.Settings) -> Target:
    """A typical target, with what the module says of the machine."""
    if settings.vector_bits not in _VECTOR_BITS:
        raise CompileError(f"'fx.vector_bits' must be one of {_VECTOR_BITS}")
    if target.processor != "cpu":
        return target.with_arch(settings.arch or target.arch)
    if min(settings.cache_bytes, settings.threads) < 1:
        raise CompileError("'fx.cache_bytes' and 'fx.threads' must be positive")
    return replace(
        target,
        vector_bits=settings.vector_bits,
        features=settings.features,
        cache_bytes=settings.cache_bytes,
        threads=settings.threads,
    )


def target_of(function: FunctionOp) -> Target:
    typical = CPU if function.processor == "cpu" else CUDA
    return actual(typical, program.Settings.read(function.op.parent))


def in_kernel_form(module: ir.Operation, processor: str | None = None) -> list[FunctionOp]:
    """The functions for one kind of processor, or for any."""
    found = (FunctionOp(op) for op in ops.children(module) if kernel.SCHEDULED in op.attributes)
    return [function for function in found if processor in (None, function.processor)]


def open_nests(function: FunctionOp) -> list[NestAnalysis]:
    """Those that a pass may still rewrite, since they have neither their vectors nor their tile."""
    return [nest for nest in analysis.nests(function.op) if not (nest.has_vectors or nest.has_tile)]


def all_open_nests(module: ir.Operation, processor: str | None = None) -> list[NestAnalysis]:
    return [nest for each in in_kernel_form(module, processor) for nest in open_nests(each)]


def open_nests_by_phase(function: FunctionOp) -> list[list[NestAnalysis]]:
    phases: dict[int, list[NestAnalysis]] = {}
    for nest in open_nests(function):
        phases.setdefault(nest.phase, []).append(nest)
    return list(phases.values())


@contextlib.contextmanager
def replacing(nest: NestOp) -> Iterator[None]:
    """The nests that are created within it take this one's place."""
    with ir.InsertionPoint(nest.op), nest.op.location:
        yield
    nest.op.erase()
