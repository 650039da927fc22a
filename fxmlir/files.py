"""Writing a file so that it appears whole or not at all."""

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from os import fsync
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path`, unless there is an error or a kill first.

    `durable` also waits for the disk, which makes that hold across a power cut.
    """
    is_special = path.exists() and not path.is_file()  # such as /dev/stdout
    final = path if is_special else path.resolve()
    draft = path if is_special else final.with_name(f".fxmlir-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("wb") as stream:
            if path.is_file():
                shutil.copymode(path, draft)
            yield stream
            if durable and not is_special:
                stream.flush()
                fsync(stream.fileno())
        if not is_special:
            draft.replace(final)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        if not is_special:
            with contextlib.suppress(OSError):
                draft.unlink()


def write(path: Path, content: str | bytes) -> None:
    with replacing(path) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)
