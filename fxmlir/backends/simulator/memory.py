"""Global, local and shared memory. Each checks every access.

An access is `size` bytes for each thread, and its data is an array with a row for each.

A device address has a region's number in its upper bits. Each tensor is a region of its own, so an
access that leaves one tensor never lands in another. Region 0 is each thread's local memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from fxmlir.backends.simulator import races
from fxmlir.backends.simulator.faults import Fault
from fxmlir.backends.simulator.formats import Array
from fxmlir.backends.simulator.races import WARP as WARP

NULL_PAGE = 32  # bytes at the start of local memory that are no variable's
_REGION_BITS = 48
_MIDDLE = 1 << _REGION_BITS - 1  # where a region's data starts, so that it has room on both sides
_FIRST_CONSTANT, _FIRST_TENSOR = 1, 1 << 12
_ALIGNMENT = 256  # a device address keeps its host address's remainder by this
_NOBODY, _SEVERAL = -1, -2


@dataclass(frozen=True)
class Region:
    """Host memory that a kernel may access."""

    name: str
    address: int
    size: int
    is_writable: bool
    any_store_may_win: bool = False  # as among the duplicates of a scatter


def constant_address(position: int) -> int:
    return (_FIRST_CONSTANT + position << _REGION_BITS) + _MIDDLE


def device_address(position: int, tensor: Region) -> int:
    return (_FIRST_TENSOR + position << _REGION_BITS) + _MIDDLE + tensor.address % _ALIGNMENT


def _host_bytes(address: int, size: int) -> Array:
    interface = {"data": (address or 1, False), "shape": (size,), "typestr": "u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _units(data: Array, size: int) -> Array:
    """Bytes, as items of `size` bytes."""
    return data[: len(data) // size * size].view(f"V{size}")


def _check(offsets: Array, size: int, start: int, stop: int, name: str) -> None:
    """That each access is aligned, and lies between `start` and `stop`."""
    low, high = int(offsets.min()), int(offsets.max())
    if low < start or high + size > stop:
        at = (low if low < start else high) - start
        raise Fault(f"{size} bytes at offset {at} are outside {name}, of {stop - start} bytes")
    if np.bitwise_or.reduce(offsets) % size:
        at = int(offsets[offsets % size != 0][0]) - start
        raise Fault(f"{size} bytes at offset {at} of {name} are misaligned")


@dataclass(frozen=True)
class _Mapped:
    name: str
    data: Array  # from an aligned address on
    start: int  # where in `data` the region starts
    is_writable: bool
    any_store_may_win: bool = False
    log: list[races.Access] = field(default_factory=list)  # empty unless it is writable


class Global:
    def __init__(self, constants: Mapping[str, bytes], tensors: Sequence[Region]) -> None:
        self.regions = {
            number: _Mapped(name, np.frombuffer(data, np.uint8), 0, is_writable=False)
            for number, (name, data) in enumerate(constants.items(), _FIRST_CONSTANT)
        }
        for number, tensor in enumerate(tensors, _FIRST_TENSOR):
            start = tensor.address % _ALIGNMENT
            data = _host_bytes(tensor.address - start, start + tensor.size)
            self.regions[number] = _Mapped(
                tensor.name, data, start, tensor.is_writable, tensor.any_store_may_win
            )
        self.instruction = ""  # the text of the one that is running
        self.start(0, 0, overlaps=False)

    def start(self, first_thread: int, count: int, *, overlaps: bool) -> None:
        """Turns to other threads of the grid. With `overlaps`, the previous kernel still runs."""
        self.progress = races.Progress.at_start(first_thread, count)
        self._has_waited = np.full(count, not overlaps)
        self._all_have_waited = not overlaps

    def wait_for_previous_kernel(self, threads: Array) -> None:
        self._has_waited[threads] = True
        self._all_have_waited = bool(self._has_waited.all())

    def pass_block_barrier(self, threads: Array) -> None:
        self.progress = self.progress.after_block_barrier(threads)

    def pass_warp_barrier(self, threads: Array) -> None:
        self.progress = self.progress.after_warp_barrier(threads)

    def check_races(self, threads_in_block: int) -> None:
        """Among all accesses so far."""
        for region in self.regions.values():
            may_win = region.any_store_may_win
            if race := races.find(region.log, threads_in_block, any_store_may_win=may_win):
                offset, what = race
                raise Fault(f"a race at offset {offset - region.start} of {region.name}: {what}")

    def _locate(
        self, threads: Array, addresses: Array, size: int, stored: Array | None = None
    ) -> tuple[_Mapped, Array]:
        """Checks and logs an access to one region."""
        number = int(addresses[0]) >> _REGION_BITS
        if (region := self.regions.get(number)) is None:
            raise Fault(f"the address {int(addresses[0]):#x} is outside every tensor")
        if number >= _FIRST_TENSOR and not (
            self._all_have_waited or self._has_waited[threads].all()
        ):
            raise Fault(f"{region.name} is used before the wait for the previous kernel")
        offsets = addresses - ((number << _REGION_BITS) + _MIDDLE)
        _check(offsets, size, region.start, len(region.data), region.name)
        if region.is_writable:
            access = races.Access(self.instruction, threads, self.progress, offsets, size, stored)
            region.log.append(access)
        return region, offsets // size

    def _by_region(self, addresses: Array) -> Sequence[Array | slice]:
        if addresses.min() >> _REGION_BITS == addresses.max() >> _REGION_BITS:
            return [slice(None)]
        numbers = addresses >> _REGION_BITS
        return [numbers == number for number in np.unique(numbers)]

    def load(self, threads: Array, addresses: Array, size: int) -> Array:
        data = np.empty(len(addresses), f"V{size}")
        for part in self._by_region(addresses):
            region, units = self._locate(threads[part], addresses[part], size)
            data[part] = _units(region.data, size).take(units)
        return data

    def store(self, threads: Array, addresses: Array, data: Array) -> None:
        for part in self._by_region(addresses):
            region, units = self._locate(threads[part], addresses[part], data.itemsize, data[part])
            if not region.is_writable:
                raise Fault(f"{region.name} is written, and may only be read")
            _units(region.data, data.itemsize)[units] = data[part]

    def text(self, address: int) -> str:
        """The C string that a constant holds."""
        return bytes(self.regions[address >> _REGION_BITS].data).partition(b"\0")[0].decode()


class Local:
    def __init__(self, threads: int, size: int) -> None:
        self.size, self.data = size, np.zeros(threads * size, np.uint8)

    @staticmethod
    def holds(addresses: Array) -> bool:
        """Whether generic addresses are local."""
        return not addresses[0] >> _REGION_BITS

    def _locate(self, threads: Array, addresses: Array, size: int) -> Array:
        _check(addresses, size, NULL_PAGE, self.size, "local memory")
        units: Array = (threads * self.size + addresses) // size
        return units

    def load(self, threads: Array, addresses: Array, size: int) -> Array:
        return _units(self.data, size).take(self._locate(threads, addresses, size))

    def store(self, threads: Array, addresses: Array, data: Array) -> None:
        _units(self.data, data.itemsize)[self._locate(threads, addresses, data.itemsize)] = data


class _Accessors:
    """For each byte of shared memory, who read it, or who wrote it, with no barrier since.

    `warps` goes back to the last barrier of the block, and `threads` to that of the warp. Each
    entry is a number, `_NOBODY` or `_SEVERAL`.
    """

    def __init__(self, size: int) -> None:
        self.warps, self.threads = np.full((2, size), _NOBODY, np.int32)

    def _tables(self, threads: Array) -> list[tuple[Array, Array]]:
        return [(self.warps, threads // WARP), (self.threads, threads)]

    def others(self, at: Array, threads: Array) -> Array:
        """Where an access by these threads is not ordered after those that are recorded."""
        seen = [(table[at], own) for table, own in self._tables(threads)]
        found: Array = np.logical_or(*((by != _NOBODY) & (by != own) for by, own in seen))
        return found

    def record(self, at: Array, threads: Array) -> None:
        for table, own in self._tables(threads):
            before = table[at]
            table[at] = own
            table[at[(table[at] != own) | ((before != _NOBODY) & (before != own))]] = _SEVERAL


class _Copy(NamedTuple):
    """An asynchronous one that has not been waited for. Each array has an entry for each thread."""

    threads: Array
    groups: Array  # how many groups of copies the thread had committed before
    addresses: Array
    data: Array

    def select(self, chosen: Array) -> "_Copy":
        return _Copy(*(column[chosen] for column in self))


class Shared:
    def __init__(self, blocks: int, threads_in_block: int, size: int) -> None:
        self.blocks = blocks
        self.threads_in_block, self.size = threads_in_block, size
        self.data = np.zeros(blocks * size, np.uint8)
        self.is_written = np.zeros(blocks * size, bool)
        self.readers, self.writers = _Accessors(blocks * size), _Accessors(blocks * size)
        self.copies: list[_Copy] = []
        self.is_awaited = np.zeros(blocks * size, bool)  # whether one of those will write it
        self.committed = np.zeros(blocks * threads_in_block, np.int64)

    def _locate(self, threads: Array, addresses: Array, size: int) -> Array:
        """The position of each byte."""
        addresses = addresses & 0xFFFFFFFF  # they wrap at 32 bits
        _check(addresses, size, 0, self.size, "shared memory")
        first = threads // self.threads_in_block * self.size + addresses
        positions: Array = first[:, None] + np.arange(size)
        return positions

    def _refuse(self, wrong: Array, at: Array, threads: Array, problem: str) -> None:
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            thread, byte = threads[row] % self.threads_in_block, at[row, column] % self.size
            raise Fault(problem.format(f"thread {thread}", f"byte {byte} of shared memory"))

    def load(self, threads: Array, addresses: Array, size: int) -> Array:
        at = self._locate(threads, addresses, size)
        self._refuse(self.is_awaited[at], at, threads, "{} reads {} before the wait for its copy")
        self._refuse(~self.is_written[at], at, threads, "{} reads {}, which was never written")
        racing = self.writers.others(at, threads[:, None])
        self._refuse(racing, at, threads, "a race: {} reads {} with no barrier since a write")
        self.readers.record(at, threads[:, None])
        data: Array = self.data[at].view(f"V{size}")[:, 0]
        return data

    def store(self, threads: Array, addresses: Array, data: Array) -> None:
        """Threads may write the same bits to one place, as those that hold copies do."""
        at = self._locate(threads, addresses, data.itemsize)
        new = data.view(np.uint8).reshape(at.shape)
        self._refuse(self.is_awaited[at], at, threads, "{} writes {} before the wait for its copy")
        racing = self.readers.others(at, threads[:, None])
        self._refuse(racing, at, threads, "a race: {} writes {} with no barrier since a read")
        racing = self.writers.others(at, threads[:, None]) & (self.data[at] != new)
        self.data[at], self.is_written[at] = new, True
        racing |= self.data[at] != new
        self._refuse(racing, at, threads, "a race: {} writes {} with no barrier since a write")
        self.writers.record(at, threads[:, None])

    def start_copy(self, threads: Array, addresses: Array, data: Array) -> None:
        """It may write at any time from now to its wait, so it is a store at both."""
        self.store(threads, addresses, data)
        self.is_awaited[self._locate(threads, addresses, data.itemsize)] = True
        self.copies.append(_Copy(threads, self.committed[threads], addresses, data))

    def commit_copies(self, threads: Array) -> None:
        self.committed[threads] += 1

    def wait_for_copies(self, threads: Array, pending: int) -> None:
        """Ends these threads' copies, but for those of their latest `pending` groups."""
        ended = np.zeros_like(self.committed)
        ended[threads] = self.committed[threads] - pending
        left = []
        for copy in self.copies:
            is_done = copy.groups < ended[copy.threads]
            if is_done.any():
                done = copy.select(is_done)
                at = self._locate(done.threads, done.addresses, done.data.itemsize)
                self.is_awaited[at] = False
                self.writers.record(at, done.threads[:, None])
            if not is_done.all():
                left.append(copy.select(~is_done))
        self.copies = left

    def pass_block_barrier(self, threads: Array) -> None:
        blocks = threads[:: self.threads_in_block] // self.threads_in_block
        for accessors in (self.readers, self.writers):
            for table in (accessors.warps, accessors.threads):
                table.reshape(self.blocks, self.size)[blocks] = _NOBODY

    def pass_warp_barrier(self, threads: Array) -> None:
        for accessors in (self.readers, self.writers):
            accessors.threads[np.isin(accessors.warps, threads[::WARP] // WARP)] = _NOBODY
