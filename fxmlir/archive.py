"""`save` and `load`.

An archive is torch.export's, with one more file: `extra/fxmlir.json`, a `_Manifest`. The graph
calls kernels by name, and the manifest has the IR of each, which names no target. Whatever changes
that IR or the manifest needs a new `FORMAT`, and a migration here from the ones before.
"""

import io
import os
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import pydantic
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule

from fxmlir import files, torch_internals
from fxmlir.dialects import program
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.context import ir_context
from fxmlir.report import Report
from fxmlir.runtime import kernels
from fxmlir.runtime.module import lean

FORMAT = 1
_MANIFEST = "fxmlir.json"


class _Version(pydantic.BaseModel):
    format: int


class _Manifest(_Version):
    kernels: list[str]
    report: Report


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


def _example(value: Any, shapes: ShapesCollection, device: torch.device | None) -> Any:
    """An input like the one that a graph was traced with, with its symbolic sizes left free."""
    if isinstance(value, torch.SymInt):
        wrapped = torch_internals.dynamic_int(torch_internals.example_size(value))
        shapes[wrapped] = Dim.AUTO
        return wrapped
    if not isinstance(value, torch.Tensor):
        return value
    sizes, strides = (
        list(map(torch_internals.example_size, of)) for of in (value.shape, value.stride())
    )
    where = device if device and value.is_meta else value.device
    tensor = torch.empty_strided(sizes, strides, dtype=value.dtype, device=where)
    symbolic = [dim for dim, size in enumerate(value.shape) if isinstance(size, torch.SymInt)]
    shapes[tensor] = dict.fromkeys(symbolic, Dim.AUTO)
    return tensor


def _export(module: GraphModule) -> ExportedProgram:
    """The input guards are traced with the rest, so the ranges of sizes carry over."""
    shapes = ShapesCollection()
    device = next((weight.device for weight in module.state_dict().values()), None)
    inputs = module.graph.find_nodes(op="placeholder")
    flat = [_example(node.meta.get("val"), shapes, device) for node in inputs]
    convention = torch_internals.CallingConvention(module.graph)
    exported = torch.export.export(module, *convention.unflatten(flat), dynamic_shapes=shapes)
    # Only their structure is needed, so their memory stays out of the file.
    kept = [torch_internals.example_size(node.meta.get("val")) for node in inputs]
    kept = [
        x.new_zeros(()).expand(x.shape) if isinstance(x, torch.Tensor) else number
        for x, number in zip(flat, kept, strict=True)
    ]
    exported.example_inputs = convention.unflatten(kept)
    return exported


def save(module: GraphModule, path: str | os.PathLike[str]) -> None:
    """Writes a fused module with its weights. If that fails, what was at `path` is still there."""
    if not isinstance(module, GraphModule):
        raise TypeError(
            f"save takes the GraphModule from compile, fuse or a pipeline, "
            f"not a {type(module).__name__}"
        )
    exported = _export(module)
    graphs = (
        part.graph for part in exported.graph_module.modules() if isinstance(part, GraphModule)
    )
    called = {kernels.behind(node.target): None for graph in graphs for node in graph.nodes}
    manifest = _Manifest(
        format=FORMAT,
        kernels=[kernel.text for kernel in called if kernel is not None],
        report=module.meta.get("fxmlir_report", Report()),
    )
    with files.replacing(Path(path), durable=True) as stream:
        sink = _Sink(stream)
        torch.export.save(exported, sink, extra_files={_MANIFEST: manifest.model_dump_json()})
        if sink.failure is not None:
            raise sink.failure


def _read_manifest(path: Path) -> _Manifest:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith(f"/extra/{_MANIFEST}")]
            if not names:
                raise ValueError(f"{path} is truncated, or was not written by fxmlir.save")
            text = archive.read(names[0])
            if (version := _Version.model_validate_json(text).format) > FORMAT:
                raise ValueError(
                    f"{path} has format {version}, and this fxmlir reads up to {FORMAT}; upgrade it"
                )
            if damaged := archive.testzip():
                raise ValueError(f"{path} is damaged: {damaged} fails its checksum")
            return _Manifest.model_validate_json(text)
    except (zipfile.BadZipFile, pydantic.ValidationError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not an fxmlir archive: {error}"
        ) from None


def load(path: str | os.PathLike[str]) -> GraphModule:
    """Reads what `save` wrote. An archive is code: load only one that you trust.

    Nothing is fused again. Each kernel is compiled for this machine at its first call.
    """
    path = Path(path)
    manifest = _read_manifest(path)
    with ir_context():
        for text in manifest.kernels:
            parsed = ir.Module.parse(text)
            kernels.register(program.kernels(parsed.operation)[0])
    try:
        with path.open("rb") as stream:
            exported = torch_internals.load_exported(stream)
    except Exception as error:
        raise ValueError(
            f"torch {torch.__version__} cannot load {path}: {error.__cause__ or error}\n"
            "note: import whatever defines its custom ops and its input and output classes first"
        ) from error
    module = lean(exported.module())
    module.meta["fxmlir_report"] = manifest.report
    return module
