"""What one process has compiled, kept on disk for the next.

An entry is a file that is named by a hash of its key and of `build()`. It is written whole or not
at all, and starts with a checksum, so processes need no lock. Whatever goes wrong is a miss.

Entries are code. So one counts only if its file and its folder belong to this user or to root, and
nobody else may write to either.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import re
import shutil
import stat
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from fxmlir import files
from fxmlir.dialects.core import bindings

_DEFAULT_MEGABYTES = 4096
_OURS = re.compile(r"[0-9a-f]{64}|\.fxmlir-\w+\.tmp")  # an entry, or a draft of one
_CHECKSUM_BYTES = 32
_BLOCK = 4096  # the least room that a file takes
_log = logging.getLogger("fxmlir")
# For each folder, how many bytes this process may add before it looks at the total again.
_allowance: dict[Path, int] = defaultdict(int)


def _sources() -> dict[str, tuple[int, int]]:
    """The time and the size of each of fxmlir's own source files."""
    found = {}
    for parent, folders, names in os.walk(Path(__file__).parent, followlinks=True):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            with contextlib.suppress(OSError):
                facts = os.stat(path := os.path.join(parent, name))
                found[path] = facts.st_mtime_ns, facts.st_size
    return found


def _digest_of(sources: dict[str, tuple[int, int]]) -> str:
    digest = hashlib.sha256()
    for path in sources:
        with contextlib.suppress(OSError), open(path, "rb") as stream:
            digest.update(stream.read() + b"\0")
    return digest.hexdigest()


# Taken at import, since the files may be edited under a running process.
_SOURCES = _sources()
_SOURCE_DIGEST = _digest_of(_SOURCES)


@functools.cache
def build() -> tuple[Hashable, ...]:
    """The software that makes plans and kernels: fxmlir's very source, Python, torch and LLVM."""
    versions = sys.implementation.cache_tag, str(torch.__version__), torch.version.git_version
    return _SOURCE_DIGEST, *versions, bindings.version()


def is_source_unchanged() -> bool:
    """If it has changed, this process may run a mixture of two builds, and must keep nothing."""
    return _sources() == _SOURCES


def root() -> Path:
    """For a user with no home folder, the default is one that cannot be made."""
    home = os.path.expanduser("~")
    default = Path(os.devnull if home == "~" else home, ".cache", "fxmlir")
    return Path(os.path.expanduser(os.environ.get("FXMLIR_CACHE_DIR") or default))


def limit() -> int:
    """In bytes."""
    given = os.environ.get("FXMLIR_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not given.isdecimal():
        raise ValueError(f"FXMLIR_CACHE_MB={given!r} is not a whole number of megabytes")
    return int(given) << 20


def _path(key: Hashable) -> Path:
    return root() / "compiled" / hashlib.sha256(repr(key).encode()).hexdigest()


def _require_trusted(facts: os.stat_result, path: Path) -> None:
    if facts.st_uid not in (0, os.geteuid()) or facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"another user may write to {path}")


@contextlib.contextmanager
def _as_a_miss(action: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass
    except Exception as error:
        _log.info("the cache in %s could not be %s: %s", root(), action, error)


def open_file(key: Hashable) -> BinaryIO | None:
    """An entry as `add_file` wrote it, for the caller to check and to close."""
    if not limit():
        return None
    with _as_a_miss("read"), contextlib.ExitStack() as stack:
        path = _path(key)
        _require_trusted(path.parent.lstat(), path.parent)
        stream = stack.enter_context(path.open("rb"))
        _require_trusted(os.fstat(stream.fileno()), path)
        with contextlib.suppress(OSError):
            os.utime(stream.fileno())  # which `_make_room` goes by
        stack.pop_all()
        return stream
    return None


def _make_room(folder: Path, size: int) -> None:
    """Deletes the entries that were used least recently. A process that has one open keeps it."""
    size = max(size, _BLOCK)
    if _allowance[folder] >= size:
        _allowance[folder] -= size
        return
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):
            if _OURS.fullmatch(entry.name):
                facts = entry.stat()
                entries.append((facts.st_mtime_ns, max(facts.st_size, _BLOCK), entry.path))
    spare = limit() // 64
    total = size + spare + sum(length for _, length, _ in entries)
    for _, length, path in sorted(entries):
        if total > limit():
            Path(path).unlink(missing_ok=True)
            total -= length
    _allowance[folder] = spare


@contextlib.contextmanager
def _writing(key: Hashable, size: int, mode: int) -> Iterator[BinaryIO]:
    path = _path(key)
    if size > limit() * 3 // 4:
        raise OSError(f"{size} bytes would crowd out all else under FXMLIR_CACHE_MB")
    root().mkdir(0o755, parents=True, exist_ok=True)
    path.parent.mkdir(0o755, exist_ok=True)
    _require_trusted(path.parent.lstat(), path.parent)
    _make_room(path.parent, size)
    with files.replacing(path, mode=mode) as stream:
        yield stream


def add_file(key: Hashable, source: BinaryIO, size: int, mode: int) -> None:
    """Copies a stream. Of processes that do so at once the first wins, so all open one file."""
    if limit():
        with _as_a_miss("written"), _writing(key, size, mode) as stream:
            shutil.copyfileobj(source, stream, 1 << 20)
            stream.flush()
            if (first := open_file(key)) is not None:
                first.close()
                raise FileExistsError("another process has done so")


def remove_file(key: Hashable) -> None:
    with _as_a_miss("written"):
        _path(key).unlink()


def _checksum(key: Hashable, content: bytes) -> bytes:
    return hashlib.sha256(repr(key).encode() + content).digest()


def get(key: Hashable) -> Any:
    """What `put` kept, or None. A key's `repr` must say all of it, and alike in any process."""
    key = build(), key
    if (stream := open_file(key)) is None:
        return None
    with _as_a_miss("read"), stream:
        checksum = stream.read(_CHECKSUM_BYTES)
        content = stream.read()
        if checksum != _checksum(key, content):
            raise ValueError(f"{stream.name} is damaged")
        return pickle.loads(content)
    return None


def put(key: Hashable, value: Any) -> None:
    key = build(), key
    if limit() and is_source_unchanged():
        with _as_a_miss("written"):
            content = pickle.dumps(value)
            with _writing(key, _CHECKSUM_BYTES + len(content), 0o644) as stream:
                stream.write(_checksum(key, content) + content)
