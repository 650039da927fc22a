"""The weights and constants of an archive's modules, laid out as torch.export does.

Each storage is one file, however many tensors and modules share it. For each module, two JSON
*tables* say where its weights and its constants lie. What is not a plain tensor is pickled.
A third table may list weights that the module has folded, and that only another module holds.
"""

import ctypes
import io
import json
import mmap
import pickle
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from fxmlir import torch_internals, torch_types
from fxmlir.archive import mapping
from fxmlir.archive.container import CHUNK, Reader, Writer
from fxmlir.dialects.core.locks import cached_property

Json = dict[str, Any]
Tables = dict[str, dict[str, Json]]  # for each kind, such as "weights": an entry for each path
Values = dict[str, dict[str, Any]]  # likewise, with what each entry describes
Dtypes = Mapping[int, torch.dtype]  # by their codes in an entry

FOLDED = "folded"  # the kind of the third table
_STEMS = {"weights": "weight", "constants": "tensor"}
_SCRIPT_OBJECT = "custom_obj"
_OTHER_OBJECT = "opaque_obj"


def table_name(model: str, kind: str) -> str:
    return f"data/{kind}/{model}_{kind}_config.json"


def file_of(kind: str, entry: Json) -> str:
    return posixpath.normpath(f"data/{kind}/{entry['path_name']}")


def values_of(exported: ExportedProgram) -> Values:
    return {"weights": dict(exported.state_dict), "constants": dict(exported.constants)}


def _chunks(storage: torch.UntypedStorage) -> Iterator[bytes]:
    """Copies, since another thread may write to a buffer between its checksum and its write."""
    storage = storage.cpu()
    for start in range(0, storage.nbytes(), CHUNK):
        yield ctypes.string_at(storage.data_ptr() + start, min(CHUNK, storage.nbytes() - start))


def _pickled(value: Any, kind: str) -> tuple[str, bytes]:
    """The stem of its file's name, which tells torch how to read it, and its bytes."""
    if isinstance(value, torch.Tensor):
        torch.save(value, stream := io.BytesIO())
        return _STEMS[kind], stream.getvalue()
    if isinstance(value, torch.ScriptObject):
        return _SCRIPT_OBJECT, torch_internals.script_object_to_bytes(value)
    return _OTHER_OBJECT, pickle.dumps(value)


class TensorWriter:
    def __init__(self, archive: Writer) -> None:
        self._archive = archive
        self._files: dict[tuple[bool, int], str] = {}  # by whether it is raw, and its identity

    def _new_file(self, value: Any, kind: str, *, is_raw: bool) -> str:
        if not is_raw:
            stem, data = _pickled(value, kind)
            name = f"data/{kind}/{stem}_{len(self._files)}"
            self._archive.write_aligned(name, len(data), [data])
            return name
        name = f"data/{kind}/{_STEMS[kind]}_{len(self._files)}"
        if value.is_meta or isinstance(value, torch_internals.FakeTensor):
            self._archive.write_aligned(name, 0, [])
        else:
            storage = value.untyped_storage()
            self._archive.write_aligned(name, storage.nbytes(), _chunks(storage))
        return name

    def _entry(self, value: Any, kind: str) -> Json:
        is_raw = torch_types.is_ordinary(value) and not value.is_quantized
        key = is_raw, torch_internals.storage_id(value) if is_raw else id(value)
        if key not in self._files:
            self._files[key] = self._new_file(value, kind, is_raw=is_raw)
        is_tensor = isinstance(value, torch.Tensor)
        return {
            "path_name": posixpath.relpath(f"/{self._files[key]}", f"/data/{kind}"),
            "is_param": isinstance(value, torch.nn.Parameter),
            "use_pickle": not is_raw,
            "tensor_meta": torch_internals.serialize_tensor_type(value) if is_tensor else None,
        }

    def write(self, values: Values) -> Tables:
        """Writes those that are new. The caller keeps them alive, since they go by identity."""
        return {
            kind: {path: self._entry(value, kind) for path, value in by_path.items()}
            for kind, by_path in values.items()
        }


