"""Runs each kernel that is launched through the driver in the PTX simulator.

The driver is given machine code, so the PTX of each is noted when Triton compiles it.
"""

import ctypes
import struct
from ctypes import CFUNCTYPE, POINTER, c_long, c_void_p

import torch

from fxmlir.backends.simulator import memory
from fxmlir.backends.simulator.machine import Kernel
from fxmlir.backends.triton import internals
from stand_in import library

_CONFIG = struct.Struct("3I 3I I P P I")  # CUlaunchConfig
_ATTRIBUTE = struct.Struct("i 4x i 60x")  # CUlaunchAttribute
_OVERLAP = 6, 1  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION is on
_ELF_HEADER = 64  # bytes, among which is the image's length

_ptx = {}  # by the machine code
_kernels = [None]  # by number; the first stands for those that torch compiles


def _load(image):
    header = ctypes.string_at(image, _ELF_HEADER)
    for cubin, ptx in list(_ptx.items()):
        if cubin.startswith(header) and ctypes.string_at(image, len(cubin)) == cubin:
            _kernels.append(Kernel(ptx))
            return len(_kernels) - 1
    return 0


def _simulate(kernel, blocks, words, shared_bytes, overlaps, device):
    """A pointer may reach the end of its allocation. `target="simulate"` has tighter bounds."""
    arguments = list(words)
    regions = []
    for position, word in enumerate(words):
        if library.device_of(word) not in (-1, device):
            raise ValueError(f"argument {position} of {kernel.module.name} is on another device")
        if library.device_of(word) == device:
            region = memory.Region(f"argument {position}", word, library.bytes_after(word), True)
            arguments[position] = memory.device_address(len(regions), region)
            regions.append(region)
    kernel.launch(blocks, arguments, regions, shared_bytes, overlaps=overlaps)
    ctypes.c_double.in_dll(library.cuda, "stand_in_clock").value += blocks * kernel.module.threads


def _prepare(number, config, parameters):
    """A launch takes its arguments' values now, though it may run later."""
    kernel = _kernels[number]
    fields = _CONFIG.unpack(ctypes.string_at(config, _CONFIG.size))
    *sizes, shared_bytes, stream, attributes, count = fields
    assert sizes[1:] == [1, 1, kernel.module.threads, 1, 1]
    words = [
        int.from_bytes(ctypes.string_at(parameters[position], parameter.bits // 8), "little")
        for position, parameter in enumerate(kernel.module.parameters)
    ]
    given = _ATTRIBUTE.iter_unpack(ctypes.string_at(attributes, count * _ATTRIBUTE.size))
    launch = kernel, sizes[0], words, shared_bytes, _OVERLAP in given, torch.cuda.current_device()
    return library.new_job(lambda: _simulate(*launch), stream)


def install():
    compile_for = internals.compile_for

    def noting_ptx(*args, **kwargs):
        compiled = compile_for(*args, **kwargs)
        _ptx[compiled.asm.get("cubin", b"")] = compiled.asm.get("ptx")
        return compiled

    internals.compile_for = noting_ptx
    library.set_callback("stand_in_load", CFUNCTYPE(c_long, c_void_p), _load)
    prototype = CFUNCTYPE(c_long, c_long, c_void_p, POINTER(c_void_p))
    library.set_callback("stand_in_prepare", prototype, _prepare)
