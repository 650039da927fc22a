"""An archive as a zip file. Torch's reader ignores checksums, so Python's goes over it first."""

import contextlib
import shutil
import stat
import zipfile
from collections.abc import Iterator, Mapping
from typing import BinaryIO

from fxmlir.archive import manifest
from fxmlir.dialects.core import errors


@contextlib.contextmanager
def opened(stream: BinaryIO, path: str) -> Iterator[zipfile.ZipFile]:
    """A failure within it is a ValueError, since a damaged header can raise almost anything."""
    try:
        with zipfile.ZipFile(stream) as archive:
            yield archive
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"{path} is truncated, damaged or not an fxmlir archive: {errors.describe(error)}"
        ) from error


def _damage(archive: zipfile.ZipFile) -> str | None:
    for entry in archive.infolist():
        # Torch's reader would skip its bytes, and give uninitialised memory in their place.
        if entry.file_size and (
            entry.is_dir() or entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY
        ):
            return f"{entry.filename} is marked as a folder"
    failed = archive.testzip()
    return failed and f"{failed} fails its checksum"


def read_checked(stream: BinaryIO, path: str) -> bytes:
    """The manifest, if every file of the archive is as it was written."""
    with opened(stream, path) as archive:
        names = [name for name in archive.namelist() if name.endswith(f"/extra/{manifest.NAME}")]
        damage = _damage(archive) if names else None
        if names and not damage:
            return archive.read(names[0])
    if damage:
        raise ValueError(f"{path} is damaged: {damage}")
    raise ValueError(f"{path} is truncated, or was not written by fxmlir.save")


def copy(source: BinaryIO, target: BinaryIO, changed: Mapping[str, bytes]) -> None:
    """Copies an archive, with new contents for some of its files."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            if name in changed:
                new.writestr(name, changed[name])
                continue
            with old.open(name) as reader, new.open(name, "w", force_zip64=True) as writer:
                shutil.copyfileobj(reader, writer)
