"""What a server cares for besides latency: a prefill's peak memory, and calls from two threads."""

import ctypes
import functools
import re
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import fxmlir
from fxmlir.tools.bench import timing, zoo
from fxmlir.tools.bench.results import Comparison

DEPTHS = (2, 12)
_PROMPT = 2048  # tokens
_TURN, _ROUNDS = 0.25, 15
M_MMAP_THRESHOLD = -3  # glibc's


def _racers(module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> dict[str, timing.Call]:
    torch.compiler.reset()
    exported = torch.export.export(module, tuple(inputs)).module()
    racers: dict[str, Any] = {
        "fxmlir": fxmlir.compile(module, inputs, strict=True),
        "Inductor": torch.compile(exported, dynamic=False),
        "eager": module,
    }
    for label, racer in [*racers.items()] * 2:
        timing.require_agreement(label, racer(*inputs), module(*inputs), 1e-4)
    return {label: functools.partial(racer, *inputs) for label, racer in racers.items()}


def _calls_a_second(call: timing.Call, pool: ThreadPoolExecutor, threads: int) -> float:
    @torch.no_grad()
    def serve(_: int) -> float:
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < _TURN:
            call()
            count += 1
        return count / elapsed

    return sum(pool.map(serve, range(threads)))


@torch.no_grad()
def two_threads(name: str) -> Comparison:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        racers = _racers(*zoo.MODELS[name]())
        gains: dict[str, list[float]] = {label: [] for label in racers}
        with ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            for label, call in [*racers.items()] * _ROUNDS:
                one, two = (_calls_a_second(call, pool, threads) for threads in (1, 2))
                gains[label].append(two / one)
    finally:
        torch.set_num_threads(before)
    medians = {label: statistics.median(found) for label, found in gains.items()}
    return Comparison(f"{name}: calls of two threads, over those of one", medians)


def _resident_megabytes(field: str) -> float:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024


def peak_megabytes(call: Callable[[], Any]) -> float:
    """Over two calls, so that memory which the first keeps for the second counts."""
    fxmlir.release_memory()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident_megabytes("VmRSS")
    call()
    call()
    return _resident_megabytes("VmHWM") - before


@torch.no_grad()
def prefill_memory(layers: int) -> Comparison:
    """From here on, this process gives freed blocks back at once, which makes it slower."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    config = {**zoo.GQA, "num_hidden_layers": layers, "max_position_embeddings": _PROMPT}
    model: Any = zoo.lm("llama", config)()[0]
    prefill = zoo.Positional(model.model, ("input_ids",), use_cache=False)
    racers = _racers(prefill, (torch.randint(3, zoo.VOCAB, (1, _PROMPT)),))
    peaks = {label: peak_megabytes(call) for label, call in racers.items()}
    return Comparison(f"prefill of {layers} layers: peak MiB", peaks)
