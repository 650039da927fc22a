"""MLIR contexts. Each compilation has its own, so that its types and locations go with it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

from fxmlir.dialects.core.bindings import ir, skip_python_modules
from fxmlir.dialects.core.locks import ForkSafeLock

P = ParamSpec("P")
R = TypeVar("R")

skip_python_modules(
    [
        *("aten", "prims", "custom", "py", "fx", "kernel", "plan"),
        *("arith", "math", "scf", "vector", "llvm"),
    ]
)

# The bindings register Python-defined ops globally, so one thread compiles at a time.
_lock = ForkSafeLock()
_caches: list[Any] = []
_thread = threading.local()  # a forked child is not inside the context of a thread that it lacks


def cached(function: Callable[P, R]) -> Callable[P, R]:
    """Memoizes a function of positional arguments for as long as the context lives."""
    memoized = functools.cache(function)
    _caches.append(memoized)
    return cast("Callable[P, R]", memoized)


@contextlib.contextmanager
def ir_context() -> Iterator[None]:
    """Enters a context with our dialects loaded. Inside one already, it changes nothing."""
    with _lock, contextlib.ExitStack() as stack:
        if not getattr(_thread, "has_context", False):
            _enter_new_context(stack)
            _thread.has_context = True
            stack.callback(setattr, _thread, "has_context", False)
        yield


def _clear_caches() -> None:
    for cache in _caches:
        cache.cache_clear()


def _enter_new_context(stack: contextlib.ExitStack) -> None:
    from fxmlir.dialects import fx, kernel

    _clear_caches()  # of a compilation that a fork cut short
    context = ir.Context(
        load_on_create_dialects=["irdl", "func", "arith", "math", "scf", "vector", "llvm"]
    )
    context.enable_multithreading(False)  # worker threads would deadlock on Python traits
    context.allow_unregistered_dialects = True
    stack.enter_context(context)
    stack.enter_context(ir.Location.unknown())
    stack.callback(_clear_caches)
    fx.Dialect.load()
    kernel.Dialect.load()
