"""Calls of one `plan.run`.

A warm call is one test of its tensors' dispatch state, one look-up of its sizes, and one native
call, which checks layouts and storages itself. If anything is unexpected, before that call or in
the middle of it, the remaining steps run in Python as the FX nodes that they stand for. So when a
native op fails, Python calls it again, and the user sees the exception that eager raises.
"""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.runtime.kernel import calls, launches
from fxmlir.runtime.plan import replay, steps, tracking
from fxmlir.runtime.plan.assembly import DISPATCHER, Assembly
from fxmlir.runtime.plan.binding import Binding

_MAX_BINDINGS = 256  # sets of sizes, for each dispatch state
_MAX_STATES = 4
_log = logging.getLogger("fxmlir")


@dataclass
class _DispatchState:
    """Calls whose tensors differ only in sizes, strides and data, under the same modes."""

    matches: Callable[..., bool]
    device: torch.device | None = None  # None if they run in Python
    autograd: tracking.Tracking | None = None  # if any tensor requires grad
    is_replayed: bool = False
    only_executes: bool = False  # whether nothing is to be done around the native call
    bindings: dict[tuple[int, ...], Binding | None] = field(default_factory=dict)


_NOT_NATIVE = _DispatchState(lambda *tensors: False)


def _is_plain(x: Any) -> bool:
    return torch_types.is_ordinary(x) and torch_internals.is_plain(x)


