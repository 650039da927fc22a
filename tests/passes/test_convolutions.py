"""Convolutions under `products="fused"` and `freeze`."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, build, check, native_ops, natively
from torch import nn
from torch.export import Dim

import fxmlir
from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.fx import program

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
on_both_routes = pytest.mark.parametrize(
    "route", [{"freeze": True}, {"products": "fused"}], ids=str
)

pytestmark = pytest.mark.usefixtures("inference")


def check_layer(layer, x, tolerance=CLOSE, **options):
    fast = build(layer, (x,), **(options or {"products": "fused"}))
    with natively():
        assert_same(fast(x), layer(x), **tolerance)
    return fast


LAYERS = {
    "1x1": (lambda: nn.Conv2d(8, 12, 1), (2, 8, 5, 4)),
    "strided 1x1": (lambda: nn.Conv2d(8, 12, 1, 2, bias=False), (2, 8, 5, 4)),
    "3x3": (lambda: nn.Conv2d(8, 12, 3, padding=1), (2, 8, 5, 4)),
    "stem": (lambda: nn.Conv2d(3, 8, 7, 2, 3), (2, 3, 12, 11)),
    "patches": (lambda: nn.Conv2d(3, 8, 4, 4), (1, 3, 8, 13)),
    "dilated": (lambda: nn.Conv2d(3, 8, (2, 3), (2, 1), (1, 3), (1, 2)), (2, 3, 6, 5)),
    "grouped": (lambda: nn.Conv2d(6, 18, 3, 2, 1, groups=3), (2, 6, 5, 6)),
    "few filters": (lambda: nn.Conv2d(8, 2, 3, padding=1), (1, 8, 5, 6)),
    "same": (lambda: nn.Conv2d(8, 8, (4, 3), padding="same", dilation=(1, 2)), (1, 8, 5, 6)),
    "valid": (lambda: nn.Conv1d(8, 8, 3, padding="valid"), (1, 8, 6)),
    "unbatched": (lambda: nn.Conv1d(8, 6, 3, 2, 1), (8, 9)),
    "3-d": (lambda: nn.Conv3d(8, 6, (2, 3, 2), (1, 2, 1), 1), (2, 8, 3, 4, 3)),
    "depthwise": (lambda: nn.Conv2d(20, 20, 3, 2, 1, groups=20), (2, 20, 7, 6)),
    "depthwise 7x7": (lambda: nn.Conv2d(8, 8, 7, padding=3, groups=8), (1, 8, 5, 9)),
    "long depthwise": (lambda: nn.Conv1d(8, 8, 15, padding="same", groups=8), (2, 8, 20)),
    "two filters each": (lambda: nn.Conv2d(4, 8, 3, groups=4, bias=False), (1, 4, 7, 7)),
    "transposed": (lambda: nn.ConvTranspose2d(8, 6, 4, 2, 1), (2, 8, 3, 4)),
    "uneven phases": (lambda: nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, groups=2), (1, 8, 3, 4)),
    "empty phases": (lambda: nn.ConvTranspose1d(8, 6, 3, 4, 1, 2, dilation=2), (8, 5)),
    "transposed 3-d": (lambda: nn.ConvTranspose3d(4, 3, 2, 2), (1, 4, 2, 3, 2)),
    "transposed depthwise": (lambda: nn.ConvTranspose2d(4, 4, 4, 2, 1, groups=4), (1, 4, 5, 4)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name):
    make, shape = LAYERS[name]
    check_layer(make(), torch.randn(shape))


def random_layer(rng):
    rank = rng.choice([1, 2, 2, 3])
    groups = rng.choice([1, 1, 2, 5])

    def each(*choices):
        return [rng.choice(choices) for _ in range(rank)]

    channels = [groups * rng.choice([1, 1, 2, 3, 9, 17]) for _ in range(2)]
    stride = each(1, 1, 2, 3)
    options = {"padding": each(0, 1, 2, 4), "dilation": each(1, 1, 2, 3), "groups": groups}
    kind = "Conv"
    if rng.random() < 0.4:
        kind = "ConvTranspose"
        options["output_padding"] = [rng.randrange(step) for step in stride]
    make = getattr(nn, f"{kind}{rank}d")
    layer = make(*channels, each(1, 2, 3, 5), stride, bias=rng.random() < 0.5, **options)
    return layer, torch.randn(rng.choice([1, 2]), channels[0], *each(1, 4, 7, 10))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(200))
def test_a_random_layer(seed):
    rng = random.Random(seed)
    while True:
        layer, x = random_layer(rng)
        try:
            if copy.deepcopy(layer).double()(x.double()).numel():
                break
        except RuntimeError:  # its window is larger than its input
            continue
    check_layer(layer, x, **rng.choice([{"freeze": True}, {"products": "fused"}]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["3x3", "depthwise", "uneven phases"])
def test_a_sum_is_rounded_once(name, dtype):
    make, shape = LAYERS[name]
    layer = make().to(dtype)
    x = torch.randn(shape).to(dtype)
    fast = build(layer, (x,), freeze=True)
    exact = copy.deepcopy(layer).double()(x.double())
    assert_same(fast(x), exact.to(dtype))


def test_the_op_that_torch_compile_sees():
    def convolve(x, weight):
        return torch.convolution(x, weight, None, [2], [1], [1], True, [1], 1).relu()

    inputs = torch.randn(2, 8, 3, 4), torch.randn(8, 6, 3, 3)
    check(convolve, *inputs, products="fused", tolerance=CLOSE)


@pytest.mark.parametrize("name", ["3x3", "stem", "depthwise", "depthwise 7x7", "uneven phases"])
def test_dynamic_sizes(name):
    make, (_, channels, *_) = LAYERS[name]
    layer = make()
    sizes = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    fast = check_layer(
        layer, torch.randn(2, channels, 12, 14), freeze=True, dynamic_shapes=(sizes,)
    )
    for batch, height, width in [(3, 9, 8), (1, 4, 17), (0, 6, 6)]:
        x = torch.randn(batch, channels, height, width)
        assert_same(fast(x), layer(x), **CLOSE)


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("width", [1, 4])
def test_an_image_smaller_than_the_window_is_an_error(width, groups):
    layer = nn.Conv2d(8, 8, 5, 2, groups=groups)
    shapes = ({3: Dim.DYNAMIC},)
    fast = check_layer(layer, torch.randn(2, 8, 5, 12), freeze=True, dynamic_shapes=shapes)
    with pytest.raises(RuntimeError):
        layer(torch.randn(2, 8, 5, width))
    with pytest.raises(AssertionError, match="Guard failed"):
        fast(torch.randn(2, 8, 5, width))


def test_other_channels_are_an_error():
    fast = check_layer(nn.Conv2d(8, 8, 3), torch.randn(1, 8, 4, 4))
    with pytest.raises(AssertionError, match="Guard failed"):
        fast(torch.randn(1, 7, 4, 4))


@pytest.mark.parametrize(
    "options", [{}, {"products": "fused", "target": "simulate"}], ids=["default", "gpu"]
)
def test_otherwise_a_convolution_is_pytorchs(options):
    layer = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8))
    x = torch.randn(1, 8, 6, 6)
    fast = build(layer, (x,), native=["conv2d"], **options)
    assert len(native_ops(fast)) == 2
    assert_same(fast(x), layer(x), exact=True)


@pytest.mark.parametrize("name", ["stem", "depthwise", "transposed"])
def test_the_interpreter(name):
    make, shape = LAYERS[name]
    layer = make()
    x = torch.randn(shape)
    fast = build(layer, (x,), "interpret", products="fused")
    assert_same(fast(x), layer(x), **CLOSE)


class Layer(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.conv = nn.Conv2d(8, 16, 1)
        self.activation = getattr(torch.ops.aten, activation)

    def forward(self, x, residual=None):
        y = self.conv(x)
        return self.activation(y if residual is None else y + residual)


def image_with_edges(channels):
    x = torch.randn(2, channels, 6, 6)
    x[0, 0, :, 1] = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1e30, 200])
    return x


@pytest.mark.parametrize("activation", ["relu", "silu", "hardswish", "sigmoid", "add and relu"])
def test_an_activation_keeps_nan_and_infinities(activation):
    layer = Layer(activation.split()[-1])
    inputs = [image_with_edges(8)]
    if activation == "add and relu":
        inputs.append(image_with_edges(16).flip(0))
    fast = build(layer, inputs, freeze=True)
    with natively():
        assert_same(fast(*inputs), layer(*inputs), **CLOSE)


@pytest.mark.parametrize("name", ["3x3", "stem", "depthwise", "uneven phases"])
def test_a_nan_reaches_just_the_windows_that_hold_it(name):
    make, shape = LAYERS[name]
    layer = make()
    x = torch.randn(shape)
    x[0, 0, 0, 0] = math.nan
    x[-1, -1, -1, -1] = math.inf
    exact = copy.deepcopy(layer).double()(x.double())
    assert_same(build(layer, (x,), freeze=True)(x), exact.float(), **CLOSE)


@on_both_routes
@pytest.mark.parametrize("shape", [(1, 1, 6, 6), (2, 1, 6, 6), (2, 4, 1, 1)])
def test_an_image_that_lies_alike_in_both_layouts(shape, route):
    layer = nn.Sequential(nn.Conv2d(shape[1], 8, 3, padding=2), nn.SiLU())
    check_layer(layer, torch.randn(shape), **route)


@pytest.mark.parametrize(("weight", "variance", "x"), [(60, 0, 1e-4), (1e-4, 6e4, 6e4)])
def test_a_batch_norm_in_float16_keeps_its_range(weight, variance, x):
    model = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False).half(), nn.BatchNorm2d(2)).eval()
    model[0].weight.copy_(weight * torch.tensor([1, -0.5, 0.02, 0.03]).view(2, 2, 1, 1))
    model[1].running_var.fill_(variance)
    model[1].weight.fill_(4)
    x = torch.full((1, 2, 3, 3), x).half()
    fast = build(model, (x,), kernels=1, freeze=True)
    assert_same(fast(x), model(x), rtol=2e-3, atol=0)


# Networks


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
        tensor.uniform_(0.5, 1.5)
    return layer


class Inverted(nn.Module):
    """A block of EfficientNet's, with a squeeze and an excitation."""

    def __init__(self, window):
        super().__init__()
        depthwise = nn.Conv2d(24, 24, window, padding="same", groups=24, bias=False)
        self.body = nn.Sequential(nn.Conv2d(8, 24, 1), nn.SiLU(), depthwise, norm(24), nn.ReLU6())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(24, 24, 1), nn.Sigmoid())
        self.project = nn.Conv2d(24, 8, 1)

    def forward(self, x):
        y = self.body(x)
        return x + self.project(y * self.gate(y))


