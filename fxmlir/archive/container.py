"""An archive as a zip file. Tensors are uncompressed and aligned in it, so they can be mapped.

Names are relative to the one folder that holds them all.
"""

import contextlib
import stat
import struct
import zipfile
from collections.abc import Iterable, Iterator
from typing import IO, Any, BinaryIO, cast

from fxmlir.dialects.core import errors

MANIFEST = "extra/fxmlir.json"
CHUNK = 1 << 20  # the bytes that are read or written at a time
_ALIGNMENT = 64  # as torch's allocator and its own archives have
_PADDING = struct.Struct("<2sH")  # an extra field: torch's tag for it, and its length
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of a file's name and of its extra fields


class Reader:
    """It has checked that every file is as it was written."""

    def __init__(self, stream: BinaryIO, path: str) -> None:
        self.stream = stream
        self.path = path
        with self._refusing():
            self._zip = zipfile.ZipFile(stream)
            self.entries = {e.filename.partition("/")[2]: e for e in self._zip.infolist()}
            damage = self._damage() if MANIFEST in self.entries else None
        if MANIFEST not in self.entries:
            raise ValueError(f"{path} is truncated, or was not written by fxmlir.save")
        if damage:
            raise ValueError(f"{path} is damaged: {damage}")

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """A failure within it is a ValueError, since a damaged header can raise almost anything."""
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            problem = "is truncated, damaged or not an fxmlir archive"
            raise ValueError(f"{self.path} {problem}: {errors.describe(error)}") from error

    def _damage(self) -> str | None:
        for entry in self._zip.infolist():
            # Torch's reader would skip its bytes, and give uninitialised memory in their place.
            if entry.file_size and (
                entry.is_dir() or entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY
            ):
                return f"{entry.filename} is marked as a folder"
            if entry.compress_type == zipfile.ZIP_STORED and entry.compress_size != entry.file_size:
                return f"{entry.filename} has two lengths"
        failed = self._zip.testzip()
        return failed and f"{failed} fails its checksum"

    def size(self, name: str) -> int:
        with self._refusing():
            return self.entries[name].file_size

    def read(self, name: str) -> bytes:
        with self._refusing():
            return self._zip.read(self.entries[name])

    def read_into(self, name: str, memory: memoryview) -> None:
        with self._refusing(), self._zip.open(self.entries[name]) as source:
            for start in range(0, len(memory), CHUNK):
                memory[start : start + CHUNK] = source.read(CHUNK)

    def offset(self, name: str) -> int | None:
        """Of a file's bytes in the stream, if a tensor can lie there."""
        entry = self.entries[name]
        self.stream.seek(entry.header_offset)
        lengths = _LOCAL_HEADER.unpack(self.stream.read(_LOCAL_HEADER.size))
        start: int = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        is_plain = entry.compress_type == zipfile.ZIP_STORED
        return start if is_plain and start % _ALIGNMENT == 0 else None


class _Forwards:
    """A stream that cannot seek, and that starts where the archive does."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.position = 0

    def write(self, data: bytes) -> int:
        self.stream.write(data)
        self.position += len(data)
        return len(data)

    def tell(self) -> int:
        return self.position

    def flush(self) -> None:
        """That is left to whoever opened the stream."""


class Writer(contextlib.AbstractContextManager["Writer"]):
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = _Forwards(stream)
        self._zip = zipfile.ZipFile(cast(IO[bytes], self._stream), "w")

    def __exit__(self, *error: Any) -> None:
        if error[0] is None:
            self._zip.close()
        else:
            self._zip.fp = None  # or it would add the directory, and pass for a whole zip file

    def write(self, name: str, content: bytes | str) -> None:
        """Compressed, since a graph and its plan can be a good part of a small model's file."""
        self._zip.writestr(zipfile.ZipInfo(f"archive/{name}"), content, zipfile.ZIP_DEFLATED)

    def write_aligned(self, name: str, size: int, chunks: Iterable[bytes]) -> None:
        entry = zipfile.ZipInfo(f"archive/{name}")
        entry.CRC = 0
        is_large = size > 1 << 30
        start = self._stream.tell() + len(entry.FileHeader(is_large)) + _PADDING.size
        missing = -start % _ALIGNMENT
        entry.extra = _PADDING.pack(b"FB", missing) + bytes(missing)
        with self._zip.open(entry, "w", force_zip64=is_large) as target:
            for chunk in chunks:
                target.write(chunk)
