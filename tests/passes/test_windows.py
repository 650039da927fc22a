"""Pooling, nearest upsampling, `unfold` and depthwise convolutions, forwards and backwards."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import build, check, compare, on_every_target
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

WINDOWS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "max, ceil": lambda x: F.max_pool2d(x, (2, 3), (3, 2), (0, 1), ceil_mode=True),
    "max, large": lambda x: F.max_pool2d(x, 5, 1, 2, return_indices=True),
    "max, dilated": lambda x: F.max_pool2d(x, 2, 1, 0, (2, 3), return_indices=True),
    "max in 3d": lambda x: F.max_pool3d(x, 2, return_indices=True),
    "average": lambda x: F.avg_pool2d(x, 2),
    "average, ceil": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average, inside": lambda x: F.avg_pool2d(x, 5, 3, 2, count_include_pad=False),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (5, 4)),
    "adaptive, larger": lambda x: F.adaptive_avg_pool2d(x, (17, 7)),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, (5, 9), return_indices=True),
    "nearest": lambda x: F.interpolate(x, scale_factor=(2, 3)),
    "unfold": lambda x: x.unfold(2, 5, 2) * 2,
}


def image(layout=torch.contiguous_format, height=12, width=42):
    torch.manual_seed(0)
    return torch.randint(-9, 9, (2, 8, height, width)).float().contiguous(memory_format=layout)


def layout_for(name, target):
    is_last = (len(name) + (target == "cpu")) % 2 and "3d" not in name
    return torch.channels_last if is_last else torch.contiguous_format


@on_every_target
@pytest.mark.parametrize("name", WINDOWS)
def test_forward(name, target):
    x = image(layout_for(name, target))
    x[0, 0, 3, 4:6], x[1, 1, :4] = math.nan, -math.inf
    check(lambda x: WINDOWS[name](x * 2), x, target=target, kernels=1)


@on_every_target
@pytest.mark.parametrize("name", WINDOWS)
def test_backward(name, target):
    def gradient(x):
        y = tree_leaves(WINDOWS[name](x := x.detach().requires_grad_()))[0]
        return torch.autograd.grad(y, x, y.detach() + 1)

    x = image(layout_for(name + " ", target))
    check(make_fx(gradient)(x.to("cuda" if target == "cuda" else "cpu")), x, target=target)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    "how", [{"size": (7, 100)}, {"scale_factor": 1.7}, {"scale_factor": (1, 41)}]
)
def test_nearest_at_any_scale(mode, how):
    check(lambda x: F.interpolate(x, mode=mode, **how), image(), kernels=1, exact=True)


@on_every_target
@pytest.mark.parametrize("name", ["max", "average, inside", "adaptive", "nearest"])
def test_dynamic_sizes(name, target):
    sizes = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    fast = build(
        WINDOWS[name], (image(height=13, width=43),), target, kernels=1, dynamic_shapes=sizes
    )
    # Torch 2.11 exports a maximum pool only for widths of the example's parity.
    width = 11 if name == "max" and torch.__version__ < "2.12" else 10
    compare(fast, WINDOWS[name], (image(height=19, width=width)[:1],), target)


@on_every_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_causal_convolution_of_a_state_space_model(dtype, target):
    def function(x, weight, bias):
        y = F.conv1d(x.transpose(1, 2), weight, bias, padding=3, groups=48)
        return F.silu(y[..., : x.shape[1]].transpose(1, 2))

    inputs = (torch.randn(shape).to(dtype) for shape in [(2, 30, 48), (48, 1, 4), (48,)])
    check(function, *inputs, target=target, kernels=1)


def test_a_dense_convolution_stays_native():
    check(
        lambda x, w: F.conv1d(x * 2, w),
        torch.randn(2, 4, 9),
        torch.randn(4, 4, 3),
        native=["conv1d"],
    )
