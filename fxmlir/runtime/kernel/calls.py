"""Calls of one kernel outside of a plan's run: as an op, or as a step that needs Python.

The first call with given shapes and strides solves for the kernel's symbols, picks a program and
binds it. Later ones only allocate and launch. The executor checks each buffer as it does in a run.
An argument that it refuses (other strides, a misaligned address, overlap with a tensor that the
kernel writes) is copied first, and copied back if the kernel writes it.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from fxmlir import machine, torch_internals
from fxmlir.backends.interface import Interface, Launch, Program
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.target import Target, select
from fxmlir.dialects.core.types import span
from fxmlir.frontend import overlap
from fxmlir.runtime.kernel import launches, memory
from fxmlir.runtime.kernel.launches import SingleLaunch
from fxmlir.runtime.kernel.signature import Signature, has_strides_of

_MAX_LAYOUTS = 256  # for each call site
_NO_COPIES = frozenset[int]()


class NotYetTuned(Exception):
    """A kernel's tile will be chosen by its next call from Python."""


@dataclass
class _Bound:
    """A program at one set of sizes."""

    program: Program
    new_inputs: Sequence[Callable[[], torch.Tensor]]  # each allocates room for a copy of one
    new_outputs: Sequence[Callable[[], torch.Tensor]]  # likewise each result, and then the scratch
    launch: SingleLaunch | None = None


@dataclass
class _Layout:
    """What holds for all arguments of the same shapes and strides, whatever their addresses."""

    matches: Callable[..., bool]
    integers: tuple[int, ...]  # the arguments after the tensors
    sizes: Mapping[str, int]
    device: torch.device
    needs_autograd: bool  # while grad is enabled
    restrided: frozenset[int]  # the arguments whose strides are not the kernel's
    bound: dict[frozenset[int], _Bound] = field(default_factory=dict)  # by those made contiguous


