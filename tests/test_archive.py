"""`save` and `load`."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from harness import assert_same, build, compare, report_of
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx

import fxmlir
from fxmlir import archive

randn = torch.randn


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.table = torch.arange(4.0)

    def forward(self, x, mode, *, extra):
        self.calls += 1
        with torch.no_grad():
            y = self.second(self.first(x).sin()) * self.table + extra["bias"]
        y = torch.cond(y.sum() > 0, lambda y: y.exp() + 1, lambda y: y.abs() * 2, (y,))
        return {"y": y.softmax(-1) * self.calls, mode: x.shape[0]}


def arguments(rows):
    return (randn(rows, 4), "rows"), {"extra": {"bias": randn(rows, 1)}}


@torch.no_grad()
def test_round_trip_keeps_the_signature_the_state_and_the_guards(tmp_path):
    module, rows = Stateful(), Dim("rows", max=64)
    shapes = {"x": {0: rows}, "mode": None, "extra": {"bias": {0: rows}}}
    fast = fxmlir.compile(module, *arguments(3), dynamic_shapes=shapes, strict=True)
    fxmlir.save(fast, tmp_path / "first model.bin")
    fxmlir.save(fxmlir.load(tmp_path / "first model.bin"), tmp_path / "second.pt2")
    loaded = fxmlir.load(str(tmp_path / "second.pt2"))
    assert module.calls == 0
    for args, kwargs in map(arguments, (1, 3, 64)):
        assert_same(loaded(*args, **kwargs), module(*args, **kwargs))
    assert report_of(loaded) == report_of(fast)
    assert loaded.first.weight.data_ptr() == loaded.second.weight.data_ptr()
    for args, kwargs in (arguments(65), (arguments(2)[0], arguments(3)[1])):
        with pytest.raises(AssertionError, match="Guard failed"):
            loaded(*args, **kwargs)


def norm(x, y):
    return (x + y).flatten(1).softmax(-1), x.mT * 2


@pytest.mark.parametrize("target", ["cpu", "interpret"])
@pytest.mark.parametrize("trace", ["export", "make_fx"])
def test_what_fuse_gives_can_be_saved(trace, target, tmp_path):
    inputs = randn(3, 5, 2).mT, randn(5)
    graph = make_fx(norm, tracing_mode="fake")(*inputs)
    fused, _ = fxmlir.fuse(export(graph, inputs) if trace == "export" else graph, target=target)
    fxmlir.save(fused, tmp_path / "model.pt2")
    loaded = fxmlir.load(tmp_path / "model.pt2")
    assert ("interpret" in loaded.code, "fxmlir.kernel_" in loaded.code) == (target != "cpu", True)
    compare(loaded, norm, inputs, target)


def test_a_size_as_an_input(tmp_path):
    def f(x, count):
        return x[:count].exp() + count

    fast = build(f, (randn(9), 3), dynamic_shapes=(None, Dim.DYNAMIC))
    fxmlir.save(fast, tmp_path / "model.pt2")
    compare(fxmlir.load(tmp_path / "model.pt2"), f, (randn(9), 5))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.pt2"
    fxmlir.save(build(torch.nn.LayerNorm(256), (randn(2, 256),)), path)
    return path


def edited(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))


def test_bad_files(saved, tmp_path):
    path, data = tmp_path / "bad.pt2", saved.read_bytes()

    def refused(message):
        with pytest.raises(ValueError, match=f"(?s)bad.pt2.*{message}"):
            fxmlir.load(path)

    for content in (b"", b"text", data[: len(data) // 2], data[:-200]):
        path.write_bytes(content)
        refused("truncated")
    path.write_bytes(data.replace(b"\0\0\x80\x3f" * 256, b"\0\0\0\x40" * 256))
    refused("fails its checksum")
    torch.export.save(export(torch.nn.ReLU(), (randn(2),)), path)
    refused("not written by fxmlir.save")
    newer = json.dumps({"format": archive.FORMAT + 1}).encode()
    edited(saved, path, lambda name, old: newer if name.endswith("fxmlir.json") else old)
    refused(f"has format {archive.FORMAT + 1}")
    edited(saved, path, lambda name, old: old.replace(b"torch.ops.fxmlir.", b"torch.ops.mylib."))
    refused("mylib.*custom ops")
    with pytest.raises(FileNotFoundError):
        fxmlir.load(tmp_path / "nowhere.pt2")


def every_primitive(x, ids, cache):
    """What tests/archives/ holds. It must not change."""
    rows = x[ids].flip(1) // 0.25
    cache[:2] += rows[:2].amax(1, keepdim=True)
    both = torch.cat([rows.T, torch.arange(rows.shape[0])[None]]).bfloat16()
    return torch.where(both > 0, both.view(torch.int16), 3), x.reshape(-1, 2).log_softmax(0)


@pytest.mark.parametrize("version", range(1, archive.FORMAT + 1))
def test_every_format_still_loads(version):
    loaded = fxmlir.load(Path(__file__).parent / f"archives/format-{version}.pt2")
    compare(loaded, every_primitive, (randn(6, 4), torch.tensor([5, 0, 2, 2, 1]), randn(3, 1)))
    assert report_of(loaded).calls
