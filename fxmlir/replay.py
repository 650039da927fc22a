"""The flags with which `fxmlir-opt`, in a process of its own, knows the ops that this one knows."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from fxmlir import torch_internals
from fxmlir.dialects.fx import native
from fxmlir.passes import manager
from fxmlir.passes.decompose.custom import DECOMPOSITIONS

_UNKNOWN_FILE = "FILE_WITH_YOUR_OPS.py"
_OP = re.compile(r'"((?:aten|prims|custom\.\w+)\.\w+\.\w+)"')
_ALWAYS_IMPORTED = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))


def _files(text: str, flags: Sequence[str]) -> list[str]:
    """Those that define the IR's custom ops, its ops' decompositions, and users' passes."""
    names = {name: native.torch_name(name) for name in _OP.findall(text)}
    custom = (name for in_ir, name in names.items() if in_ir.startswith("custom."))
    files = list(map(torch_internals.defining_file, custom))
    functions = map(DECOMPOSITIONS.get, names.values())
    files += (f.__code__.co_filename for f in functions if f and hasattr(f, "__code__"))
    files += (entry.file for name, entry in manager.PASSES.items() if f"--{name}" in flags)
    return [file for file in dict.fromkeys(files) if file and not file.startswith(_ALWAYS_IMPORTED)]


def _importable(file: str) -> str:
    """A module of a package goes by its name, since it may import its neighbours."""
    for name, module in list(sys.modules.items()):
        facts = getattr(module, "__dict__", {})
        if facts.get("__file__") == file and facts.get("__package__") and name != "__main__":
            return name
    return os.path.abspath(file) if os.path.isfile(file) else _UNKNOWN_FILE


def import_flags(text: str, flags: Sequence[str]) -> list[str]:
    """For IR, and the flags to run on it. Code that has no file gets a name to fill in."""
    modules = dict.fromkeys(map(_importable, _files(text, flags)))
    return [word for module in modules for word in ("--import", module)]
