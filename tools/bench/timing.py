"""Timing contenders against each other. They take turns, so that drift hits all alike."""

import contextlib
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fxmlir.torch_internals import tree_leaves

Call = Callable[[], Any]
_GRAPH_CALLS = 20
DEPENDENT_LAUNCH: dict[str, Any] = {"triton.enable_pdl": True}  # for Inductor; our kernels use it


def _elapsed(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def race(
    calls: Mapping[str, Call], rounds: int = 15, turn: float = 0.01, pause: float = 0
) -> dict[str, float]:
    """The median seconds per call on the host's clock, over turns of about `turn` seconds.

    Contenders with thread pools of their own need a `pause` before each turn.
    """
    repeats = {}
    for name, call in calls.items():
        call()
        repeats[name] = math.ceil(turn / _elapsed(call, 2))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)  # lest one always follow the same neighbour
    for _ in range(rounds):
        for name, call in order.sample(list(calls.items()), len(calls)):
            time.sleep(pause)
            call()  # refills the caches after the one before
            samples[name].append(_elapsed(call, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def race_graphs(calls: Mapping[str, Sequence[Call]], rounds: int = 15) -> dict[str, float]:
    """The median GPU seconds per call, in CUDA graphs that go round each contender's calls."""
    graphs = {name: torch.cuda.CUDAGraph() for name in calls}
    for name, cycle in calls.items():
        for call in cycle:
            call()
        with torch.cuda.graph(graphs[name]):
            # Results are held for a whole cycle, so that they too are spread over memory.
            held = [None] * len(cycle)
            for i in range(_GRAPH_CALLS):
                held[i % len(cycle)] = None
                held[i % len(cycle)] = cycle[i % len(cycle)]()
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) / 1e3 / _GRAPH_CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 turns a last-bit difference in a product's operand into one in the fourth digit."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
    before = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = False
        yield
    finally:
        for backend, allowed in zip(backends, before, strict=True):
            backend.allow_tf32 = allowed


def _as_numbers(x: torch.Tensor) -> torch.Tensor:
    x = x.view(torch.uint8) if x.dtype is torch.float4_e2m1fn_x2 else x
    return (torch.view_as_real(x) if x.is_complex() else x).float()


def require_agreement(label: str, actual: Any, expected: Any, limit: float) -> None:
    """Stops a wrong result from being timed. The test suite is far stricter."""
    for got, want in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        ours, theirs = _as_numbers(got), _as_numbers(want)
        error = (ours - theirs).norm() / theirs.norm().clamp(min=1e-30)
        if got.dtype != want.dtype or not error <= limit:
            raise RuntimeError(f"{label} differs from eager by {error:.2g} of its norm")
