"""Tensors that lie against pages which cannot be touched, so that a stray access is a crash."""

import contextlib
import ctypes
import mmap
from unittest import mock

import torch

from fxmlir import torch_types
from fxmlir.runtime.kernel import memory

SIDES = ("end", "start")
_FENCE = 4 * mmap.PAGESIZE
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(tensor, side, alignment=1):
    """A copy whose last or first byte is next to a guard page. It keeps the strides."""
    if not tensor.numel():
        return tensor
    reach = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = reach * tensor.element_size()
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, room + 2 * _FENCE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    for fence in (base, base + _FENCE + room):
        assert _mprotect(fence, _FENCE, 0) == 0
    offset = _FENCE + ((room - size) // alignment * alignment if side == "end" else 0)
    flat = torch.frombuffer(pages, dtype=tensor.dtype, count=reach, offset=offset)
    return flat.copy_(tensor.as_strided((reach,), (1,))).as_strided(tensor.shape, tensor.stride())


@contextlib.contextmanager
def fenced_results(alignment=1):
    """Results, scratch and arenas are fenced, and full of a pattern that no test expects.

    The side is the attribute `side` of what this yields. With an `alignment`, a tensor whose size
    is no multiple of it ends a little before the guard page.
    """

    def allocator(type_, sizes, device, is_arena=False):
        def allocate():
            tensor = torch_types.empty(type_, sizes, device)
            tensor.untyped_storage().fill_(0x55)
            return fenced(tensor, allocator.side, alignment)

        return allocate

    allocator.side = SIDES[0]
    with mock.patch.object(memory, "special_allocator", allocator):
        yield allocator
