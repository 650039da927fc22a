"""A run's program at one set of sizes, on one device.

Making it costs time for each distinct kernel and layout, and not for each layer of a model.
"""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from fxmlir import torch_internals, torch_types
from fxmlir.backends import executor
from fxmlir.backends.executor import symbols
from fxmlir.dialects.core import expr
from fxmlir.dialects.core.expr import Expr
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import SymInt, Tensor
from fxmlir.runtime.kernel import kernels, launches, memory
from fxmlir.runtime.kernel.signature import concrete, has_strides_of
from fxmlir.runtime.plan import assembly
from fxmlir.runtime.plan.assembly import Allocator, Assembly, Function, KernelCall, Key, Place

_ALIGNMENT = 256  # of a slot, in bytes. Libraries choose their code by that of their operands.


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class Binding:
    """Raises `Unsupported`, or a kernel's own error, if the run cannot be native at these sizes."""

    def __init__(self, run: Assembly, integers: Sequence[Any], device: torch.device) -> None:
        self.run = run
        self.device = device
        self.is_on_cpu = device.type == "cpu"
        self.owners: list[object] = []  # of the memory at the frame's addresses
        require(all(type(n) is int for n in integers), "a size is not an integer")
        given = list(zip(run.integers, integers, strict=True))
        atoms = ((expr.as_atom(size), n) for size, n in given)
        self.sizes: dict[str, int] = {a: n for a, n in atoms if a and a.kind == "symbol"}
        require(all(self.value(size) == n for size, n in given), "its sizes do not agree")
        broken = [condition for condition in run.conditions if self.value(condition) < 0]
        require(not broken, f"it was planned for {broken and broken[0]} >= 0")
        self.most_scratch = 0
        self.kernels = {call: self.bind_kernel(call) for call in run.kernels}
        self.lay_out_arena()
        has_one_block = memory.malloc_will_do(run.allocations, self.sizes)
        self.uses_pool = bool(run.dispatched_nodes) or not has_one_block
        self.integer_results = concrete(tuple(run.integer_results), self.sizes)
        self.execute = executor.runner(run.program.frame(self.look_up))

    def on_its_device(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.is_on_cpu else torch.cuda.device(self.device)

    def value(self, size: expr.Size) -> int:
        return expr.evaluate(size, self.sizes)

    def stand_in(self, type_: Tensor | SymInt) -> Any:
        if isinstance(type_, SymInt):
            return self.value(type_.value)
        shape = concrete(type_.shape, self.sizes)
        strides = concrete(type_.strides, self.sizes)
        dtype = torch_types.dtype_to_torch(type_.dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

    def bind_kernel(self, call: KernelCall) -> int:
        """The address of what `routines.launch` takes. An edit may have left any type stale."""
        site = kernels.named(call.kernel).direct_site(**dict(call.options))
        arguments = list(map(self.stand_in, call.arguments))
        require(self.is_on_cpu or not call.overwrites, "its memory was planned for a CPU")
        interface, sizes, launch = site.bind(arguments, self.device, call.overwrites)
        require(len(call.results) == len(site.signature.outputs), "a kernel has other results")
        results = map(self.stand_in, call.results)
        for result, type_ in zip(results, site.signature.outputs, strict=True):
            is_alike = torch_types.dtype_from_torch(result.dtype) is type_.dtype
            is_alike &= result.shape == concrete(type_.shape, sizes)
            require(
                is_alike and has_strides_of(result, type_, sizes), "a kernel gives another type"
            )
        require(set(call.overwrites) <= set(interface.overwrites), "a kernel cannot work in place")
        offsets = [0]
        for type_, role in zip(interface.buffers, interface.roles, strict=True):
            if role == "scratch":
                offsets.append(offsets[-1] + _aligned(memory.bytes_of(type_, sizes)))
        self.most_scratch = max(self.most_scratch, offsets.pop())
        record = launches.record(launch, offsets)
        self.owners += (*launch.owners, record)  # no more, or new sizes would bring on collections
        return ctypes.addressof(record)

    def lay_out_arena(self) -> None:
        end = 0
        for slot, sizes in enumerate(self.run.slots):
            self.sizes[assembly.slot_offset(slot)] = end
            end += _aligned(max(map(self.value, sizes)))
        self.sizes[assembly.SCRATCH_OFFSET] = end
        self.sizes[assembly.ARENA_SIZE] = memory.rounded_up(end + self.most_scratch)

    def look_up(self, key: Any) -> int:
        match key:
            case Expr():
                return self.value(key)
            case Function(name):
                return executor.address(name.format(device=self.device.type))
            case assembly.AddressGetter(operand):
                is_written = operand is None or operand in self.run.written
                return launches.address_getter(is_written=is_written)
            case KernelCall():
                return self.kernels[key]
            case Allocator(type_):
                is_arena = type_ == assembly.ARENA
                allocate = memory.special_allocator(
                    type_, self.sizes, self.device, is_arena=is_arena
                )
                if allocate is None or not self.uses_pool:
                    return 0
                self.owners.append(callback := lambda place: symbols.new_handle(allocate(), place))
                return id(callback)
        assert key is Key.DEVICE
        return symbols.device_code(self.device)

    def registers_before(
        self, step: int, operands: Sequence[Any], handles: Sequence[Any]
    ) -> list[Any]:
        """What a program that stopped leaves for the Python steps from this one on."""

        def recovered(place: Place | SymInt) -> Any:
            if isinstance(place, SymInt):
                return self.value(place.value)
            block = place.block
            type_ = place.type
            whole = None if block.operand is None else operands[block.operand]
            whole = handles[-1 - block.handle.index] if whole is None else whole
            if place.is_whole:
                return whole
            dtype = torch_types.dtype_to_torch(type_.dtype)
            layout = concrete(type_.shape, self.sizes), concrete(type_.strides, self.sizes)
            start = self.value(place.offset) // dtype.itemsize
            return torch_internals.reinterpret(whole.view(dtype), *layout, start)

        registers = [None] * (1 + max(value.register for value in self.run.values))
        for value in self.run.values:
            if value.born < step and (value.freed is None or step <= value.freed):
                registers[value.register] = recovered(value.place)
        return registers
