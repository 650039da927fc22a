"""Calls of one kernel from one place.

The first call with given sizes is checked in full, and leaves behind a function that is specialised
to them: one guard, the allocations and the launch. Arguments that the kernel cannot take as they
lie (other strides, a misaligned address, overlap with a tensor that it writes) are copied first.
The checks and the launch are remembered for those too.
"""

import functools
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from fxmlir import machine, torch_internals
from fxmlir.backends.interface import Interface, Launch, NativeLaunch, Program, words
from fxmlir.dialects import fx
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.target import Target, select
from fxmlir.dialects.core.types import span
from fxmlir.frontend import overlap
from fxmlir.runtime.kernel import memory
from fxmlir.runtime.kernel.signature import Signature, lies_as

_MAX_REMEMBERED = 256  # sets of sizes, for each call site


class KernelIndexError(IndexError, RuntimeError):
    """Eager raises one or the other, depending on the op."""


class NotYetTuned(Exception):
    """A kernel's tile will be chosen by its next call from Python."""


def fail(status: int) -> NoReturn:
    if fx.ERRORS[status - 1] == "index":
        raise KernelIndexError("index out of range in a fused embedding, index or gather")
    if fx.ERRORS[status - 1] == "domain":
        raise RuntimeError(
            "a value is out of range in a fused op: binary_cross_entropy takes elements between "
            "0 and 1, and a fill value must fit its tensor's dtype"
        )
    raise RuntimeError("ZeroDivisionError")


@functools.lru_cache(maxsize=1 << 10)
def _template(
    signature: Signature, roles: tuple[str, ...], alignment: int, *, watch_grad: bool
) -> Callable[..., Callable[..., Any]]:
    """Makes the specialised functions. Straight-line code is what keeps a call cheap."""
    count, made = len(signature.inputs), range(len(signature.inputs), len(roles))
    tensors, sizes = [f"t{i}" for i in range(count)], [f"n{i}" for i in range(len(signature.sizes))]
    arguments = ", ".join(tensors + sizes)
    suits = [f"matches({', '.join(tensors)})"]
    suits += [f"{size} == sizes[{i}]" for i, size in enumerate(sizes)]
    suits += ["not grad_enabled()"] * watch_grad
    # Once a storage is freed, a tensor's address is its offset, and no offset is a terabyte.
    usable = [
        f"(p{i} >> 40 or p{i} > t{i}.storage_offset() * {type_.dtype.bytes})"
        for i, type_ in enumerate(signature.inputs)
    ]
    pointers = [f"p{i}" for i in range(count) if i not in signature.host_scalars]
    if pointers and alignment > 1:
        usable.append(f"not ({' | '.join(pointers)}) & {alignment - 1}")
    usable += [
        f"(p{w} >= p{i} + spans[{i}] or p{i} >= p{w} + spans[{w}])"
        for w in signature.written
        for i in range(count)
        if i != w
    ]
    addresses = [f"p{i}" for i in range(count)] + [f"t{i}.data_ptr()" for i in made]
    results = ", ".join(f"t{i}" for i in made if roles[i] == "out") or "None"
    allocators = ", ".join(f"new{i}" for i in made)
    lines = [
        f"def make(matches, sizes, spans, launch, miss, repair, {allocators}):",
        f"  def run({arguments}):",
        f"    if not ({' and '.join(suits)}): return miss({arguments})",
        *(f"    p{i} = t{i}.data_ptr()" for i in range(count)),
        f"    if not ({' and '.join(usable) or True}): return repair({arguments})",
        *(f"    t{i} = new{i}()" for i in made),
        f"    status = launch(pack({', '.join(addresses)}))",
        *(f"    touch(t{i})" for i in signature.written),
        "    if status: fail(status)",
        f"    return {results}",
        "  return run",
    ]
    names = {
        "fail": fail,
        "pack": struct.Struct(f"{len(roles)}q").pack,
        "touch": torch.autograd.graph.increment_version,
        "grad_enabled": torch.is_grad_enabled,
    }
    exec(compile("\n".join(lines), f"<fxmlir.{signature.name}>", "exec"), names)
    return names["make"]  # type: ignore[return-value]


@dataclass
class _Bound:
    """A program at one set of sizes."""

    program: Program
    allocators: Sequence[Callable[[], torch.Tensor]]  # for each of its buffers
    launch: Launch | None = None


