"""Complex numbers, the block formats' types, and wide unsigned integers."""

import itertools
import math

import pytest
import torch
from harness import assert_same, build, check, compare, eager, natively, on_every_target
from torch.export import Dim

import fxmlir

COMPLEX = {
    "arithmetic": lambda a, b, x: (a * b - x) / (b + 2) + torch.add(a, b, alpha=3),
    "conj": lambda a, b, x: a * b.conj() + a.conj_physical(),
    "to real": lambda a, b, x: (a.abs() + b.real * b.imag, (a * x).angle(), a == b),
    "from real": lambda a, b, x: (torch.polar(x.abs(), x), torch.complex(x, -x) * a, x.to(a.dtype)),
    "functions": lambda a, b, x: a.exp() + b.reciprocal() + a**2,
    "moved": lambda a, b, x: torch.cat([a.t(), b.t().flip(0)], 1)[1:].sum(0),
    "pairs": lambda a, b, x: torch.view_as_real(a * 2).flatten(1),
    "where": lambda a, b, x: torch.where(x > 0, a, x),
    "in place": lambda a, b, x: a.mul_(b) + 1,
}


def complex_inputs(rows=5, dtype=torch.complex64):
    torch.manual_seed(0)
    return (
        torch.randn(rows, 37, dtype=dtype),
        torch.randn(rows, 37, dtype=dtype),
        torch.randn(rows, 37, dtype=dtype.to_real()),
    )


@on_every_target
@pytest.mark.parametrize("name", COMPLEX)
def test_complex_numbers(name, target):
    dtype = torch.complex128 if name in ("conj", "moved") else torch.complex64
    check(
        COMPLEX[name],
        *complex_inputs(dtype=dtype),
        target=target,
        kernels=None if name == "in place" else 1,
    )


def test_complex_edges_follow_eager():
    edges = [0.0, 1.5, -3.0, 1e30, math.inf, math.nan]
    a, b = torch.tensor(list(itertools.product(edges, repeat=4))).view(-1, 2, 2).unbind(1)
    check(lambda a, b: (a + b, a.abs(), a / 2), *(torch.view_as_complex(x.clone()) for x in (a, b)))


def test_a_lazy_conjugate_may_be_passed(tmp_path):
    function, sizes = COMPLEX["arithmetic"], ({0: Dim("rows")},) * 3
    fxmlir.save(build(function, complex_inputs(), dynamic_shapes=sizes), tmp_path / "m.pt2")
    fast, (a, b, x) = fxmlir.load(tmp_path / "m.pt2"), complex_inputs(9)
    with natively():
        compare(fast, function, (a, b, x))
    assert_same(fast(a.conj(), b, x), function(a.conj(), b, x))


@on_every_target
def test_e8m0_converts_as_eager_does(target):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    steps = torch.arange(-(2**11), 2**11, dtype=torch.int32) << 20
    floats = torch.cat([steps, steps + 1, steps - 1]).view(torch.float32)

    def function(codes, x):
        return codes.float(), codes.bfloat16(), x.to(torch.float8_e8m0fnu).view(torch.uint8)

    check(function, codes, floats, target=target, exact=True)


@on_every_target
@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_wide_unsigned_integers(dtype, target):
    def function(x, y):
        wide = (x.float(), x.double(), x.long(), x.to(torch.uint8), x.bool())
        return *wide, (x ^ x.roll(1)) & x, x == x.roll(1), y.to(dtype), (y * 0.75).to(dtype)

    x = torch.randint(-(2**63), 2**63 - 1, (99,)).to(dtype)
    fast = build(function, (x, torch.arange(99) * 600), target)
    x = x.to("cuda" if target == "cuda" else "cpu")
    y = torch.arange(99, device=x.device) * 600
    assert_same(fast(x, y), function(x, y), exact=True)


@on_every_target
def test_nvfp4_quantises_in_one_kernel(target):
    def quantise(x):
        blocks = x.unflatten(-1, (-1, 16))
        scale = (blocks.abs().amax(-1, keepdim=True) / 6).to(torch.float8_e4m3fn)
        size = (blocks / scale.float()).abs()
        code = sum((size > edge).to(torch.uint8) for edge in (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5))
        code = (code | (blocks < 0).to(torch.uint8) << 3).flatten(-2)
        return (code[..., ::2] | code[..., 1::2] << 4).view(torch.float4_e2m1fn_x2), scale

    x = torch.randn(5, 96, device="cuda" if target == "cuda" else "cpu")
    fast = build(quantise, (x,), target, kernels=1)
    for got, want in zip(fast(x), eager(quantise, target)(x), strict=True):
        assert got.dtype == want.dtype and torch.equal(
            got.view(torch.uint8), want.view(torch.uint8)
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_float64_just_above_a_tie_is_rounded_as_this_torch_does(dtype):
    number = 1 + torch.finfo(dtype).eps / 2 + 2**-40

    def f(x, mask, wide):
        numbers = x + number, x.clamp(min=number), x + 1 == number, x - torch.full_like(x, number)
        fills = x.masked_fill(mask, -number), torch.nn.functional.pad(x, (1, 1), value=number)
        return numbers, fills, torch.where(mask, x, number), (x + 1).copy_(wide), x + wide

    wide = torch.tensor(number, dtype=torch.float64)
    check(f, torch.zeros(4, dtype=dtype), torch.tensor([True, False] * 2), wide, exact=True)
