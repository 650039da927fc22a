"""Maps an archive into memory, so that the processes which load it share its pages.

A mapping follows its file. If `cp` overwrote that, a running model's weights would change, or its
process be killed. So only a file that nobody has permission to write is mapped itself. For any
other, a copy in the cache is, which is replaced or deleted but never written again.

The mapping is private: a write to a weight changes neither the file nor another process.
"""

import contextlib
import mmap
import os
import stat
from typing import BinaryIO

from fxmlir import cache
from fxmlir.archive.container import CHUNK, Reader

_SMALLEST = 1 << 20  # bytes that are worth sharing


def _are_equal(first: BinaryIO, second: BinaryIO) -> bool:
    first.seek(0)
    while chunk := first.read(CHUNK):
        if chunk != second.read(CHUNK):
            return False
    return not second.read(1)


def _map(stream: BinaryIO) -> mmap.mmap:
    return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)


def _map_copy(archive: Reader, facts: os.stat_result) -> mmap.mmap | None:
    key = (
        "archive",
        facts.st_size,
        tuple((e.header_offset, e.CRC) for e in archive.entries.values()),
    )
    for is_new in (False, True):
        if is_new:
            archive.stream.seek(0)
            cache.add_file(key, archive.stream, facts.st_size, facts.st_mode & 0o644)
        if (copy := cache.open_file(key)) is not None:
            with copy:
                if _are_equal(archive.stream, copy):
                    return _map(copy)
            cache.remove_file(key)
    return None


def of(archive: Reader) -> mmap.mmap | None:
    """For an archive that was opened from a path. None if it is small, or cannot be mapped."""
    with contextlib.suppress(OSError):
        facts = os.fstat(archive.stream.fileno())
        if facts.st_size >= _SMALLEST:
            is_writable = facts.st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
            return _map_copy(archive, facts) if is_writable else _map(archive.stream)
    return None
