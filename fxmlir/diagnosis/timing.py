"""Times each step of a fused module in its place in a whole call, and the eager ops likewise."""

import contextlib
import functools
import operator
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxmlir import torch_internals
from fxmlir.diagnosis import laps
from fxmlir.diagnosis.profile import Profile, Timing
from fxmlir.diagnosis.stopwatch import WHOLE, Stopwatch
from fxmlir.dialects.core.errors import CompileError
from fxmlir.frontend.checks import BrokenAssumption
from fxmlir.runtime.module import original

_ROUNDS = range(3, 31)  # the fewest, and one past the most
_ENOUGH_SECONDS = 2.0

Call = Callable[[], object]


def _tensors(module: GraphModule, inputs: Sequence[Any]) -> list[torch.Tensor]:
    reads = module.graph.find_nodes(op="get_attr")
    held = (operator.attrgetter(str(node.target))(module) for node in reads)
    return [value for value in (*inputs, *held) if isinstance(value, torch.Tensor)]


def _device(tensors: Sequence[torch.Tensor]) -> torch.device:
    if any(x.is_meta or isinstance(x, torch_internals.FakeTensor) for x in tensors):
        raise CompileError("profile runs the model, so it needs tensors that are not meta or fake")
    found = Counter(x.device for x in tensors if x.device.type != "cpu")
    return max(found, key=found.__getitem__, default=torch.device("cpu"))


@contextlib.contextmanager
def _undoing_writes(tensors: Sequence[torch.Tensor], call: Call) -> Iterator[Call]:
    """Makes the call to see what it writes, such as a cache. Gives a function that undoes that."""
    state = [x for x in tensors if not isinstance(x, torch.nn.Parameter)]
    saved = [(x, x.clone(), torch_internals.stamp(x)) for x in state]

    def written() -> list[tuple[torch.Tensor, torch.Tensor, tuple[int, int]]]:
        return [
            (x, old, stamp)
            for x, old, stamp in saved
            if (not x.equal(old) if x.is_inference() else torch_internals.stamp(x) != stamp)
        ]

    def undo() -> None:
        for x, old, _ in written():
            x.copy_(old)

    try:
        call()
        saved = written()
        undo()
        yield undo
    finally:
        undo()


def _medians(
    timers: Mapping[str, Callable[[], Mapping[Hashable, float]]], undo: Call
) -> dict[str, dict[Hashable, float]]:
    """They take turns, so that drift hits all alike."""
    samples, started = defaultdict(list), time.perf_counter()
    for done in range(1, _ROUNDS.stop):
        for name, timer in timers.items():
            samples[name].append(timer())
            undo()
        if done in _ROUNDS and time.perf_counter() - started > _ENOUGH_SECONDS:
            break
    return {
        name: {key: statistics.median(s.get(key, 0) for s in found) for key in found[0]}
        for name, found in samples.items()
    }


def _warm_up(watch: Stopwatch, call: Call, undo: Call) -> float:
    """The seconds that its second run takes."""
    try:
        for _ in range(2):
            seconds = watch.whole(call)
            undo()
    except RuntimeError as error:
        if not isinstance(error.__context__, BrokenAssumption):
            raise
        raise CompileError(f"no kernel runs on these inputs: {error.__context__}") from None
    return seconds


def measure(module: GraphModule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Profile:
    """Inputs, buffers and the random generators are left as they were."""
    inputs = torch_internals.CallingConvention(module.graph).flatten(tuple(args), dict(kwargs))
    device = _device(tensors := _tensors(module, inputs))
    fused, before = functools.partial(module, *args, **kwargs), original.find(module)
    with (
        torch.no_grad(),
        torch.random.fork_rng([device] * (device.type == "cuda")),
        _undoing_writes(tensors, fused) as undo,
    ):
        steps, watch = laps.steps_of(module, inputs), Stopwatch(device)
        twin = laps.fused_twin(module, steps, watch.lap)
        calls: dict[str, Call] = {"steps": functools.partial(twin, *args, **kwargs)}
        calls["call"] = functools.partial(watch.as_one_lap, fused)
        if before is not None:
            marked = laps.eager_twin(before, steps, watch.lap)
            calls["eager steps"] = functools.partial(marked.run, module, *args, **kwargs)
            eager = functools.partial(before.run, module, *args, **kwargs)
            calls["eager call"] = functools.partial(watch.as_one_lap, eager)
        timers = {}
        for name, call in calls.items():
            head_start = _warm_up(watch, call, undo) * name.endswith("steps")
            timers[name] = functools.partial(watch.laps, call, head_start)
        found = _medians(timers, undo)
    total = sum(seconds for lap, seconds in found["steps"].items() if lap != laps.ENTRY)
    timings = tuple(
        Timing(
            step.name,
            step.kernel,
            step.replaces,
            step.sources,
            seconds,
            found["eager steps"].get(position, 0.0) if before else None,
            step.bytes,
            seconds / total,
        )
        for position, step in enumerate(steps)
        if (seconds := found["steps"].get(position))  # a branch may not have been taken
    )
    unfused = found["eager call"][WHOLE] if before else None
    return Profile(timings, found["call"][WHOLE], unfused, watch.copy_bytes_per_second, str(device))
