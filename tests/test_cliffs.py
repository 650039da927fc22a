"""The generated cases have eager's answers, and known cliffs have the schedules that avoid them."""

import pytest
import torch
from harness import assert_same, build, compare, eager, on_every_target, report_of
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
