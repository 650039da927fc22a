"""Launches kernels through the CUDA driver. Triton's own launcher would need a C compiler."""

import contextlib
import ctypes
import functools
import hashlib
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from dataclasses import dataclass, field
from typing import Any

import torch

from fxmlir.backends import executor
from fxmlir.backends.executor import symbols
from fxmlir.backends.interface import Launch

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
    _functions: dict[bytes, Function] = field(default_factory=dict)

    def check(self, status: int) -> None:
        if status:
            message = c_char_p()
            self.library.cuGetErrorString(status, byref(message))
            raise RuntimeError(f"CUDA error: {(message.value or b'unknown').decode()}")

    def launch_function(self) -> int:
        """The address of one that is called as `cuLaunchKernelEx` is."""
        return symbols.address_of(self.library.cuLaunchKernelEx)

    def stream_function(self) -> int:
        """The address of one that gets a device's current stream."""
        return symbols.address("aoti_torch_get_current_cuda_stream")

    def image(self, compiled: Any) -> bytes:
        cubin: bytes = compiled.asm["cubin"]
        return cubin

    def made_current(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.index)

    def bind_context(self) -> bool:
        """Returns whether this thread had none, as after allocating only from torch's cache."""
        context = c_void_p()
        self.check(self.library.cuCtxGetCurrent(byref(context)))
        if context:
            return False
        self.check(self.library.cuDevicePrimaryCtxRetain(byref(context), self.index))
        self.check(self.library.cuCtxSetCurrent(context))
        return True

    def on_error(self, status: int) -> int:
        """After a failed launch: gives 0 to have it tried again, or raises the driver's error."""
        if not self.bind_context():
            self.check(status)
        return 0

    def bind(
        self,
        phases: Sequence[tuple[Function, int]],
        by_value: Sequence[int],
        sizes: Sequence[int],
        *,
        overlap: bool,
    ) -> Launch:
        """A launch of each function with its number of programs, by `routines.launch_on_gpu`.

        `by_value` has, for each buffer, the bytes of its one element if it is passed so, or 0.
        """
        words = (*sizes, *[0] * _HIDDEN_PARAMETERS)
        attribute = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
        configs = [
            (_Config((n, 1, 1), (f.threads, 1, 1), f.shared_bytes, None, attribute, overlap), f)
            for f, n in phases
            if n
        ]
        on_error = self.on_error
        value_bytes = (ctypes.c_int64 * len(by_value))(*by_value)
        data = [self.launch_function(), self.stream_function(), id(on_error), self.index]
        data += (len(by_value), ctypes.addressof(value_bytes), len(by_value) + len(words))
        data.append(len(configs))
        for config, function in configs:
            data += (ctypes.addressof(config), function.handle.value or 0)
        array = (ctypes.c_int64 * len(data))(*data)
        owners = (array, configs, on_error, value_bytes)
        return Launch(executor.address("launch_on_gpu"), words, ctypes.addressof(array), owners)

    def load(self, compiled: Any) -> Function:
        """Once for each image. None is unloaded, since a user's CUDA graph may still launch it."""
        key = hashlib.sha256(self.image(compiled)).digest()
        if key not in self._functions:
            self._functions[key] = self._load(compiled)
        return self._functions[key]

    def _load(self, compiled: Any) -> Function:
        facts = compiled.metadata
        with self.made_current():
            self.bind_context()
            handle = self.open(self.image(compiled), facts.name.encode(), facts.shared)
        return Function(handle, facts.target.warp_size * facts.num_warps, facts.shared)

    def open(self, image: bytes, name: bytes, shared_bytes: int) -> c_void_p:
        """The handle of a function in an image."""
        module = c_void_p()
        handle = c_void_p()
        cuda = self.library
        self.check(cuda.cuModuleLoadData(byref(module), image))
        self.check(cuda.cuModuleGetFunction(byref(handle), module, name))
        self.check(cuda.cuFuncSetAttribute(handle, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes))
        return handle


@functools.cache
def gpu(index: int) -> Gpu:
    return Gpu(index, ctypes.CDLL("libcuda.so.1"))
