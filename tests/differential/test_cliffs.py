"""The generated cases have eager's answers, and known cliffs have the schedules that avoid them."""

import re

import pytest
import torch
import torch.nn.functional as F
from guard_pages import SIDES, fenced
from harness import (
    TARGETS,
    assert_same,
    build,
    compare,
    device_of,
    duplicate,
    eager,
    on_every_target,
    report_of,
)
from torch.export import Dim

from fxmlir.tools import cli
from fxmlir.tools.bench import cliffs, counts


def agrees(case, target):
    inputs = case.inputs("cpu")
    fast = case.compile(inputs, target=target)
    got, want = fast(*inputs), eager(cliffs.OPS[case.op], target)(*inputs)
    scale = want.abs().max().item() if want.is_floating_point() else 0
    steps = 2**-7 if torch.bfloat16 in (case.dtype, want.dtype) else 2**-19
    assert_same(got, want, rtol=steps if scale else 0, atol=steps * scale)
    return fast


@pytest.mark.parametrize(
    "numbers", [range(25), pytest.param(range(25, 1000), marks=pytest.mark.sweep)], ids=str
)
def test_generated_cases(numbers):
    cases = [cliffs.Case.draw(5, number) for number in numbers]
    assert sum(bool(report_of(agrees(case, "cpu")).calls) for case in cases) > 0.9 * len(cases)


def schedule_of(function, x, folder):
    compare(build(function, (x,), dump_dir=folder, kernels=1), function, (x,))
    return next(folder.glob("*/*-schedule.mlir")).read_text()


def test_a_short_axis_is_merged_with_its_neighbours(tmp_path):
    x = torch.randn(5, 197, 3).mT
    assert "extents = [2955]" in schedule_of(lambda x: x.relu(), x, tmp_path)


def test_rows_are_stored_as_rows_whatever_they_are_loaded_as(tmp_path):
    x = torch.randn(300, 2).T
    assert 'style = "rows"' in schedule_of(lambda x: x.log_softmax(-1), x, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tails_of_strided_loads_and_stores(dtype):
    def f(x, out):
        out.mT.copy_(x.cumsum(0))
        return x.mT.contiguous() * 2, x + 1

    def inputs(n):
        return torch.randn(20, n).to(dtype), torch.zeros(n + 1, 20, dtype=dtype)[:n]

    dynamic = build(f, inputs(37), dynamic_shapes=({1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}))
    for n in (2, 7, 17, 37):
        compare(dynamic, f, inputs(n))
    compare(build(f, inputs(7)), f, inputs(7))


@on_every_target
def test_a_dynamic_row_has_one_order_for_each_length_whatever_the_example(target):
    shapes = ({1: Dim.DYNAMIC},)
    x = torch.randn(2, 17_000, device="cuda" if target == "cuda" else "cpu")
    short, long = (
        build(lambda x: (x * 3).softmax(-1), (x[:, :n].clone(),), target, dynamic_shapes=shapes)
        for n in (100, 17_000)
    )
    assert torch.equal(short(x), long(x))
    torch.testing.assert_close(long(x), (x * 3).softmax(-1))


def counted(function, x, **options):
    return counts.count("", build(function, (x,), "simulate", **options), (x,))


def test_few_long_dynamic_rows_fill_a_gpu():
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    found = counted(lambda x: x.softmax(-1), torch.empty(4, 128_256), dynamic_shapes=shapes)
    assert found.blocks >= 128 and found.load_bytes > 8


def test_a_long_float64_row_does_not_spill():
    x = torch.empty(4, 16_384, dtype=torch.float64)
    assert counted(lambda x: torch.nn.functional.layer_norm(x, (16_384,)), x).spilled == 0


def test_counts_see_a_stride():
    plain, strided = (counted(lambda x: x + 1, torch.empty(1 << 21)[::step]) for step in (1, 4))
    assert (plain.load_bytes, plain.sectors, strided.load_bytes, strided.sectors) == (16, 1, 4, 4)
    assert plain.instructions < strided.instructions < 10


@pytest.mark.parametrize(("flags", "heading"), [([], "vs eager"), (["--count"], "registers")])
def test_the_command(flags, heading, capsys):
    cli.main(["bench", "cliffs", "--cases", "2", "--seed", "3", *flags])
    out = capsys.readouterr().out
    assert heading in out and all(str(cliffs.Case.draw(3, n)) in out for n in range(2))


def channels_last(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).contiguous(memory_format=torch.channels_last)


def nests_of(folder):
    text = next(folder.glob("*/*-schedule.mlir")).read_text()
    return text, re.findall(r'extents = \[([^]]*)\], parallel[^{]*style = "(\w+)"', text)


@on_every_target
@pytest.mark.parametrize("size", [2, 10])
@pytest.mark.parametrize("dynamic", [False, True])
def test_vectors_span_the_groups_of_a_group_norm(dynamic, size, target, tmp_path):
    def f(x, w):
        return torch.native_group_norm(x, w, w, len(x), 5 * size, x[0, 0].numel(), 5, 1e-5)

    def inputs(batch, height):
        return channels_last(batch, 5 * size, height, 9) + 30, torch.randn(5 * size)

    shapes = ({0: Dim.AUTO, 2: Dim.AUTO}, None) if dynamic else None
    function = (lambda x, w: F.group_norm(x, 5, w, w)) if dynamic else f
    fast = build(function, inputs(2, 17), target, dynamic_shapes=shapes, dump_dir=tmp_path)
    columns = [extents for extents, style in nests_of(tmp_path)[1] if style == "columns"]
    assert len(columns) == 2 and all(f" {5 * size}, " in extents for extents in columns)
    for sizes in [(2, 17), *[(3, 2), (2, 40)] * dynamic]:
        given = duplicate(inputs(*sizes), device_of(target))
        exact = function(*(x.double() for x in given))
        torch.testing.assert_close(fast(*given), exact, check_dtype=False, rtol=1e-5, atol=3e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 1100), (2, 320, 7), (3, 49, 601), (1, 1000, 150)])
