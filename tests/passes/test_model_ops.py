"""Ops that many of the libraries' models have, at the sizes of their examples and at others."""

import functools
import io
import math

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, build, check, compare, on_every_target, report_of
from torch import randn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import fxmlir

AUTO = Dim.AUTO
swept = functools.partial(pytest.param, marks=pytest.mark.sweep)
in_both_layouts = pytest.mark.parametrize(
    "layout", [swept(torch.contiguous_format), torch.channels_last], ids=str
)


def reasons(function, *inputs, **options):
    fast = fxmlir.compile(function, inputs, strict=True, **options)
    compare(fast, function, inputs)
    return [entry.reason for entry in report_of(fast).native]


@on_every_target
@pytest.mark.parametrize(("bins", "low", "high"), [swept(8, 0, 7), (37, -1.3, 2.1)])
def test_histc(bins, low, high, target):
    def counts(x):
        return torch.histc(x, bins, low, high)

    edges = torch.linspace(low, high, bins + 1)
    near = [edges.nextafter(torch.tensor(side)) for side in (-math.inf, math.inf)]
    odd = torch.tensor([math.nan, math.inf, -math.inf])
    x = torch.cat([edges, *near, odd, torch.arange(8), randn(200) * 3])
    fast = build(counts, (x,), target, dynamic_shapes=({0: AUTO},))
    for given in (x, x[:1], x[:0], x.repeat(9)):
        compare(fast, counts, (given,), target, exact=True)


def test_histc_leaves_a_range_from_data_and_many_bins():
    assert reasons(lambda x: x.histc(4), randn(9)) == ["its range depends on data"]
    assert "128 bins" in reasons(lambda x: x.histc(300, 0, 1), randn(9))[0]


@on_every_target
@pytest.mark.parametrize(("dtype", "dim"), [(torch.int64, -1), swept(torch.uint8, 0)], ids=str)
def test_sort_of_short_rows(dtype, dim, target):
    def ordered(x):
        return x.sort(dim=dim, stable=True), x.argsort(dim=dim, descending=True, stable=True)

    def integers(*shape):
        x = torch.randint(-4, 4, shape).to(dtype)
        x[0, 0], x[-1, -1] = torch.iinfo(dtype).max, torch.iinfo(dtype).min
        return x

    shapes = ({0: Dim("rows", max=64), 1: Dim("columns", max=64)},)
    fast = build(ordered, (integers(5, 12),), target, dynamic_shapes=shapes)
    for shape in ((5, 12), (1, 1), (2, 64)):
        compare(fast, ordered, (integers(*shape),), target, exact=True)


def test_sort_leaves_rows_that_can_be_long():
    x = torch.randint(9, (8,))
    (reason,) = reasons(lambda x: x.sort(), x, dynamic_shapes=({0: AUTO},))
    assert "more than 64" in reason


@on_every_target
def test_slice_scatter_with_a_step(target):
    def spread(x):
        return (
            x.slice_scatter(x[:, 1::2] * 2, 1, 1, None, 2),
            x.slice_scatter(x[-5:-1:3] + 1, 0, -5, -1, 3),
            torch.ops.aten.slice_backward(x[:, ::3], x.shape, 1, 0, 2**63 - 1, 3),
        )

    fast = build(spread, (randn(7, 10),), target, dynamic_shapes=({0: AUTO, 1: AUTO},))
    for shape in ((7, 10), (9, 35)):
        compare(fast, spread, (randn(shape),), target, exact=True)


def test_slice_scatter_of_nothing():
    def spread(x):
        return x.slice_scatter(x[1::2] + 1, 0, 1, None, 2) * 2

    fast = fxmlir.fuse(make_fx(spread, tracing_mode="symbolic")(randn(8)), strict=True)[0]
    assert not report_of(fast).native
    compare(fast, spread, (randn(1),), exact=True)


