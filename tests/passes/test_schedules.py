"""Every schedule, with tails, against eager. Each first checks that its schedule was chosen."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from guard_pages import SIDES, fenced, fenced_results
from harness import (
    TARGETS,
    assert_same,
    build,
    check,
    compare,
    device_of,
    duplicate,
    on_every_target,
)
from torch.export import Dim

from fxmlir import CompileError, targets
from fxmlir.dialects.core import expr
from fxmlir.passes.schedule import scalars

randn = torch.randn


def scheduled(folder):
    """The style and the phase of each nest."""
    text = next(folder.glob("*/*-schedule.mlir")).read_text()
    return [
        (style, int(n)) for n, style in re.findall(r'phase = (\d+) : i64, style = "(\w+)"', text)
    ]


def stays_in_bounds(fast, function, x):
    with fenced_results() as results:
        for results.side in SIDES:
            ours, theirs = fenced(x, results.side), x.clone()
            assert_same((fast(ours), ours), (function(theirs), theirs))


def group_quantise(x):
    groups = (x * x.pow(2).mean(-1, keepdim=True).rsqrt()).unflatten(-1, (-1, 32))
    scale = groups.abs().amax(-1, keepdim=True)
    return (groups / scale).flatten(-2), scale


def centre_in_place(x):
    return x.sub_(x.mean(-1, keepdim=True))


# The function, its input's shape, and the styles and the number of phases that it must get.
SCHEDULES = {
    "flat": (lambda x: (x * 3).tanh() + x, (5, 1031), {"flat"}, 1),
    "flat, broadcast": (lambda x: x * x[:1, :, :1] + x[:, :1], (3, 7, 49), {"flat"}, 1),
    "flat, scalar": (lambda x: x.exp() + 1, (), {"flat"}, 1),
    "flat, strips": (lambda x: x[:, 1:] * x[:, :-1], (2, 9001), {"flat"}, 1),
    "flat, short last axis": (
        lambda x: torch.stack((-x[..., 1::2], x[..., ::2]), -1),
        (5, 70),
        {"flat"},
        1,
    ),
    "flat, concat on an outer axis": (
        lambda x: torch.cat([x, x[:1] * 2, x.exp()], 0),
        (3, 37),
        {"flat"},
        1,
    ),
    "flat, concat on the last axis": (
        lambda x: torch.cat([x[:, 5:], -x[:, :5], x], 1),
        (3, 77),
        {"flat"},
        1,
    ),
    "tiled": (lambda x: x + x.transpose(1, 2), (2, 77, 77), {"tiled"}, 1),
    "row in registers": (lambda x: x.softmax(-1), (3, 2500), {"rows"}, 1),
    "several short rows": (lambda x: F.layer_norm(x, (37,)), (67, 37), {"rows"}, 1),
    "nested": (group_quantise, (5, 96), {"rows"}, 1),
    "nested, in two stages": (lambda x: x.argmin(1).argmin(0), (32, 12), {"rows"}, 1),
    "nested and wide": (lambda x: group_quantise(x)[1], (256, 32 * 515), {"rows"}, 1),
    "two reduced axes": (
        lambda x: x[:, :, 1:].amax((1, 2)) + x[:, :, 1:].sum((1, 2)),
        (3, 5, 40),
        {"rows"},
        1,
    ),
    "columns": (lambda x: x - x.mean(0), (37, 1100), {"columns"}, 1),
    "columns, in the middle": (lambda x: x.log_softmax(1), (3, 19, 45), {"columns"}, 1),
    "columns, split": (lambda x: (x * 2, x.amax(0), x.var(0)), (700, 45), {"columns"}, 2),
    "columns, in looped chunks": (lambda x: x - x.amax(0), (313 * 128, 3), {"columns"}, 2),
    "wide softmax": (lambda x: (x * 4).log_softmax(-1), (2, 40_003), {"rows"}, 2),
    "wide logsumexp": (lambda x: (x * 4).logsumexp(-1), (2, 40_003), {"rows"}, 2),
    "wide norm": (lambda x: F.layer_norm(x + 3, (40_003,)), (2, 40_003), {"rows"}, 2),
    "wide argmax": (lambda x: x.round().argmax(-1), (2, 40_003), {"rows"}, 3),
    "wide, in place": (centre_in_place, (2, 40_003), {"rows"}, 2),
    "everything, split over two axes": (lambda x: x[:, 1:].mean(), (3, 20_001), {"rows"}, 2),
}


@pytest.mark.parametrize("target", [*TARGETS, "interpret"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule(name, target, tmp_path):
    function, shape, styles, phases = SCHEDULES[name]
    torch.manual_seed(0)
    inputs = (randn(shape),)
    fast = build(function, inputs, target, kernels=1, dump_dir=tmp_path)
    nests = scheduled(tmp_path)
    assert {style for style, _ in nests} == styles
    assert len({phase for _, phase in nests}) == phases
    if target != "cpu":  # the simulator checks every access itself
        compare(fast, function, inputs, target)
    else:
        stays_in_bounds(fast, function, *inputs)


TO_PLANES = {
    "softmax": lambda x: x.permute(0, 3, 1, 2).softmax(1),
    "layer norm": lambda x: F.layer_norm(x, x.shape[3:]).permute(0, 3, 1, 2).contiguous(),
}


@pytest.mark.parametrize("name", TO_PLANES)
def test_lanes_cross_the_pixels_of_planes_whatever_the_batch(name, tmp_path):
    function, x = TO_PLANES[name], randn(3, 7, 9, 21)
    fast = build(function, (x,), "cpu", kernels=1, dump_dir=tmp_path)
    assert {style for style, _ in scheduled(tmp_path)} == {"columns"}
    stays_in_bounds(fast, function, x)
    assert torch.equal(build(function, (x[:1],), "cpu", kernels=1)(x[:1]), fast(x)[:1])


@on_every_target
def test_wide_softmax_with_masked_chunks(target):
    x = randn(4, 40_003)
    x[0] = x[1, :30_000] = -torch.inf
    x[2, 9], x[3, 20_000] = torch.inf, torch.nan

    def f(x):
        return x.softmax(-1), x.logsumexp(-1)

    compare(build(f, (x,), target), f, (x,), target)


@on_every_target
def test_constant_summed_in_uneven_chunks(target):
    def f(x):
        return torch.ones_like(x).sum(0)

    x = randn(257, 18)
    compare(build(f, (x,), target), f, (x,), target, exact=True)


DYNAMIC = {
    "pointwise": lambda x: (x * 2 + x[:1]).sigmoid(),
    "looped rows": lambda x: (x.softmax(-1), x.var(-1, correction=0)),
    "columns": lambda x: x - x.mean(0),
    "everything": lambda x: x.mean() + x.amax(),
    "everything, twice": lambda x: (x.argmax(), x.flatten().softmax(0), x.sub_(x.mean())),
    "concat": lambda x: (torch.cat([x, x * 2], 0), torch.cat([x + 1, x], 1) * 2),
    "views": lambda x: x.T.reshape(-1).flip(0) + x.flatten() * x.shape[1],
    "triangle": lambda x: x.tril() + torch.arange(x.shape[1], device=x.device) / x.shape[0],
    "shifted": lambda x: (x[:, 1:] - x[:, :-1]).abs(),
    "last row": lambda x: x[-1] * x[:, -1:],
}


@on_every_target
@pytest.mark.parametrize("name", DYNAMIC)
def test_one_compile_serves_every_size(name, target, monkeypatch):
    function, sizes = DYNAMIC[name], ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    fast = build(function, (randn(5, 7),), target, dynamic_shapes=sizes)
    monkeypatch.setattr(targets, "build", builds := mock.Mock(wraps=targets.build))
    for shape in [(5, 7), (1, 1), (1, 48), (33, 1), (300, 33), (3, 5003), (5, 7)]:
        if target == "cpu":
            stays_in_bounds(fast, function, randn(shape))
        else:
            compare(fast, function, (randn(shape),), target)
    assert builds.call_count == 0


@on_every_target
@pytest.mark.parametrize("part", [slice(5000, None), slice(None, None, 900)], ids=["tail", "few"])
def test_a_small_part_of_a_dynamic_size_can_be_long(part, target):
    def f(x):
        return x[part].argmin(), x[part].mean(), x[part].softmax(0)

    fast = build(f, (randn(9000),), target, dynamic_shapes=({0: Dim.AUTO},))
    for size in (9000, 5003, 70_000):
        compare(fast, f, (randn(size),), target)


@on_every_target
def test_a_call_that_outgrows_a_short_example_gets_another_schedule(target, monkeypatch):
    """It has the same bits. So it does not matter which sizes a loaded archive sees first."""

    def f(x, y):
        return (x.T * 1.625).sin().contiguous() + y

    def inputs(rows):
        torch.manual_seed(0)
        x, y = randn(70, 40), randn(70, 40)
        return duplicate((x[:rows].T.contiguous(), y[:rows].clone()), device_of(target))

    def record(*args, build=targets.build):
        built.append(build(*args))
        return built[-1]

    built = []
    monkeypatch.setattr(targets, "build", record)
    sizes = ({1: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    fast = build(f, inputs(5), target, kernels=1, dynamic_shapes=sizes)
    few = fast(*inputs(7))
    assert len(built) == 1
    for rows in (16, 70, 3):
        assert_same(fast(*inputs(rows))[:7], few[:rows], exact=True)
    assert [bool(program.interface.tuned_for) for program in built] == [True, False]
    compare(fast, f, inputs(70), target)


def test_kernel_form_is_verified_before_a_back_end_sees_it(monkeypatch):
    def store_astray(buffer, value, at, *rest, store=scalars.store):
        store(buffer, value, at + expr.symbol("nosuch"), *rest)

    monkeypatch.setattr(scalars, "store", store_astray)
    with pytest.raises(CompileError, match=r"left invalid IR: 'kernel\.store' op names 'nosuch'"):
        build(lambda x: x * 1.8125, (randn(9),))


def test_partials_of_unknown_number_are_combined_once(tmp_path):
    """Were each chunk to combine them, the work would be quadratic."""
    sizes = ({0: Dim.DYNAMIC},)
    build(lambda x: x - x.mean(0), (randn(5, 40),), dynamic_shapes=sizes, dump_dir=tmp_path)
    text = next(tmp_path.glob("*/*-schedule.mlir")).read_text()
    assert re.findall(r'axes = \[([^]]*"p"[^]]*)\], extents', text) == ['"i0", "p"']


@pytest.mark.parametrize("target", ["cpu", "simulate", "interpret"])
def test_dynamic_sizes_may_be_zero(target):
    def f(x):
        return x.sum(0), x.sum(1), x.softmax(1), x.mean(), torch.cat([x, x.flip(0)]).roll(1, 0)

    fast = build(f, (randn(5, 7),), target, dynamic_shapes=({0: Dim("a"), 1: Dim("b")},))
    for shape in [(0, 7), (5, 0), (0, 0)]:
        compare(fast, f, (randn(shape),), target)


@on_every_target
@pytest.mark.parametrize("width", [5, 64, 1000, 4096, 40_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_rows_bits_depend_on_no_other_row(width, dtype, target):
    def f(x, w):
        return F.layer_norm(x, (width,)), (x.float() * w).sum(-1), x.softmax(-1)

    x, w = duplicate((randn(19, width).to(dtype), randn(width)), device_of(target))
    many = build(f, (x, w), target)(x, w)
    dynamic = build(f, (x, w), target, dynamic_shapes=({0: Dim.DYNAMIC}, None))
    for fast, rows in ((build(f, (x[:1], w), target), 1), (dynamic, 1), (dynamic, 7)):
        assert_same(fast(x[:rows], w), [result[:rows] for result in many], exact=True)


@on_every_target
@pytest.mark.parametrize("shape", [(3, 70), (300, 45)])
def test_a_columns_bits_depend_on_no_other_column(shape, target):
    def f(x):
        return x.sum(0), x.var(0), x.softmax(0).T

    (x,) = duplicate((randn(shape),), device_of(target))
    many = build(f, (x,), target)(x)
    dynamic = build(f, (x,), target, dynamic_shapes=({1: Dim.DYNAMIC},))
    for fast, count in ((build(f, (x[:, :2].clone(),), target), 2), (dynamic, 2), (dynamic, 37)):
        for got, want in zip(fast(x[:, :count].clone()), many, strict=True):
            assert torch.equal(got, want[:count])


@on_every_target
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((2, 16_000), 1),
        ((2, 400_001), 1),
        ((64, 1100), 0),
        ((40_001, 20), 0),
        ((99, 4, 70), (0, 2)),
    ],
)
def test_long_sums_of_equal_terms_do_not_drift(shape, dim, dynamic, target):
    """Their rounding errors all point one way."""
    x = torch.full(shape, 0.1, device=device_of(target))
    sizes = (dict.fromkeys(range(x.ndim), Dim.DYNAMIC),) if dynamic else None
    fast = build(lambda x: x.sum(dim), (x,), target, dynamic_shapes=sizes)
    torch.testing.assert_close(fast(x).double(), x.double().sum(dim), rtol=5e-7, atol=0)
    x.view(-1)[[0, -1]] = torch.tensor([torch.inf, torch.nan], device=x.device)
    assert_same(fast(x), x.sum(dim))


@on_every_target
def test_nested_sums_count_every_copy_of_an_expanded_row(target):
    def f(x):
        return x.count_nonzero(0).sum(), x.amax(0).sum()

    check(f, torch.tensor([[1.0], [0.0], [3.0]]).expand(3, 4), target=target, exact=True)


def test_rows_kept_on_the_stack_do_not_add_up():
    def f(x):
        return [x[:, i:].sin().softmax(-1) for i in range(10)]

    x, before = randn(1, 16_000), threading.stack_size(512 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert_same(pool.submit(build(f, (x,)), x).result(), f(x))
    finally:
        threading.stack_size(before)


def test_bits_depend_on_neither_the_thread_count_nor_the_run():
    def f(x):
        return x.sum(), x.sum(0), x.softmax(1)

    x, threads = randn(300, 4099), torch.get_num_threads()
    fast, results = build(f, (x,)), []
    try:
        for count in (1, 2, 3, 7, 2, 1):
            torch.set_num_threads(count)
            results.append(fast(x.clone()))
    finally:
        torch.set_num_threads(threads)
    for other in results[1:]:
        assert_same(other, results[0], exact=True)


def test_long_rows_have_the_same_bits_whether_or_not_a_thread_takes_each_alone():
    def f(x):
        y = x.log_softmax(1)
        return y, y.flip(0).amax(1), F.layer_norm(x, x.shape[1:])

    x = randn(17, 40_001)
    fast = build(f, (x,), dynamic_shapes=({0: Dim.DYNAMIC},))
    threads = torch.get_num_threads()
    try:
        for rows in (2, 3, 6, 17):
            results = []
            for count in (1, 2, 3, 5):
                torch.set_num_threads(count)
                results.append(fast(x[:rows]))
            assert_same(results[0], f(x[:rows]))
            for other in results[1:]:
                assert_same(other, results[0], exact=True)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dot_products_with_a_common_operand_have_the_bits_of_one_alone(dtype):
    def f(x, weight):
        return (x.float()[:, None] * weight).sum(-1)

    x = randn(7, 333).to(dtype)
    weight = torch.randint(-127, 128, (13, 333), dtype=torch.int8)
    together = build(f, (x, weight), kernels=1)(x, weight)
    alone = build(f, (x[:1], weight[:2]), kernels=1)
    for row in (0, 6):
        assert_same(together[row, -2:], alone(x[row, None], weight[-2:])[0], exact=True)
    assert_same(together / 1024, f(x, weight) / 1024)


@on_every_target
@pytest.mark.parametrize("width", [32, 128, 192, 200])
def test_bfloat16_rows_in_whole_vectors(width, target):
    """On the CPU these take their lanes out of order. Small integers keep every sum exact."""

    def f(x, w):
        y = x * w + x.sum(-1, keepdim=True) % 3
        turned = torch.cat([-y[:, width // 2 :], y[:, : width // 2]], 1)
        return turned + y, y.amax(-1)

    inputs = tuple(torch.randint(-3, 4, shape).bfloat16() for shape in ((5, width), (width,)))
    compare(build(f, inputs, target), f, inputs, target, rtol=0, atol=0)
