"""Launches kernels through the CUDA driver. Triton's own launcher would need a C compiler."""

import contextlib
import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from dataclasses import dataclass, field
from typing import Any

import torch

from fxmlir.backends import executor
from fxmlir.backends.executor import symbols
from fxmlir.backends.interface import Launch, NativeLaunch
from fxmlir.torch_internals import cuda as torch_cuda

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # a CUlaunchAttributeID
_HIDDEN_PARAMETERS = 2  # Triton appends two scratch pointers, which our kernels do not use


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


@dataclass(frozen=True)
class Function:
    handle: c_void_p
    threads: int
    shared_bytes: int


@dataclass(frozen=True, eq=False)
class Gpu:
    """A device, and the driver that runs it."""

    index: int
    library: Any  # libcuda, or a stand-in for it
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]
    _functions: dict[bytes, Function] = field(default_factory=dict)

    def check(self, status: int) -> None:
        if status:
            message = c_char_p()
            self.library.cuGetErrorString(status, byref(message))
            raise RuntimeError(f"CUDA error: {(message.value or b'unknown').decode()}")

    def c_functions(self) -> tuple[int, int]:
        """The addresses of those that launch a kernel, and that get a device's current stream."""
        launch = symbols.address_of(self.library.cuLaunchKernelEx)
        return launch, symbols.address("aoti_torch_get_current_cuda_stream")

    def image(self, compiled: Any) -> bytes:
        cubin: bytes = compiled.asm["cubin"]
        return cubin

    def made_current(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.index)

    def bind_context(self) -> None:
        """A thread that has only allocated from torch's cache has no context yet."""
        context = c_void_p()
        self.check(self.library.cuCtxGetCurrent(byref(context)))
        if not context:
            self.check(self.library.cuDevicePrimaryCtxRetain(byref(context), self.index))
            self.check(self.library.cuCtxSetCurrent(context))

    def load(self, compiled: Any) -> Function:
        """Once for each image. None is unloaded, since a user's CUDA graph may still launch it."""
        key = hashlib.sha256(self.image(compiled)).digest()
        if key not in self._functions:
            self._functions[key] = self._load(compiled)
        return self._functions[key]

    def _load(self, compiled: Any) -> Function:
        module, handle, facts, cuda = c_void_p(), c_void_p(), compiled.metadata, self.library
        with self.made_current():
            self.bind_context()
            self.check(cuda.cuModuleLoadData(byref(module), self.image(compiled)))
            self.check(cuda.cuModuleGetFunction(byref(handle), module, facts.name.encode()))
            self.check(cuda.cuFuncSetAttribute(handle, _MAX_DYNAMIC_SHARED_BYTES, facts.shared))
        return Function(handle, 32 * facts.num_warps, facts.shared)


@functools.cache
def gpu(index: int) -> Gpu:
    return Gpu(index, ctypes.CDLL("libcuda.so.1"), *torch_cuda.state())


@dataclass(frozen=True)
class Grids:
    """What one call of a kernel launches: each function, with its number of programs."""

    gpu: Gpu
    phases: Sequence[tuple[Function, int]]
    buffers: int
    sizes: Sequence[int]
    overlap: bool

    def configs(self) -> list[tuple[_Config, Function]]:
        attribute = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
        overlap = self.overlap
        return [
            (_Config((n, 1, 1), (f.threads, 1, 1), f.shared_bytes, None, attribute, overlap), f)
            for f, n in self.phases
            if n
        ]


def native_launch(grids: Grids) -> NativeLaunch:
    """For `routines.launch_on_gpu`. If that fails, `launcher` binds a context or says why."""
    words, configs = (*grids.sizes, *[0] * _HIDDEN_PARAMETERS), grids.configs()
    data = [*grids.gpu.c_functions(), grids.gpu.index, grids.buffers, grids.buffers + len(words)]
    data.append(len(configs))
    for config, function in configs:
        data += (ctypes.addressof(config), function.handle.value or 0)
    array, routine = (ctypes.c_int64 * len(data))(*data), executor.address("launch_on_gpu")
    return NativeLaunch(routine, words, ctypes.addressof(array), (array, configs))


def launcher(grids: Grids) -> Launch:
    """Launches from Python, on the current stream."""
    gpu, buffers, sizes = grids.gpu, grids.buffers, grids.sizes
    words = (ctypes.c_int64 * (buffers + len(sizes) + _HIDDEN_PARAMETERS))(*[0] * buffers, *sizes)
    parameters = (c_void_p * len(words))(
        *(ctypes.addressof(words) + 8 * i for i in range(len(words)))
    )
    calls = [(config, byref(config), function.handle) for config, function in grids.configs()]
    pointers = memoryview(words).cast("B")[: 8 * buffers]
    launch_kernel, lock = gpu.library.cuLaunchKernelEx, threading.Lock()
    device, current_device, current_stream = gpu.index, gpu.current_device, gpu.current_stream

    def launch(addresses: bytes) -> int:
        if current_device() != device:
            with gpu.made_current():
                return launch(addresses)
        stream = current_stream(device)
        with lock:
            pointers[:] = addresses
            for config, reference, handle in calls:
                config.stream = stream
                if launch_kernel(reference, handle, parameters, None):
                    gpu.bind_context()
                    gpu.check(launch_kernel(reference, handle, parameters, None))
        return 0

    return launch
