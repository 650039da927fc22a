"""One module's files in an archive, besides its tensors."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from fxmlir import cache
from fxmlir.archive import tensors
from fxmlir.archive.container import MANIFEST, Reader, Writer
from fxmlir.archive.tensors import Tables

# Whatever changes a manifest or the IR of kernels needs a new one. Every older one must still load.
FORMAT = 3
ALONE = "model"  # torch's name for the program of an archive that has one


def _names(model: str) -> tuple[str, str, str]:
    manifest = MANIFEST if model == ALONE else f"extra/{model}.json"
    return manifest, f"models/{model}.json", f"data/sample_inputs/{model}.pt"


def models_for(keys: list[str] | None) -> list[str]:
    """Users' keys are kept out of the names of files."""
    return [ALONE] if keys is None else [f"model{number}" for number in range(len(keys))]


def read_keys(archive: Reader) -> list[str] | None:
    """Those of the dict that was saved, or None for one module."""
    try:
        contents = json.loads(archive.read(MANIFEST))
        is_newer = contents["format"] > FORMAT
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{archive.path} is damaged or not an fxmlir archive: {error}") from None
    if is_newer:
        raise ValueError(
            f"{archive.path} has format {contents['format']}, and this fxmlir reads up to "
            f"{FORMAT}; upgrade it"
        )
    keys: list[str] | None = contents.get("modules")
    return keys


def write_keys(archive: Writer, keys: list[str]) -> None:
    archive.write(MANIFEST, json.dumps({"format": FORMAT, "modules": keys}))


@dataclass(frozen=True)
class Stored:
    manifest: bytes
    graph: bytes
    sample_inputs: bytes
    tables: Tables

    @classmethod
    def read(cls, archive: Reader, model: str) -> "Stored":
        manifest, graph, sample_inputs = map(archive.read, _names(model))
        return cls(manifest, graph, sample_inputs, tensors.read_tables(archive, model))

    def write(self, archive: Writer, model: str) -> None:
        contents = self.manifest, self.graph, self.sample_inputs
        for name, content in zip(_names(model), contents, strict=True):
            archive.write(name, content)
        for kind, table in self.tables.items():
            archive.write(tensors.table_name(model, kind), json.dumps({"config": table}))

    @property
    def folded(self) -> dict[str, list[str]]:
        """As in its `Manifest`, which takes longer to import and to parse."""
        found: dict[str, Any] = json.loads(self.manifest).get("folded", {})
        return found

    def watched_files(self) -> set[str]:
        """Of the weights whose writes a frozen module must notice. A mapping would hide them."""
        paths = {path for paths in self.folded.values() for path in paths}
        entries = ((kind, *item) for kind, table in self.tables.items() for item in table.items())
        return {
            tensors.file_of(kind, entry)
            for kind, path, entry in entries
            if path in paths or kind == tensors.FOLDED
        }

    def snapshot_name(self, model: str) -> str:
        """It names all that a snapshot is made from, so an edit to any of that makes it unused."""
        digest = hashlib.sha256(json.dumps([cache.build(), self.tables]).encode())
        for content in (self.manifest, self.graph, self.sample_inputs):
            digest.update(hashlib.sha256(content).digest())
        return f"snapshots/{model}-{digest.hexdigest()}"
