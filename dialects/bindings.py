"""The one module that names the wheel which supplies MLIR. Only its upstream parts are used."""

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch_mlir import ir as ir
from torch_mlir import passmanager as passmanager
from torch_mlir.dialects import ext as ext
from torch_mlir.dialects._ods_common import _cext


def execution_engine(module: ir.Module, opt_level: int, shared_libs: Sequence[str]) -> Any:
    from torch_mlir.execution_engine import ExecutionEngine

    return ExecutionEngine(module, opt_level=opt_level, shared_libs=shared_libs)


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
