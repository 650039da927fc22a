"""Times the parts of a call, which are the stretches between the laps that it marks."""

import functools
import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch

_COPY_BYTES = 128 << 20  # each way
_COPIES = 5
WHOLE = "whole"  # the key of a call that marks no lap of its own


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device, self._marks = device, list[tuple[Hashable, Any]]()
        self._now: Callable[[], Any] = self._event if device.type == "cuda" else time.perf_counter

    @functools.cached_property
    def _other_work(self) -> tuple[Callable[[], object], float]:
        """A large copy, and the seconds that it takes."""
        source = torch.ones(_COPY_BYTES, dtype=torch.uint8, device=self.device)
        copy = functools.partial(source.clone().copy_, source)
        return copy, statistics.median(self.whole(copy) for _ in range(_COPIES))

    def _event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def lap(self, key: Hashable) -> None:
        """The time since the last lap goes to `key`."""
        self._marks.append((key, self._now()))

    def laps(self, call: Callable[[], object], head_start: float = 0) -> dict[Hashable, float]:
        """Seconds for each key. A GPU first gets `head_start` seconds of other work.

        That lets the host queue the call's kernels ahead, so that no lap waits for Python.
        """
        self._wait()
        if head_start and self.device.type == "cuda":
            copy, copy_seconds = self._other_work
            for _ in range(math.ceil(head_start / copy_seconds)):
                copy()
        self._marks = [(None, self._now())]
        call()
        self._wait()
        marks, self._marks = self._marks, []
        seconds: dict[Hashable, float] = defaultdict(float)
        for (_, start), (key, end) in itertools.pairwise(marks):
            seconds[key] += end - start if type(end) is float else start.elapsed_time(end) / 1e3
        return seconds

    def whole(self, call: Callable[[], object]) -> float:
        return self.laps(functools.partial(self.as_one_lap, call))[WHOLE]

    def as_one_lap(self, call: Callable[[], object]) -> None:
        call()
        self.lap(WHOLE)
