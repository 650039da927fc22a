"""Calls of one `plan.run`.

A warm call is one test of its tensors' kinds, one look-up of its sizes, and one native call, which
checks layouts and storages itself. Anything unexpected, before that call or in the middle of it,
hands the remaining steps to Python, which runs them as the ops that they stand for. That is also
how a native op's error comes to be eager's own.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.runtime.kernel import calls, launches
from fxmlir.runtime.plan import replay
from fxmlir.runtime.plan.assembly import Assembly
from fxmlir.runtime.plan.binding import Binding

_MAX_BINDINGS = 256  # sets of sizes, for each kind of call
_MAX_KINDS = 4
_log = logging.getLogger("fxmlir")


@dataclass
class PythonSteps:
    """A run's steps as source, which is compiled if it is ever needed."""

    lines: Sequence[str]
    starts: Sequence[int]  # the first line of each step
    names: dict[str, Any]
    inputs: Sequence[str]
    _compiled: dict[int, Callable[[list[Any]], Sequence[Any]]] = field(default_factory=dict)

    def from_step(self, step: int, held: Sequence[str]) -> Callable[[list[Any]], Sequence[Any]]:
        """A function that empties a list of the values with these names."""
        if step not in self._compiled:
            lines = [
                f"[{', '.join(held)}] = values; values.clear()",
                *self.lines[self.starts[step] :],
            ]
            source, names = "\n    ".join(["def run(values):", *lines]), dict(self.names)
            exec(compile(source, "<fxmlir.run>", "exec"), names)
            self._compiled[step] = names["run"]
        return self._compiled[step]


@dataclass
class _Kind:
    """Calls whose tensors differ only in sizes, strides and data, under the same modes."""

    matches: Callable[..., bool]
    device: torch.device | None = None  # None if they run in Python
    is_tracked: bool = False  # whether any tensor requires grad
    is_replayed: bool = False
    only_executes: bool = False  # whether nothing is to be done around the native call
    bindings: dict[tuple[int, ...], Binding | None] = field(default_factory=dict)


_UNUSUAL = _Kind(lambda *tensors: False)


def _is_plain(x: Any) -> bool:
    return torch_types.is_ordinary(x) and torch_internals.is_plain(x)


class RunSite:
    def __init__(
        self, run: Assembly, steps: PythonSteps, weights: range, device: str, module: GraphModule
    ) -> None:
        """`weights` are positions among its operands. `device` counts only if none is a tensor."""
        self.assembly, self.steps, self.device, self.module = run, steps, device, module
        self.replays = replay.Replays(run, weights)
        self._kinds = [_UNUSUAL]  # the last to be seen first
        # A caller's test for calls like its last one, and all that is needed to make another.
        self.last: tuple[Callable[..., bool], Binding | None] = (_UNUSUAL.matches, None)

    @property
    def is_repeatable(self) -> bool:
        """Whether a call that stops halfway can simply be made again."""
        return not (self.assembly.written or self.assembly.dispatched_nodes)

    def call(
        self, integers: tuple[int, ...], tensors: list[Any], test: Callable[..., bool] | None = None
    ) -> Sequence[Any]:
        """Takes tensors out of the list where it can, so that each is freed after its last use."""
        kind = self._kinds[0]
        if not kind.matches(*tensors):
            kind = self._identify(tensors)
        if kind.device is None or (kind.is_tracked and torch.is_grad_enabled()):
            return self.in_python(
                integers, tensors, "a tensor, a mode or autograd needs to see ops"
            )
        binding = kind.bindings.get(integers) or self._bind(kind, kind.device, integers)
        if binding is None:
            return self.in_python(integers, tensors, "it cannot be native at these sizes")
        if kind.only_executes:
            results = binding.execute(tensors)
            if test is not None and not kind.is_tracked:
                self.last = test, binding
        else:
            results = self._execute(kind, binding, tensors)
        return results if type(results) is tuple else self.take_over(binding, tensors, *results)

    def warm(self, integers: tuple[int, ...]) -> None:
        """Does what a first call at these sizes would do once, and runs nothing."""
        device = torch.empty(0, device=self.device).device
        if device.type in ("cpu", "cuda"):
            self._bind(_Kind(_UNUSUAL.matches), device, integers)

    def _execute(self, kind: _Kind, binding: Binding, tensors: list[Any]) -> Any:
        if written := self.assembly.written_by_kernels:
            torch.autograd.graph.increment_version(map(tensors.__getitem__, written))
        with binding.on_its_device():
            if kind.is_replayed:
                results = self.replays.call(binding, tensors)
            else:
                results = binding.execute(tensors)
        return results + binding.integer_results if type(results) is tuple else results

    def _identify(self, tensors: Sequence[Any]) -> _Kind:
        kind = next((kind for kind in self._kinds if kind.matches(*tensors)), None)
        if kind is None:
            if torch_internals.is_intercepted() or not all(map(_is_plain, tensors)):
                return _UNUSUAL
            kind = self._new_kind(tensors)
        self._kinds = [kind, *(other for other in self._kinds if other is not kind)][:_MAX_KINDS]
        return kind

    def _new_kind(self, tensors: Sequence[torch.Tensor]) -> _Kind:
        any_size = [[None] * tensor.dim() for tensor in tensors]
        matches, run = torch_internals.matcher_for(tensors, any_size, any_size), self.assembly
        device = (tensors[0] if tensors else torch.empty(0, device=self.device)).device
        if not self._can_run_on(device):
            return _Kind(matches)
        # `meta` is read only now, since a deep copy sets that last.
        is_replayed = device.type == "cuda" and self.module.meta.get(replay.ENABLED, False)
        is_tracked = any(x.requires_grad for x in tensors)
        has_more = device.type != "cpu" or run.written_by_kernels or run.integer_results
        return _Kind(matches, device, is_tracked, is_replayed, not has_more)

    def _can_run_on(self, device: torch.device) -> bool:
        """A product that is given its result's memory is not seen by autocast."""
        if device.type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device.type):
            return device.type in ("cpu", "cuda")
        unchanged = {torch.get_autocast_dtype(device.type), torch.float64}
        return set(map(torch_types.dtype_to_torch, self.assembly.product_dtypes)) <= unchanged

    def _bind(self, kind: _Kind, device: torch.device, integers: tuple[int, ...]) -> Binding | None:
        if integers in kind.bindings:
            return None
        try:
            binding = Binding(self.assembly, integers, device)
        except calls.NotYetTuned:
            return None
        except (Unsupported, RuntimeError, ArithmeticError) as why:
            _log.debug("a run cannot be native at the sizes %s: %s", integers, why)
            binding = None
        if len(kind.bindings) >= _MAX_BINDINGS:
            kind.bindings.clear()
        kind.bindings[integers] = binding
        return binding

    def in_python(self, integers: tuple[int, ...], tensors: list[Any], why: str) -> Sequence[Any]:
        _log.debug("a run is in Python: %s", why)
        tensors += integers
        return self.steps.from_step(0, self.steps.inputs)(tensors)

    def take_over(
        self,
        binding: Binding,
        operands: list[Any],
        stopped_at: int,
        status: int,
        handles: list[Any],
    ) -> Sequence[Any]:
        step, function = self.assembly.steps[stopped_at], self.assembly.functions[stopped_at]
        if function == "launch" and launches.has_run(status):
            launches.raise_error(status)
        _log.debug("a run is in Python from its step %d on: '%s' failed", step, function)
        values = binding.values_before(step, operands, handles)
        rest, held = self.steps.from_step(step, list(values)), list(values.values())
        for holder in (values, operands, handles):
            holder.clear()
        return rest(held)
