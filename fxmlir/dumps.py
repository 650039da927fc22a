"""Writes the IR after each pass, and each kernel's code, to a new folder for each graph."""

import contextlib
import itertools
from collections.abc import Mapping
from pathlib import Path

from fxmlir.dialects import ops
from fxmlir.dialects.bindings import ir


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            (folder := parent / f"graph-{number:03}").mkdir()
            break
    return folder


class Dumps:
    """Does nothing if it has no place to write."""

    def __init__(self, parent: Path | None) -> None:
        self.parent = parent

    def start(self, module: ir.Operation) -> None:
        if self.parent is not None:
            self.folder, self.module, self.count = _new_folder(self.parent), module, 0
            self.after("import")

    def after(self, name: str) -> None:
        if self.parent is not None:
            self.write(
                f"{self.count:02}-{name}.mlir",
                ops.to_text(self.module, locations=True).rstrip() + "\n",
            )
            self.count += 1

    def kernel(self, name: str, listings: Mapping[str, str | bytes]) -> None:
        for extension, content in listings.items():
            self.write(f"{name}.{extension}", content)

    def write(self, name: str, content: str | bytes) -> None:
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
