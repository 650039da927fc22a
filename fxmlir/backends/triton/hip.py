"""Launches kernels on an AMD GPU, through HIP's module API. It has run only on a stand-in."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_void_p
from pathlib import Path
from typing import Any

import torch

from fxmlir.backends import executor
from fxmlir.backends.executor import symbols
from fxmlir.backends.triton import driver


class HipGpu(driver.Gpu):
    def check(self, status: int) -> None:
        if status:
            describe = self.library.hipGetErrorString
            describe.restype = c_char_p
            raise RuntimeError(f"HIP error: {describe(status).decode()}")

    def launch_function(self) -> int:
        return executor.address("launch_through_hip")

    def image(self, compiled: Any) -> bytes:
        code_object: bytes = compiled.asm["hsaco"]
        return code_object

    def bind_context(self) -> bool:
        """HIP has a current device, and no contexts."""
        return False

    def open(self, image: bytes, name: bytes, shared_bytes: int) -> c_void_p:
        """Its handle is the address of the pair that `routines.launch_through_hip` takes."""
        module = c_void_p()
        function = c_void_p()
        self.check(self.library.hipModuleLoadData(byref(module), image))
        self.check(self.library.hipModuleGetFunction(byref(function), module, name))
        launch = symbols.address_of(self.library.hipModuleLaunchKernel)
        return ctypes.cast((c_void_p * 2)(launch, function.value), c_void_p)


@functools.cache
def gpu(index: int) -> HipGpu:
    """Names are looked up through torch's library, which finds the very HIP that torch uses."""
    return HipGpu(index, ctypes.CDLL(str(Path(torch.__path__[0]) / "lib" / "libtorch_hip.so")))
