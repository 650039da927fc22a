"""A GPU's program, launched on the PTX simulator instead."""

import contextlib
import ctypes
from collections.abc import Mapping
from typing import Any

import torch

from fxmlir.backends import executor
from fxmlir.backends.executor import routines, symbols
from fxmlir.backends.interface import Launch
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

    def launch_function(self) -> int:
        return symbols.address_of(self.library.c_launch)

    def stream_function(self) -> int:
        return symbols.address_of(_LEAVE_STREAM_AT_0)

    def image(self, compiled: Any) -> bytes:
        return str(compiled.asm["ptx"]).encode()

    def made_current(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def bind_context(self) -> bool:
        return False

    def on_error(self, status: int) -> int:
        """The library has kept the error, and raises it when the memory is unmapped."""
        return routines.STOP


_GPU = _SimulatedGpu(0, libcuda.Library())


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
        """The real launch, between two calls of Python: one that maps memory, and the driver's."""
        real = super().bind_variant(variant, sizes, device)
        function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(real.function)
        roles = self.interface.roles
        names = list(self.compile(variant)[0].signature)
        spans = zip(self.spans(sizes), self.interface.buffers, strict=True)
        lengths = [elements * buffer.dtype.bytes for elements, buffer in spans]
        scattered = self._scattered_into

        def simulate(block: int) -> int:
            tensors = [
                memory.Region(names[i], address, lengths[i], roles[i] != "in", i in scattered)
                for i, address in enumerate(self.addresses(block))
            ]
            try:
                with _GPU.library.mapping(tensors) as on_device:
                    buffers = zip(tensors, on_device, roles, strict=True)
                    words = [x.address if role == "value" else a for x, a, role in buffers]
                    words += real.words
                    return int(function((ctypes.c_int64 * len(words))(*words), real.data))
            except FailedAssert as failure:
                return 1 + fx.ERRORS.index(str(failure))

        return executor.through_python(simulate)
