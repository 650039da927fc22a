"""The Python callable that a native op's name stands for. IR may come from anyone's file."""

import math
import operator
from typing import Any

import torch

from fxmlir import library_ops, torch_internals  # noqa: F401  (it registers its ops)
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import native
from fxmlir.frontend import checks  # noqa: F401  (likewise)

_OPERATORS = "getitem add sub mul floordiv truediv mod pow neg abs eq ne lt le gt ge and_ or_"
_FUNCTIONS = {
    f"py.{name}": getattr(owner, name)
    for owner, names in (
        (operator, _OPERATORS),
        (math, "ceil floor trunc sqrt"),
        (torch, "sym_min sym_max sym_not sym_float sym_int sym_ite"),
    )
    for name in names.split()
}


def named(name: str) -> Any:
    """Raises `Unsupported` unless it is one of torch's ops, or arithmetic on sizes."""
    if name.startswith("py."):
        require(name in _FUNCTIONS, "is Python code, which the IR does not hold")
        return _FUNCTIONS[name]
    found: Any = torch.ops
    parts = native.torch_name(name).split(".")
    require(len(parts) == 3, "is not named like namespace.op.overload")
    for part in parts:
        found = getattr(found, part, None)
    require(isinstance(found, torch_internals.OpOverload), "is not registered with torch here")
    require(not torch_internals.touches_files(found), "reads or writes a file, which IR may not do")
    return found
