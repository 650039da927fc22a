"""`save` and `load`.

An archive is torch.export's, with one more file: `extra/fxmlir.json`, a `Manifest`. The graph calls
kernels by name, and the manifest has the IR of each, which names no target.

Torch keeps the state of an export, a save or a load in globals, so all three happen under the lock
of `ir_context`.
"""

import enum
from collections import defaultdict
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxmlir import options, torch_internals, torch_types, weights
from fxmlir.archive import (
    container,
    exporting,
    manifest,
    migrations,
    moving,
    patches,
    retargeting,
    streams,
)
from fxmlir.archive.manifest import FORMAT as FORMAT
from fxmlir.archive.manifest import Manifest
from fxmlir.dialects.core import errors
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.fx import program
from fxmlir.freezing import watches
from fxmlir.frontend import autocast
from fxmlir.report import REPORT, Report
from fxmlir.runtime.kernel import kernels
from fxmlir.runtime.module import guarded, original, preconditions
from fxmlir.runtime.module.compiled import CompiledModule, planned
from fxmlir.runtime.plan import replay, warming


def save(module: GraphModule, file: streams.File) -> None:
    """Writes a fused module with its weights. If that fails, what was at a path is still there.

    The module is only read, so other threads may go on calling it.
    """
    if not isinstance(module, GraphModule):
        raise TypeError(
            f"save takes the GraphModule from compile, fuse or a pipeline, "
            f"not a {type(module).__name__}"
        )
    streams.check(file, "write")
    for node in module.graph.find_nodes(op="placeholder"):
        if isinstance(node.meta.get("val"), enum.Enum):
            raise TypeError(
                f"the argument '{node.name}' is an Enum, which torch cannot save; compile a "
                "function that has its value built in"
            )
    guarded.bring_up_to_date(module)
    state = module.meta.get(guarded.AUTOCAST)
    ops = original.find(module)
    with ir_context(), torch_internals.autocast_as(autocast.current() if state is None else state):
        exported = exporting.export(module)
    contents = Manifest(
        format=FORMAT,
        kernels=[kernel.text for kernel in kernels.called_by(exported.graph_module)],
        report=module.meta.get(REPORT, Report()),
        autocast=state,
        original=ops if ops and ops.can_be_saved else None,
        cuda_graphs=module.meta.get(replay.ENABLED, False),
        options=module.meta.get(options.KEY),
        preconditions=preconditions.of(module),
        folded={watch.folded_by: watch.kept for watch in watches.of(module) if watch.kept},
    )
    extra = {manifest.NAME: contents.model_dump_json()}
    with streams.writing(file) as stream, ir_context():
        torch.export.save(exported, stream, extra_files=extra)


def _register_kernels(contents: Manifest, path: str) -> dict[str, str]:
    """Returns the new name of each kernel whose name in the archive is not that of its text."""
    renamed = {}
    for text in contents.kernels:
        try:
            parsed = ir.Module.parse(text)
            (function,) = program.kernels(parsed.operation)
            stored = program.name_of(function)
            name = kernels.register(function).signature.name
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"{path} has an invalid kernel: {errors.describe(error)}") from error
        if name != stored:
            renamed[stored] = name
    return renamed


def _own_memory(exported: ExportedProgram, contents: Manifest) -> None:
    """Torch leaves each weight in a `bytes`. Those that cannot stay there are copied.

    A write to a `bytes` cannot be noticed cheaply, which a frozen module needs. And Python has only
    one `bytes` of each of length 1.
    """
    by_storage = defaultdict(list)
    held: list[Any] = [*exported.state_dict.values(), *exported.constants.values()]
    for weight in filter(torch_types.is_ordinary, held):
        if (contents.folded and weight.is_cpu) or weight.untyped_storage().nbytes() == 1:
            by_storage[torch_internals.storage_id(weight)].append(weight)
    for alike in by_storage.values():
        copy = alike[0].untyped_storage().clone()
        for weight in alike:
            layout = weight.storage_offset(), weight.shape, weight.stride()
            weight.data = weight.new_empty(0).set_(copy, *layout)


def _load_module(stream: BinaryIO, path: str, contents: Manifest) -> GraphModule:
    try:
        stream.seek(0)
        exported = torch_internals.load_exported(stream)
        _own_memory(exported, contents)
        return exported.module()
    except Exception as error:
        if errors.is_out_of_memory(error):
            raise
        raise ValueError(
            f"torch {torch.__version__} cannot load {path}: {error.__cause__ or error}\n"
            "note: import whatever defines its custom ops and its input and output classes first, "
            "and give `device` if it was saved on one that is not here"
        ) from error


def _move_for(
    stream: BinaryIO, path: str, contents: Manifest, device: torch.device
) -> moving.Move | None:
    graph = patches.graph_of(stream, path)
    try:
        return moving.Move.of(graph, contents, device)
    except ValueError as error:
        raise ValueError(f"{path} cannot be moved to {device}: {error}") from None


def load(
    file: streams.File, device: str | torch.device | int | None = None, warm: bool = False
) -> GraphModule:
    """Reads what `save` wrote, onto `device` if given. An archive is code: load only one you trust.

    Each kernel is compiled for this machine at its first call or, with `warm`, now. A move
    between a CPU and a GPU fuses the graph again.
    """
    streams.check(file, "read")
    path = streams.name_of(file)
    target = None if device is None else moving.resolve(device)
    with streams.reading(file) as stream:  # once, since a `save` may replace it at any time
        contents = manifest.parse(container.read_checked(stream, path), path)
        move = None if target is None else _move_for(stream, path, contents, target)
        contents = contents if move is None else move.manifest(contents)
        with ir_context():
            renamed = _register_kernels(contents, path)
            with patches.applied(stream, path, renamed, move) as readable:
                module = _load_module(readable, path, contents)
            module.meta[REPORT] = patches.with_new_names(contents.report, renamed)
            module.meta[replay.ENABLED] = contents.cuda_graphs
            module.meta[kernels.CODE] = [kernel.code() for kernel in kernels.called_by(module)]
            migrations.complete(module, contents)
            module = planned(module, strict=False)
    for folded_by, paths in contents.folded.items():
        watches.add(module, weights.find(module, paths), folded_by)
    if contents.original is not None:
        contents.original.attach(module)
    if (move is not None and move.changes_kind) or migrations.has_wrong_kernel(contents):
        module = retargeting.for_its_device(module)
    if warm:
        assert isinstance(module, CompiledModule)
        warming.warm(module, module.native_runs)
    return module
