"""An MLIR-based fusion compiler for PyTorch. docs/api.md lists the public surface."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxmlir.api import compile, fuse
    from fxmlir.archive import load, save
    from fxmlir.dialects.core.errors import CompileError
    from fxmlir.passes.decompose.custom import register_decomposition
    from fxmlir.pipeline import Pipeline
    from fxmlir.pipeline.config import TransformConfig
    from fxmlir.pipeline.passes import register_pass
    from fxmlir.pipeline.patterns import register_pattern
    from fxmlir.pipeline.registry import register_transform
    from fxmlir.profiling import profile
    from fxmlir.report import TransformInfo
    from fxmlir.runtime.kernel.memory import release_memory

__all__ = [
    "CompileError",
    "Pipeline",
    "TransformConfig",
    "TransformInfo",
    "compile",
    "fuse",
    "load",
    "profile",
    "register_decomposition",
    "register_pass",
    "register_pattern",
    "register_transform",
    "release_memory",
    "save",
]

# Imported on first use, so that `import fxmlir` loads neither torch nor MLIR.
_HOMES = {
    "CompileError": "dialects.core.errors",
    "Pipeline": "pipeline",
    "TransformConfig": "pipeline.config",
    "TransformInfo": "report",
    "compile": "api",
    "fuse": "api",
    "load": "archive",
    "profile": "profiling",
    "register_decomposition": "passes.decompose.custom",
    "register_pass": "pipeline.passes",
    "register_pattern": "pipeline.patterns",
    "register_transform": "pipeline.registry",
    "release_memory": "runtime.kernel.memory",
    "save": "archive",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fxmlir' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fxmlir.{_HOMES[name]}"), name)
