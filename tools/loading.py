"""The files that both commands read: exported programs, saved inputs and the user's modules."""

from __future__ import annotations

import argparse
import importlib
import io
import logging
import os
import runpy
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxmlir.dialects.core import errors
from fxmlir.dialects.core.errors import CompileError

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def add_import_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="first import this module or .py file, for its custom ops and decompositions",
    )


def run_imports(names: Sequence[str]) -> None:
    for name in names:
        is_file = name.endswith(".py")
        sys.path.insert(0, str(Path(name).absolute().parent) if is_file else os.getcwd())
        try:
            runpy.run_path(os.path.abspath(name)) if is_file else importlib.import_module(name)
        except Exception as error:
            raise CompileError(f"cannot import it: {errors.describe(error)}", where=name) from None


def is_fused(data: bytes) -> bool:
    """Whether an archive is one that `fxmlir.save` wrote."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return any(name.endswith("/extra/fxmlir.json") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def program(data: bytes, name: str) -> ExportedProgram:
    """What `torch.export.save` wrote."""
    from fxmlir import torch_internals

    if not zipfile.is_zipfile(io.BytesIO(data)):
        raise CompileError("this is not a whole archive from torch.export.save", where=name)
    if is_fused(data):
        note = "give it the program from before fusion, as torch.export.save writes it"
        raise CompileError("fxmlir.save wrote this, so it is fused already", where=name, note=note)
    logging.disable(logging.WARNING)  # torch logs a traceback before it raises
    try:
        loaded: ExportedProgram = torch_internals.load_exported(io.BytesIO(data))
    except Exception as error:
        problem = f"torch cannot load it: {errors.describe(error.__cause__ or error)}"
        note = "--import loads the module that defines its custom ops or its input classes"
        raise CompileError(problem, where=name, note=note) from None
    finally:
        logging.disable(logging.NOTSET)
    return loaded


def inputs(path: Path) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Values by position and by name, from a tensor, a tuple or a dict that `torch.save` wrote."""
    import torch

    data = io.BytesIO(path.read_bytes())
    try:
        device = None if torch.cuda.is_available() else "cpu"
        found = torch.load(data, map_location=device, weights_only=True)
    except Exception:
        problem = "this is not a file of plain tensors from torch.save"
        raise CompileError(problem, where=str(path)) from None
    if isinstance(found, dict):
        return (), found
    return (tuple(found) if isinstance(found, tuple | list) else (found,)), {}
