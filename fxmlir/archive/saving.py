"""Writes an archive."""

import enum
import logging
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxmlir import options, torch_internals, torch_types, weights
from fxmlir.archive import container, exporting, programs, rebuilding, streams, tensors
from fxmlir.archive.manifest import Manifest
from fxmlir.archive.programs import Stored
from fxmlir.archive.snapshots import Snapshot
from fxmlir.dialects.core import errors
from fxmlir.dialects.core.context import ir_context
from fxmlir.freezing import watches
from fxmlir.frontend import autocast
from fxmlir.report import REPORT, Report
from fxmlir.runtime.kernel import kernels
from fxmlir.runtime.module import guarded, original, preconditions
from fxmlir.runtime.plan import replay
from fxmlir.runtime.plan.planning import plan_of

# What torch's own reader looks for.
_MARKS = {
    "archive_format": "pt2",
    "archive_version": "0",
    ".data/version": "6\n",
    "byteorder": "little",
}
_log = logging.getLogger("fxmlir")


def _check(module: Any, key: str | None) -> None:
    if not isinstance(module, GraphModule):
        raise TypeError(
            "save takes the GraphModule from compile, fuse or a pipeline, or a dict of those, "
            f"not a {type(module).__name__}{'' if key is None else f' for {key!r}'}"
        )
    for node in module.graph.find_nodes(op="placeholder"):
        if isinstance(node.meta.get("val"), enum.Enum):
            raise TypeError(
                f"the argument '{node.name}' is an Enum, which torch cannot save; compile a "
                "function that has its value built in"
            )


def _folded_away(module: GraphModule) -> dict[str, torch.Tensor]:
    """The weights that it has folded and does not hold, if something else keeps them alive."""
    found = (item for watch in watches.of(module) for item in watch.dropped().items())
    return dict(found)


def _superseded(modules: Sequence[GraphModule]) -> list[torch.Tensor]:
    """The weights that one module has folded and that none reads, though another may hold them.

    Two functions of one model each hold all of its weights, but for those that they have frozen.
    """
    read = set()
    for module in modules:
        paths = (str(node.target) for node in module.graph.find_nodes(op="get_attr"))
        read |= set(map(id, weights.find(module, paths).values()))
    return [x for module in modules for x in _folded_away(module).values() if id(x) not in read]


def _storages(values: Iterable[Any]) -> set[int]:
    return set(map(torch_internals.storage_id, filter(torch_types.is_ordinary, values)))


def _export(
    module: GraphModule, without: Sequence[torch.Tensor]
) -> tuple[ExportedProgram, Manifest]:
    state = module.meta.get(guarded.AUTOCAST)
    ops = original.find(module)
    with ir_context(), torch_internals.autocast_as(autocast.current() if state is None else state):
        exported = exporting.export(module, without=without)
    return exported, Manifest(
        format=programs.FORMAT,
        kernels=[kernel.text for kernel in kernels.called_by(exported.graph_module)],
        report=module.meta.get(REPORT, Report()),
        autocast=state,
        original=ops.following(module, exported.constants) if ops and ops.can_be_saved else None,
        cuda_graphs=module.meta.get(replay.ENABLED, False),
        options=module.meta.get(options.KEY),
        preconditions=preconditions.of(module),
        folded={watch.folded_by: watch.kept for watch in watches.of(module) if watch.kept},
    )


def _snapshot(stored: Stored, values: tensors.Values) -> Snapshot | None:
    """Of the module as it is read back, whose nodes are not quite those that were written."""
    try:
        source = rebuilding.Source.of(stored, "the archive", {})
        module = source.module(values)
        plan = plan_of(module, strict=True)
    except Exception as error:
        _log.info("the archive holds no plan: %s", errors.describe(error))
        return None
    return None if plan is None else source.snapshot(module, plan, values)


def save(modules: GraphModule | Mapping[str, GraphModule], file: streams.File) -> None:
    keys = list(modules) if isinstance(modules, Mapping) else None
    named: dict[Any, Any] = dict(modules) if isinstance(modules, Mapping) else {None: modules}
    if keys is not None and not (keys and all(isinstance(key, str) for key in keys)):
        raise TypeError(f"a dict to save needs one key or more, each a str; it has {keys}")
    for key, module in named.items():
        _check(module, key)
    streams.check(file, "write")
    for module in named.values():
        guarded.bring_up_to_date(module)
    superseded = _superseded(list(named.values()))
    exports = [(module, *_export(module, superseded)) for module in named.values()]
    held = _storages(torch_internals.tree_leaves([tensors.values_of(e) for _, e, _ in exports]))
    with streams.writing(file) as stream, container.Writer(stream) as archive:
        writer = tensors.TensorWriter(archive)
        own_tables = [writer.write(tensors.values_of(exported)) for _, exported, _ in exports]
        parts = zip(programs.models_for(keys), exports, own_tables, strict=True)
        for model, (module, exported, contents), tables in parts:
            values = tensors.values_of(exported)
            if shared := {p: x for p, x in _folded_away(module).items() if _storages([x]) <= held}:
                tables |= writer.write({tensors.FOLDED: shared})
            with ir_context():
                graph, sample_inputs = torch_internals.serialize(exported)
                stored = Stored(contents.model_dump_json().encode(), graph, sample_inputs, tables)
                snapshot = _snapshot(stored, values)
            stored.write(archive, model)
            if snapshot is not None:
                archive.write(stored.snapshot_name(model), pickle.dumps(snapshot))
        if keys is not None:
            programs.write_keys(archive, keys)
        for name, content in _MARKS.items():
            archive.write(name, content)
