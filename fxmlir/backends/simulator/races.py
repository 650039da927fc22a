"""Finds races in global memory, from a log of one launch's accesses.

The simulator runs many threads in lockstep, which hides a missing barrier from the results. So it
checks that no result could depend on the order. Two threads race if one writes a place that the
other reads, or writes other bits to, and no barrier that both pass lies between them:

    thread 0:                bar.sync    store x[0]
    thread 32:  load x[0]    bar.sync                  ordered
    thread 64:               bar.sync    load x[0]     races with the store

No barrier orders threads of different blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fxmlir.backends.simulator.formats import Array

WARP = 32
_READ = -1  # in the place of the bits that a store writes
_WIDEST_WORD = 4  # bytes


@dataclass(frozen=True)
class Progress:
    """How many barriers each of the threads that run together has passed."""

    first_thread: int  # its number in the grid
    block_barriers: Array
    warp_barriers: Array

    @classmethod
    def at_start(cls, first_thread: int, count: int) -> "Progress":
        zeros = np.zeros(count, np.int64)
        return cls(first_thread, zeros, zeros)

    def after_block_barrier(self, threads: Array) -> "Progress":
        return replace(self, block_barriers=_incremented(self.block_barriers, threads))

    def after_warp_barrier(self, threads: Array) -> "Progress":
        return replace(self, warp_barriers=_incremented(self.warp_barriers, threads))


def _incremented(counts: Array, threads: Array) -> Array:
    counts = counts.copy()  # the log holds the old ones
    counts[threads] += 1
    return counts


@dataclass(frozen=True)
class Access:
    """One instruction's load or store, of `size` bytes for each of `threads`."""

    instruction: str
    threads: Array
    progress: Progress
    offsets: Array
    size: int
    stored: Array | None


def _varies(groups: Array, values: Array) -> Array:
    """For each element, whether its group has more than one value."""
    one_value = np.empty(groups.max() + 1, values.dtype)
    one_value[groups] = values
    has_another = np.zeros(len(one_value), bool)
    has_another[groups[one_value[groups] != values]] = True
    found: Array = has_another[groups]
    return found


def _subdivided(groups: Array, values: Array) -> Array:
    found: Array = np.unique(groups * (values.max() + 1) + values, return_inverse=True)[1]
    return found


class _Words:
    """A row for each word that each thread accesses."""

    def __init__(self, log: Sequence[Access], *, any_store_may_win: bool) -> None:
        self.log = log
        self.size = min(_WIDEST_WORD, *(access.size for access in log))
        self.places = np.concatenate([self._places(access) for access in log])
        self.any_store_may_win = any_store_may_win

    def _places(self, access: Access) -> Array:
        first = access.offsets[:, None] // self.size
        places: Array = (first + np.arange(access.size // self.size)).ravel()
        return places

    def _bits(self, access: Access) -> Array:
        count = len(access.threads) * access.size // self.size
        if access.stored is None:
            return np.full(count, _READ)
        if self.any_store_may_win:
            return np.zeros(count, np.int64)
        return np.ascontiguousarray(access.stored).view(f"u{self.size}").astype(np.int64)

    def bits(self) -> Array:
        return np.concatenate([self._bits(access) for access in self.log])

    def column(self, for_each_thread: Sequence[Array]) -> Array:
        pairs = zip(self.log, for_each_thread, strict=True)
        return np.concatenate([x.repeat(access.size // self.size) for access, x in pairs])

    def instruction(self, row: int) -> str:
        ends = np.cumsum([len(access.threads) * access.size // self.size for access in self.log])
        return self.log[int(np.searchsorted(ends, row, side="right"))].instruction


def find(
    log: Sequence[Access], threads_in_block: int, *, any_store_may_win: bool
) -> tuple[int, str] | None:
    """The offset of a race in one tensor, and what happens there."""
    kinds = {access.stored is None for access in log}
    if False not in kinds or (any_store_may_win and True not in kinds):
        return None
    words = _Words(log, any_store_may_win=any_store_may_win)
    bits = words.bits()
    rows = np.flatnonzero(_varies(words.places, bits))
    if not len(rows):
        return None
    threads = words.column([x.threads + x.progress.first_thread for x in log])
    rows = rows[_varies(words.places[rows], threads[rows])]
    if not len(rows):
        return None
    block_barriers = words.column([x.progress.block_barriers[x.threads] for x in log])
    warp_barriers = words.column([x.progress.warp_barriers[x.threads] for x in log])
    threads = threads[rows]
    bits = bits[rows]
    # In a group with several owners and several bits, some two accesses differ in both.
    by_place = words.places[rows]
    by_block_barrier = _subdivided(by_place, block_barriers[rows])
    by_warp_barrier = _subdivided(by_block_barrier, warp_barriers[rows])
    for scope, groups, owners in (
        ("blocks", by_place, threads // threads_in_block),
        ("warps", by_block_barrier, threads // WARP),
        ("threads of a warp", by_warp_barrier, threads),
    ):
        racing = np.flatnonzero(_varies(groups, owners) & _varies(groups, bits))
        if len(racing):
            group = np.flatnonzero(groups == groups[racing[0]])
            differ = (owners[group, None] != owners[group]) & (bits[group, None] != bits[group])
            first, second = (words.instruction(rows[group[at]]) for at in np.argwhere(differ)[0])
            what = f"two {scope} with no barrier between them, in `{first}` and `{second}`"
            return int(by_place[racing[0]]) * words.size, what
    return None
