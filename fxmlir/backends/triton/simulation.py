"""A GPU's program, launched on the PTX simulator instead."""

import contextlib
import ctypes
from collections.abc import Mapping
from typing import Any

import torch

from fxmlir.backends import executor
from fxmlir.backends.executor import symbols
from fxmlir.backends.interface import Launch, NativeLaunch, words
from fxmlir.backends.simulator import libcuda, memory
from fxmlir.backends.simulator.faults import FailedAssert
from fxmlir.backends.triton import driver
from fxmlir.backends.triton.programs import GpuProgram, Variant
from fxmlir.dialects import fx, kernel
from fxmlir.dialects.core.locks import cached_property
from fxmlir.dialects.kernel import analysis

_LEAVE_STREAM_AT_0 = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)


class _SimulatedGpu(driver.Gpu):
    """The only device, with one stream and no contexts."""

    def c_functions(self) -> tuple[int, int]:
        return symbols.address_of(self.library.c_launch), symbols.address_of(_LEAVE_STREAM_AT_0)

    def image(self, compiled: Any) -> bytes:
        return str(compiled.asm["ptx"]).encode()

    def made_current(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def bind_context(self) -> None:
        pass


_GPU = _SimulatedGpu(0, libcuda.Library(), lambda: 0, lambda device: 0)


class SimulatedProgram(GpuProgram):
    def gpu(self, device: torch.device) -> driver.Gpu:
        return _GPU

    @cached_property
    def _scattered_into(self) -> set[int]:
        """The positions of the buffers that it stores to at an index from data."""
        found = set()
        with self.function() as function:
            for nest in analysis.nests(function):
                stores = filter(kernel.index_operands, nest.named("kernel.store"))
                own = {store.operands[0].arg_number for store in stores}
                found |= own
                for column in zip(*nest.table.buffers, strict=True) if nest.table else ():
                    if column[0] in own:
                        found.update(column)
        return found

    def bind_variant(
        self, variant: Variant, sizes: Mapping[str, int], device: torch.device
    ) -> Launch:
        return self._on_mapped_memory(super().bind_variant(variant, sizes, device), variant, sizes)

    def bind_variant_natively(
        self, variant: Variant, sizes: Mapping[str, int], device: torch.device
    ) -> NativeLaunch:
        """The real one, between two calls of Python: one that maps memory, and the driver's."""
        real = super().bind_variant_natively(variant, sizes, device)
        function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(real.function)

        def launch(addresses: bytes) -> int:
            return int(function(addresses + words(real.words), real.data))

        simulate = self._on_mapped_memory(launch, variant, sizes)
        size = 8 * len(self.interface.buffers)
        return executor.through_python(lambda block: simulate(ctypes.string_at(block, size)))

    def _on_mapped_memory(
        self, launch: Launch, variant: Variant, sizes: Mapping[str, int]
    ) -> Launch:
        interface = self.interface
        names = list(self.compile(variant)[0].signature)
        spans = zip(self.spans(sizes), interface.buffers, strict=True)
        scattered = self._scattered_into
        lengths = [elements * buffer.dtype.bytes for elements, buffer in spans]

        def simulate(addresses: bytes) -> int:
            tensors = [
                memory.Region(
                    names[i], address, lengths[i], interface.roles[i] != "in", i in scattered
                )
                for i, address in enumerate(memoryview(addresses).cast("q"))
            ]
            try:
                with _GPU.library.mapping(tensors) as on_device:
                    pairs = zip(tensors, on_device, interface.roles, strict=True)
                    return launch(words([t.address if r == "value" else a for t, a, r in pairs]))
            except FailedAssert as failure:
                return 1 + fx.ERRORS.index(str(failure))

        return simulate