def test_a_softmax_across_columns_takes_each_exponential_once(shape, dtype, tmp_path):
    text = schedule_of(lambda x: x.softmax(1), torch.randn(shape).to(dtype), tmp_path)
    assert re.findall(r"math\.exp %[\w.]+( \{kernel.cached_by)?", text) == [" {kernel.cached_by"]
    assert re.search(r"arith\.divf .*kernel.hoisted", text)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [7, 49, 64])
def test_values_of_a_channel_are_not_computed_for_each_pixel(channels, dtype, tmp_path):
    def f(x):
        of_channel, of_image = x[:1, :, :1, :1], x[:, :, 1:2, :1]
        return x * (of_channel * of_channel + 1).sqrt() + of_image / 3

    x = channels_last(5, channels, 3, 4, dtype=dtype)
    compare(build(f, (x,), dump_dir=tmp_path, kernels=1), f, (x,))
    assert nests_of(tmp_path)[0].count("kernel.hoisted") == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_large_results_are_stored_past_the_caches(dtype, tmp_path):
    def f(x):
        return x[:, 1:] * 3

    shapes = ({0: Dim.DYNAMIC},)
    x = torch.randint(-9, 9, (4200 // dtype.itemsize, 4098), dtype=dtype)
    fast = build(f, (x[:3].clone(),), dynamic_shapes=shapes, dump_dir=tmp_path)
    assert "!nontemporal" in next(tmp_path.rglob("*.ll")).read_text()
    assert torch.equal(fast(x), f(x)) and torch.equal(fast(x[:5]), f(x[:5]))


def test_short_runs_that_end_within_a_cache_line_are_stored_as_usual(tmp_path):
    x = torch.empty(100_000, 50)
    build(lambda x: x[:, 1:] * x[:, :1], (x,), dump_dir=tmp_path)
    assert "traffic" not in nests_of(tmp_path)[0]


def test_evenly_spaced_lanes_take_no_gather_or_scatter(tmp_path):
    def f(x):
        return x.cumsum(-1)

    x = torch.randint(-9, 9, (1000, 7)).float()
    assert torch.equal(build(f, (x,), dump_dir=tmp_path)(x), f(x))
    code = next(tmp_path.rglob("*.vector.mlir")).read_text()
    assert "masked.gather" not in code and "masked.scatter" not in code


def test_small_tensors_are_neither_prefetched_nor_stored_past_the_caches(tmp_path):
    text = schedule_of(lambda x: x * 3, torch.randn(100, 100), tmp_path)
    assert "prefetch" not in text and "traffic" not in text


@pytest.mark.parametrize("target", [t for t in TARGETS if t != "cpu"])
def test_division_by_a_rows_divisor_is_exactly_rounded(target, tmp_path):
    """On numbers of any bits, on usual ones, and where the short way begins and ends."""
    torch.manual_seed(0)
    edges = [0.0, torch.inf, torch.nan, 3e38, 1e-45, 2.0**-126, 2.0**40, 2.0**-40, 2 - 2.0**-23, 49]
    d = torch.cat([torch.tensor(edges), -torch.tensor(edges), torch.randn(44) * 9])[:, None]
    anything = torch.randint(-(2**31), 2**31, (64, 256), dtype=torch.int32).view(torch.float32)
    scales = torch.tensor([2.0**-100, 2.0**-60, 2.0**-20, 2.0**88]).repeat_interleave(64)
    usual = torch.randn(64, 508)
    usual[:, 0] = 1  # over the largest significand, it is within 2^-47 of a tie
    special = torch.tensor([0.0, -0.0, torch.inf, 3e38]).expand(64, 4)
    x = torch.cat([anything, torch.randn(64, 256) * scales, usual, special], 1)

    def f(x, d):
        return x / d, x.amax(-1)

    inputs = duplicate((x, d), device_of(target))
    got, want = build(f, inputs, target, kernels=1, dump_dir=tmp_path)(*inputs)[0].cpu(), x / d
    assert "divide_by_shared" in next(tmp_path.rglob("*.py")).read_text()
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(*(y[~want.isnan()].view(torch.int32) for y in (got, want)))


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.bool], ids=str
)
def test_tiles_are_transposed_in_registers(dtype, tmp_path):
    def f(x):
        return x.mT.contiguous()

    def make(*shape):
        return torch.randint(2 if dtype is torch.bool else 99, (2, *shape)).to(dtype)

    static = build(f, (make(77, 21),), dump_dir=tmp_path)
    dynamic = build(f, (make(40, 30),), dynamic_shapes=({1: Dim.DYNAMIC, 2: Dim.DYNAMIC},))
    assert nests_of(tmp_path)[0].count("kernel.store") == 8
    assert "vector.from_elements" not in next(tmp_path.rglob("*.vector.mlir")).read_text()
    for fast, shape in [(static, (77, 21)), *((dynamic, x) for x in [(3, 16), (8, 5), (77, 21)])]:
        for side in SIDES:
            x = fenced(make(*shape), side)
            assert torch.equal(fast(x), f(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_narrow_sums_run_several_at_once_with_the_bits_of_one(dynamic, tmp_path):
    def f(x):
        return x.sum(1)

    x, shapes = torch.randn(9, 256, 3), ({0: Dim.DYNAMIC},) if dynamic else None
    fast, alone = build(f, (x,), dynamic_shapes=shapes, dump_dir=tmp_path), build(f, (x[:1],))
    assert nests_of(tmp_path)[0].count("kernel.reduce") >= 5
    for count in (9, 2, 4) if dynamic else (9,):
        assert torch.equal(fast(x[:count]), torch.cat([alone(row[None]) for row in x[:count]]))
    compare(fast, f, (x,))


@pytest.mark.parametrize("rows", [600, 601])
def test_short_rows_in_pairs_have_the_bits_of_one(rows, tmp_path):
    def f(x):
        return x.softmax(-1)

    x = torch.randn(rows, 64)
    fast, few = build(f, (x,), dump_dir=tmp_path), build(f, (x[:3],))
    assert nests_of(tmp_path)[0].count("kernel.store") == 2
    for side in SIDES:
        got = fast(fenced(x, side))
        assert torch.equal(got[:3], few(x[:3])) and torch.equal(got[-3:], few(x[-3:]))
    compare(fast, f, (x,))
    # Where the last pair repeats a row, that row's input must still be there.
    text = next(tmp_path.rglob("*-schedule.mlir")).read_text()
    assert ("kernel.overwrites" in text) == (rows % 2 == 0)


@pytest.mark.parametrize("shape", [(17, 128, 7, 7), (16, 48, 3, 6)], ids=str)
def test_short_channels_are_joined_into_runs(shape, tmp_path):
    def f(x, scale, shift):
        return (x * scale.abs().sqrt()[:, None, None] + shift[:, None, None]).relu()

    inputs = tuple(torch.randn(size).bfloat16() for size in (shape, shape[1], shape[1]))
    fast = build(f, inputs, dump_dir=tmp_path, kernels=1)
    assert f"// {shape[2] * shape[3]}" in nests_of(tmp_path)[0]
    for side in SIDES:
        assert_same(fast(*(fenced(x, side) for x in inputs)), f(*inputs), exact=True)


@pytest.mark.parametrize("repeats", [16, 21])
def test_repeated_elements_are_not_gathered(repeats, tmp_path):
    def f(x, y):
        return x[:, None].expand(-1, repeats).flatten() + y

    inputs = torch.randn(37), torch.randn(37 * repeats)
    fast = build(f, inputs, dump_dir=tmp_path, kernels=1)
    assert "gather" not in next(tmp_path.rglob("*.ll")).read_text()
    for side in SIDES:
        assert torch.equal(fast(*(fenced(x, side) for x in inputs)), f(*inputs))


@pytest.mark.parametrize(("rows", "style"), [(49, "columns"), (3, "rows")])
def test_lanes_cross_short_transposed_rows(rows, style, tmp_path):
    def f(x):
        return x.cumsum(-1)

    x = torch.randn(5, 10, rows).mT
    compare(build(f, (x,), dump_dir=tmp_path), f, (x,))
    assert f'style = "{style}"' in next(tmp_path.rglob("*-schedule.mlir")).read_text()
