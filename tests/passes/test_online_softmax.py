"""Rows so long that their maximum and their sum of exponentials share a loop."""

import pytest
import torch
from guard_pages import SIDES, fenced
from harness import TARGETS, assert_same, build, device_of
from torch.export import Dim

every_target = pytest.mark.parametrize("target", [*TARGETS, "interpret"])
LEAST = torch.finfo(torch.float32).min


def long_for(target):
    return 270_000 if target == "cpu" else 3000


def build_online(function, x, target, folder, **options):
    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    fast = build(function, (x,), target, dynamic_shapes=sizes, dump_dir=folder, **options)
    assert 'kind = "sum_exp"' in next(folder.glob("*/*-online-softmax.mlir")).read_text()
    return fast


def softmaxes(x):
    return x.softmax(1), x.log_softmax(1), x.logsumexp(1)


@every_target
def test_infinities_nans_and_masked_rows(target, tmp_path):
    x = torch.randn(9, long_for(target) + 3, device=device_of(target))
    x[0] = -torch.inf
    x[1, :-2] = -torch.inf
    x[2, 5:] = -torch.inf
    x[3, [9, 9 + 1024]] = torch.inf  # in one lane
    x[4, -1] = torch.nan
    x[5, 0] = torch.nan
    x[6] = LEAST
    x[7, :2000] = LEAST
    x[8, [7, 8]] = torch.tensor([-LEAST, LEAST], device=x.device)
    assert_same(build_online(softmaxes, x, target, tmp_path)(x), softmaxes(x))


@every_target
def test_rising_and_level_rows_do_not_drift(target, tmp_path):
    """A rising row is the worst for rescaling, and a level one for the sum."""
    length = long_for(target) + 41
    ramp = torch.linspace(0, 1, length, device=device_of(target))
    x = torch.stack([ramp, 9 * ramp, 300 * ramp, -9 * ramp, (ramp > 0.01) * 1.3])

    def total(x):
        return (x - x.amax(1, keepdim=True)).exp().sum(1)

    got = build_online(total, x, target, tmp_path)(x)
    torch.testing.assert_close(got.double(), total(x.double()), rtol=5e-7, atol=0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_rows_bits_depend_on_no_other_row_and_no_earlier_call(dtype, target, tmp_path):
    def f(x):
        return x.log_softmax(1)

    x = (4 * torch.randn(3, long_for(target), device=device_of(target))).to(dtype)
    short = x[:, :100].clone()
    fast = build_online(f, x, target, tmp_path)
    many = fast(x)
    torch.testing.assert_close(many, f(x.double()).to(dtype))
    assert torch.equal(fast(x[1:2]), many[1:2])
    from_short = build(f, (short,), target, dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    assert torch.equal(from_short(short), fast(short))
    assert torch.equal(from_short(x), many)


def test_threads_change_no_bit_and_a_tail_stays_in_bounds(tmp_path):
    x = torch.randn(3, long_for("cpu") + 5)
    fast = build_online(softmaxes, x, "cpu", tmp_path)
    threads = torch.get_num_threads()
    try:
        results = []
        for count, side in zip((1, 3), SIDES, strict=True):
            torch.set_num_threads(count)
            results.append(fast(fenced(x, side)))
    finally:
        torch.set_num_threads(threads)
    assert_same(*results, exact=True)


@pytest.mark.parametrize("target", TARGETS)
def test_a_row_of_two_axes_under_fast_numerics(target, tmp_path):
    def f(x):
        return x[..., 1:].logsumexp((1, 2))

    x = torch.randn(2, long_for(target) // 36, 38, device=device_of(target))
    assert_same(build_online(f, x, target, tmp_path, numerics="fast")(x), f(x))
