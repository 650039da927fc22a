"""An MLIR-based elementwise fusion compiler for PyTorch. docs/api.md lists the public surface."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxmlir.api import compile, fuse
    from fxmlir.dialects.errors import CompileError
    from fxmlir.report import TransformInfo

__all__ = ["CompileError", "TransformInfo", "compile", "fuse"]

# Imported on first use, so that `import fxmlir` loads neither torch nor MLIR.
_HOMES = {
    "compile": "api",
    "fuse": "api",
    "CompileError": "dialects.errors",
    "TransformInfo": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fxmlir' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fxmlir.{_HOMES[name]}"), name)
