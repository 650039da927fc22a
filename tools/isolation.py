"""Runs what may crash in a child process, so that a signal becomes a message."""

import contextlib
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Crash(Exception):
    """The child died of the signal that this names."""


def call(function: Callable[[], T]) -> T:
    """Its result, or what it raises, which must both pickle."""
    if not hasattr(os, "fork"):
        return function()
    sys.stdout.flush()
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            try:
                outcome = pickle.dumps((function(), None))
            except BaseException as error:
                outcome = pickle.dumps((None, error))
            with open(writer, "wb") as stream:
                stream.write(outcome)
            sys.stdout.flush()
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with open(reader, "rb") as pipe:
            data = pipe.read()
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
        raise
    finally:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not data:
        raise Crash(signal.Signals(-status).name if status < 0 else f"exit status {status}")
    result, raised = pickle.loads(data)
    if raised is not None:
        raise raised
    return result  # type: ignore[no-any-return]
