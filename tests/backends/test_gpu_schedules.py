"""Shapes that need a schedule of their own on a GPU: odd rows, transposed rows and long scans."""

import pytest
import torch
import torch.nn.functional as F
from accuracy import codes, randn
from harness import CUDA, assert_same, build, check, compare, device_of, report_of
from torch.export import Dim

from fxmlir.backends.triton import programs
from fxmlir.tools import cli
from fxmlir.tools.bench import counts, gpu_cases

sweep = pytest.mark.sweep
on_a_gpu = pytest.mark.parametrize("target", ["simulate", CUDA])
DYNAMIC = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)


def counted(fast, *inputs):
    return counts.count("", fast, inputs)


@on_a_gpu
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.bfloat16, (9, 1027)),
        pytest.param(torch.float32, (5, 1025), marks=sweep),
        pytest.param(torch.int16, (8, 4099), marks=sweep),
        pytest.param(torch.float16, (1, 2049), marks=sweep),
        pytest.param(torch.int32, (3, 50_257), marks=sweep),
    ],
)
def test_odd_rows_arrive_whole_from_every_alignment(dtype, shape, target, tmp_path):
    """The simulator would fault on a vector that reaches past the tensor's last element."""

    def f(x, w):
        return x - x.amax(-1, keepdim=True) + w

    x = codes(*shape, dtype=torch.int16).to(dtype)
    check(f, x, x[0].flip(0), target=target, exact=True, dump_dir=tmp_path)
    assert "in0 + " not in next(tmp_path.rglob("*.py")).read_text()


@on_a_gpu
def test_an_odd_rows_sum_does_not_depend_on_where_it_lies(target):
    x = randn(1, 1031, dtype=torch.bfloat16).repeat(9, 1).to(device_of(target))
    sums = build(lambda x: x.float().exp().sum(-1), (x,), target)(x)
    alone = build(lambda x: x.float().exp().sum(-1), (x[:1].clone(),), target)(x[:1].clone())
    assert torch.equal(sums, alone.expand(9))


@sweep
@on_a_gpu
def test_odd_rows_of_a_dynamic_length(target):
    def f(x):
        return x[:, 1:].log_softmax(-1)

    fast = build(f, (randn(3, 1301),), target, dynamic_shapes=DYNAMIC)
    for shape in [(3, 1301), (2, 3), (5, 4201)]:
        compare(fast, f, (randn(*shape),), target)


def test_a_vocabulary_of_odd_length_is_loaded_in_128_bits():
    x = torch.empty(8, 50_257, dtype=torch.bfloat16)
    found = counted(build(lambda x: x.log_softmax(-1), (x,), "simulate"), x)
    assert (found.load_bytes, found.spilled) == (16, 0)


TRANSPOSED = {
    "result": (lambda x: x.softmax(-1).mT.contiguous(), lambda: randn(40, 520)),
    "input": (lambda x: x.softmax(-1), lambda: randn(520, 40).T),
    "channels": (lambda x: x.softmax(1), lambda: randn(2, 4, 8, 264).permute(0, 3, 1, 2)),
    "operand": (lambda x: (x + x.mT).softmax(-1), lambda: randn(2, 160, 160)),
}


@pytest.mark.parametrize(
    "name", ["result", *(pytest.param(n, marks=sweep) for n in list(TRANSPOSED)[1:])]
)
def test_a_transposed_softmax_is_coalesced(name):
    function, x = TRANSPOSED[name]
    found = counted(check(function, x(), target="simulate", kernels=1), x())
    assert (found.sectors, found.spilled) == (1, 0)


@sweep
def test_rows_that_share_a_program_keep_their_bits():
    x = randn(11, 1000)
    plain = build(lambda x: x.softmax(-1), (x[:1],), "simulate")
    turned = build(TRANSPOSED["result"][0], (x,), "simulate")
    assert torch.equal(turned(x)[:, :1].T, plain(x[:1]))


def top_p(x):
    shares = x.softmax(-1)
    return (shares.cumsum(-1) - shares).clamp(max=0.9).sum(-1), shares.cumsum(-1)


def with_a_nan(x):
    x[0, 20_000] = torch.nan
    return x


SCANS = {
    "cumsum": (lambda x: x.abs().cumsum(-1), lambda: randn(2, 33_001)),
    "in place": (lambda x: x.copy_((x * 3).cumsum(0)), lambda: codes(40_000).long()),
    "cumprod": (lambda x: (1 + x / 1000).cumprod(-1), lambda: randn(2, 33_001)),
    "cummax": (lambda x: (x * 2).cummax(-1), lambda: with_a_nan(randn(2, 33_001))),
    "columns": (lambda x: (x > 0).cumsum(0), lambda: randn(33_001, 3)),
    "twice": (lambda x: x.long().cumsum(-1).cumsum(-1), lambda: codes(2, 33_001)),
    "with reductions": (top_p, lambda: randn(2, 50_257)),
}


@pytest.mark.parametrize("target", ["simulate", pytest.param("interpret", marks=sweep), CUDA])
@pytest.mark.parametrize(
    "name", ["cumsum", *(pytest.param(n, marks=sweep) for n in list(SCANS)[1:])]
)
def test_few_long_scans_are_split(name, target):
    function, x = SCANS[name]
    fast = check(function, x(), target=target)
    assert report_of(fast).after.launches >= 3


@sweep
def test_a_dynamic_scan_is_split_only_when_it_is_long():
    def f(x):
        return (x * 5).cumsum(-1)

    fast = build(f, (codes(2, 100).long(),), "simulate", dynamic_shapes=DYNAMIC)
    assert report_of(fast).after.launches == 1
    for shape in [(2, 100), (3, 4097), (2, 36_864), (2, 40_001)]:
        compare(fast, f, (codes(*shape).long(),), "simulate")
    long = torch.empty(4, 1 << 20, dtype=torch.long)
    assert counted(build(f, (long,), "simulate", dynamic_shapes=DYNAMIC), long).blocks == 1024


@sweep
def test_a_long_dynamic_row_has_one_order_whatever_the_example():
    def f(x):
        return F.layer_norm(x, x.shape[-1:])

    x = randn(2, 9000)
    short, long = (
        build(f, (x[:, :n].clone(),), "simulate", dynamic_shapes=DYNAMIC) for n in (64, 9000)
    )
    assert torch.equal(short(x), long(x))
    assert_same(long(x), f(x))


@sweep
@pytest.mark.parametrize("name", gpu_cases.CASES)
def test_no_new_kernel_spills(name):
    assert counts.of_gpu_case(name).spilled == 0


@sweep
def test_the_count_of_a_quantised_product(capsys):
    cli.main(["bench", "--count", "--only", "linear_int8_1"])
    row = next(x for x in capsys.readouterr().out.splitlines() if x.startswith("| linear_int8_1"))
    *_, spilled, _, moved, unfused = (float(cell.replace(",", "")) for cell in row.split("|")[2:-1])
    assert not spilled
    assert 16.7 < moved < 17.2 < unfused / 4


@sweep
def test_odd_rows_and_products_with_64_bit_indices(monkeypatch):
    def f(x, weight):
        return (x - x.amax(-1, keepdim=True)) @ weight.to(x.dtype).T

    monkeypatch.setattr(programs, "_NARROW_LIMIT", 0)
    inputs = codes(3, 1029, low=-2, high=3).half(), codes(20, 1029, low=-1, high=2)
    check(f, *inputs, target="simulate", products="fused", exact=True)
