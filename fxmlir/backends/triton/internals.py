"""Every use of Triton beyond its language: compiling ahead of a launch, and its interpreter."""

import hashlib
import linecache
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fxmlir import cache
from fxmlir.dialects.core.errors import CompileError, describe
from fxmlir.dialects.core.locks import ForkSafeLock
from fxmlir.dialects.core.target import CUDA

# The interpreter patches `triton.language` while it runs, and keeps its position in a global.
_lock = ForkSafeLock()
# How the environment variables start that may change its code.
_KNOBS = ("TRITON_", "LLVM_", "MLIR_", "PTXAS_", "NVPTX_", "AMDGCN_", "DISABLE_", "USE_IR_LOC")


def load(source: str, names: Mapping[str, Any]) -> dict[str, Any]:
    """Runs generated source. Triton reads a kernel's text back through `linecache`."""
    path = f"<fxmlir-{hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    namespace = {"__name__": "fxmlir_kernel", "tl": tl, **names}
    exec(compile(source, path, "exec"), namespace)
    return namespace


@dataclass(frozen=True, eq=False)
class Binary:
    """What is kept of a kernel that Triton has compiled."""

    asm: dict[str, Any]  # its code at each stage
    metadata: SimpleNamespace


def compile_for(
    arch: str,
    function: Any,
    signature: Mapping[str, str],
    multiples_of_16: Sequence[str],
    **options: Any,
) -> Binary:
    knobs = sorted(item for item in os.environ.items() if item[0].startswith(_KNOBS))
    source = function.fn.__code__.co_filename, function.__name__  # `load` names it by its hash
    key = triton.__version__, repr((knobs, arch, source, signature, multiples_of_16, options))
    binary: Binary | None = cache.get(key)
    if binary is None:
        compiled = _compile(arch, function, signature, multiples_of_16, **options)
        binary = Binary(dict(compiled.asm), SimpleNamespace(**compiled.metadata._asdict()))
        cache.put(key, binary)
    return binary


def _compile(
    arch: str,
    function: Any,
    signature: Mapping[str, str],
    multiples_of_16: Sequence[str],
    **options: Any,
) -> Any:
    gpu = CUDA.with_arch(arch)
    if gpu.capability:
        target = GPUTarget("cuda", gpu.capability, gpu.warp_size)
        options["enable_reflect_ftz"] = False  # libdevice would flush subnormals
    else:
        target = GPUTarget("hip", arch, gpu.warp_size)
    positions = [(list(signature).index(name),) for name in multiples_of_16]
    attrs = {position: [["tt.divisibility", 16]] for position in positions}
    with _lock:
        source = ASTSource(function, dict(signature), attrs=attrs)
        try:
            compiled = triton.compile(source, target, {"sanitize_overflow": False, **options})
        except triton.CompilationError as error:
            cause: BaseException = error
            while cause.__cause__:  # its own message stops at the outermost call
                cause = cause.__cause__
            raise CompileError(f"{describe(cause)}, {error}") from error
    for name in ("global_scratch_size", "profile_scratch_size"):
        if size := getattr(compiled.metadata, name, 0):
            raise CompileError(f"Triton wants a {name} of {size}, and the launcher passes none")
    return compiled


def interpret(function: Callable[..., Any], programs: int, arguments: Mapping[str, Any]) -> None:
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder

    def binary_op(a: Any, b: Any, op: Any) -> Any:
        """It labels a comparison with its operands' type, and a broadcast then converts to that."""
        result = type(builder).binary_op(builder, a, b, op)
        return (
            interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
        )

    def create_masked_load(pointers: Any, mask: Any, other: Any, *hints: Any) -> Any:
        """It gives 0 in a lane that is masked off, which a GPU promises only for `other`."""
        result = type(builder).create_masked_load(builder, pointers, mask, other, *hints)
        if other is None:
            bits = result.data.view(f"u{result.data.itemsize}")
            np.invert(bits, out=bits, where=~mask.data.astype(bool))
        return result

    patches: dict[str, Any] = {"binary_op": binary_op, "create_masked_load": create_masked_load}
    with _lock, np.errstate(all="ignore"), mock.patch.multiple(builder, **patches):
        try:
            interpreter.GridExecutor(function, list(arguments), (programs,))(*arguments.values())
        except interpreter.InterpreterError as error:
            raise error.__cause__ or error from None


def argument(value: int, type_: str) -> Any:
    """An address or an integer for the interpreter, with its type as a signature has it."""
    held = np.array([value], {"i32": np.int32, "i64": np.int64}.get(type_, np.uint64))
    return from_array(held, tl.str_to_ty(type_, None), scalar=True)


def to_array(x: Any) -> np.ndarray[Any, Any]:
    array: np.ndarray[Any, Any] = x.handle.data
    return array


def from_array(array: np.ndarray[Any, Any], dtype: Any, *, scalar: bool = False) -> Any:
    from triton.runtime.interpreter import TensorHandle

    type_ = dtype if scalar else tl.block_type(dtype, list(array.shape))
    return tl.tensor(TensorHandle(array, dtype), type_)
