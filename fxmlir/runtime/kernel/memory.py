"""Allocates results and arenas, reusing large CPU storages that nothing refers to any more.

The C allocator hands large blocks back to the system, and the first write to each page of a new
one is a fault that costs more than a kernel's work on it. `FXMLIR_POOL_MB` bounds what the pool
holds on to; 0 switches it off.
"""

import ctypes
import functools
import mmap
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Mapping

import torch

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core.locks import ForkSafeLock
from fxmlir.dialects.core.types import Tensor, span
from fxmlir.runtime.kernel.signature import concrete

_SMALLEST = 4 << 20  # bytes; below this, malloc reuses memory itself, and sooner
# Malloc does keep a single block. The pool's Python takes some 40 µs once a kernel has swept the
# caches, which matters up to this size.
_SMALLEST_ALONE = 16 << 20
_REMEMBERED_SIZES = 64
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _holders(storages: list[torch.UntypedStorage]) -> list[tuple[int, int]]:
    """How many tensors, and how many Python names, refer to each storage."""
    names = list(map(sys.getrefcount, storages))
    return list(zip(map(torch_internals.storage_users, storages), names, strict=True))


def _ask_for_huge_pages(address: int, size: int) -> None:
    """A call at a new size then takes a fault for each 2 MiB, and not for each 4 KiB."""
    start = address + -address % mmap.PAGESIZE
    _madvise(start, (address + size - start) & -mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


class Pool:
    """Keeps the storage of each result. One is *idle* once only the pool refers to it.

    Idle storages pay off only while sizes repeat. So a new size frees them all before it is
    allocated, and a known size leaves no more of them than the most that has been in use at once.

    No caller sees an arena, so any that is large enough will do. A forward and a backward pass then
    take turns in one.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._lock = ForkSafeLock()
        self._known_sizes: deque[int] = deque(maxlen=_REMEMBERED_SIZES)
        self._most_in_use = 0
        self._arenas = weakref.WeakSet[torch.UntypedStorage]()
        # Each with the size that it was made with, and the most recently used last.
        self._storages = {torch.empty(0, device="cpu").untyped_storage(): 0}
        (self._holders_when_idle,) = _holders(list(self._storages))
        self._storages.clear()

    def _idle(self) -> list[torch.UntypedStorage]:
        storages = list(self._storages)
        counts = zip(storages, _holders(storages), strict=True)
        return [storage for storage, count in counts if count == self._holders_when_idle]

    def _forget_altered(self) -> None:
        """Lets go of storages that a caller has resized or shared."""
        self._storages = {
            storage: size
            for storage, size in self._storages.items()
            if storage.nbytes() == size and storage.resizable() and not storage.is_shared()
        }

    def _reuse(self, size: int, *, is_arena: bool) -> torch.UntypedStorage | None:
        idle = self._idle()
        self._forget_altered()  # second, since a storage can be altered until it is idle
        alike = [s for s in idle if s in self._storages and (s in self._arenas) == is_arena]
        if not is_arena:
            return next((s for s in reversed(alike) if self._storages[s] == size), None)
        found = min((s for s in alike if s.nbytes() >= size), key=len, default=None)
        for outgrown in alike if found is None else ():
            del self._storages[outgrown]
        return found

    def _make_room(self, size: int) -> None:
        idle = self._idle()
        spare = sum(self._storages[storage] for storage in idle)
        in_use = sum(self._storages.values()) - spare + size
        self._most_in_use = max(self._most_in_use, in_use)
        allowed = min(self._most_in_use, self.capacity - in_use)
        if size not in self._known_sizes:
            self._known_sizes.append(size)
            allowed = 0
        while idle and spare > allowed:
            spare -= self._storages.pop(idle.pop(0))

    def _keep(self, storage: torch.UntypedStorage, size: int) -> None:
        self._storages[storage] = size
        while sum(self._storages.values()) > self.capacity:
            del self._storages[next(iter(self._storages))]

    def take(
        self,
        size: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        is_arena: bool = False,
    ) -> torch.Tensor:
        with self._lock:
            if (storage := self._reuse(size, is_arena=is_arena)) is not None:
                self._storages[storage] = self._storages.pop(storage)
                blank = torch_internals.empty_strided_cpu((0,), (1,), dtype)
                return blank.set_(storage, 0, shape, strides)
            self._make_room(size)
            try:
                tensor = torch_internals.empty_strided_cpu(shape, strides, dtype)
            except RuntimeError:  # out of memory
                self.clear()
                tensor = torch_internals.empty_strided_cpu(shape, strides, dtype)
            _ask_for_huge_pages(tensor.data_ptr(), size)
            if is_arena:
                self._arenas.add(tensor.untyped_storage())
            if size <= self.capacity:
                self._keep(tensor.untyped_storage(), size)
        return tensor

    def clear(self) -> None:
        with self._lock:
            self._storages.clear()
            self._most_in_use = 0


pool = Pool(int(os.environ.get("FXMLIR_POOL_MB", 256)) << 20)


def release_memory() -> None:
    """Frees the CPU memory that is kept for the results and intermediates of later calls."""
    pool.clear()


def rounded_up(size: int) -> int:
    """By less than an eighth, so that the pool can serve arenas of nearly the same size."""
    return size if size < _SMALLEST else size + -size % (1 << size.bit_length() - 4)


def bytes_of(type_: Tensor, sizes: Mapping[str, int]) -> int:
    return span(concrete(type_.shape, sizes), concrete(type_.strides, sizes)) * type_.dtype.bytes


def malloc_will_do(blocks: Mapping[Tensor, int], sizes: Mapping[str, int]) -> bool:
    """For a call that allocates so many blocks of each type, and nothing else."""
    large = {type_: size for type_ in blocks if (size := bytes_of(type_, sizes)) >= _SMALLEST}
    return sum(blocks[type_] for type_ in large) <= 1 and sum(large.values()) < _SMALLEST_ALONE


def special_allocator(
    type_: Tensor, sizes: Mapping[str, int], device: torch.device, *, is_arena: bool = False
) -> Callable[[], torch.Tensor] | None:
    """None where torch's own allocator will do."""
    if device.type != "cpu" or (size := bytes_of(type_, sizes)) < _SMALLEST or not pool.capacity:
        return None
    shape = concrete(type_.shape, sizes)
    strides = concrete(type_.strides, sizes)
    dtype = torch_types.dtype_to_torch(type_.dtype)
    return functools.partial(pool.take, size, shape, strides, dtype, is_arena)


def allocator(
    type_: Tensor, sizes: Mapping[str, int], device: torch.device
) -> Callable[[], torch.Tensor]:
    if (special := special_allocator(type_, sizes, device)) is not None:
        return special
    shape = concrete(type_.shape, sizes)
    strides = concrete(type_.strides, sizes)
    dtype = torch_types.dtype_to_torch(type_.dtype)
    if device.type == "cpu":
        return functools.partial(torch_internals.empty_strided_cpu, shape, strides, dtype)
    if torch.cuda.device_count() == 1:  # the quick way allocates on the current device
        return functools.partial(torch_internals.empty_strided_cuda, shape, strides, dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
