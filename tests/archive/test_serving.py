"""Loading an archive to serve it: from a stream, onto a device, and warm."""

import io
import os
import threading
import zipfile

import pytest
import torch
from compiling import forget_code, nothing_compiled
from harness import CUDA, assert_same, build, natively
from torch.export import Dim

import fxmlir
from fxmlir.archive import manifest, moving

randn = torch.randn


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(64, 64)

    def forward(self, x):
        steps = torch.arange(64, device=x.device).to(x.device, x.dtype)
        return (self.linear(x).sin() + steps).squeeze().softmax(-1) * torch.ones(64).cumsum(0).to(x)


def saved(module):
    fxmlir.save(module, stream := io.BytesIO())
    return stream.getvalue()


@pytest.fixture(scope="module")
def net():
    return Net().requires_grad_(False)


@pytest.fixture(scope="module")
def fast(net):
    return build(net, (randn(3, 64),), native=None, dynamic_shapes=[{0: Dim("rows")}])


@pytest.fixture(scope="module")
def archive(fast):
    return saved(fast)


def test_streams_are_read_from_where_they_are_and_left_open(net, archive):
    stream, x = io.BytesIO(b"header" + archive), randn(5, 64)
    stream.read(6)
    assert_same(fxmlir.load(stream)(x), net(x))
    assert not stream.closed


def test_through_a_pipe(net, fast):
    reader, writer = os.pipe()

    def write():
        with open(writer, "wb", buffering=0) as stream:
            fxmlir.save(fast, stream)
            assert not stream.closed

    (thread := threading.Thread(target=write)).start()
    with open(reader, "rb") as stream:
        loaded = fxmlir.load(stream)
    thread.join()
    assert_same(loaded(x := randn(5, 64)), net(x))


def test_bad_files_and_devices(fast, archive):
    with pytest.raises(ValueError, match="the stream is truncated"):
        fxmlir.load(io.BytesIO(archive[:-99]))
    with pytest.raises(TypeError, match="a path or a binary stream, not a bytes"):
        fxmlir.load(archive)
    with pytest.raises(TypeError, match="a path or a binary stream, not a StringIO"):
        fxmlir.save(fast, io.StringIO())
    for device in ("gpu", "cuda:99"):
        with pytest.raises(ValueError, match=f"device='{device}'"):
            fxmlir.load(io.BytesIO(archive), device)


def as_if_from_a_gpu(archive):
    """Every device in its graph, its weights and its original ops is a GPU that is not here."""
    move = moving.Move(frozenset({torch.device("cpu")}), torch.device("cuda:63"))
    with (
        zipfile.ZipFile(io.BytesIO(archive)) as old,
        zipfile.ZipFile(new := io.BytesIO(), "w") as out,
    ):
        for name in old.namelist():
            data = old.read(name)
            if name.endswith("/fxmlir.json"):
                data = move.manifest(manifest.parse(data, name)).model_dump_json()
            elif name.endswith(".json"):
                data = move.json(data.decode())
            out.writestr(name, data)
    assert b'"cpu"' not in zipfile.ZipFile(new).read("archive/models/model.json")
    return new.getvalue()


def test_an_archive_of_another_device_loads_onto_this_one(net, archive):
    foreign = as_if_from_a_gpu(archive)
    with pytest.raises(ValueError, match="give `device`"):
        fxmlir.load(io.BytesIO(foreign))
    loaded = fxmlir.load(io.BytesIO(foreign), device="cpu", warm=True)
    for rows in (5, 1):  # one row runs the original ops
        assert_same(loaded(x := randn(rows, 64)), net(x))


@pytest.mark.parametrize("device", ["meta", CUDA])
def test_load_moves_weights_and_new_tensors(device, net, archive):
    loaded = fxmlir.load(io.BytesIO(archive), device)
    assert {weight.device.type for weight in loaded.parameters()} == {device}
    for x in (randn(5, 64), randn(1, 64)):
        result, expected = loaded(x.to(device)), net(x)
        assert (result.device.type, result.shape) == (device, expected.shape)
        if device != "meta":
            torch.testing.assert_close(result.cpu(), expected, atol=1e-3, rtol=1e-3)


def test_autocast_does_not_move():
    def block(x):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ x).sin()

    with torch.autocast("cpu", torch.bfloat16):
        around = build(lambda x: (x @ x).sin(), (randn(4, 4),), native=None)
    for module in (around, build(block, (randn(4, 4),), native=None)):
        with pytest.raises(ValueError, match=r"cannot be moved to meta: .* autocast on cpu"):
            fxmlir.load(io.BytesIO(saved(module)), "meta")


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(256, 256)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        y = self.linear(x).softmax(-1).t().contiguous() + torch.rand(()) * 0 + self.calls
        return torch.cond(x.sum() > 0, lambda y: y.sin() * 3, lambda y: y.cos() * 5, (y,))


@pytest.mark.parametrize(("freeze", "rows"), [(False, 2), (True, 200)])
@torch.no_grad()
def test_warm_leaves_nothing_to_compile_and_runs_nothing(freeze, rows):
    model, shapes = Stateful(), None if freeze else [{0: Dim("rows")}]
    data = saved(
        build(model, (randn(rows, 256),), native=None, freeze=freeze, dynamic_shapes=shapes)
    )
    forget_code()
    generator = torch.get_rng_state()
    loaded = fxmlir.load(io.BytesIO(data), warm=True)
    assert loaded.calls == 0 and torch.equal(torch.get_rng_state(), generator)
    with nothing_compiled(), natively():
        for x in (torch.rand(rows, 256), -torch.rand(200, 256)):
            torch.testing.assert_close(loaded(x), model(x))
