"""Stands in for HIP's module API, on CPU tensors.

Nothing here can run AMD's machine code. So a launch is held against what its code object declares,
and then the kernel's source runs in Triton's interpreter, with the launch's grid and arguments.
"""

import contextlib
import ctypes
import itertools
import linecache
import re
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint, c_void_p
from dataclasses import dataclass

from fxmlir.backends.executor import symbols
from fxmlir.backends.triton import emulation, hip, internals

INVALID_VALUE = 1
STREAM = 0x5EED


@dataclass(frozen=True)
class Launch:
    threads: int
    shared_bytes: int
    stream: int


class CodeObject:
    def __init__(self, compiled, function, signature):
        self.assembly = compiled.asm["amdgcn"]
        self.shared_bytes = compiled.metadata.shared
        self.name = self.field("name")
        self.source = "".join(linecache.getlines(function.fn.__code__.co_filename))
        self.signature = signature
        kinds = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(\w+)", self.assembly)
        self.argument_bytes = [int(size) for size, kind in kinds if not kind.startswith("hidden")]

    def field(self, name):
        return re.search(rf"\n    \.{name}: +(\w+)", self.assembly)[1]


class Library:
    def __init__(self):
        self.images = {}  # a `CodeObject` for each that Triton has made
        self.modules = [None]
        self.launches = []
        self.refuses_launches = False
        launch = CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
        self.hipModuleLaunchKernel = launch(self._launch)
        self.hipGetErrorString = lambda status: b"invalid argument"

    def hipModuleLoadData(self, module, image):
        assert image.startswith(b"\x7fELF")
        ctypes.cast(module, POINTER(c_void_p))[0] = len(self.modules)
        self.modules.append(self.images[image])
        return 0

    def hipModuleGetFunction(self, function, module, name):
        ctypes.cast(function, POINTER(c_void_p))[0] = module.value
        return 0 if self.modules[module.value].name == name.decode() else INVALID_VALUE

    def _launch(self, function, programs, *rest):
        *sizes, shared_bytes, stream, parameters, extra = rest
        code = self.modules[function]
        threads = int(code.field("max_flat_workgroup_size"))
        addresses = list(itertools.takewhile(bool, map(parameters.__getitem__, itertools.count())))
        is_valid = sizes == [1, 1, threads, 1, 1] and shared_bytes >= code.shared_bytes
        if (
            self.refuses_launches
            or extra
            or not is_valid
            or len(addresses) != len(code.argument_bytes)
        ):
            return INVALID_VALUE
        held = map(ctypes.string_at, addresses, code.argument_bytes)
        arguments = {
            name: internals.argument(int.from_bytes(word, "little"), type_)
            for (name, type_), word in zip(code.signature.items(), held, strict=False)
        }
        functions = internals.load(code.source, {"device": emulation, "range": emulation.range})
        internals.interpret(functions[code.name], programs, arguments)
        self.launches.append(Launch(threads, shared_bytes, stream))
        return 0


@CFUNCTYPE(c_int, c_int, POINTER(c_void_p))
def _current_stream(device, stream):
    stream[0] = STREAM
    return 0


class _Gpu(hip.HipGpu):
    def stream_function(self):
        return symbols.address_of(_current_stream)

    def made_current(self):
        return contextlib.nullcontext()


def install(monkeypatch):
    """Returns the library, which every kernel for an AMD GPU is then launched through."""
    library = Library()
    gpu = _Gpu(0, library)
    compile_for = internals.compile_for

    def noting_code(arch, function, signature, *args, **kwargs):
        compiled = compile_for(arch, function, signature, *args, **kwargs)
        if "hsaco" in compiled.asm:
            library.images[compiled.asm["hsaco"]] = CodeObject(compiled, function, signature)
        return compiled

    monkeypatch.setattr(internals, "compile_for", noting_code)
    monkeypatch.setattr(hip, "gpu", lambda index: gpu)
    return library
