"""Graphs on which a compiler's work could grow faster than they do."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from harness import check, compare, report_of
from torch.export import Dim

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.passes.schedule import scalars

both_back_ends = pytest.mark.parametrize("target", ["cpu", "interpret"])


def chain(step, count):
    def f(x):
        for i in range(count):
            x = step(x, i)
        return x

    return f


def numbered(*shape):
    return torch.arange(float(math.prod(shape))).view(shape)


def reasons(fast):
    return {reason for call in report_of(fast).calls for reason in call.boundaries}


def shuffle_channels(x, i):
    batch, channels, *rest = x.shape
    groups = 2 + i % 3
    return x.view(batch, groups, channels // groups, *rest).transpose(1, 2).reshape(x.shape)


SHUFFLES = {
    "permute": (lambda x, i: x.permute(2, 0, 1).reshape(x.shape), 7, (4, 14, 15)),
    "arithmetic between": (lambda x, i: x.t().reshape(x.shape) + 1, 8, (6, 35)),
    "channels": (shuffle_channels, 14, (2, 60, 3)),
    "pad": (lambda x, i: F.pad(x, (1, 0)).flatten()[: x.numel()].view(x.shape), 8, (8, 40)),
}


@pytest.fixture
def index_lengths(monkeypatch):
    """The number of divisions in each index of the kernels that a test schedules."""
    lengths, addressed = [], scalars.addressed

    def measured(name, dtype, leading, indices, at=None, when=()):
        lengths.extend(len(re.findall("//|%", str(e))) for e in (at, *when))
        return addressed(name, dtype, leading, indices, at, when)

    monkeypatch.setattr(scalars, "addressed", measured)
    return lengths


@both_back_ends
@pytest.mark.parametrize("name", SHUFFLES)
def test_long_indices_are_cut(name, target, index_lengths):
    step, count, shape = SHUFFLES[name]
    fast = check(chain(step, count), numbered(*shape), target=target, exact=True)
    assert 0 < max(index_lengths) < 128
    assert len(report_of(fast).calls) <= count // 2
    assert "index expressions would be too long" in str(report_of(fast))


@both_back_ends
def test_long_indices_are_cut_with_dynamic_sizes(target, index_lengths):
    f = chain(lambda x, i: (x + 1).t().reshape(x.shape), 8)
    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    fast = check(f, numbered(6, 35), target=target, exact=True, dynamic_shapes=sizes)
    compare(fast, f, (numbered(4, 9),), target, exact=True)
    assert 0 < max(index_lengths) < 128
    assert reasons(fast) == {"one kernel's index expressions would be too long"}


def test_indices_that_cancel_are_not_cut():
    def there_and_back(x, i):
        return (x.view(4, 6, 5).permute(2, 0, 1) + 1).permute(1, 2, 0).reshape(24, 5)

    check(chain(there_and_back, 12), numbered(24, 5), kernels=1, exact=True)


@both_back_ends
@pytest.mark.parametrize("dynamic", [False, True])
def test_nested_pads_are_cut(dynamic, target):
    f = chain(lambda x, i: F.pad(x, (2, 1), value=i)[:, 1:], 20)
    sizes = ({1: Dim.DYNAMIC},) if dynamic else None
    fast = check(f, numbered(3, 10), target=target, exact=True, dynamic_shapes=sizes)
    assert 1 < len(report_of(fast).calls) <= 4
    assert reasons(fast) == {"one kernel would nest too many pads and concatenations"}


def test_rolls_do_not_double_the_loads_without_end(index_lengths):
    f = chain(lambda x, i: x.roll(3 ** (i % 6), i % 2), 10)
    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    fast = check(f, numbered(50, 300), exact=True, dynamic_shapes=sizes)
    assert 0 < len(index_lengths) < 800
    assert reasons(fast) == {"one kernel would be too large"}


def test_a_proof_does_not_repeat_its_parts(monkeypatch):
    steps, factor_out = [], expr.factor_out
    monkeypatch.setattr(expr, "factor_out", lambda *args: steps.append(1) or factor_out(*args))
    e = expr.symbol("i")
    for _ in range(10):
        e = expr.floordiv(3 * e + 1, expr.symbol("n")) - 1
    assert Ranges().with_indices({"i": 10}).lower(e) is None
    assert len(steps) <= 30


BRANCHES = {
    "sum": (lambda x, n: sum([(x + i).abs() for i in range(n)]), 100),
    "cat": (lambda x, n: torch.cat([x * i for i in range(n)]), 70),
    "reductions": (lambda x, n: sum([(x + i).amax(1) for i in range(n)]), 50),
    "results": (lambda x, n: [x + i for i in range(n)], 50),
}


@pytest.mark.parametrize("target", ["cpu", pytest.param("interpret", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", BRANCHES)
def test_many_branches_share_few_kernels(name, target):
    f, count = BRANCHES[name]
    fast = check(lambda x: f(x, count), numbered(2, 16), target=target, exact=True)
    assert len(report_of(fast).calls) <= count // 10
    assert not any("native op" in reason for reason in reasons(fast))


def test_a_cut_tree_reads_its_input_before_a_later_write():
    def f(x):
        terms = [(x + i).abs() for i in range(80)]
        total = sum(terms)
        x.mul_(2)
        return total + x

    fast = check(f, numbered(2, 16), exact=True)
    assert len(report_of(fast).calls) <= 4
