"""Lets the graphs and modules that are made from one model hold one copy of each new weight.

A new weight gives way to an earlier one that was made from the same tensors and has the same bits.
How each was computed does not matter, so `pack(w)` from export meets `pack(w.t().t())` from
AOTAutograd. Equal weights of two models stay apart, since a user may load other values into one.
"""

import weakref
from collections.abc import Iterable

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core.locks import ForkSafeLock


class _Origin:
    """Stands for one of a model's own tensors, and holds those that were made from it, weakly."""

    def __init__(self) -> None:
        self.made = weakref.WeakValueDictionary[int, torch.Tensor]()


_lock = ForkSafeLock()
_origins = WeakIdKeyDictionary()


def _origins_of(x: torch.Tensor) -> frozenset[_Origin]:
    found: frozenset[_Origin] = _origins.setdefault(x, frozenset({_Origin()}))
    return found


def _has_same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    layouts = [(x.dtype, x.device, x.shape, x.stride(), x.storage_offset()) for x in (a, b)]
    if layouts[0] != layouts[1] or a.is_conj() != b.is_conj() or a.is_neg() != b.is_neg():
        return False
    storages = a.untyped_storage(), b.untyped_storage()
    word = torch.uint8 if any(storage.nbytes() % 8 for storage in storages) else torch.int64
    return torch.equal(*(a.new_empty(0, dtype=word).set_(storage) for storage in storages))


def shared(new: torch.Tensor, sources: Iterable[torch.Tensor]) -> torch.Tensor:
    """`new`, which was computed from `sources`, or its equal if a module already holds one."""
    with _lock, torch_internals.outside_any_trace():
        origins = frozenset[_Origin]().union(*map(_origins_of, sources))
        if not origins or new in _origins or not torch_types.is_ordinary(new):
            return new
        for old in list(next(iter(origins)).made.values()):
            if _origins_of(old) == origins and _has_same_bits(old, new):
                return old
        _origins[new] = origins
        for origin in origins:
            origin.made[id(new)] = new
        return new