def read_tables(archive: Reader, model: str) -> Tables:
    kinds = [*_STEMS, FOLDED] if table_name(model, FOLDED) in archive.entries else _STEMS
    return {kind: json.loads(archive.read(table_name(model, kind)))["config"] for kind in kinds}


def _tensor(entry: Json, dtypes: Dtypes, storage: torch.UntypedStorage | None) -> torch.Tensor:
    """With no storage, it is a meta tensor."""
    facts = entry["tensor_meta"]
    dtype = dtypes[facts["dtype"]]
    sizes, strides = ([n["as_int"] for n in facts[key]] for key in ("sizes", "strides"))
    if storage is None:
        tensor = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
    else:
        flat = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
        tensor = flat.as_strided(sizes, strides, facts["storage_offset"]["as_int"]).detach()
    if entry["is_param"]:
        return torch.nn.Parameter(tensor, requires_grad=facts["requires_grad"])
    return tensor.requires_grad_(facts["requires_grad"])


def stand_ins(tables: Tables, dtypes: Dtypes) -> Values:
    """Meta tensors, and nothing for other objects."""
    return {
        kind: {path: _tensor(e, dtypes, None) for path, e in table.items() if e["tensor_meta"]}
        for kind, table in tables.items()
    }


class TensorReader:
    def __init__(self, archive: Reader, *, may_map: bool) -> None:
        self._archive = archive
        self._may_map = may_map
        self.unmapped: set[str] = set()  # the files that must be in memory of torch's own
        self._storages: dict[tuple[str, torch.device], torch.UntypedStorage] = {}
        self._values: dict[str, Any] = {}

    @cached_property
    def _mapping(self) -> mmap.mmap | None:
        return mapping.of(self._archive) if self._may_map else None

    def _read(self, name: str, device: torch.device) -> torch.UntypedStorage:
        size = self._archive.size(name)
        can_share = size and device.type == "cpu" and name not in self.unmapped
        if can_share and (offset := self._archive.offset(name)) and self._mapping is not None:
            mapped = torch.frombuffer(self._mapping, dtype=torch.uint8, count=size, offset=offset)
            return mapped.untyped_storage()
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        memory = (ctypes.c_char * size).from_address(data.data_ptr())
        self._archive.read_into(name, memoryview(memory).cast("B"))
        return data.to(device).untyped_storage()

    def _unpickle(self, name: str, entry: Json, locations: dict[str, str] | None) -> Any:
        data = self._archive.read(name)
        if entry["tensor_meta"] is not None:
            return torch.load(io.BytesIO(data), map_location=locations, weights_only=False)
        if entry["path_name"].startswith(_SCRIPT_OBJECT):
            return torch_internals.script_object_from_bytes(data)
        return pickle.loads(data)

    def _raw(self, name: str, entry: Json, dtypes: Dtypes) -> torch.Tensor:
        place = entry["tensor_meta"]["device"]
        device = torch.device(place["type"], place["index"])
        if device.type == "meta":
            return _tensor(entry, dtypes, None)
        if not self._archive.size(name):  # it is empty, or was fake
            storage = _tensor(entry, dtypes, None).untyped_storage()
            zeros = torch.zeros(storage.nbytes(), dtype=torch.uint8, device=device)
            return _tensor(entry, dtypes, zeros.untyped_storage())
        if (name, device) not in self._storages:
            self._storages[name, device] = self._read(name, device)
        return _tensor(entry, dtypes, self._storages[name, device])

    def read(
        self, tables: Tables, dtypes: Dtypes, locations: dict[str, str] | None = None
    ) -> Values:
        """Equal entries give one object, in whichever module. `locations` moves pickled tensors."""
        found: Values = {kind: {} for kind in tables}
        for kind, table in tables.items():
            for path, entry in table.items():
                name = file_of(kind, entry)
                key = repr((name, entry["is_param"], entry["tensor_meta"]))
                if key not in self._values and entry["use_pickle"]:
                    self._values[key] = self._unpickle(name, entry, locations)
                elif key not in self._values:
                    self._values[key] = self._raw(name, entry, dtypes)
                found[kind][path] = self._values[key]
        return found
