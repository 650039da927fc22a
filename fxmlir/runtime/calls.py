"""Calls of one kernel from one place.

The first call with given sizes is checked in full, and leaves behind a function that is specialised
to them: one guard, the allocations and the launch. Arguments that the kernel cannot take as they
lie (other strides, a misaligned address, overlap with a tensor that it writes) are copied first.
"""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from fxmlir import torch_internals
from fxmlir.backends.interface import Launch, Program, span, words
from fxmlir.dialects import fx
from fxmlir.dialects.types import Tensor
from fxmlir.runtime import memory
from fxmlir.runtime.signature import Signature, concrete
from fxmlir.targets import Target, gpu_arch

_MAX_REMEMBERED = 256  # sets of sizes, for each call site


class KernelIndexError(IndexError, RuntimeError):
    """Eager raises one or the other, depending on the op."""


def _fail(status: int) -> NoReturn:
    if fx.ERRORS[status - 1] == "index":
        raise KernelIndexError("index out of range in a fused embedding, index or gather")
    raise RuntimeError("ZeroDivisionError")


@functools.cache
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
    usable = [f"p{i}" for i in range(count)]  # null once a storage is freed
    usable += [f"not ({' | '.join(usable)}) & {alignment - 1}"] if usable and alignment > 1 else []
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
        f"    if status := launch(pack({', '.join(addresses)})): fail(status)",
        *(f"    touch(t{i})" for i in signature.written),
        f"    return {results}",
        "  return run",
    ]
    names = {
        "fail": _fail,
        "pack": struct.Struct(f"{len(roles)}q").pack,
        "touch": torch.autograd.graph.increment_version,
        "grad_enabled": torch.is_grad_enabled,
    }
    exec(compile("\n".join(lines), f"<fxmlir.{signature.name}>", "exec"), names)
    return names["make"]  # type: ignore[return-value]


def _extent(tensor: torch.Tensor) -> int:
    return span(tensor.shape, tensor.stride()) * tensor.element_size()


def _lies_as(tensor: torch.Tensor, type_: Tensor, sizes: Mapping[str, int]) -> bool:
    strides = zip(tensor.shape, tensor.stride(), concrete(type_.strides, sizes), strict=True)
    return tensor.numel() == 0 or all(size == 1 or have == want for size, have, want in strides)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.data_ptr() < b.data_ptr() + _extent(b) and b.data_ptr() < a.data_ptr() + _extent(a)


class CallSite:
    def __init__(
        self,
        signature: Signature,
        programs: Callable[[Target, frozenset[int]], Program],
        through_dispatcher: Callable[..., Any] | None,
        *,
        target: str = "auto",
        autotune: bool = False,
        device: torch.device | None = None,
    ) -> None:
        self.signature, self.programs, self.through_dispatcher = (
            signature,
            programs,
            through_dispatcher,
        )
        self.target, self.autotune, self.device = target, autotune, device
        self.run: Callable[..., Any] = self.miss
        self._known: dict[tuple[Any, ...], tuple[Callable[..., bool], Callable[..., Any]]] = {}

    def miss(self, *args: Any) -> Any:
        """The way of a call that `run` does not recognise."""
        count = len(self.signature.inputs)
        tensors = args[:count]
        for position, tensor in enumerate(tensors):
            if not isinstance(tensor, torch.Tensor):
                raise self.signature.mismatch(
                    position, f"is a {type(tensor).__name__}, not a tensor"
                )
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise self.signature.mismatch(
                    position, "has a tangent, and kernels have no forward-mode derivative"
                )
        if self.through_dispatcher is not None and self._needs_dispatcher(tensors):
            return self.through_dispatcher(*args)
        if any(tensor.is_neg() for tensor in tensors):
            return self._with_signs_resolved(*args)
        key = (*(tensor.shape for tensor in tensors), *args[count:])
        matches, run = self._known.get(key, (None, self.miss))
        if matches is None or not matches(*tensors):
            return self._prepare(*args, key=key)
        self.run = run
        return run(*args)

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
        kind = device.type if self.target == "auto" else self.target
        if device.type != ("cuda" if kind == "cuda" else "cpu"):
            problem = f'cannot run on {device} with target="{self.target}"'
            raise RuntimeError(f"fxmlir.{self.signature.name} {problem}")
        return Target(kind, gpu_arch(device) if kind == "cuda" else None)

    def _prepare(self, *args: Any, key: tuple[Any, ...] | None = None) -> Any:
        """Checks a call in full and makes it. With a key, remembers how."""
        signature = self.signature
        tensors = args[: len(signature.inputs)]
        device = tensors[0].device if tensors else torch.empty(0, device=self.device).device
        sizes, target = signature.symbols(args), self._target_for(device)
        signature.check(tensors, sizes)
        program = self.programs(target, frozenset())
        signature.check_sizes(program.interface, sizes)
        moved = {
            position
            for position, (tensor, type_) in enumerate(zip(tensors, signature.inputs, strict=True))
            if not _lies_as(tensor, type_, sizes)
            or tensor.data_ptr() % program.alignment
            or any(_overlap(tensor, tensors[w]) for w in signature.written if w != position)
        }
        if gappy := frozenset(p for p in moved if not signature.inputs[p].is_dense):
            program = self.programs(target, gappy)  # there is no copying into an expanded layout
        buffers = program.interface.buffers
        allocators = [memory.allocator(type_, sizes, device) for type_ in buffers]
        with torch.no_grad():
            held = [allocators[p]().copy_(t) if p in moved else t for p, t in enumerate(tensors)]
        held += [allocate() for allocate in allocators[len(tensors) :]]
        addresses = words([tensor.data_ptr() for tensor in held])
        launch, settled = self._bind(program, sizes, device, addresses)
        if status := launch(addresses):
            _fail(status)
        with torch.no_grad():
            for position in signature.written:
                if position in moved:
                    tensors[position].copy_(held[position])
                torch.autograd.graph.increment_version(tensors[position])
        if key is not None and settled and not moved:
            self._remember(key, args, program, launch, allocators[len(tensors) :])
        roles = program.interface.roles
        return signature.pack([t for t, role in zip(held, roles, strict=True) if role == "out"])

    def _bind(
        self, program: Program, sizes: Mapping[str, int], device: torch.device, addresses: bytes
    ) -> tuple[Launch, bool]:
        """A launch, and whether it is the one to keep."""
        if self.autotune and device.type == "cuda" and not self.signature.written:
            from fxmlir.backends.triton import autotuning

            return autotuning.bind(program, self.signature.name, sizes, device, addresses)
        return program.bind(sizes, device), True

    def _remember(
        self,
        key: tuple[Any, ...],
        args: Sequence[Any],
        program: Program,
        launch: Launch,
        allocators: Sequence[Callable[[], torch.Tensor]],
    ) -> None:
        tensors = args[: len(self.signature.inputs)]
        matches = torch_internals.matcher(tensors)
        if not matches(*tensors):
            return
        watch_grad = self.through_dispatcher is not None and any(t.requires_grad for t in tensors)
        make = _template(
            self.signature, program.interface.roles, program.alignment, watch_grad=watch_grad
        )
        spans = [_extent(tensor) for tensor in tensors]
        self.run = make(
            matches, args[len(tensors) :], spans, launch, self.miss, self._prepare, *allocators
        )
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        self._known[key] = matches, self.run
