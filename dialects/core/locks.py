"""Locks that a forked child can take.

A child inherits every lock as it was, but only the thread that forked. So a lock that another
thread held would stay locked for ever.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_PATIENCE = 10.0  # seconds that a fork waits, since the holder may be waiting for the fork


class ForkSafeLock:
    """A reentrant lock, for `with`.

    A fork waits for it, so that the child sees no work half done. If that takes too long, the fork
    goes ahead and the child gets a new lock.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks[weakref.ref(self, _locks.pop)] = None

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


_locks: dict[weakref.ref[ForkSafeLock], None] = {}  # the oldest first
_forking = threading.local()


def _living() -> list[ForkSafeLock]:
    return [lock for reference in list(_locks) if (lock := reference()) is not None]


def _before_fork() -> None:
    _forking.held, deadline = set(), time.monotonic() + _PATIENCE
    for lock in _living():
        if lock._lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            _forking.held.add(lock)


def _release_held() -> None:
    while _forking.held:
        _forking.held.pop()._lock.release()


def _in_child() -> None:
    for lock in _living():
        if lock not in _forking.held:
            lock._lock = threading.RLock()
    _release_held()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_release_held, after_in_child=_in_child
    )


class cached_property(Generic[T]):
    """`functools.cached_property`, less the lock that all instances share on Python 3.11."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function, self.__doc__ = function, function.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._function.__name__] = self._function(instance)
        return value
