"""Times a pointwise kernel's tiles, or a product's two routes, and remembers the outcome on disk.

The tile of a kernel that reduces is not tuned, since it fixes the order of additions.
"""

import dataclasses
import hashlib
import os
import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
import triton

from fxmlir import cache, files
from fxmlir.backends.interface import Launch, Program
from fxmlir.backends.triton import capture
from fxmlir.backends.triton.programs import GpuProgram, Variant
from fxmlir.backends.triton.tuning import CANDIDATES
from fxmlir.dialects.core.errors import CompileError

_CHOICES = {repr(tuning): tuning for tuning in (None, *CANDIDATES)}
_TWO_TIMES = re.compile(r"[0-9]+\.[0-9]+ [0-9]+\.[0-9]+")
_REPEATS = 20
_unwritten: dict[Path, str] = {}  # choices whose record could not be written
_timing = threading.Lock()  # two threads that timed at once would time each other


def _record(name: str, sizes: Mapping[str, int], device: torch.device) -> Path:
    """The file for a kernel on a GPU model, at sizes rounded to powers of two."""
    magnitudes = [size.bit_length() for size in sizes.values()]
    key = repr((torch.cuda.get_device_name(device), triton.__version__, magnitudes))
    return cache.root() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.tuning"


def _time(launch: Callable[[], object]) -> float:
    """In seconds, on the current stream. A CUDA graph keeps Python's cost out of it."""
    graph, _ = capture.current().capture(lambda: [launch() for _ in range(_REPEATS)])
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000 / _REPEATS


def _remembered(record: Path) -> str:
    text = record.read_text(errors="replace") if os.access(record, os.R_OK) else ""
    return _unwritten.get(record, text)


def _remember(record: Path, text: str) -> None:
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        files.write(record, text)
    except OSError as error:
        _unwritten[record] = text
        warnings.warn(f"the next process will have to tune again: {error}", stacklevel=1)


def _variant(program: GpuProgram, sizes: Mapping[str, int], choice: str) -> Variant:
    return dataclasses.replace(program.variant(sizes), tuning=_CHOICES[choice])


def bind(
    program: Program,
    name: str,
    sizes: Mapping[str, int],
    device: torch.device,
    trial: Callable[[Launch], Callable[[], object]] | None,
) -> Launch | None:
    """The launch with the best tile. `trial` gives a function that runs one on real buffers.

    None if no tile has been chosen, and none can be timed: without `trial`, or under capture.
    """
    if not isinstance(program, GpuProgram) or not program.is_tunable:
        return program.bind(sizes, device)

    def bound(choice: str) -> Launch:
        return program.bind_variant(_variant(program, sizes, choice), sizes, device)

    record = _record(name, sizes, device)
    if (choice := _remembered(record)) not in _CHOICES:
        with torch.cuda.device(device):
            if trial is None or torch.cuda.is_current_stream_capturing():
                return None
            trials = {choice: trial(bound(choice)) for choice in _CHOICES}
            with _timing:
                choice = min(trials, key=lambda choice: _time(trials[choice]))
        _remember(record, choice)
    return bound(choice)


def seconds_of(
    name: str,
    sizes: Mapping[str, int],
    device: torch.device,
    routes: Callable[[], Sequence[Callable[[], object]]],
) -> tuple[float, float]:
    """Of a kernel that has a product, and of PyTorch's route. `routes` gives a call of each."""
    precision = torch.backends.cuda.matmul.fp32_precision
    record = _record(f"{name}-torch{torch.__version__}-{precision}", sizes, device)
    if not _TWO_TIMES.fullmatch(_remembered(record)):
        with torch.cuda.device(device), torch.no_grad():
            if torch.cuda.is_current_stream_capturing():
                raise CompileError("a CUDA graph is being captured")
            calls = routes()
            for call in calls:
                call()
            with _timing:
                _remember(record, " ".join(f"{_time(call):.9f}" for call in calls))
    ours, theirs = map(float, _remembered(record).split())
    return ours, theirs
