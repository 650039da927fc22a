"""Writes the IR after each pass, each kernel's code and a page of both to a new folder."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import itertools
import shlex
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch.fx import GraphModule

from fxmlir import files, replay, viewer
from fxmlir.backends import disassembly
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import sources
from fxmlir.passes import manager
from fxmlir.report import Report
from fxmlir.viewer import snapshots

_folders: contextvars.ContextVar[list[Path]] = contextvars.ContextVar("folders")


@contextlib.contextmanager
def noting_folders() -> Iterator[list[Path]]:
    """Gives a list, to which each folder is added whose report this thread writes."""
    token = _folders.set(found := list[Path]())
    try:
        yield found
    finally:
        _folders.reset(token)


def add_profile(folder: Path, profile: str) -> None:
    """Writes a profile's JSON, and puts it in the page. A folder with no page gets one."""
    files.write(folder / "profile.json", profile + "\n")
    path = folder / "index.html"
    page = path.read_text("utf-8") if path.exists() else viewer.page(_title(folder))
    files.write(path, viewer.with_profile(page, profile))


def _title(folder: Path, model: str | None = None) -> str:
    """`Llama · dumps/graph-000`."""
    return " · ".join(filter(None, (model, f"{folder.parent.name}/{folder.name}")))


def new_folder(parent: Path) -> Path:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        parent /= f"rank-{torch.distributed.get_rank()}"
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            (folder := parent / f"graph-{number:03}").mkdir()
            break
    return folder.absolute()


class Dumps:
    """Does nothing if it has no place to write. As a context, it finishes even on a failure."""

    def __init__(self, parent: Path | None, *, in_memory: bool = False) -> None:
        """`in_memory` keeps the IR after each pass for another's `take_over`."""
        self.parent = parent
        self.is_wanted = in_memory or parent is not None
        self._model: str | None = None
        self._module: ir.Module | None = None  # that passes are running on
        self._drawn: ir.Module | None = None  # that the page shows
        self.folder: Path | None = None
        self.report: Report | None = None
        self.failure: BaseException | None = None
        self._stages: list[viewer.Stage] = []
        self._listings: dict[str, dict[str, str]] = {}

    def __enter__(self) -> Dumps:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.failure = error or self.failure
        with contextlib.suppress(OSError) if error else contextlib.nullcontext():
            self.finish()

    def name_model(self, root: GraphModule) -> None:
        """After the class of the outermost module that was traced, unless that was a function."""
        stacks = (node.meta.get("nn_module_stack") for node in root.graph.nodes if self.is_wanted)
        _, cls = next(iter(next(filter(None, stacks), {}).values()), (None, "Module"))
        name = str(getattr(cls, "__name__", cls)).rpartition(".")[2]
        self._model = None if name == "Module" else name

    def _open(self, module: ir.Module | None) -> None:
        """A graph that is imported a second time goes on in the same folder."""
        if self.parent is not None and self.folder is None:
            self.folder = new_folder(self.parent)
        self._module = self._drawn = module

    def start(self, module: ir.Module) -> None:
        if self.is_wanted:
            self._open(module)
            self._record("import", None)

    def take_over(self, other: Dumps) -> None:
        """Writes what another has kept in memory, and goes on with its module."""
        self._open(other._module)
        for stage in other._stages:
            self._add(stage)

    def start_again(self, module: ir.Module) -> None:
        """For a graph that was edited after fusion. The page still draws what fusion made."""
        if self._module is not None:
            self._module = module
            self._record("import-fused", None)

    def start_clock(self) -> None:
        """The next pass is timed from now, and otherwise from the dump before it."""
        self._started = time.perf_counter()

    def after(self, name: str) -> None:
        """A pipeline's time includes that of its steps."""
        if self._module is not None:
            steps = manager.PASSES[name].steps if name in manager.PASSES else ()
            in_steps = sum(stage.seconds or 0 for stage in self._stages if stage.name in steps)
            self._record(name, time.perf_counter() - self._started + in_steps)

    def after_edit(self, name: str) -> None:
        """A step for what was changed between two passes, so that each dump is a pass's input."""
        if self._module is not None:
            if sources.listing(self._module.operation) != self._stages[-1].text:
                self._record(name, None)
            self.start_clock()

    def _record(self, name: str, seconds: float | None) -> None:
        assert self._module is not None
        module = self._module.operation
        is_fused = name == "fuse" or any(stage.name == "fuse" for stage in self._stages)
        nodes = {} if is_fused else snapshots.take(module)
        self._add(viewer.Stage(name, seconds, sources.listing(module), nodes))

    def _add(self, stage: viewer.Stage) -> None:
        stage = dataclasses.replace(stage, file=f"{len(self._stages):02}-{stage.name}.mlir")
        if self.folder is not None:
            self._write(stage.file, stage.text)
        self._stages.append(stage)
        self.start_clock()

    def _with_command(self, position: int) -> viewer.Stage:
        """A pass gets the command that makes its file from the one before."""
        stage = self._stages[position]
        if stage.name in viewer.EDITS:
            return stage
        before = self._stages[position - 1]
        flags = [f"--{stage.name}", "--mlir-print-debuginfo"]
        words = ["fxmlir-opt", before.file, *replay.import_flags(before.text, flags), *flags]
        return dataclasses.replace(stage, command=shlex.join(words))

    def kernel(self, label: str, listings: Mapping[str, str | bytes]) -> None:
        code = listings.get("o")
        if isinstance(code, bytes) and (assembly := disassembly.of_object(code)):
            listings = {**listings, "s": assembly}
        for extension, content in listings.items():
            self._write(f"{label}.{extension}", content)
        self._listings[label] = {key: t for key, t in listings.items() if isinstance(t, str)}

    def finish(self) -> None:
        """Writes `index.html`, and `report.json` if there is a report."""
        held = self._drawn
        self._module = self._drawn = None  # they must not outlive their context
        if self.folder is None or held is None:
            return
        if self.report is not None:
            self._write("report.json", self.report.to_json() + "\n")
            _folders.get([]).append(self.folder)
        # A pass that failed may have left the module in any state.
        module = held.operation if self.failure is None else None
        problem = None if self.failure is None else str(self.failure) or repr(self.failure)
        title = _title(self.folder, self._model)
        stages = list(map(self._with_command, range(len(self._stages))))
        page = viewer.page(title, stages, module, self.report, self._listings, problem)
        self._write("index.html", page)

    def _write(self, name: str, content: str | bytes) -> None:
        assert self.folder is not None
        files.write(self.folder / name, content)
