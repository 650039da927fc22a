"""Runs steps in a child process, each under a time limit, so that a crash or a hang costs one step.

A child serves one step after another, since importing torch takes seconds. After a failure it is
replaced: a CUDA error, for one, stays with its process.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal

from fxmlir.dialects.core import errors

Status = Literal["ok", "failed", "skipped"]
_GRACE = 3  # seconds in which a child may end by itself


class Skip(Exception):
    """Raised by a step that cannot run here, with the reason."""


@dataclass(frozen=True)
class Step:
    name: str
    function: Callable[[], Any]  # it and its result must pickle
    limit: float  # seconds
    spoils_process: bool = False  # whether the next step needs a new one


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Status
    value: Any  # the function's result, or else the reason that there is none
    seconds: float


def _serve(parent: Connection) -> None:
    os.setsid()  # so that what it starts, such as Inductor's compilers, can be ended with it
    with contextlib.suppress(EOFError, ConnectionError):  # the parent is gone
        while True:
            function = parent.recv()
            try:
                parent.send(("ok", function()))
            except Skip as reason:
                parent.send(("skipped", str(reason)))
            except Exception as error:
                parent.send(("failed", errors.describe(error)))


class _Child:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def call(self, function: Callable[[], Any], limit: float) -> tuple[Status, Any] | None:
        """None if the time runs out."""
        deadline = time.monotonic() + limit
        with contextlib.suppress(EOFError, ConnectionError):
            self.pipe.send(function)
            # A process that the child forked keeps the pipe open after the child has died.
            while self.process.is_alive():
                if self.pipe.poll(0.1):
                    answer: tuple[Status, Any] = self.pipe.recv()
                    return answer
                if time.monotonic() > deadline:
                    return None
        self.process.join()
        code = self.process.exitcode or 0
        return (
            "failed",
            f"crashed with {signal.Signals(-code).name if code < 0 else f'status {code}'}",
        )

    def end(self) -> None:
        assert self.process.pid is not None
        self.pipe.close()
        self.process.join(_GRACE)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


def run(steps: Iterable[Step], budget: float = math.inf) -> Iterator[Outcome]:
    """Yields each outcome as its step ends. Once `budget` seconds have passed, all are skipped."""
    deadline, child = time.monotonic() + budget, None
    try:
        for step in steps:
            start, answer = time.monotonic(), None
            if (left := deadline - start) > 0:
                child = child or _Child()
                answer = child.call(step.function, min(step.limit, left))
            if answer is None and step.limit < left:
                answer = "failed", f"did not end within {step.limit:g} s"
            status, value = answer or ("skipped", f"the budget of {budget:g} s is spent")
            if child is not None and (answer is None or status == "failed" or step.spoils_process):
                child.end()
                child = None
            yield Outcome(step.name, status, value, time.monotonic() - start)
    finally:
        if child is not None:
            child.end()
