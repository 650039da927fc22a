"""Times each step of a fused module in its place in a whole call, and the eager ops likewise."""

import contextlib
import dataclasses
import functools
import operator
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxmlir import options, torch_internals
from fxmlir.diagnosis import advice, laps, limits
from fxmlir.diagnosis.eager_ops import EagerOps
from fxmlir.diagnosis.profile import Profile, Timing
from fxmlir.diagnosis.stopwatch import WHOLE, Stopwatch
from fxmlir.dialects.core.errors import CompileError
from fxmlir.frontend.checks import BrokenAssumption
from fxmlir.report import REPORT, Report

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


def measure(
    module: GraphModule,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    unfrozen: GraphModule | None = None,
) -> Profile:
    """Inputs, buffers and the random generators are left as they were.

    `unfrozen` is the module from before `freeze`, whose ops are then the eager ones.
    """
    inputs = torch_internals.CallingConvention(module.graph).flatten(tuple(args), dict(kwargs))
    device = _device(tensors := _tensors(module, inputs))
    fused = functools.partial(module, *args, **kwargs)
    with (
        torch.no_grad(),
        torch.random.fork_rng([device] * (device.type == "cuda")),
        _undoing_writes(tensors, fused) as undo,
    ):
        steps = laps.steps_of(module, inputs)
        watch = Stopwatch(device)
        twin = laps.fused_twin(module, steps, watch.lap)
        calls: dict[str, Call] = {"steps": functools.partial(twin, *args, **kwargs)}
        calls["call"] = functools.partial(watch.as_one_lap, fused)
        if eager := EagerOps.of(module, unfrozen, steps):
            calls["eager steps"] = functools.partial(eager.runner(watch.lap), *args, **kwargs)
            whole = functools.partial(eager.runner(), *args, **kwargs)
            calls["eager call"] = functools.partial(watch.as_one_lap, whole)
        timers = {}
        for name, call in calls.items():
            head_start = _warm_up(watch, call, undo) * name.endswith("steps")
            timers[name] = functools.partial(watch.laps, call, head_start)
        found = _medians(timers, undo)
    taken = {at: step for at, step in enumerate(steps) if found["steps"].get(at)}  # of its branches
    total = sum(found["steps"][at] for at in taken)
    all_weights = sum(step.work.weight_bytes for step in taken.values())
    # Loading an old archive can replace its products with ops that its report knows nothing of.
    is_unreported = any(step.reason == "" and step.work.products for step in steps)
    credited = None if is_unreported else eager
    timings = []
    for at, step in taken.items():
        least_seconds, bound = limits.least_seconds(step.work, device, all_weights)
        timing = Timing(
            name=step.name,
            kernel=step.kernel,
            nodes=step.replaces,
            sources=step.sources,
            seconds=found["steps"][at],
            eager_seconds=found["eager steps"].get(at, 0.0) if credited else None,
            bytes=step.work.bytes,
            share=found["steps"][at] / total,
            eager_nodes=credited.nodes_of(at) if credited else (),
            module=credited.module_of(at) if credited else "",
            shapes=step.work.shapes,
            weight_bytes=step.work.weight_bytes,
            has_quantised_weights=step.work.has_quantised_weights,
            operations=sum(product.operations for product in step.work.products),
            least_seconds=least_seconds,
            bound=bound,
            reason=step.reason,
        )
        timings.append(timing)
    settings = module.meta.get(options.KEY) or {}
    profile = Profile(
        steps=tuple(timings),
        seconds=found["call"][WHOLE],
        eager_seconds=found["eager call"][WHOLE] if eager else None,
        copy_bytes_per_second=limits.bandwidth(device).copying,
        device=str(device),
        eager_is_frozen=bool(eager and settings.get("freeze") and unfrozen is None),
    )
    host_steps = module.meta.get(REPORT, Report()).host_steps
    return dataclasses.replace(profile, advice=advice.of(profile, settings, host_steps))
