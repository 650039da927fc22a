"""The addresses of the C functions that plans call: libc's, Python's and torch's."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch

from fxmlir import torch_internals
from fxmlir.dialects.core.errors import Unsupported

_TORCH_LIBRARIES = ("libtorch_cpu", "libtorch_python", "libtorch_cuda", "libtorch_hip")


@functools.cache
def _library(stem: str) -> ctypes.CDLL | None:
    found = (Path(torch.__path__[0]) / "lib").glob(f"{stem}.*")
    return next((ctypes.CDLL(str(path)) for path in found), None)


def address_of(function: object) -> int:
    """Of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


@functools.cache
def address(name: str) -> int:
    for library in (ctypes.pythonapi, *map(_library, _TORCH_LIBRARIES)):
        if (function := getattr(library, name, None)) is not None:
            return address_of(function)
    raise Unsupported(f"this torch has no function {name}")


@functools.cache
def code(kind: str, name: str) -> int:
    """The number for a `dtype`, `layout`, `memory_format` or `device_type`."""
    try:
        function = address(f"aoti_torch_{kind}_{name}")
    except Unsupported:
        raise Unsupported(f"torch's C interface does not know the {kind} {name}") from None
    return int(ctypes.CFUNCTYPE(ctypes.c_int32)(function)())


@functools.cache
def scalar_type(name: str) -> int:
    """The number that a tensor reports for its dtype. Unlike `code`, this knows every dtype."""
    with torch_internals.outside_any_trace():
        tensor = torch.empty(0, dtype=getattr(torch, name), device="meta")
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
    found = ctypes.c_int32()
    handle = id(tensor) + torch_internals.handle_offset()
    prototype(address("aoti_torch_get_dtype"))(handle, ctypes.addressof(found))
    return found.value


@functools.cache
def _handle_maker() -> Callable[[int, int], int]:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
    return prototype(address("aoti_torch_new_tensor_handle"))


def new_handle(tensor: torch.Tensor, place: int) -> int:
    """Stores a handle to a tensor at an address. Returns the status."""
    return _handle_maker()(id(tensor) + torch_internals.handle_offset(), place)


def device_code(device: torch.device) -> int:
    """Its type in the high half of a word, and its index, or -1, in the low half."""
    index = -1 if device.index is None else device.index
    return code("device_type", device.type) << 32 | index & 0xFFFF_FFFF
