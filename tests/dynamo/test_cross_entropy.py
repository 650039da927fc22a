"""A linear layer and its cross-entropy, in blocks of rows."""

import logging

import pytest
import torch
import torch.nn.functional as F
from accuracy import randn
from profiling import reports

from fxmlir.dynamo.cross_entropy import matching
from fxmlir.tools.bench.serving import peak_megabytes

OPTIONS = {"strict": True, "products": "fused"}
CLASSES = 50


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, caplog, request):
    torch.compiler.reset()
    caplog.set_level(logging.INFO, "fxmlir")
    if "real_blocks" not in request.node.name:
        monkeypatch.setattr(matching, "_BLOCK_BYTES", 2000)
        monkeypatch.setattr(matching, "_FEWEST_ROWS", 4)
        monkeypatch.setattr(matching, "_MOST_BLOCKS", 2)


def operands(tokens=11, classes=CLASSES, depth=24):
    target = torch.randint(classes, (2, tokens), generator=torch.Generator().manual_seed(0))
    target[0, :2] = -100
    return randn(2, tokens, depth), randn(classes, depth) / depth**0.5, randn(classes), target


def results(function, given, trained=3, autocast=False):
    given = [x.clone().requires_grad_(at < trained) for at, x in enumerate(given)]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = function(*given)
    loss.backward(randn(*loss.shape).abs() + 1)
    return [loss, *(x.grad for x in given if x.grad is not None)]


def assert_as_accurate(fast, function, given, **how):
    truths = results(function, [x.double() if x.is_floating_point() else x for x in given], **how)
    found = results(fast, given, **how), results(function, given, **how)
    for got, want, truth in zip(*found, truths, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        rounding = torch.finfo(want.dtype).eps * truth.norm()
        assert (got - truth).norm() <= 2 * max((want - truth).norm(), rounding)


def shifted(x, w, b, target):
    logits = F.linear(x, w, b)[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), target[:, 1:].flatten())


def smoothed(x, w, b, target):
    logits = (x @ w.T).transpose(1, 2)
    return F.cross_entropy(logits, target, reduction="sum", label_smoothing=0.2)


def of_each_row(x, w, b, target):
    return F.cross_entropy(F.linear(x, w, b).permute(0, 2, 1), target, reduction="none")


@pytest.mark.parametrize(
    ("function", "how", "more"),
    [
        (shifted, {"autocast": True}, {}),
        (smoothed, {}, {}),
        (of_each_row, {"trained": 1}, {}),
        pytest.param(shifted, {}, {}, marks=pytest.mark.sweep),
        pytest.param(shifted, {}, {"target": "simulate"}, marks=pytest.mark.sweep),
    ],
)
def test_the_loss_and_its_gradients(function, how, more, caplog):
    fast = torch.compile(function, backend="fxmlir", options=OPTIONS | more)
    with reports() as found:
        assert_as_accurate(fast, function, operands(), **how)
    assert "works in 2 blocks of rows" in caplog.text
    assert {entry.op for report in found for entry in report.native} <= (
        {"aten.mm.default", "aten.addmm.default"} if more else set()
    )


@pytest.mark.sweep
def test_dynamic_sizes(caplog):
    fast = torch.compile(shifted, backend="fxmlir", options=OPTIONS, dynamic=True)
    for tokens in (12, 19, 30):
        assert_as_accurate(fast, shifted, operands(tokens))
    assert caplog.text.count("works in 2 blocks of rows") == 1


def test_odd_targets_and_logits_act_as_in_eager():
    fast = torch.compile(smoothed, backend="fxmlir", options=OPTIONS)
    x, w, b, target = operands()
    x[0, 0, 0] = torch.nan  # in a row that is ignored
    for given in ((x, w, b, target), (x, w, b, torch.full_like(target, -100))):
        torch.testing.assert_close(results(fast, given), results(smoothed, given), equal_nan=True)
    for bad in (-1, CLASSES):
        target[1, 5] = bad
        with pytest.raises(IndexError):
            results(fast, (x, w, b, target))


def returned(x, w, b, target):
    logits = F.linear(x, w, b).flatten(0, 1)
    return F.cross_entropy(logits, target.flatten()) + logits.sum()


def overwritten(x, w, b, target):
    x = x * 2
    logits = F.linear(x, w.detach())
    x.zero_()
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def of_some_classes(x, w, b, target):
    return F.cross_entropy(F.linear(x, w)[..., 1:].flatten(0, 1), target.flatten().clamp(max=9))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (returned, "have another use"),
        (overwritten, "other arithmetic"),
        (of_some_classes, "not a linear layer's"),
        (of_each_row, "a scale of its own"),
    ],
)
def test_what_is_left_as_it_is(function, reason, caplog):
    def only_rewritten(graph, inputs):
        matching.before_tracing(graph)
        return graph

    assert_as_accurate(torch.compile(function, backend=only_rewritten), function, operands())
    assert reason in caplog.text


@pytest.mark.sweep
def test_real_blocks_take_turns_in_memory():
    given = operands(tokens=1025, classes=16_000, depth=32)
    fast = torch.compile(shifted, backend="fxmlir", options=OPTIONS)
    assert_as_accurate(fast, shifted, given)
    logits = 4 * 2048 * 16_000 / 2**20
    assert peak_megabytes(lambda: results(fast, given)) < logits / 2
