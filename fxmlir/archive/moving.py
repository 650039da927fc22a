"""Moves an archive to another device before torch reads it, so that its own need not be there.

All that is on a GPU moves. If nothing is, all that is on the CPU does.
"""

import dataclasses
import io
import json
import re
from dataclasses import dataclass
from typing import Any

import torch

from fxmlir.archive.manifest import Manifest
from fxmlir.archive.programs import Stored
from fxmlir.runtime.module.original import Code

_DEVICE = re.compile(r'\{"type": "(\w+)", "index": (null|\d+)\}')
_KERNEL = "torch.ops.fxmlir."
_AUTOCAST = "torch.ops.higher_order.wrap_with_autocast"


def sources_in(graph: str) -> frozenset[torch.device]:
    """The devices whose tensors would move."""
    named = {torch.device(kind, json.loads(index)) for kind, index in _DEVICE.findall(graph)}
    return frozenset({device for device in named if device.type != "cpu"} or named)


def _autocast_blocks(graph: str) -> list[str]:
    """The kinds of device for which the graph switches autocast on."""
    found = []

    def visit(entry: dict[str, Any]) -> dict[str, Any]:
        if entry.get("target") == _AUTOCAST:
            kind, _, is_on = (next(iter(x["arg"].values())) for x in entry["inputs"][:3])
            if is_on:
                found.append(kind)
        return entry

    if _AUTOCAST in graph:
        json.loads(graph, object_hook=visit)
    return found


@dataclass(frozen=True)
class Move:
    sources: frozenset[torch.device]
    target: torch.device

    @classmethod
    def of(cls, graph: str, contents: Manifest, target: torch.device) -> "Move | None":
        """None if the archive is there already."""
        sources = sources_in(graph)
        left = {device.type for device in sources} - {target.type}
        if cast_on := left & {*(contents.autocast or ()), *_autocast_blocks(graph)}:
            raise ValueError(
                f"it was compiled with autocast on {min(cast_on)}, which casts other ops than on "
                f"{target.type}; compile the model there"
            )
        return cls(sources, target) if sources - {target} else None

    @property
    def changes_kind(self) -> bool:
        """Whether it goes between a CPU and a GPU."""
        return {self.target.type, *(device.type for device in self.sources)} >= {"cpu", "cuda"}

    def device(self, device: str | torch.device) -> torch.device:
        return self.target if torch.device(device) in self.sources else torch.device(device)

    def json(self, text: str) -> str:
        """Of the graph, or of a list of weights."""

        def visit(entry: dict[str, Any]) -> dict[str, Any]:
            if entry.keys() == {"type", "index"}:
                device = self.device(torch.device(entry["type"], entry["index"]))
                return {"type": device.type, "index": device.index}
            is_kernel = str(entry.get("target")).startswith(_KERNEL)
            for given in entry["inputs"] if is_kernel else ():
                if given["name"] == "target" and given["arg"]["as_string"] in ("cpu", "cuda"):
                    given["arg"]["as_string"] = "auto"
            return entry

        return json.dumps(json.loads(text, object_hook=visit))

    @property
    def locations(self) -> dict[str, str]:
        """As `torch.load` takes them."""
        return {str(source): str(self.target) for source in self.sources}

    def stored(self, old: Stored) -> Stored:
        """But for its manifest. An archive is trusted, so its example inputs are unpickled."""
        inputs = io.BytesIO()
        if old.sample_inputs:
            given = io.BytesIO(old.sample_inputs)
            torch.save(torch.load(given, map_location=self.locations, weights_only=False), inputs)
        graph = self.json(old.graph.decode()).encode()
        tables = json.loads(self.json(json.dumps(old.tables)))
        return Stored(old.manifest, graph, inputs.getvalue(), tables)

    def manifest(self, contents: Manifest) -> Manifest:
        """Its original ops are source, in which FX writes a device as its `repr`."""
        if (old := contents.original) is None:
            return contents
        graphs = {}
        for path, code in old.graphs.items():
            source = code.source
            for device in self.sources:
                source = source.replace(repr(device), repr(self.target))
            graphs[path] = Code(source, code.names)
        unread = {
            path: dataclasses.replace(blank, device=str(self.device(blank.device)))
            for path, blank in old.unread.items()
        }
        moved = dataclasses.replace(old, graphs=graphs, unread=unread)
        return contents.model_copy(update={"original": moved})