class CallSite:
    def __init__(
        self,
        signature: Signature,
        programs: Callable[..., Program],  # as `Code.program`
        through_dispatcher: Callable[..., Any] | None,
        *,
        target: str = "auto",
        autotune: bool = False,
        arch: str | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.signature = signature
        self.programs = programs
        self.through_dispatcher = through_dispatcher
        self.target = target
        self.autotune = autotune
        self.arch = arch
        self.device = device
        self._layouts: dict[tuple[Any, ...], _Layout] = {}
        self._last: _Layout | None = None

    def run(self, *args: Any) -> Any:
        layout = self._last
        count = len(self.signature.inputs)
        tensors = args[:count]
        if (
            layout is None
            or not layout.matches(*tensors)
            or args[count:] != layout.integers
            or (layout.needs_autograd and torch.is_grad_enabled())
        ):
            return self.check_and_run(*args)
        return self._launch(layout, tensors)

    def check_and_run(self, *args: Any) -> Any:
        """For a call that may be unlike the last."""
        count = len(self.signature.inputs)
        tensors = args[:count]
        for position, tensor in enumerate(tensors):
            if not isinstance(tensor, torch.Tensor):
                problem = f"is a {type(tensor).__name__}, not a tensor"
                raise self.signature.mismatch(position, tensor, problem)
            if forward_ad.unpack_dual(tensor).tangent is not None:
                problem = "has a tangent, and kernels have no forward-mode derivative"
                raise self.signature.mismatch(position, tensor, problem)
        if self.through_dispatcher is not None and self._needs_dispatcher(tensors):
            return self.through_dispatcher(*args)
        if any(tensor.is_neg() for tensor in tensors):
            return self._with_signs_resolved(*args)
        key = (*(tensor.shape for tensor in tensors), *args[count:])
        layout = self._layouts.get(key)
        if layout is None or not layout.matches(*tensors):
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[key] = self._new_layout(args)
        self._last = layout
        return self._launch(layout, tensors)

    def _with_signs_resolved(self, *args: Any) -> Any:
        """The dispatcher can do this only for an op that returns what it writes."""
        count = len(self.signature.inputs)
        resolved = [tensor.resolve_neg() for tensor in args[:count]]
        results = self.check_and_run(*resolved, *args[count:])
        for position in self.signature.written:
            args[position].copy_(resolved[position])
        return results

    def _needs_dispatcher(self, tensors: Sequence[torch.Tensor]) -> bool:
        unusual = not all(map(torch_internals.is_plain, tensors))
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        return unusual or tracked or torch_internals.is_intercepted() or str(self.device) == "meta"

    def target_for(self, device: torch.device) -> Target:
        target = select(self.target, device.type)
        if device.type != target.device:
            problem = f'cannot run on {device} with target="{self.target}"'
            raise RuntimeError(f"fxmlir.{self.signature.name} {problem}")
        return machine.actual(target, device, None if target.is_on_gpu else self.arch)

    def compile_for(self, device: torch.device, sizes: Mapping[str, int]) -> Program:
        """Starts to compile what a call with these values of the kernel's symbols needs."""
        return self.programs(self.target_for(device), _NO_COPIES, sizes)

    def _choose_program(
        self, args: Sequence[Any], device: torch.device, overwrites: Collection[tuple[int, int]]
    ) -> tuple[Program, Mapping[str, int], frozenset[int]]:
        """Also gives the kernel's sizes, and the tensors whose strides are not the kernel's."""
        signature = self.signature
        tensors = args[: len(signature.inputs)]
        sizes = signature.symbols(args)
        target = self.target_for(device)
        signature.check(tensors, sizes)
        program = self.programs(target, _NO_COPIES, sizes, overwrites)
        signature.check_sizes(program.interface, sizes)
        pairs = enumerate(zip(tensors, signature.inputs, strict=True))
        restrided = (at for at, (x, type_) in pairs if not has_strides_of(x, type_, sizes))
        return program, sizes, frozenset(restrided)

    def bind(
        self, args: Sequence[Any], device: torch.device, overwrites: Collection[tuple[int, int]]
    ) -> tuple[Interface, Mapping[str, int], Launch]:
        """For a run, on tensors of `device` that are like these meta ones. Gives the sizes too."""
        signature = self.signature
        require(len(args) == len(signature.inputs) + len(signature.sizes), "it has other arguments")
        named = self.device and torch.empty(0, device=self.device).device
        require(named in (None, device) and not signature.host_scalars, "it spans two devices")
        program, sizes, restrided = self._choose_program(args, device, overwrites)
        require(not restrided, "a kernel's operand has other strides")
        if (launch := self._tuned_launch(program, sizes, device)) is None:
            raise NotYetTuned
        return program.interface, sizes, launch

    def _tuned_launch(
        self,
        program: Program,
        sizes: Mapping[str, int],
        device: torch.device,
        buffers: list[torch.Tensor] | None = None,
    ) -> Launch | None:
        """None if its tile is yet to be chosen, and cannot be timed now on `buffers`."""
        if not self.autotune or device.type != "cuda" or self.signature.written:
            return program.bind(sizes, device)
        from fxmlir.backends.triton import autotuning

        def trial(launch: Launch) -> Callable[[], object]:
            single = SingleLaunch(program.interface, launch, sizes, device)
            return lambda: single.execute(buffers or [])

        name = self.signature.name
        return autotuning.bind(program, name, sizes, device, trial if buffers else None)

    def _new_layout(self, args: Sequence[Any]) -> _Layout:
        count = len(self.signature.inputs)
        tensors = args[:count]
        source = self.signature.device_source
        device = (torch.empty(0, device=self.device) if source is None else tensors[source]).device
        _, sizes, restrided = self._choose_program(args, device, ())
        requires_grad = any(tensor.requires_grad for tensor in tensors)
        needs_autograd = requires_grad and self.through_dispatcher is not None
        matches = torch_internals.matcher(tensors)
        return _Layout(matches, tuple(args[count:]), sizes, device, needs_autograd, restrided)

    def _launch(self, layout: _Layout, tensors: Sequence[torch.Tensor]) -> Any:
        bound = None if layout.restrided else layout.bound.get(_NO_COPIES)
        if bound is not None and bound.launch is not None:
            buffers = [*tensors, *map(operator.call, bound.new_outputs)]
            failure = bound.launch.execute(buffers)
            status = bound.launch.status_of(failure) if failure else 0
            if not status or launches.has_run(status):
                return self._results(tensors, buffers, status)
        return self._launch_with_copies(layout, tensors)

    def _results(
        self, tensors: Sequence[torch.Tensor], buffers: Sequence[torch.Tensor], status: int
    ) -> Any:
        signature = self.signature
        for at in signature.written:  # which it may have done before a check failed
            if buffers[at] is not tensors[at]:
                tensors[at].detach().copy_(buffers[at])
            increment_version(tensors[at])
        if status:
            launches.raise_error(status)
        return signature.pack(buffers[len(tensors) : len(tensors) + len(signature.outputs)])

    def _launch_with_copies(self, layout: _Layout, tensors: Sequence[torch.Tensor]) -> Any:
        """For a layout's first call too, which may need none."""
        copied = self._to_copy(layout, tensors)
        # No copy can have an expanded layout, so those get a program of their own.
        contiguous = frozenset(at for at in copied if not self.signature.inputs[at].is_dense)
        bound = self._bound(layout, contiguous)
        buffers = [*tensors, *map(operator.call, bound.new_outputs)]
        for at in copied:
            buffers[at] = bound.new_inputs[at]().copy_(tensors[at].detach())
        single = bound.launch
        if single is None:
            tuned = self._tuned_launch(bound.program, layout.sizes, layout.device, buffers)
            launch = tuned or bound.program.bind(layout.sizes, layout.device)
            single = SingleLaunch(bound.program.interface, launch, layout.sizes, layout.device)
            bound.launch = single if tuned else None
        failure = single.execute(buffers)
        status = single.status_of(failure) if failure else 0
        if not launches.has_run(status):
            raise RuntimeError(f"fxmlir.{self.signature.name} could not be launched")
        return self._results(tensors, buffers, status)

    def _bound(self, layout: _Layout, contiguous: frozenset[int]) -> _Bound:
        if contiguous not in layout.bound:
            program = self.programs(self.target_for(layout.device), contiguous, layout.sizes)
            buffers = program.interface.buffers
            new = [memory.allocator(type_, layout.sizes, layout.device) for type_ in buffers]
            count = len(self.signature.inputs)
            layout.bound[contiguous] = _Bound(program, new[:count], new[count:])
        return layout.bound[contiguous]

    def _to_copy(self, layout: _Layout, tensors: Sequence[torch.Tensor]) -> set[int]:
        """The arguments that the executor would refuse. Raises for one that has no storage."""
        signature = self.signature
        alignment = self._bound(layout, _NO_COPIES).program.alignment
        found = set(layout.restrided)
        extents = []
        for at, tensor in enumerate(tensors):
            length = span(tensor.shape, tensor.stride()) * tensor.element_size()
            signature.check_storage(at, tensor, length)
            start = tensor.data_ptr()
            extents.append((start, start + length))
            if start % alignment and at not in signature.host_scalars:
                found.add(at)
        shared = overlap.overlapping(extents, signature.written)
        return found | (shared - signature.written if len(signature.written) == 1 else shared)