@on_every_target
def test_copy_into_a_slice(target):
    """As AOTAutograd writes `x[:, ::2] = y`: the copy has the slice's strides, gaps and all."""

    def assigned(x, y):
        part = torch.ops.aten.copy(x[:, ::2], y.sin())
        return x.slice_scatter(part, 1, 0, None, 2)

    def returned(x, y):
        part = torch.ops.aten.copy(x[:, ::2], y.sin())
        return part, part * 2

    check(assigned, randn(3, 8), randn(4), target=target, kernels=1)
    check(returned, randn(3, 8), randn(4), target=target, native=["copy"])


@on_every_target
@in_both_layouts
def test_bilinear_upsampling(layout, target):
    def resized(x):
        return (
            F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.interpolate(x, (13, 3), mode="bilinear", align_corners=True),
            F.interpolate(x, (5, 301), mode="bilinear"),
        )

    def images(*shape):
        return (randn(shape).contiguous(memory_format=layout),)

    fast = build(resized, images(2, 4, 6, 7), target, dynamic_shapes=({2: AUTO, 3: AUTO},))
    for sides in ((6, 7), (5, 3), (2, 131)):
        compare(fast, resized, images(2, 4, *sides), target)


@on_every_target
def test_bilinear_upsampling_ignores_a_scale_that_changes_no_size(target):
    def resized(x):
        return F.interpolate(x, scale_factor=1.125, mode="bilinear")

    check(resized, randn(1, 2, 5, 7), target=target, exact=True)


@on_every_target
@in_both_layouts
def test_instance_norm(layout, target):
    def normed(x, weight, bias):
        return F.instance_norm(x), F.instance_norm(x, None, None, weight, bias).relu()

    def inputs(*shape):
        return randn(shape).contiguous(memory_format=layout), randn(4), randn(4)

    shapes = {0: AUTO, 2: AUTO}, None, None
    fast = build(normed, inputs(2, 4, 6, 7), target, dynamic_shapes=shapes)
    for shape in ((2, 4, 6, 7), (3, 4, 2, 7)):
        compare(fast, normed, inputs(*shape), target)


@on_every_target
def test_one_hot(target):
    def spread(x):
        return F.one_hot(x, 5) * 0.5

    fast = build(spread, (torch.randint(5, (3, 2)),), target, dynamic_shapes=({0: AUTO},))
    compare(fast, spread, (torch.randint(5, (7, 2)),), target, exact=True)
    for bad in (-1, 5) if target != "cuda" else ():
        with pytest.raises(RuntimeError, match="out of range"):
            fast(torch.full((3, 2), bad))


def test_a_constant_channel_with_no_epsilon():
    x = torch.cat([randn(2, 2, 5), torch.ones(2, 1, 5)], 1)
    check(lambda x: F.instance_norm(x, eps=0.0), x)


@on_every_target
def test_dropout_in_place_that_is_off(target):
    def function(x):
        y = F.dropout(x + 1, training=False, inplace=True)
        return y.exp(), F.dropout(x, training=False, inplace=True)

    check(function, randn(3, 5), target=target, kernels=1)


def test_instance_norm_with_running_statistics():
    layer = torch.nn.InstanceNorm1d(4, affine=True, track_running_stats=True)
    layer(randn(2, 4, 9))
    with torch.no_grad():
        check(layer.eval(), randn(2, 4, 9))


def test_saved_and_loaded():
    def function(x, experts):
        y = F.instance_norm(F.interpolate(x, scale_factor=2, mode="bilinear"))
        ordered, order = experts.sort()
        counts = ordered.float().histc(4, 0, 3)
        return y.slice_scatter(y[..., 1::2], 3, 0, None, 2), order, counts

    inputs = randn(2, 3, 4, 4), torch.randint(4, (12,))
    fxmlir.save(build(function, inputs), stream := io.BytesIO())
    compare(fxmlir.load(io.BytesIO(stream.getvalue())), function, inputs)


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
    inputs = torch.full((1,), torch.nan), *inputs[1:]
    assert_same(build(project, inputs, products="fused")(*inputs), project(*inputs))
