"""`save` and `load`.

An archive is torch.export's, with one more file: `extra/fxmlir.json`, a `Manifest`. The graph calls
kernels by name, and the manifest has the IR of each, which names no target.

Torch keeps the state of an export, a save or a load in globals, so all three happen under the lock
of `ir_context`.
"""

import io
import os
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxmlir import files, torch_internals, torch_types
from fxmlir.archive import container, exporting, manifest, mending
from fxmlir.archive.manifest import FORMAT as FORMAT
from fxmlir.archive.manifest import Manifest
from fxmlir.dialects import errors, program
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.context import ir_context
from fxmlir.frontend import autocast
from fxmlir.report import REPORT, Report
from fxmlir.runtime import frozen, guarded, kernels, original, replay
from fxmlir.runtime.module import lean


class _Sink(io.BytesIO):
    """Passes writes on, and keeps a failure from torch's writer, which would abort the process."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream
        self.failure: BaseException | None = None

    def write(self, data: Any) -> int:
        try:
            if self.failure is None:
                self.stream.write(data)
        except BaseException as error:
            self.failure = error
        return len(data)


def _kernels_called(root: GraphModule) -> list[str]:
    graphs = (part.graph for part in root.modules() if isinstance(part, GraphModule))
    called = {kernels.behind(node.target): None for graph in graphs for node in graph.nodes}
    return [kernel.text for kernel in called if kernel is not None]


def save(module: GraphModule, path: str | os.PathLike[str]) -> None:
    """Writes a fused module with its weights. If that fails, what was at `path` is still there.

    The module is only read, so other threads may go on calling it.
    """
    if not isinstance(module, GraphModule):
        raise TypeError(
            f"save takes the GraphModule from compile, fuse or a pipeline, "
            f"not a {type(module).__name__}"
        )
    frozen.check(module)
    state, ops = module.meta.get(guarded.AUTOCAST), original.find(module)
    with ir_context(), torch_internals.autocast_as(autocast.current() if state is None else state):
        exported = exporting.export(module)
    contents = Manifest(
        format=FORMAT,
        kernels=_kernels_called(exported.graph_module),
        report=module.meta.get(REPORT, Report()),
        autocast=state,
        original=ops if ops and ops.can_be_saved else None,
        cuda_graphs=module.meta.get(replay.ENABLED, False),
    )
    extra = {manifest.NAME: contents.model_dump_json()}
    with files.replacing(Path(path), durable=True) as stream, ir_context():
        sink = _Sink(stream)
        torch.export.save(exported, sink, extra_files=extra)
        if sink.failure is not None:
            raise sink.failure


def _register_kernels(contents: Manifest, path: Path) -> dict[str, str]:
    """Returns the new name of each kernel whose name in the archive is not that of its text."""
    renamed = {}
    for text in contents.kernels:
        try:
            parsed = ir.Module.parse(text)
            (function,) = program.kernels(parsed.operation)
            stored, name = program.name_of(function), kernels.register(function).signature.name
        except Exception as error:
            raise ValueError(f"{path} has an invalid kernel: {errors.describe(error)}") from error
        if name != stored:
            renamed[stored] = name
    return renamed


def _copy_single_bytes(exported: ExportedProgram) -> None:
    """Torch 2.11 leaves a weight in a `bytes`, and Python has only one of each of length 1."""
    held: list[Any] = [*exported.state_dict.values(), *exported.constants.values()]
    weights = filter(torch_types.is_ordinary, held)
    tiny = [
        (w, torch_internals.storage_id(w)) for w in weights if w.untyped_storage().nbytes() == 1
    ]
    copies = {key: weight.untyped_storage().clone() for weight, key in tiny}
    for weight, key in tiny:
        weight.data = weight.new_empty(0).set_(copies[key], 0, weight.shape, weight.stride())


def _load_module(stream: BinaryIO, path: Path) -> GraphModule:
    try:
        stream.seek(0)
        exported = torch_internals.load_exported(stream)
        _copy_single_bytes(exported)
        return exported.module()
    except Exception as error:
        raise ValueError(
            f"torch {torch.__version__} cannot load {path}: {error.__cause__ or error}\n"
            "note: import whatever defines its custom ops and its input and output classes first"
        ) from error


def load(path: str | os.PathLike[str]) -> GraphModule:
    """Reads what `save` wrote. An archive is code: load only one that you trust.

    Nothing is fused again. Each kernel is compiled for this machine at its first call.
    """
    path = Path(path)
    with path.open("rb") as stream:  # once, since a `save` may replace it at any time
        contents = manifest.parse(container.read_checked(stream, path), path)
        with ir_context():
            renamed = _register_kernels(contents, path)
            with mending.mended(stream, path, renamed) as readable:
                module = _load_module(readable, path)
            module.meta[REPORT] = mending.with_new_names(contents.report, renamed)
            module.meta[replay.ENABLED] = contents.cuda_graphs
            module = lean(module, strict=False)
    if contents.autocast is not None:
        module.meta[guarded.AUTOCAST] = contents.autocast
    if contents.original is not None:
        contents.original.attach(module)
    return module