@dataclass
class _Checked:
    """What holds for all arguments of the same shapes and strides, wherever they lie."""

    matches: Callable[..., bool]
    sizes: Mapping[str, int]
    device: torch.device
    target: Target
    alignment: int
    spans: Sequence[int]  # in bytes
    restrided: frozenset[int]  # the arguments whose strides are not the kernel's
    bound: dict[frozenset[int], _Bound] = field(default_factory=dict)  # by those made contiguous
    run: Callable[..., Any] | None = None  # the specialised function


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
        self.signature, self.programs, self.through_dispatcher = (
            signature,
            programs,
            through_dispatcher,
        )
        self.target, self.autotune, self.arch, self.device = target, autotune, arch, device
        self.run: Callable[..., Any] = self.miss
        self._known: dict[tuple[Any, ...], _Checked] = {}

    def miss(self, *args: Any) -> Any:
        """The way of a call that `run` does not recognise."""
        count = len(self.signature.inputs)
        tensors = args[:count]
        for position, tensor in enumerate(tensors):
            if not isinstance(tensor, torch.Tensor):
                raise self.signature.mismatch(
                    position, tensor, f"is a {type(tensor).__name__}, not a tensor"
                )
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise self.signature.mismatch(
                    position, tensor, "has a tangent, and kernels have no forward-mode derivative"
                )
        if self.through_dispatcher is not None and self._needs_dispatcher(tensors):
            return self.through_dispatcher(*args)
        if any(tensor.is_neg() for tensor in tensors):
            return self._with_signs_resolved(*args)
        key = (*(tensor.shape for tensor in tensors), *args[count:])
        checked = self._known.get(key)
        if checked is None or not checked.matches(*tensors):
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            checked = self._known[key] = self._check(args)
        if checked.run is None:
            return self._call(checked, *args)
        self.run = checked.run
        return checked.run(*args)

    def _with_signs_resolved(self, *args: Any) -> Any:
        """The dispatcher can do this only for an op that returns what it writes."""
        count = len(self.signature.inputs)
        resolved = [tensor.resolve_neg() for tensor in args[:count]]
        results = self.miss(*resolved, *args[count:])
        for position in self.signature.written:
            args[position].copy_(resolved[position])
        return results

    def _needs_dispatcher(self, tensors: Sequence[torch.Tensor]) -> bool:
        unusual = not all(map(torch_internals.is_plain, tensors))
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        return unusual or tracked or torch_internals.is_intercepted() or str(self.device) == "meta"

    def _target_for(self, device: torch.device) -> Target:
        target = select(self.target, device.type)
        if device.type != target.device:
            problem = f'cannot run on {device} with target="{self.target}"'
            raise RuntimeError(f"fxmlir.{self.signature.name} {problem}")
        return machine.actual(target, device, None if target.is_on_gpu else self.arch)

    def compile_for(self, device: torch.device, sizes: Mapping[str, int]) -> Program:
        """Starts to compile what a call with these values of the kernel's symbols needs."""
        return self.programs(self._target_for(device), frozenset(), sizes)

    def _check(self, args: Sequence[Any]) -> _Checked:
        signature = self.signature
        tensors, source = args[: len(signature.inputs)], signature.device_source
        device = (torch.empty(0, device=self.device) if source is None else tensors[source]).device
        sizes, target = signature.symbols(args), self._target_for(device)
        signature.check(tensors, sizes)
        program = self.programs(target, frozenset(), sizes)
        signature.check_sizes(program.interface, sizes)
        pairs = enumerate(zip(tensors, signature.inputs, strict=True))
        return _Checked(
            torch_internals.matcher(tensors),
            sizes,
            device,
            target,
            program.alignment,
            [span(tensor.shape, tensor.stride()) * tensor.element_size() for tensor in tensors],
            frozenset(at for at, (tensor, type_) in pairs if not lies_as(tensor, type_, sizes)),
        )

    def bind_natively(
        self, args: Sequence[Any], device: torch.device, overwrites: Collection[tuple[int, int]]
    ) -> tuple[Interface, Mapping[str, int], NativeLaunch]:
        """For tensors on `device` that are like these meta ones. Gives the kernel's sizes too."""
        signature, target = self.signature, self._target_for(device)
        require(len(args) == len(signature.inputs) + len(signature.sizes), "it has other arguments")
        named = self.device and torch.empty(0, device=self.device).device
        require(named in (None, device) and not signature.host_scalars, "it spans two devices")
        tensors, sizes = args[: len(signature.inputs)], signature.symbols(args)
        signature.check(tensors, sizes)
        pairs = zip(tensors, signature.inputs, strict=True)
        require(
            all(lies_as(*pair, sizes) for pair in pairs), "a kernel's operand has other strides"
        )
        program = self.programs(target, frozenset(), sizes, overwrites)
        signature.check_sizes(program.interface, sizes)
        if not self._tunes_on(device):
            return program.interface, sizes, program.bind_natively(sizes, device)
        from fxmlir.backends.triton import autotuning

        if (launch := autotuning.bind_natively(program, signature.name, sizes, device)) is None:
            raise NotYetTuned
        return program.interface, sizes, launch

    def _tunes_on(self, device: torch.device) -> bool:
        return self.autotune and device.type == "cuda" and not self.signature.written

    def _to_copy(self, checked: _Checked, tensors: Sequence[torch.Tensor]) -> set[int]:
        """The arguments that the kernel cannot take as they lie."""
        signature, spans, found = self.signature, checked.spans, set(checked.restrided)
        starts = [tensor.data_ptr() for tensor in tensors]
        for at, start in enumerate(starts):
            signature.check_storage(at, tensors[at], spans[at])
            if start % checked.alignment and at not in signature.host_scalars:
                found.add(at)
        places = [(start, start + span) for start, span in zip(starts, spans, strict=True)]
        shared = overlap.overlapping(places, signature.written)
        return found | (shared - signature.written if len(signature.written) == 1 else shared)

    def _call(self, checked: _Checked, *args: Any) -> Any:
        """The general way to make a call that has been checked."""
        signature = self.signature
        tensors = args[: len(signature.inputs)]
        copied = self._to_copy(checked, tensors)
        # No copy can have an expanded layout, so those get a program of their own.
        contiguous = frozenset(at for at in copied if not signature.inputs[at].is_dense)
        if (bound := checked.bound.get(contiguous)) is None:
            program = self.programs(checked.target, contiguous, checked.sizes)
            buffers = program.interface.buffers
            allocators = [memory.allocator(t, checked.sizes, checked.device) for t in buffers]
            bound = checked.bound[contiguous] = _Bound(program, allocators)
        held = [*tensors, *(allocate() for allocate in bound.allocators[len(tensors) :])]
        for at in copied:
            held[at] = bound.allocators[at]().copy_(tensors[at].detach())
        addresses = words([tensor.data_ptr() for tensor in held])
        status = (bound.launch or self._bind(checked, bound, addresses))(addresses)
        for at in signature.written:  # which it may have done before a check failed
            if at in copied:
                tensors[at].detach().copy_(held[at])
            torch.autograd.graph.increment_version(tensors[at])
        if status:
            fail(status)
        is_small = not signature.takes_lists  # the specialised guard compares each pair
        if checked.run is None and bound.launch is not None and not copied and is_small:
            checked.run = self.run = self._specialise(checked, bound, args)
        roles = bound.program.interface.roles
        return signature.pack([t for t, role in zip(held, roles, strict=True) if role == "out"])

    def _bind(self, checked: _Checked, bound: _Bound, addresses: bytes) -> Launch:
        """A launch, which `bound` keeps unless a later call may find a better one."""
        program, sizes, device = bound.program, checked.sizes, checked.device
        if self._tunes_on(device):
            from fxmlir.backends.triton import autotuning

            launch, final = autotuning.bind(program, self.signature.name, sizes, device, addresses)
        else:
            launch, final = program.bind(sizes, device), True
        bound.launch = launch if final else None
        return launch

    def _specialise(
        self, checked: _Checked, bound: _Bound, args: Sequence[Any]
    ) -> Callable[..., Any]:
        count, roles = len(self.signature.inputs), bound.program.interface.roles
        tracked = any(tensor.requires_grad for tensor in args[:count])
        watch_grad = tracked and self.through_dispatcher is not None
        make = _template(self.signature, roles, checked.alignment, watch_grad=watch_grad)
        repair = functools.partial(self._call, checked)
        fixed = checked.matches, args[count:], checked.spans, bound.launch, self.miss, repair
        return make(*fixed, *bound.allocators[count:])