class RunSite:
    def __init__(self, assembly: Assembly, nodes: steps.Table, weights: range, device: str) -> None:
        """`nodes` has one step for each of the run's, and `weights` are positions of operands.

        `device` counts only if no operand is a tensor.
        """
        self.assembly = assembly
        self.nodes = nodes
        self.device = device
        self.replays = replay.Replays(assembly, weights)
        self._states = [_NOT_NATIVE]  # the last to be seen first

    def step(
        self,
        tensors: Sequence[int],
        integers: Sequence[int],
        consumed: Sequence[int],
        results: range,
    ) -> steps.Step:
        """Its step in a plan, given registers. It frees the operands that it has `consumed`."""
        read_tensors = steps.gather(tensors)
        read_integers = steps.gather(integers)
        places = slice(results.start, results.stop)

        def run(registers: steps.Registers) -> None:
            operands = read_tensors(registers)
            if consumed:  # with no loop in Python: under `torch.compile` it has every weight
                list(map(registers.__setitem__, consumed, itertools.repeat(None)))
            sizes = tuple(read_integers(registers)) if integers else ()
            registers[places] = self.call(registers[steps.MODULE], sizes, operands)

        return run

    def call(self, module: GraphModule, integers: tuple[int, ...], tensors: list[Any]) -> Any:
        """Takes tensors out of the list where it can, so that each is freed after its last use."""
        state = self._states[0]
        if not state.matches(*tensors):
            state = self._find_state(module, tensors)
        if state.device is None:
            return self.in_python(integers, tensors, "a tensor or a mode needs to see ops")
        if state.autograd is not None and torch.is_grad_enabled():
            return self._call_with_grad(state.autograd, module, integers, tensors)
        binding = state.bindings.get(integers) or self._bind(state, state.device, integers)
        if binding is None:
            return self.in_python(integers, tensors, "it cannot be native at these sizes")
        if state.only_executes:
            results = binding.execute(tensors)
        else:
            results = self._execute(state, binding, tensors)
        return results if type(results) is tuple else self.take_over(binding, tensors, *results)

    def _call_with_grad(
        self,
        autograd: tracking.Tracking,
        module: GraphModule,
        integers: tuple[int, ...],
        tensors: list[Any],
    ) -> Any:
        if autograd.needs_ops(tensors):
            return self.in_python(integers, tensors, "autograd needs to see its ops")
        with torch.no_grad():
            results = self.call(module, integers, list(tensors))
        return autograd.attach(tensors, results)

    def binding_for(self, integers: tuple[int, ...], tensors: Sequence[Any]) -> Binding | None:
        """After a call with these operands: its binding, if executing that was all it did."""
        state = self._states[0]
        is_plain = state.only_executes and not state.autograd and state.matches(*tensors)
        return state.bindings.get(integers) if is_plain else None

    def warm(self, integers: tuple[int, ...]) -> None:
        """Does what a first call at these sizes would do once, and runs nothing."""
        device = torch.empty(0, device=self.device).device
        if device.type in ("cpu", "cuda"):
            self._bind(_DispatchState(_NOT_NATIVE.matches), device, integers)

    def _execute(self, state: _DispatchState, binding: Binding, tensors: list[Any]) -> Any:
        if written := self.assembly.written_by_kernels:
            torch.autograd.graph.increment_version(map(tensors.__getitem__, written))
        with binding.on_its_device():
            if state.is_replayed:
                results = self.replays.call(binding, tensors)
            else:
                results = binding.execute(tensors)
        return results + binding.integer_results if type(results) is tuple else results

    def _find_state(self, module: GraphModule, tensors: Sequence[Any]) -> _DispatchState:
        state = next((state for state in self._states if state.matches(*tensors)), None)
        if state is None:
            if torch_internals.is_intercepted() or not all(map(_is_plain, tensors)):
                return _NOT_NATIVE
            state = self._new_state(module, tensors)
        others = [other for other in self._states if other is not state]
        self._states = [state, *others][:_MAX_STATES]
        return state

    def _new_state(self, module: GraphModule, tensors: Sequence[torch.Tensor]) -> _DispatchState:
        any_size = [[None] * tensor.dim() for tensor in tensors]
        matches = torch_internals.matcher_for(tensors, any_size, any_size)
        device = (tensors[0] if tensors else torch.empty(0, device=self.device)).device
        if not self._can_run_on(device):
            return _DispatchState(matches)
        run = self.assembly
        has_more = device.type != "cpu" or run.written_by_kernels or run.integer_results
        autograd = None
        if any(x.requires_grad for x in tensors):
            autograd = tracking.Tracking(run.dependencies, tensors)
        return _DispatchState(
            matches,
            device,
            autograd,
            is_replayed=device.type == "cuda" and module.meta.get(replay.ENABLED, False),
            only_executes=not has_more,
        )

    def _can_run_on(self, device: torch.device) -> bool:
        """A product that is given its result's memory is not seen by autocast."""
        if device.type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device.type):
            return device.type in ("cpu", "cuda")
        unchanged = {torch.get_autocast_dtype(device.type), torch.float64}
        return set(map(torch_types.dtype_to_torch, self.assembly.product_dtypes)) <= unchanged

    def _bind(
        self, state: _DispatchState, device: torch.device, integers: tuple[int, ...]
    ) -> Binding | None:
        if integers in state.bindings:
            return None
        try:
            binding = Binding(self.assembly, integers, device)
        except calls.NotYetTuned:
            return None
        except (Unsupported, RuntimeError, ArithmeticError) as why:
            _log.debug("a run cannot be native at the sizes %s: %s", integers, why)
            binding = None
        if len(state.bindings) >= _MAX_BINDINGS:
            state.bindings.clear()
        state.bindings[integers] = binding
        return binding

    def in_python(self, integers: tuple[int, ...], tensors: list[Any], why: str) -> Any:
        _log.debug("a run is in Python: %s", why)
        registers = [None, *tensors, *integers, *self.nodes.blank]
        tensors.clear()
        return self.nodes.run(registers)

    def take_over(
        self,
        binding: Binding,
        operands: list[Any],
        stopped_at: int,
        status: int,
        handles: list[Any],
    ) -> Any:
        """After the native call has stopped at an instruction."""
        step = self.assembly.steps[stopped_at]
        function = self.assembly.functions[stopped_at]
        if function == "launch" and launches.has_run(status):
            launches.raise_error(status)
        _log.debug("a run is in Python from its step %d on: '%s' failed", step, function)
        registers = binding.registers_before(step, operands, handles)
        operands.clear()
        handles.clear()
        if function == DISPATCHER and step in self.assembly.written_by_custom_ops:
            self._fail_again(registers, step)
        return self.nodes.run(registers, step)

    def _fail_again(self, registers: steps.Registers, step: int) -> NoReturn:
        """On copies of what the op writes, since it may have done a part of its work."""
        for register in self.assembly.written_by_custom_ops[step]:
            registers[register] = registers[register].clone()
        self.nodes.steps[step](registers)
        raise RuntimeError("a custom op failed in a native call; its message is on standard error")
