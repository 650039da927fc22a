"""Machine code for a module of the upstream dialects, made now or on another core."""

import contextlib
import ctypes
import gc
import io
import threading
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from fxmlir.backends.llvm import control
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ExecutionEngine, ir, passmanager

_LOWERING = (
    "cse,arith-expand,convert-scf-to-cf,convert-vector-to-llvm,"
    "convert-math-to-llvm,convert-math-to-libm,convert-to-llvm,reconcile-unrealized-casts"
)
_thread = threading.local()


@dataclass(frozen=True)
class MachineCode:
    engine: ExecutionEngine
    entry: Any  # a ctypes function of the block of words, which keeps the engine alive


@contextlib.contextmanager
def on_other_cores() -> Iterator[None]:
    """Within it, LLVM works on one kernel while this thread emits the next. It waits at its end."""
    with ThreadPoolExecutor(torch.get_num_threads(), "fxmlir-llvm") as pool:
        outer, _thread.pool = getattr(_thread, "pool", None), pool
        try:
            yield
        finally:
            _thread.pool = outer


def export(entry: ir.Operation) -> None:
    """Adds the function `address`, by which a module's entry point is found."""
    locate = ops.create_function("address", [])
    with ir.InsertionPoint(ops.body(locate)):
        address = control.address_of(entry)
    ops.finish_function(locate, [address])


def lower(module: ir.Module) -> None:
    """To the `llvm` dialect."""
    manager = passmanager.PassManager.parse(f"builtin.module({_LOWERING})")
    manager.enable_verifier(False)
    manager.run(module.operation)


def _trim_heap(phase: str, _: object) -> None:
    if phase == "stop":
        gc.callbacks.remove(_trim_heap)
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def _trim_after_this_collection() -> None:
    """An engine is 0.7 MiB of small blocks, which glibc would keep from the system for good."""
    if _trim_heap not in gc.callbacks:
        gc.callbacks.append(_trim_heap)


def _compile(module: ir.Module, externals: Mapping[str, int | None], opt_level: int) -> MachineCode:
    engine = ExecutionEngine(module, opt_level)
    weakref.finalize(engine, _trim_after_this_collection).atexit = False
    for name, address in externals.items():
        engine.define(name, address)
    # The engine exposes only wrappers that take their arguments and results by reference.
    found = ctypes.c_void_p()
    locate = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.lookup("address"))
    locate(ctypes.byref(ctypes.pointer(found)))
    entry = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(found.value or 0)
    entry.engine = engine  # type: ignore[attr-defined]
    return MachineCode(engine, entry)


def _in_own_context(module: ir.Module) -> ir.Module:
    """Translation to LLVM IR writes to the context, and ours takes no locks."""
    context = ir.Context(load_on_create_dialects=["llvm"])
    context.enable_multithreading(False)
    module.operation.write_bytecode(stream := io.BytesIO())
    return ir.Module.parse(stream.getvalue(), context)


def start(
    module: ir.Module, externals: Mapping[str, int | None], opt_level: int = 2
) -> Future[MachineCode]:
    """`externals` has the address of each function that the lowered module only declares."""
    pool: ThreadPoolExecutor | None = getattr(_thread, "pool", None)
    if pool is not None:
        return pool.submit(_compile, _in_own_context(module), externals, opt_level)
    done = Future[MachineCode]()
    done.set_result(_compile(module, externals, opt_level))
    return done
