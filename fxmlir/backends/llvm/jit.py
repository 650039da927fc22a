"""Machine code for a module of the upstream dialects, made now or on another core."""

import contextlib
import ctypes
import io
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from fxmlir.backends.llvm import control, host
from fxmlir.backends.llvm.objects import LoadedObject
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ExecutionEngine, ir, passmanager
from fxmlir.dialects.core.errors import Unsupported

Resolver = Callable[[str], int | None]  # the address of a symbol that a module only declares

_LOWERING = (
    "cse,arith-expand,convert-scf-to-cf,convert-vector-to-llvm,"
    "convert-math-to-llvm,convert-math-to-libm,convert-to-llvm,reconcile-unrealized-casts"
)
_thread = threading.local()


@dataclass(frozen=True)
class MachineCode:
    image: bytes  # its object file
    entry: Any  # a ctypes function of the block of words, which keeps the code alive

    @classmethod
    def load(cls, image: bytes, resolve: Resolver | None = None) -> "MachineCode":
        loaded = LoadedObject(image, resolve or host.address)
        return cls(image, _entry(loaded.symbols["_mlir_address"], loaded))


def _entry(locate: int, owner: object) -> Any:
    """`locate` is the JIT's wrapper of `address`, which gives its result by reference."""
    found = ctypes.c_void_p()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(locate)(ctypes.byref(ctypes.pointer(found)))
    entry = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(found.value or 0)
    entry.owner = owner  # type: ignore[attr-defined]
    return entry


@contextlib.contextmanager
def on_other_cores() -> Iterator[None]:
    """Within it, LLVM works on one kernel while this thread emits the next. It waits at its end."""
    outer = getattr(_thread, "pool", None), getattr(_thread, "actions", None)
    actions: list[Callable[[], None]] = []
    with ThreadPoolExecutor(torch.get_num_threads(), "fxmlir-llvm") as pool:
        _thread.pool = pool
        _thread.actions = actions
        try:
            yield
        finally:
            _thread.pool, _thread.actions = outer
    for action in actions:
        action()


def afterwards(action: Callable[[], None]) -> None:
    """Calls it once all that this thread has started is compiled."""
    if getattr(_thread, "pool", None) is None:
        action()
    else:
        _thread.actions.append(action)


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


def _compile(module: ir.Module, externals: dict[str, int | None], opt_level: int) -> MachineCode:
    """An engine takes 0.7 MiB, so it is kept only for code that we cannot load."""
    engine = ExecutionEngine(module, opt_level)
    for name, address in externals.items():
        engine.define(name, address)
    locate = engine.lookup("address")
    image = engine.object_file()
    try:
        return MachineCode.load(image, lambda name: externals.get(name) or host.address(name))
    except Unsupported:
        return MachineCode(image, _entry(locate, engine))


def _in_own_context(module: ir.Module) -> ir.Module:
    """Translation to LLVM IR writes to the context, and ours takes no locks."""
    context = ir.Context(load_on_create_dialects=["llvm"])
    context.enable_multithreading(False)
    module.operation.write_bytecode(stream := io.BytesIO())
    return ir.Module.parse(stream.getvalue(), context)


def start(
    module: ir.Module, externals: dict[str, int | None], opt_level: int = 2
) -> Future[MachineCode]:
    """`externals` has the address of each function that the lowered module only declares."""
    pool: ThreadPoolExecutor | None = getattr(_thread, "pool", None)
    if pool is not None:
        return pool.submit(_compile, _in_own_context(module), externals, opt_level)
    done = Future[MachineCode]()
    done.set_result(_compile(module, externals, opt_level))
    return done