class Next(nn.Module):
    """A block of ConvNeXt's."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(8, 8, 7, padding=3, groups=8)
        self.mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x):
        return x + self.mlp(self.mix(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Hourglass(nn.Module):
    """A level of a UNet."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 16, 3, padding=1))
        self.up = nn.Sequential(nn.GroupNorm(2, 16), nn.SiLU(), nn.Upsample(scale_factor=2))
        self.join = nn.Sequential(nn.GroupNorm(3, 24), nn.Conv2d(24, 8, 3, padding=1))
        self.again = nn.Sequential(nn.AvgPool2d(2), nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.ReLU())

    def forward(self, x):
        return self.again(self.join(torch.cat([x, self.up(self.down(x))], 1)))


BLOCKS = {
    "inverted 3x3": lambda: Inverted(3),
    "inverted 5x5": lambda: Inverted(5),
    "next": Next,
    "hourglass": Hourglass,
}


def network(block):
    stem = nn.Conv2d(3, 8, 3, padding=1), norm(8), nn.ReLU()
    return nn.Sequential(*stem, BLOCKS[block](), nn.Conv2d(8, 5, 1)).eval()


def stored_types(folder):
    """Of each tensor that a kernel makes."""
    (path,) = folder.glob("*/*-fuse.mlir")
    with ir_context():
        module = ir.Module.parse(path.read_text())
        body = [op for kernel in program.kernels(module.operation) for op in ops.children(kernel)]
        return [types.tensor_of(op.result) for op in body if op.name == "fx.materialize"]


