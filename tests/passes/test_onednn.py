"""What `freeze` and `products="fused"` must keep of eager, though a library would lose it."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, build, native_ops, natively
from torch import nn

import fxmlir
from fxmlir import library_ops

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
CONV2D = "fxmlir_library.conv2d.default"
on_both_routes = pytest.mark.parametrize(
    "route", [{"freeze": True}, {"products": "fused"}], ids=str
)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


class Layer(nn.Module):
    def __init__(self, activation, channels=8):
        super().__init__()
        self.conv = nn.Conv2d(channels, 16, 1)
        self.activation = getattr(torch.ops.aten, activation)

    def forward(self, x, residual=None):
        y = self.conv(x)
        return self.activation(y if residual is None else y + residual)


def image_with_edges(channels):
    x = torch.randn(2, channels, 6, 6)
    x[0, 0, :, 1] = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1e30, 200])
    return x


@on_both_routes
@pytest.mark.parametrize("activation", [*library_ops.ACTIVATIONS, "add and relu"])
def test_an_activation_keeps_nan_and_infinities(activation, route):
    layer = Layer(activation.split()[-1])
    inputs = [image_with_edges(8)]
    if activation == "add and relu":
        inputs.append(image_with_edges(16).flip(0))
    fast = build(layer, inputs, native=None, **route)
    assert native_ops(fast) == [CONV2D]
    with natively():
        assert_same(fast(*inputs), layer(*inputs), **CLOSE)


def test_a_saved_convolution_that_names_relu_keeps_nan(tmp_path):
    def convolve(x, weight):
        options = [1, 1], [0, 0], [1, 1], 1, "relu"
        return torch.ops.fxmlir_library.conv2d(x, weight, None, None, *options) * 2

    x = image_with_edges(8).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(16, 8, 1, 1)
    fxmlir.save(build(convolve, (x, weight), native=None), tmp_path / "m.pt2")
    loaded = fxmlir.load(tmp_path / "m.pt2")
    assert "'relu'" in loaded.code
    with natively():
        assert_same(loaded(x, weight), F.conv2d(x, weight).relu() * 2, **CLOSE)


@on_both_routes
@pytest.mark.parametrize("shape", [(1, 1, 6, 6), (2, 1, 6, 6), (2, 4, 1, 1)])
def test_an_image_that_lies_alike_in_both_layouts_stays_native(shape, route):
    layer = nn.Sequential(nn.Conv2d(shape[1], 8, 3, padding=2), nn.SiLU())
    x = torch.randn(shape)
    fast = build(layer, (x,), native=None, **route)
    assert native_ops(fast) == [CONV2D]
    with natively():
        assert_same(fast(x), layer(x), **CLOSE)


@pytest.mark.parametrize(("weight", "variance", "x"), [(60, 0, 1e-4), (1e-4, 6e4, 6e4)])
def test_a_batch_norm_in_float16_keeps_its_range(weight, variance, x):
    model = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False).half(), nn.BatchNorm2d(2)).eval()
    model[0].weight.copy_(weight * torch.tensor([1, -0.5, 0.02, 0.03]).view(2, 2, 1, 1))
    model[1].running_var.fill_(variance)
    model[1].weight.fill_(4)
    x = torch.full((1, 2, 3, 3), x).half()
    fast = build(model, (x,), native=["conv2d"], kernels=1, freeze=True)
    assert_same(fast(x), model(x), rtol=2e-3, atol=0)


@pytest.mark.parametrize(
    ("op", "bias", "right"),
    [(torch.addmm, (5,), (5, 3)), (torch.addmm, (7, 3), (5, 3)), (torch.addmv, (5,), (5,))],
)
def test_an_unused_bias_must_broadcast(op, bias, right):
    def project(*operands):
        return op(*operands, beta=0) + 1

    inputs = torch.zeros(bias), torch.ones(2, 5), torch.ones(right)
    with pytest.raises(RuntimeError):
        project(*inputs)
    fast = build(project, inputs, native=None, products="fused")
    with pytest.raises(RuntimeError, match="size"):
        fast(*inputs)
    inputs = torch.full((1,), math.nan), *inputs[1:]
    assert_same(build(project, inputs, products="fused")(*inputs), project(*inputs))


def test_a_saved_library_linear_runs(tmp_path):
    def linear(x, weight):
        return torch.ops.fxmlir_library.linear(x, weight, frozen=True) + 1

    inputs = torch.randn(40, 24), torch.randn(16, 24)
    fxmlir.save(build(linear, inputs, native=["linear"], kernels=1), tmp_path / "m.pt2")
    assert_same(fxmlir.load(tmp_path / "m.pt2")(*inputs), F.linear(*inputs) + 1)
