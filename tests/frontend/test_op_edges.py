"""Where tracing and PyTorch's decompositions part from eager: strides, ranks and checks."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
from harness import (
    assert_same,
    build,
    check,
    compare,
    duplicate,
    native_ops,
    on_every_target,
    report_of,
)
from torch import randn
from torch.export import Dim

import fxmlir

without_a_device_assert = pytest.mark.parametrize("target", ["cpu", "simulate"])


def through_dynamo(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="fxmlir", fullgraph=True, options={"strict": True})


def images(*shape):
    return randn(shape).contiguous(memory_format=torch.channels_last)


def column_major(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


LAYOUTS = {
    "roll": (lambda x: x.roll(1, 2), images(2, 5, 3, 4)),
    "roll twice": (lambda x: torch.roll(x, shifts=(1, -2), dims=(1, 3)), images(2, 5, 3, 4)),
    "roll all the way": (lambda x: x.roll(3, 2), images(2, 5, 3, 4)),
    "roll flat": (lambda x: x.roll(1), images(2, 5, 3, 4)),
    "fftshift": (torch.fft.fftshift, images(2, 4, 5, 6)),
    "nearest": (lambda x: F.interpolate(x, 6), column_major(randn(2, 3, 4))),
    "one_hot": (lambda x: F.one_hot(x, 5), column_major(torch.randint(5, (3, 4)))),
    "index": (lambda x, i: x[:, i], randn(2, 5, 3), column_major(torch.randint(5, (3, 4)))),
    "indices apart": (
        lambda x, i: x[i, :, i[0]],
        images(5, 2, 5, 3),
        column_major(torch.randint(5, (3, 4))),
    ),
    "ldexp": (torch.ldexp, randn(4, 1, 5), column_major(randn(3, 5))),
    "copysign": (torch.copysign, column_major(randn(3, 4)), randn(3, 4)),
    "floor_divide": (lambda x, y: x // y, column_major(randn(3, 4)), randn(3, 4)),
    "binary_cross_entropy": (
        lambda x, y: F.binary_cross_entropy(x, y, reduction="none"),
        column_major(torch.rand(3, 4)),
        torch.rand(3, 4),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_results_have_eagers_strides(name):
    op, *inputs = LAYOUTS[name]

    def function(*tensors):
        y = op(*tensors)
        return y, y.as_strided((6,), (1,)) * 2

    check(function, *inputs, native=None)
    assert_same(through_dynamo(function)(*inputs), function(*inputs))


def chosen(x, table):
    positions = (x > 0).nonzero().squeeze()
    return positions * 2, x[x > 0].squeeze(0).unsqueeze(0), table.index_select(0, positions).exp()


@pytest.mark.parametrize("through", ["export", "archive", "dynamo"])
def test_squeeze_of_a_size_from_data(through):
    x, table = torch.tensor([1.0, -1.0, 2.0]), randn(3, 4)
    if through == "dynamo":
        fast = through_dynamo(chosen)
    else:
        fast = build(chosen, (x, table), native=None)
        reasons = {entry.op: entry.reason for entry in report_of(fast).native}
        assert "rank is unknown" in reasons["aten.mul.Tensor"]
        assert "aten.exp.default" not in reasons
    if through == "archive":
        fxmlir.save(fast, stream := io.BytesIO())
        fast = fxmlir.load(io.BytesIO(stream.getvalue()))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for shift in (0, 1.5, 5, -2, 1.5, 1.5):
            assert_same(fast(x - shift, table), chosen(x - shift, table))


def test_squeeze_of_another_dimension_stays_fused():
    check(lambda x: (x > 0).nonzero().squeeze(1) * 2, randn(5), native=["nonzero"])


@without_a_device_assert
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.sweep)], ids=str
)
def test_binary_cross_entropy_takes_probabilities(dtype, target):
    inputs = torch.rand(5, 9).to(dtype), torch.rand(5, 9).to(dtype)
    inputs[0][0, :2] = torch.tensor([0, 1])
    shapes = [{0: Dim("rows")}] * 2

    def loss(x, y):
        return F.binary_cross_entropy(x, y)

    fast = build(loss, inputs, target, dynamic_shapes=shapes, kernels=1)
    compare(fast, loss, inputs, target)
    for position in (0, 1):
        for bad in (-0.01, 1.01, math.nan):
            given = duplicate(inputs)
            given[position][4, 8] = bad
            for function in (loss, fast):
                with pytest.raises(RuntimeError, match="between 0 and 1"):
                    function(*given)


@without_a_device_assert
def test_multilabel_margin_loss_checks_every_label(target):
    x, labels = randn(2, 4), torch.tensor([[3, 0, -1, 1], [1, -1, -1, 0]])
    fast = check(lambda x, y: F.multilabel_margin_loss(x, y), x, labels, target=target)
    for bad in (-2, 4):
        labels[1, 3] = bad
        for function in (F.multilabel_margin_loss, fast):
            with pytest.raises(RuntimeError, match="out of range"):
                function(x, labels)


@without_a_device_assert
@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        (torch.float16, [-65504.0, -math.inf, math.nan], [-1e9, 65536.0]),
        (torch.int8, [127.0, -2.5], [200.0, math.inf, math.nan]),
        (torch.uint8, [255, -1], [256, -256]),
    ],
    ids=str,
)
def test_a_fill_value_must_fit(dtype, good, bad, target):
    def by_mask(x, value):
        return x.masked_fill(x > 2, value)

    def by_index(x, value):
        return x.index_fill(0, torch.arange(2), value)

    x = torch.arange(6).to(dtype)
    for function in (by_mask, by_index):
        fast = build(function, (x, torch.tensor(good[0])), target)
        for value in map(torch.tensor, good):
            assert_same(fast(x, value), function(x, value), exact=True)
        for value in map(torch.tensor, bad):
            with pytest.raises(RuntimeError, match="overflow"):
                function(x, value)
            with pytest.raises(RuntimeError, match="must fit"):
                fast(x, value)


def changing(change):
    def function(x):
        before = x + 1
        change(x)
        return before, x * 2

    return function


CHANGES = {
    "squeeze_": lambda x: x.squeeze_(1),
    "transpose_": lambda x: x.transpose_(0, 2),
    "as_strided_": lambda x: x.as_strided_((2, 2), (1, 2)),
    "set_": lambda x: x.set_(x * 3),
    "there and back": lambda x: x.unsqueeze_(0).squeeze_(0),
    "its own data": lambda x: setattr(x, "data", x.float()),
}
REFUSED = {
    "unsqueeze_": lambda x: x.unsqueeze_(0),
    "resize_": lambda x: x.resize_(1, 1, 2, 2, 3),
    "data": lambda x: setattr(x, "data", x * 3),
}


@pytest.mark.parametrize("name", CHANGES)
def test_an_inputs_metadata_changes_as_in_eager(name):
    function = changing(CHANGES[name])
    fast = build(function, (randn(3, 1, 4),), native=None)
    for _ in range(4):
        x = randn(3, 1, 4)
        ours, theirs = x.clone(), x.clone()
        assert_same((fast(ours), ours), (function(theirs), theirs))


@pytest.mark.parametrize("name", REFUSED)
def test_a_change_that_export_cannot_trace_is_refused(name):
    function, x = changing(REFUSED[name]), randn(3, 1, 4)
    with pytest.raises(fxmlir.CompileError, match=rf"test_op_edges.py:\d+: error: .*{name}`"):
        fxmlir.compile(function, (x,))
    ours, theirs = x.clone(), x.clone()
    fast = torch.compile(function, backend="fxmlir", options={"strict": True})
    assert_same((fast(ours), ours), (function(theirs), theirs))


@on_every_target
def test_a_dimension_may_be_added_to_an_intermediate(target):
    fast = check(lambda x: (x + 1).unsqueeze_(0) * 2, randn(3, 4), target=target, native=None)
    assert native_ops(fast) == ["aten.unsqueeze_.default"]
