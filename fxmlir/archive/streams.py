"""A path or a user's stream, as the kind of stream that `zipfile` needs."""

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from fxmlir import files

File = str | os.PathLike[str] | IO[bytes]


def name_of(file: File) -> str:
    """For messages."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else "the stream"


def check(file: Any, method: str) -> None:
    is_stream = hasattr(file, method) and not isinstance(file, io.TextIOBase)
    if not (is_stream or isinstance(file, str | os.PathLike)):
        raise TypeError(f"file must be a path or a binary stream, not a {type(file).__name__}")


@contextlib.contextmanager
def reading(file: File) -> Iterator[BinaryIO]:
    """It can seek, and the archive begins at its start. A stream is left open."""
    with contextlib.ExitStack() as stack:
        is_path = isinstance(file, str | os.PathLike)
        stream: Any = stack.enter_context(Path(cast(str, file)).open("rb")) if is_path else file
        if not (isinstance(stream, io.BufferedIOBase) and stream.seekable()) or stream.tell():
            source = stream
            stream = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source, stream)
        yield stream


@contextlib.contextmanager
def writing(file: File) -> Iterator[IO[bytes]]:
    """A path gets the content whole or not at all. A stream is left open."""
    with contextlib.ExitStack() as stack:
        if isinstance(file, str | os.PathLike):
            file = stack.enter_context(files.replacing(Path(file), durable=True))
        elif isinstance(file, io.RawIOBase):  # which may take only a part of each write
            stack.callback((file := io.BufferedWriter(file)).detach)
        yield file
