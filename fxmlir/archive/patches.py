"""What must change in an archive's graph before torch reads it. For most archives, nothing."""

import contextlib
import dataclasses
import json
import re
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from fxmlir.archive import container, migrations, moving
from fxmlir.archive.moving import Move
from fxmlir.report import Report

_GRAPH = "/models/model.json"
_KERNEL = re.compile(r'(?<="torch\.ops\.fxmlir\.)\w+')
_SYMBOL = re.compile(r"Symbol\('(s\d+)'")


def _give_blocks_a_result(graph: str) -> str:
    """Torch writes a block that returns nothing with no results, and reads it only with a None."""
    empty = []

    def visit(entry: dict[str, Any]) -> dict[str, Any]:
        is_block = str(entry.get("target")).startswith("torch.ops.higher_order.")
        if is_block and entry.get("outputs") == []:
            empty.append(entry)
            entry["outputs"] = [{"as_none": True}]
        return entry

    parsed = json.loads(graph, object_hook=visit)
    return json.dumps(parsed) if empty else graph


def _give_strides_a_range(graph: str) -> str:
    """Torch writes none for a symbol that only a stride has, and 2.11 cannot read it without."""
    parsed = json.loads(graph)
    ranges = parsed["range_constraints"]
    missing = sorted(set(_SYMBOL.findall(graph)) - ranges.keys())
    ranges |= {name: {"min_val": 1, "max_val": None} for name in missing}
    return json.dumps(parsed) if missing else graph


def graph_of(stream: BinaryIO, path: str) -> str:
    with container.opened(stream, path) as archive:
        return next(archive.read(n).decode() for n in archive.namelist() if n.endswith(_GRAPH))


def _moved_data(stream: BinaryIO, move: Move) -> dict[str, bytes]:
    with zipfile.ZipFile(stream) as archive:
        names = archive.namelist()
        configs = {n: archive.read(n).decode() for n in names if n.endswith("_config.json")}
        pickled = [*(n for n in names if "/sample_inputs/" in n), *moving.pickles(configs)]
        changed = {name: move.pickle(data) for name in pickled if (data := archive.read(name))}
    return changed | {name: move.json(text).encode() for name, text in configs.items()}


@contextlib.contextmanager
def applied(
    stream: BinaryIO, path: str, renamed: Mapping[str, str], move: Move | None
) -> Iterator[BinaryIO]:
    """The archive itself, or a temporary copy. `renamed` has the new names of kernels."""
    changed = {} if move is None else _moved_data(stream, move)
    with container.opened(stream, path) as archive:
        for name in (name for name in archive.namelist() if name.endswith(_GRAPH)):
            old = archive.read(name).decode()
            new = _KERNEL.sub(lambda found: renamed.get(found[0], found[0]), old)
            new = migrations.without_library_calls(new)
            new = _give_strides_a_range(_give_blocks_a_result(new))
            if (new := new if move is None else move.json(new)) != old:
                changed[name] = new.encode()
    if not changed:
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        container.copy(stream, copy, changed)
        yield copy


def with_new_names(report: Report, renamed: Mapping[str, str]) -> Report:
    calls = (dataclasses.replace(c, kernel=renamed.get(c.kernel, c.kernel)) for c in report.calls)
    return dataclasses.replace(report, calls=tuple(calls))
