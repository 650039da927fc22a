"""The private names by which kernels are launched on a GPU, and graphs are captured."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch

# In libtorch_cuda, since each capture has a random state of its own. Before that, a capture by
# `torch.cuda.CUDAGraph` made every other thread's random ops raise.
RANDOM_STATE_OF_CAPTURE = "_ZN2at4cuda25get_graph_from_capture_idEy"
# Likewise, since a graph's destructor calls it. It frees the cuBLAS workspaces of a stream.
CLEAR_WORKSPACES = "_ZN2at4cuda30clearCublasWorkspacesForStreamEP11CUstream_st"


@contextlib.contextmanager
def allocating_in(pool: tuple[int, int], device: int) -> Iterator[None]:
    """Serves the current stream's allocations from a private pool, which is never released."""
    torch._C._cuda_beginAllocateCurrentStreamToPool(device, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)


@functools.cache
def state() -> tuple[Any, Any]:
    """Functions that give the current device, and the handle of a device's current stream."""
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets:
        cast(Any, torch)._foreach_copy_(list(targets), list(sources))
