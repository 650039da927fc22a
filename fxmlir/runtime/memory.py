"""Allocates results, reusing large CPU storages that nothing refers to any more.

The C allocator hands large blocks back to the system, and the first write to each page of a new
one is a fault that costs more than a kernel's work on it. `FXMLIR_POOL_MB` bounds what the pool
holds on to; 0 switches it off.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Mapping

import torch

from fxmlir import torch_internals
from fxmlir.backends.interface import span
from fxmlir.dialects.types import Tensor
from fxmlir.frontend import metadata
from fxmlir.runtime.signature import concrete

_SMALLEST = 4 << 20  # bytes; below this, malloc reuses memory itself, and sooner


class Pool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._storages: list[torch.UntypedStorage] = []  # the most recently used last
        self._lock = threading.Lock()
        self._storages.append(torch.empty(0, device="cpu").untyped_storage())
        self._idle = self._holders(0)
        self._storages.clear()

    def _holders(self, at: int) -> tuple[int, int]:
        """How many tensors, and how many Python names, refer to a storage."""
        tensors = torch_internals.storage_users(self._storages[at])
        return tensors, sys.getrefcount(self._storages[at])

    def take(
        self, size: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        storages = self._storages
        with self._lock:
            for at in range(len(storages) - 1, -1, -1):
                if storages[at].nbytes() == size and self._holders(at) == self._idle:
                    storage = storages.pop(at)
                    if storage.resizable() and not storage.is_shared():
                        storages.append(storage)
                        blank = torch_internals.empty_strided_cpu((0,), (1,), dtype)
                        return blank.set_(storage, 0, shape, strides)
            tensor = torch_internals.empty_strided_cpu(shape, strides, dtype)
            if size <= self.capacity:
                storages.append(tensor.untyped_storage())
            while sum(storage.nbytes() for storage in storages) > self.capacity:
                del storages[0]
        return tensor

    def clear(self) -> None:
        with self._lock:
            self._storages.clear()


pool = Pool(int(os.environ.get("FXMLIR_POOL_MB", 256)) << 20)


def allocator(
    type_: Tensor, sizes: Mapping[str, int], device: torch.device
) -> Callable[[], torch.Tensor]:
    shape, strides = concrete(type_.shape, sizes), concrete(type_.strides, sizes)
    dtype = metadata.dtype_to_torch(type_.dtype)
    if device.type == "cpu":
        size = span(shape, strides) * dtype.itemsize
        if _SMALLEST <= size <= pool.capacity:
            return functools.partial(pool.take, size, shape, strides, dtype)
        return functools.partial(torch_internals.empty_strided_cpu, shape, strides, dtype)
    if torch.cuda.device_count() == 1:  # the quick way allocates on the current device
        return functools.partial(torch_internals.empty_strided_cuda, shape, strides, dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
