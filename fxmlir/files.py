"""Writing a file so that it appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False, mode: int | None = None) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path`, unless there is an error or a kill first.

    `durable` also waits for the disk, which makes that hold across a power cut. The file keeps
    its permissions, unless there is a `mode`, which the umask narrows.
    """

    def create(name: str, flags: int) -> int:
        return os.open(name, flags, 0o666 if mode is None else mode)

    is_special = path.exists() and not path.is_file()  # such as /dev/stdout
    final = path if is_special else path.resolve()
    draft = path if is_special else final.with_name(f".fxmlir-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "wb", opener=create) as stream:
            if mode is None and path.is_file():
                shutil.copymode(path, draft)
            yield stream
            if durable and not is_special:
                stream.flush()
                os.fsync(stream.fileno())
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
