"""`convolution_backward`, alone and in the training step of a network."""

import copy
import math
import random
from dataclasses import dataclass, replace

import pytest
import torch
from harness import assert_same, build, check, device_of, natively, on_every_target, report_of
from profiling import reports
from torch import nn
from torch.export import Dim

import fxmlir

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
FUSED = {"backend": "fxmlir", "options": {"strict": True, "products": "fused"}}


@dataclass(frozen=True)
class Layer:
    """A call gives the gradients that are `wanted`."""

    image: tuple[int, ...]
    weight: tuple[int, ...]
    stride: tuple[int, ...] = (1,)
    padding: tuple[int, ...] = (0,)
    dilation: tuple[int, ...] = (1,)
    groups: int = 1
    output_padding: tuple[int, ...] | None = None  # for a transposed one
    wanted: tuple[bool, ...] = (True, True, True)

    @property
    def geometry(self):
        rank = len(self.image) - 2
        lists = self.stride, self.padding, self.dilation, self.output_padding or (0,)
        *window, extra = (list(each) * (rank // len(each)) for each in lists)
        return *window, self.output_padding is not None, extra, self.groups

    def inputs(self, dtype=torch.float32):
        x = torch.randn(self.image, dtype=torch.float64)
        weight = torch.randn(self.weight, dtype=torch.float64)
        grad = torch.randn(torch.convolution(x, weight, None, *self.geometry).shape)
        return grad.to(dtype), x.to(dtype), weight.to(dtype)

    def gradients(self, grad, x, weight):
        options = [grad.shape[1]], *self.geometry, list(self.wanted)
        found = torch.ops.aten.convolution_backward(grad, x, weight, *options)
        return [each for each, is_wanted in zip(found, self.wanted, strict=True) if is_wanted]


def exact_gradients(layer, inputs):
    return layer.gradients(*(x.double().contiguous() for x in inputs))


def assert_near_exact(fast, layer, inputs):
    """Eager's dtypes, and float64's values to within the rounding of a sum."""
    with natively():
        found = fast(*inputs)
    expected = [x.to(inputs[0].dtype) for x in exact_gradients(layer, inputs)]
    tolerance = CLOSE if inputs[0].dtype is torch.float32 else {}
    assert_same(found, expected, strides=False, **tolerance)
    return found


def check_layer(layer, inputs=None, **options):
    inputs = inputs or layer.inputs()
    fast = build(layer.gradients, inputs, products="fused", **options)
    assert_near_exact(fast, layer, inputs)
    return fast


def with_channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


LAYERS = {
    "1x1": Layer((2, 8, 5, 4), (12, 8, 1, 1)),
    "3x3": Layer((2, 16, 5, 4), (12, 16, 3, 3), padding=(1,)),
    "strided 3x3": Layer((2, 9, 6, 7), (12, 9, 3, 3), (2,), (1,)),
    "depthwise": Layer((2, 20, 7, 6), (20, 1, 3, 3), (2,), (1,), groups=20),
    "transposed": Layer((2, 8, 3, 4), (8, 6, 4, 4), (2,), (1,), output_padding=(1, 0)),
}
MORE_LAYERS = {
    "strided 1x1": Layer((2, 8, 5, 4), (12, 8, 1, 1), (2,)),
    "stem": Layer((2, 3, 12, 11), (8, 3, 7, 7), (2,), (3,)),
    "patches": Layer((1, 3, 8, 13), (8, 3, 4, 4), (4,)),
    "dilated": Layer((2, 3, 6, 5), (8, 3, 2, 3), (2, 1), (1, 3), (1, 2)),
    "grouped": Layer((2, 32, 5, 6), (18, 16, 3, 3), (2,), (1,), groups=2),
    "few filters": Layer((1, 16, 5, 6), (2, 16, 3, 3), padding=(1,)),
    "1-d": Layer((2, 8, 9), (6, 8, 3), (2,), (1,)),
    "3-d": Layer((2, 8, 3, 4, 3), (6, 8, 2, 3, 2), (1, 2, 1), (1,)),
    "depthwise 7x7": Layer((2, 8, 5, 14), (8, 1, 7, 7), padding=(3,), groups=8),
    "two filters each": Layer((1, 4, 7, 7), (8, 1, 3, 3), groups=4),
    "transposed depthwise": Layer((1, 4, 5, 4), (4, 1, 4, 4), (2,), (1,), (1,), 4, (0,)),
    "a sum for each image": Layer((3, 16, 24, 24), (4, 16, 3, 3), padding=(1,)),
}
EVERY_LAYER = [*LAYERS, *(pytest.param(name, marks=pytest.mark.sweep) for name in MORE_LAYERS)]
LAYERS |= MORE_LAYERS


@pytest.mark.parametrize(
    "layout", [torch.clone, pytest.param(with_channels_last, marks=pytest.mark.sweep)]
)
@pytest.mark.parametrize("name", EVERY_LAYER)
def test_a_layer_with_eagers_strides(name, layout):
    layer = LAYERS[name]
    inputs = tuple(map(layout, layer.inputs()))
    fast = check_layer(layer, inputs)
    is_traced_truly = name != "3-d" or layout is torch.clone  # oneDNN keeps what tracing does not
    assert_same(fast(*inputs), layer.gradients(*inputs), strides=is_traced_truly, **CLOSE)


def random_layer(rng):
    rank = rng.choice([1, 2, 2, 3])
    groups = rng.choice([1, 1, 2, 5])

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    narrow = rng.choice([1, 1, 2, 3, 9, 16])
    wide = rng.choice([1, 2, 3, 9, 16, 17, 32] if groups == 1 or narrow == 1 else [9, 16, 17])
    weight = (groups * wide, narrow, *each(1, 2, 3, 5))
    stride = each(1, 1, 2, 3)
    wanted = (True, rng.random() < 0.8, rng.random() < 0.5)
    extra = tuple(map(rng.randrange, stride)) if rng.random() < 0.3 else None
    image = (rng.choice([1, 2, 3]), groups * (wide if extra else narrow), *each(1, 4, 7, 10))
    return Layer(image, weight, stride, each(0, 1, 2, 4), each(1, 1, 2, 3), groups, extra, wanted)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(200))
def test_a_random_layer(seed):
    rng = random.Random(seed)
    while True:
        layer = random_layer(rng)
        try:
            inputs = layer.inputs(rng.choice([torch.float32, torch.bfloat16, torch.float64]))
        except RuntimeError:  # its window is larger than its input
            continue
        if inputs[0].numel():
            break
    check_layer(layer, [rng.choice([torch.clone, with_channels_last])(x) for x in inputs])


@pytest.mark.parametrize(
    "wanted", [(True, False, False), (False, True, False), (False, False, True)]
)
def test_only_what_is_wanted(wanted):
    check_layer(replace(LAYERS["1x1"], wanted=wanted))


@pytest.mark.parametrize(
    "dtype",
    [
        torch.bfloat16,
        *(pytest.param(x, marks=pytest.mark.sweep) for x in (torch.half, torch.double)),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["3x3", "depthwise"])
def test_a_sum_is_rounded_once(name, dtype):
    check_layer(LAYERS[name], LAYERS[name].inputs(dtype))


@pytest.mark.sweep
@pytest.mark.parametrize("layout", [torch.clone, with_channels_last])
@pytest.mark.parametrize(
    "layer",
    [
        Layer((8, 16, 96, 96), (16, 16, 3, 3), padding=(1,)),
        Layer((8, 3, 160, 160), (16, 3, 7, 7), (2,), (3,)),
        Layer((64, 128, 14, 14), (128, 128, 1, 1)),
        Layer((8, 256, 7, 7), (256, 256, 3, 3), padding=(1,)),
        Layer((8, 32, 96, 96), (32, 1, 3, 3), padding=(1,), groups=32),
        Layer((8, 32, 56, 56), (32, 1, 7, 7), padding=(3,), groups=32),
    ],
    ids=lambda layer: "x".join(map(str, layer.weight)),
)
def test_long_sums_are_as_accurate_as_eagers(layer, layout):
    inputs = [layout(x + 0.5) for x in layer.inputs()]
    fast = build(layer.gradients, inputs, products="fused")
    results = fast(*inputs), layer.gradients(*inputs), exact_gradients(layer, inputs)
    for ours, eagers, exact in zip(*results, strict=True):
        assert (ours - exact).norm() <= 2 * (eagers - exact).norm()


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["3x3", "strided 3x3", "stem", "depthwise"])
def test_a_nan_in_the_input_reaches_just_the_taps_that_read_it(name):
    layer = LAYERS[name]
    grad, x, weight = layer.inputs()
    x[0, 0, 0, 0] = math.nan
    x[-1, -1, -1, -1] = math.inf
    check_layer(layer, (grad, x, weight))


@on_every_target
@pytest.mark.parametrize(
    ("stride", "padding"), [(1, 3), pytest.param(6, 1, marks=pytest.mark.sweep)]
)
def test_a_short_depthwise_conv1d_is_fused_by_default(stride, padding, target):
    layer = Layer((2, 24, 30), (24, 1, 6 if stride > 1 else 4), (stride,), (padding,), groups=24)
    inputs = [x.to(device_of(target)) for x in layer.inputs()]
    check(layer.gradients, *inputs, target=target, tolerance=CLOSE)


@pytest.mark.parametrize(
    ("layer", "options", "reason"),
    [
        (LAYERS["3x3"], {}, "PyTorch has a better kernel"),
        (LAYERS["3x3"], {"products": "fused", "target": "simulate"}, "PyTorch has a better kernel"),
        (
            Layer((1, 8, 4, 4), (8, 4, 3, 3), groups=2),
            {"products": "fused"},
            "groups of 4 channels",
        ),
    ],
    ids=["default", "gpu", "narrow groups"],
)
def test_otherwise_it_is_pytorchs(layer, options, reason):
    inputs = layer.inputs()
    fast = fxmlir.compile(layer.gradients, inputs, strict=True, **options)
    (entry,) = report_of(fast).native
    assert reason in entry.reason
    assert_same(fast(*inputs), layer.gradients(*inputs), exact=True)


def test_a_gradient_of_another_shape_is_an_error():
    layer = LAYERS["3x3"]
    grad, x, weight = layer.inputs(torch.float64)
    inputs = grad[:, :, 1:].contiguous(), x, weight
    with pytest.raises(RuntimeError):
        fxmlir.compile(layer.gradients, inputs, products="fused")(*inputs)


@pytest.mark.sweep
def test_saving_with_a_dynamic_batch(tmp_path):
    layer = LAYERS["a sum for each image"]
    batch = {0: Dim("batch", min=2)}
    fxmlir.save(check_layer(layer, dynamic_shapes=(batch, batch, None)), tmp_path / "layer.pt2")
    larger = replace(layer, image=(5, *layer.image[1:]))
    assert_near_exact(fxmlir.load(tmp_path / "layer.pt2"), larger, larger.inputs())


# Training steps


def step(model, function, x):
    model.zero_grad()
    x = x.clone().requires_grad_()
    result = function(x)
    result.square().sum().backward()
    return result, x.grad, [weight.grad for weight in model.parameters()]


def assert_same_steps(model, images, **options):
    """In one forward graph and one backward graph, which leave nothing to PyTorch."""
    torch.compiler.reset()
    ours = copy.deepcopy(model)
    fast = torch.compile(ours, **FUSED, **options)
    with reports() as found:
        for x in images:
            assert_same(step(ours, fast, x), step(model, model, x))
    assert [(report.native, report.host_steps) for report in found] == [((), ())] * 2


DYNAMIC = {
    "strided": lambda: nn.Conv2d(16, 12, 3, 2, 1),
    "stem": lambda: nn.Conv2d(3, 8, 7, 2, 3),
    "patches": lambda: nn.Conv2d(3, 8, 4, 4),
    "3x3": lambda: nn.Conv2d(9, 12, 3, padding=1),
    "strided 1x1": lambda: nn.Conv2d(8, 12, 1, 2),
    "depthwise": lambda: nn.Conv2d(20, 20, 3, 2, 1, groups=20),
    "depthwise 7x7": lambda: nn.Conv2d(8, 8, 7, padding=3, groups=8),
    "transposed": lambda: nn.ConvTranspose2d(16, 6, 3, 2, 1, 1),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_sizes(name):
    layer = DYNAMIC[name]().double()
    sizes = [(2, 13, 14), (5, 10, 11), (4, 17, 19)]
    images = [torch.randn(n, layer.in_channels, h, w).double() for n, h, w in sizes]
    assert_same_steps(layer, images, dynamic=True)


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def normed(*args, **options):
    layer = nn.Conv2d(*args, bias=False, **options)
    return layer, nn.BatchNorm2d(layer.out_channels)


def network():
    stem = *normed(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    block = Residual(*normed(16, 16, 3, padding=1, groups=16), nn.ReLU6(), *normed(16, 16, 1))
    return nn.Sequential(*stem, block, nn.Conv2d(16, 5, 3, 2, 1)).double()


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_network(memory_format, dynamic):
    shapes = [(2, 3, 12, 14), (4, 3, 17, 11)][: 1 + dynamic]
    images = [torch.randn(shape).double().to(memory_format=memory_format) for shape in shapes]
    assert_same_steps(network().to(memory_format=memory_format), images, dynamic=dynamic)


def test_images_are_saved_with_channels_last():
    torch.compiler.reset()
    model = nn.Sequential(*normed(8, 16, 1), nn.ReLU(), nn.Conv2d(16, 5, 1)).double()
    ours = copy.deepcopy(model)
    x = torch.randn(2, 8, 5, 6).double()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = step(ours, torch.compile(ours, **FUSED), x)
    assert_same(found, step(model, model, x))
    images = [t for t in saved if t.shape == (2, 16, 5, 6)]
    assert images
    assert all(t.stride(1) == 1 for t in images)
