"""Notices any write to a tensor, at no cost in memory and nearly none in time.

A tensor's version misses writes through `.data`, by a fused optimizer or a batch norm, and to an
inference tensor. But every writer must ask the storage for a writable pointer, and that clears a
copy-on-write *mark*, which can be set without copying anything. Readers such as `torch.save` clear
it too, so a cleared mark only says to compare a checksum.

| memory that | is |
|---|---|
| torch allocated | marked |
| is a private mapping of a file, as a checkpoint's often is | moved to torch's, and marked |
| NumPy or another process may write | compared by its checksum each time |
"""

import ctypes
import itertools
import operator
import weakref
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fxmlir import torch_internals
from fxmlir.dialects.core.locks import ForkSafeLock

_lock = ForkSafeLock()
# How often each storage has been marked. Another watcher's new mark must not hide a write.
_marks = weakref.WeakKeyDictionary[torch.UntypedStorage, list[int]]()
_all_marks = [0]  # likewise of all storages together


def fingerprint(x: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors with the same type and bits."""
    with torch_internals.outside_any_trace():
        dense = x.detach().resolve_conj().resolve_neg()
        dims = sorted(range(x.dim()), key=lambda dim: -x.stride()[dim])
        dense = dense.permute(dims).contiguous().cpu()
        data = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
    return x.dtype, x.shape, x.device, dims, zlib.crc32(data)


def _is_in_private_file(x: torch.Tensor) -> bool:
    address = x.data_ptr()
    maps = Path("/proc/self/maps")
    for line in maps.read_bytes().splitlines() if x.is_cpu and maps.exists() else ():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(part, 16) for part in span.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False


def _mark(x: torch.Tensor) -> bool:
    """Returns whether the mark will show each write."""
    storage = x.untyped_storage()
    # `numpy()` fixes a storage's size for good, and its array is one more user while it lives.
    if not storage.resizable() and torch_internals.storage_users(storage) > 2:
        return False
    _all_marks[0] += 1
    if not torch_internals.mark_copy_on_write(x):
        return False
    _marks.setdefault(storage, [0])[0] += 1
    return True


class Witness:
    """Of one tensor's bits. It holds no memory alive."""

    def __init__(self, x: torch.Tensor) -> None:
        with _lock, torch_internals.outside_any_trace():
            if not x.untyped_storage().resizable() and _is_in_private_file(x):
                with torch.inference_mode(x.is_inference()):
                    x.data = x.detach().clone()
            self._fingerprint = fingerprint(x)
            self._watch(x)

    def _watch(self, x: torch.Tensor) -> None:
        storage = x.untyped_storage()
        is_marked = storage in _marks and torch_internals.is_copy_on_write(x)
        self._count = _marks[storage] if is_marked or _mark(x) else [-1]
        self._seen = self._count[0] if storage in _marks and self._count[0] > 0 else None
        self.unmarked_bytes = x.nbytes if self._seen is None else 0
        self._tensor = weakref.ref(x)
        self._storage = weakref.ref(storage)
        self._layout = x.dtype, x.storage_offset(), x.shape, x.stride()

    def tensor(self) -> torch.Tensor | None:
        """Or one like it, if it is gone and something else still has its memory."""
        x = self._tensor()
        if x is None and (storage := self._storage()) is not None:
            dtype, *layout = self._layout
            with torch_internals.outside_any_trace():
                return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
        return x

    def is_of(self, x: torch.Tensor) -> bool:
        return self._tensor() is x

    def references(self) -> tuple[Any, Any] | None:
        """To the tensor and to its storage, if the mark alone can vouch for them."""
        is_marked = self._count[0] == self._seen and self._tensor() is not None
        return (self._tensor, self._storage) if is_marked else None

    def is_unchanged(self) -> bool:
        x = self._tensor()
        if x is None and (x := self.tensor()) is None:
            return True
        if (
            self._count[0] == self._seen
            and torch_internals.is_copy_on_write(x)
            and x.untyped_storage() is self._storage()
        ):
            return True
        with _lock:
            if fingerprint(x) != self._fingerprint:
                return False
            with torch_internals.outside_any_trace():
                self._watch(x)
        return True


@dataclass(frozen=True)
class _Index:
    """It holds until any storage is marked again."""

    marks: int
    tensors: Sequence[Any]  # weak references
    storages: Sequence[Any]
    others: Sequence[Witness]  # which need more than a look at a mark

    def is_intact(self) -> bool:
        tensors = list(map(operator.call, self.tensors))
        if self.marks != _all_marks[0] or any(map(operator.is_, tensors, itertools.repeat(None))):
            return False
        storages = map(torch.Tensor.untyped_storage, tensors)
        return (
            all(map(torch_internals.is_copy_on_write, tensors))
            and all(map(operator.is_, storages, map(operator.call, self.storages)))
            and all(map(Witness.is_unchanged, self.others))
        )


class Witnesses:
    """Many, which a call can ask with no Python step for each."""

    def __init__(self, witnesses: Iterable[Witness]) -> None:
        self._all = list(witnesses)
        self._index: _Index | None = None
        self.unmarked_bytes = 0  # which each question reads

    def are_unchanged(self) -> bool:
        index = self._index
        if index is not None and index.is_intact():
            return True
        marks = _all_marks[0]
        if not all(map(Witness.is_unchanged, self._all)):
            self._index = None
            return False
        living = [witness for witness in self._all if witness.tensor() is not None]
        self.unmarked_bytes = sum(witness.unmarked_bytes for witness in living)
        references = [witness.references() for witness in living]
        self._index = _Index(
            marks,
            [pair[0] for pair in references if pair],
            [pair[1] for pair in references if pair],
            [witness for witness, pair in zip(living, references, strict=True) if not pair],
        )
        return True