@pytest.mark.parametrize("block", BLOCKS)
def test_only_a_networks_edges_have_channels_first(block, tmp_path):
    model = network(block)
    x = torch.randn(2, 3, 10, 14)
    fast = check_layer(model, x, freeze=True, dump_dir=tmp_path)
    images = [t for t in stored_types(tmp_path) if t.shape[-2:] in ((10, 14), (5, 7))]
    assert len(images) > 2
    assert [image.shape for image in images if image.strides[-1] == 1] == [(2, 5, 10, 14)]
    assert not any("running" in name for name in fast.state_dict())


def test_a_returned_image_is_stored_again_for_the_next_layer(tmp_path):
    def backbone(x, first, second):
        features = F.conv2d(x, first).relu()
        return features, F.conv2d(features, second, groups=16)

    inputs = torch.randn(1, 8, 6, 7), torch.randn(16, 8, 1, 1), torch.randn(16, 1, 3, 3)
    check(backbone, *inputs, products="fused", dump_dir=tmp_path, tolerance=CLOSE)
    features = [type_ for type_ in stored_types(tmp_path) if type_.shape == (1, 16, 6, 7)]
    assert sorted(type_.strides[1] for type_ in features) == [1, 6 * 7]


@pytest.mark.parametrize("block", ["inverted 5x5", "hourglass"])
def test_a_saved_network_at_other_sizes(block, tmp_path):
    model = network(block)
    shapes = ({0: Dim.DYNAMIC, 2: 2 * Dim("half", min=2, max=64)},)
    fast = build(model, (torch.randn(2, 3, 10, 14),), freeze=True, dynamic_shapes=shapes)
    fxmlir.save(fast, tmp_path / "network.pt2")
    loaded = fxmlir.load(tmp_path / "network.pt2")
    for x in (torch.randn(3, 3, 6, 14), torch.randn(2, 3, 16, 14)):
        with natively():
            assert_same(loaded(x), model(x), **CLOSE)
        assert torch.equal(loaded(x), fast(x))


def test_unfrozen_filters_may_change():
    model = network("inverted 3x3")
    x = torch.randn(1, 3, 6, 6)
    fast = check_layer(model, x)
    for weight in model.parameters():
        weight.mul_(0.5)
    assert_same(fast(x), model(x), **CLOSE)
