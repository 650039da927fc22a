"""Folders that are shared, unwritable or full, and processes that die while they write."""

import contextlib
import errno
import os
import resource
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
from harness import build

import fxmlir
from fxmlir.tools import opt

X = (torch.randn(4, 4096),)


def layer():
    return torch.nn.LayerNorm(4096)


@contextlib.contextmanager
def disk_with_room_for(size):
    """Real writes really fail, part of the way through."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):  # or it would cache half a module
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_dump_folder_is_named_and_holds_no_half_file(tmp_path):
    with pytest.raises(OSError, match="graph-000") as failure, disk_with_room_for(3000):
        build(layer(), X, dump_dir=tmp_path)
    assert failure.value.errno == errno.EFBIG
    written = list(tmp_path.glob("graph-000/*"))
    assert written
    for path in written:
        opt.main([str(path), "-o", os.devnull])


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    path = tmp_path / "private.pt2"
    path.touch(0o600)
    fxmlir.save(build(layer(), X), path)
    assert path.stat().st_size
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(OSError, match="file/dumps"):
        build(layer(), X, dump_dir=tmp_path / "file/dumps")
    with pytest.raises(OSError, match=r"file/model\.pt2"):
        fxmlir.save(build(layer(), X), tmp_path / "file/model.pt2")
    assert (tmp_path / "file").read_text() == "mine"


def test_a_save_to_a_full_disk_keeps_the_old_file(tmp_path):
    fast = build(layer(), X)
    (path := tmp_path / "model.pt2").write_bytes(b"old")
    with pytest.raises(OSError, match=r"model\.pt2"), disk_with_room_for(20_000):
        fxmlir.save(fast, path)
    assert [(p, p.read_bytes()) for p in tmp_path.iterdir()] == [(path, b"old")]


WORKER = """
import resource, signal, sys, torch, fxmlir
folder, x = sys.argv[1], (torch.randn(4, 4096),)
print(flush=True), sys.stdin.readline()
for _ in range(4):
    fast = fxmlir.compile(torch.nn.LayerNorm(4096), x, dump_dir=folder, strict=True)
    fxmlir.save(fast, folder + "/model.pt2")
sys.dont_write_bytecode = True
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # so it is killed, 20 kB into the next save
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
fxmlir.save(fast, folder + "/model.pt2")
"""


def test_two_processes_share_a_folder_and_are_killed_while_they_write(tmp_path):
    command, pipe = [sys.executable, "-c", WORKER, tmp_path], subprocess.PIPE
    workers = [subprocess.Popen(command, stdin=pipe, stdout=pipe) for _ in range(2)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait(300) for worker in workers] == [-signal.SIGXFSZ] * 2
    contents = [sorted(p.name for p in folder.iterdir()) for folder in tmp_path.glob("graph-*")]
    assert len(contents) == 8 and all(names == contents[0] for names in contents)
    assert "index.html" in contents[0]
    torch.testing.assert_close(fxmlir.load(tmp_path / "model.pt2")(*X), layer()(*X))
