"""A failure as a file: IR, under the `RUN:` line that fails on it."""

from __future__ import annotations

import contextlib
import itertools
import re
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import PassError
from fxmlir.dialects.fx import sources

if TYPE_CHECKING:
    from fxmlir.dialects.core.target import Target

_RUN = re.compile(r"^// RUN: fxmlir-opt %s (.*)$", re.MULTILINE)


def pass_flags(names: Sequence[str]) -> list[str]:
    """Passes, as the flags that run them."""
    if any(name.endswith(")") for name in names):
        return [f"--pass-pipeline={','.join(names)}"]
    return [f"--{name.replace('{', '=', 1).removesuffix('}')}" for name in names]


def flags_in(text: str, folder: Path) -> list[str] | None:
    """Those of its `RUN:` line. As in lit, `%S` is the folder that it lies in."""
    found = _RUN.search(text)
    return found and [flag.replace("%S", str(folder)) for flag in shlex.split(found[1])]


def with_header(text: str, flags: Sequence[str], problem: str) -> str:
    summary = sources.printable(problem.partition("\n")[0])
    return f"// RUN: fxmlir-opt %s {shlex.join(flags)}\n// {summary}\n\n{text}"


def save_inputs(beside: Path, inputs: Mapping[str, Any]) -> str:
    """Saves values in a file that did not exist. Returns the flag that reads them."""
    import torch

    paths = (beside.with_suffix(f".inputs{n or ''}.pt") for n in itertools.count())
    path = next(path for path in paths if not path.exists())
    torch.save(dict(inputs), path)
    return f"--inputs=%S/{path.name}"


def write(
    folder: Path | None,
    text: str,
    flags: Sequence[str],
    problem: str,
    inputs: Mapping[str, Any] | None = None,
) -> str:
    """Writes one, with no folder to a temporary one. Returns a note that says how to use it."""
    from fxmlir import replay  # which imports torch

    try:
        folder = folder or Path(tempfile.mkdtemp(prefix="fxmlir-"))
        paths = (folder / f"reproducer{f'-{n}' if n else ''}.mlir" for n in itertools.count())
        path = next(path for path in paths if not path.exists())
        flags = [*flags, save_inputs(path, inputs)] if inputs else flags
        path.write_bytes(with_header(text, flags, problem).encode())
    except (OSError, RuntimeError) as error:  # which must not hide the failure itself
        return f"no reproducer could be written: {error}"
    command = shlex.join(["fxmlir-opt", str(path), *replay.import_flags(text, flags)])
    return f"`{command} --run-reproducer` replays it, and `--reduce` instead shrinks it"


@contextlib.contextmanager
def of_passes(
    names: Sequence[str], pristine: Callable[[], ir.Module], folder: Path | None
) -> Iterator[None]:
    """Writes one if a pass fails. `pristine` makes the input again, so success costs no copy."""
    try:
        yield
    except PassError as error:
        module = pristine()
        note = write(folder, sources.listing(module.operation), pass_flags(names), error.message)
        raise PassError(error.message, where=error.where, note=note) from error.__cause__


def of_kernel(text: str, target: Target, problem: str, folder: Path | None) -> str:
    """For a kernel that a back end cannot compile."""
    flags = {"cpu": ["--emit=llvm"], "interpret": ["--emit=triton"]}.get(target.kind)
    return write(folder, text + "\n", flags or ["--emit=llvm", f"--arch={target.arch}"], problem)
