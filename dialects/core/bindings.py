"""The one module that names the wheel which supplies MLIR. Only its upstream parts are used."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch_mlir import ir as ir
from torch_mlir import passmanager as passmanager
from torch_mlir.dialects import ext as ext
from torch_mlir.dialects._ods_common import _cext

_LIBRARY = Path(_cext.__file__).with_name("libTorchMLIRAggregateCAPI.so")


class _StringRef(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("length", ctypes.c_size_t))


def _string(text: str) -> _StringRef:
    return _StringRef(data := os.fsencode(text), len(data))


def version() -> str:
    """Of the wheel, and so of its LLVM. `importlib.metadata` would take 20 ms to import."""
    wheels = sorted(path.stem for path in _LIBRARY.parents[2].glob("torch_mlir-*.dist-info"))
    return f"{', '.join(wheels)} with a library of {_LIBRARY.stat().st_size} bytes"


@functools.cache
def _engine_function(name: str) -> Any:
    function = getattr(ctypes.CDLL(str(_LIBRARY)), f"mlirExecutionEngine{name}")
    function.restype = ctypes.c_void_p
    return function


def _pointer(module: ir.Module) -> ctypes.c_void_p:
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = module._CAPIPtr
    label = name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return ctypes.c_void_p(pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, label))


class ExecutionEngine:
    """MLIR's JIT through its C interface, since the bindings hold the GIL while LLVM runs."""

    def __init__(self, module: ir.Module, opt_level: int) -> None:
        no_libraries, keeps_object, is_pic = (0, None), True, False
        create, self._destroy = _engine_function("Create"), _engine_function("Destroy")
        made = create(_pointer(module), opt_level, *no_libraries, keeps_object, is_pic)
        self._engine = ctypes.c_void_p(made)
        if not made:
            raise RuntimeError("MLIR could not create an execution engine")

    def __del__(self) -> None:
        if engine := getattr(self, "_engine", None):
            self._destroy(engine)

    def define(self, name: str, address: int | None) -> None:
        _engine_function("RegisterSymbol")(self._engine, _string(name), ctypes.c_void_p(address))

    def lookup(self, name: str) -> int:
        """The address of a function's packed wrapper. The first lookup generates the code."""
        if not (found := _engine_function("LookupPacked")(self._engine, _string(name))):
            raise RuntimeError("LLVM could not generate code")
        return int(found)

    def object_file(self) -> bytes:
        """After a lookup. LLVM writes it to a pipe, since a full disk would make it abort."""
        reader, writer = os.pipe()
        end = os.urandom(16)  # a forked child could keep the pipe from closing
        found = bytearray()

        def read() -> None:
            while not found.endswith(end) and (part := os.read(reader, 1 << 16)):
                found.extend(part)

        thread = threading.Thread(target=read)
        try:
            thread.start()
            _engine_function("DumpToObjectFile")(self._engine, _string(f"/dev/fd/{writer}"))
            os.write(writer, end)
            thread.join()
        finally:
            os.close(writer)
            os.close(reader)
        return bytes(found.removesuffix(end))


def llvm_ir(module: ir.Module) -> str:
    """The text of a module of the `llvm` dialect, in LLVM's own form."""
    from torch_mlir._mlir_libs._mlirDialectsLLVM import translate_module_to_llvmir

    return str(translate_module_to_llvmir(module.operation))


def skip_python_modules(namespaces: Sequence[str]) -> None:
    """Gives each dialect an empty Python module.

    On every visit to an op, the bindings try to import a module for its dialect, until that
    succeeds. For a dialect that has none, this makes a visit 3 µs instead of 55. For one that
    has, it saves importing builder classes that we do not use.
    """
    prefix = "fxmlir_dialect_modules"
    for name in (prefix, *(f"{prefix}.{namespace}" for namespace in namespaces)):
        sys.modules[name] = ModuleType(name)
    _cext.globals.dialect_search_modules = [prefix, *_cext.globals.dialect_search_modules]
