"""An archive that is moved between a CPU and a GPU is fused for the device that it arrives on."""

import io
from pathlib import Path

import pytest
import torch
from archives import released
from harness import build, host_steps, native_ops, natively, needs_cuda_host, report_of
from torch import nn
from torch.export import Dim

import fxmlir
from fxmlir.runtime.module import original

pytestmark = needs_cuda_host
ARCHIVES = Path(__file__).parents[1] / "archives"


def moved(module, device):
    fxmlir.save(module, stream := io.BytesIO())
    return fxmlir.load(io.BytesIO(stream.getvalue()), device)


def assert_close(found, expected):
    torch.testing.assert_close(found.cpu(), expected.cpu(), atol=1e-3, rtol=1e-3)


def encoder():
    return nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True).eval()


@pytest.mark.parametrize("way", ["compile", "plain export", "edited"])
@torch.no_grad()
def test_attention_has_other_strides_on_a_gpu(way):
    model = encoder()
    example = (torch.randn(2, 8, 32),)
    shapes = ({0: Dim("batch")},)
    if way == "plain export":
        fast = fxmlir.compile(torch.export.export(model, example, dynamic_shapes=shapes))
    else:
        fast = build(model, example, native=None, dynamic_shapes=shapes)
    if way == "edited":  # so its kernels must be kept
        del fast.meta[original.KEY]
    loaded = moved(fast, "cuda")
    assert report_of(loaded).calls
    for x in (torch.randn(2, 8, 32), torch.randn(3, 8, 32)):
        with natively():
            assert_close(loaded(x.cuda()), model(x))


@torch.no_grad()
def test_from_a_gpu_to_the_cpu_and_to_another_gpu():
    model = encoder()
    x = torch.randn(2, 8, 32)
    expected = model(x)
    fast = build(model.cuda(), (x,), "cuda", native=None, freeze=True)
    for device in ("cpu", f"cuda:{torch.cuda.device_count() - 1}"):
        loaded = moved(fast, device)
        with natively():
            assert_close(loaded(x.to(device)), expected)
        has_native_products = "aten.linear.default" in native_ops(loaded)
        assert has_native_products == (device != "cpu")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(64, 64)
        self.up = nn.Linear(64, 64)

    def forward(self, x):
        return self.gate(x).sigmoid() * self.up(x)


@pytest.mark.parametrize("rows", [1, 100])
@torch.no_grad()
def test_a_frozen_archive_reaches_cublas(rows):
    model = Gated()
    x = torch.randn(rows, 64)
    fast = build(model, (x,), native=None, freeze=True)
    loaded = moved(fast, "cuda")
    assert native_ops(loaded) == ["aten.linear.default"]  # the two layers are still merged
    assert not host_steps(loaded)
    assert report_of(loaded).folded_bytes == report_of(fast).folded_bytes > 0
    with natively():
        assert_close(loaded(x.cuda()), model(x))
    assert_close(moved(loaded, "cpu")(x), model(x))


@torch.no_grad()
def test_what_each_release_wrote():
    x = torch.randn(4, 3, 6, 6)
    for name in ("network-format-1", "network-format-2", "frozen-format-2"):
        loaded = fxmlir.load(ARCHIVES / f"released-{name}.pt2", "cuda")
        assert not any("fxmlir" in op for op in native_ops(loaded))
        assert_close(loaded(x.cuda()), released.network()(x))


@torch.no_grad()
def test_options_move_with_it():
    def f(x):
        return x.sin().cos() * 2

    x = torch.randn(4, 8)
    loaded = moved(build(f, (x,), native=None, bypass_ops=["aten.cos"]), "cuda")
    assert native_ops(loaded) == ["aten.cos.default"]
    assert_close(loaded(x.cuda()), f(x))
