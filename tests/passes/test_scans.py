"""Scans, and the top few of a row."""

import math

import pytest
import torch
from harness import assert_same, build, check, compare, device_of, on_every_target, report_of
from torch.export import Dim


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def with_edges(*shape, dtype=torch.float32):
    x = torch.randint(-9, 9, shape).to(dtype)
    for value in (math.nan, math.inf, -math.inf):
        x.view(-1)[torch.randint(x.numel(), (2,))] = value
    return x


SCANS = {
    "cumsum": lambda x, dim: (x * 2).cumsum(dim) + 1,
    "cumprod": lambda x, dim: (1 + x / 1000).cumprod(dim),
    "cummax": lambda x, dim: tuple(x.cummax(dim)),
    "cummin": lambda x, dim: (-x).cummin(dim).indices * 2,
    "logcumsumexp": lambda x, dim: x.logcumsumexp(dim) - 1,
}


@on_every_target
@pytest.mark.parametrize(("shape", "dim"), [((9, 77), 1), ((140, 3, 11), 0)])
@pytest.mark.parametrize("name", SCANS)
def test_scans_fuse_with_both_neighbours(name, shape, dim, target):
    check(lambda x: SCANS[name](x, dim), with_edges(*shape), target=target, kernels=1)


@pytest.mark.parametrize("target", ["cpu", "simulate", "interpret"])
def test_a_long_dynamic_sum_is_as_accurate_as_eagers(target):
    fast = build(
        lambda x: x.cumsum(1), (torch.rand(2, 50),), target, dynamic_shapes=({1: Dim("n")},)
    )
    for length in (0, 1, 3, 20_001):
        x = torch.rand(2, length)
        assert_same(fast(x), x.cumsum(1), rtol=1.2e-7, atol=0)


@on_every_target
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.bfloat16, torch.float64])
def test_dtypes(dtype, target):
    check(lambda x: x.cumsum(-1), torch.randint(3, (5, 100)).to(dtype), target=target, exact=True)


@on_every_target
def test_a_scan_among_reductions(target):
    def function(x):
        total = x.softmax(-1).cumsum(-1)
        return total / total[:, -1:], (total < 0.5).sum(-1), total[:, 7]

    check(function, torch.randn(6, 200), target=target, kernels=1)


@on_every_target
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.flip(1).cumsum(1).flip(1),
        lambda x: x.cumsum(0).cumsum(1),
        lambda x: x.cumsum(0) + x.cumsum(0).t(),
        lambda x: x.cumsum(1).view(12, 3, 4).amax(2),
        lambda x: x.view(12, 3, 4).transpose(1, 2).reshape(12, 12).cumsum(1),
        lambda x: torch.cat([x[:, :5] * 2, x, x[:, :1]], 1).cumsum(1),
        lambda x: x[:, :1].expand(12, 40).cumsum(1).sum(0),
        lambda x: x.cumsum_(1),
    ],
)
def test_other_orders_of_reading(function, target):
    check(function, torch.randint(9, (12, 12)).float(), target=target, exact=True)


@on_every_target
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.uint8])
def test_topk_takes_the_first_of_equals(dtype, largest, target):
    x = (
        with_edges(7, 50, dtype=dtype) + 0
        if dtype.is_floating_point
        else torch.randint(-9, 9, (7, 50)).to(dtype)
    )
    fast = build(lambda x: tuple(x.topk(5, largest=largest)), (x,), target, kernels=1)
    x = x.to(device_of(target))
    stable = [part[:, :5] for part in x.sort(stable=True, descending=largest)]
    assert_same(fast(x), stable, exact=True, strides=False)


@on_every_target
def test_topk_with_dynamic_sizes_along_another_dimension(target):
    def function(x):
        return tuple((x * 2).topk(3, 0))

    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    fast = build(function, (torch.randn(9, 20),), target, kernels=1, dynamic_shapes=sizes)
    compare(fast, function, (torch.randn(70, 3),), target, exact=True)


@pytest.mark.parametrize(("shape", "k", "why"), [((2, 99), 40, "top 16"), ((5000,), 2, "4,096")])
def test_what_topk_leaves_to_pytorch(shape, k, why):
    fast = check(lambda x: (x * 2).topk(k).values, torch.randn(shape), native=["topk"])
    assert why in report_of(fast).native[0].reason


@on_every_target
def test_a_scan_across_the_reductions_of_other_scans(target):
    def f(x):
        return (x.cumsum(0) - x.cumsum(0)[-1:]).amax(0).cumsum(0)

    check(f, torch.randint(-3, 4, (17, 70)).float(), target=target, exact=True)
