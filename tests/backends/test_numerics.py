"""Arithmetic and casts are eager's bit for bit, and transcendentals are within bounds."""

import math
import operator

import pytest
import torch
from harness import assert_same, build, check, device_of, duplicate, on_every_target
from torch.testing._internal.common_utils import set_default_dtype

import fxmlir

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
EDGES = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 1e-40, 6e-8, 65504.0, 3e38]


def floats(dtype, seed, count=1024):
    """A whole number of eager's vectors, since its scalar tail can round differently."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, dtype=torch.float64, generator=generator) * 10
    x[torch.randperm(count, generator=generator)[: 20 * len(EDGES)]] = torch.tensor(
        EDGES * 20
    ).double()
    return x.to(dtype)


def every_value(dtype):
    bits = torch.finfo(dtype).bits
    return torch.arange(1 << bits).to(torch.int16 if bits == 16 else torch.uint8).view(dtype)


@on_every_target
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_arithmetic_is_exact(dtype, target):
    def f(a, b):
        chain = (a * b + a) / (b - a) * a
        return (
            chain,
            -a,
            a.abs(),
            torch.where(a < b, a, b),
            a >= b,
            a != b,
            a.floor(),
            a.round(),
            1 / a,
        )

    check(f, floats(dtype, 0), floats(dtype, 1), target=target, exact=True)


@on_every_target
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("kind", ["number", "0-dim tensor"])
def test_scalars_round_as_on_that_device(kind, dtype, target):
    def f(a, b, scalar):
        s = 0.1234567 if kind == "number" else scalar
        scaled = torch.add(a, b, alpha=0.3), torch.sub(a, s, alpha=3)
        return a + s, s - a, a * s, s * a, a / s, a / 3, a < s, a == s, a**2, a**3, *scaled

    inputs = floats(dtype, 0), floats(dtype, 1), torch.tensor(0.1234567)
    check(f, *inputs, target=target, exact=True)


@on_every_target
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_whole_quotients_and_decimals_round_as_on_that_device(dtype, target):
    def f(a, b, one):
        pairs = [(a, 0.001), (a, -3.3), (a, 0), (a, b), (a, one), (a, one[0]), (3.3, b)]
        modes = (None, "trunc", "floor")
        quotients = [torch.div(x, y, rounding_mode=mode) for x, y in pairs for mode in modes]
        return quotients, [a.round(decimals=n) for n in (1, 3, -1)]

    a, b = floats(dtype, 0), floats(dtype, 1)
    a[a.abs() > 1e30], b[b.abs() < 1e-30] = 1e4, 0  # on the CPU, eager's `fmod` would overflow
    a[:512] = torch.arange(512) * torch.tensor([0.001, 3.3], dtype=torch.float64).repeat(256)
    check(f, a, b, torch.tensor([3.3], dtype=dtype), target=target, exact=True)


def bfloat16(*values):
    return torch.tensor(values, dtype=torch.bfloat16)


# A function, its inputs, and what eager gives on the CPU and by its CUDA source.
DEVICES_DIFFER = {
    "a float's reciprocal": (
        lambda x: x.div(0.001, rounding_mode="trunc"),
        [torch.tensor([0.003, 0.003])],
        (3, 2),
    ),
    "one element is no scalar": (
        lambda x, y: x.div(y, rounding_mode="trunc"),
        [bfloat16(56, 56), bfloat16(3.3)],
        (16, 17),
    ),
    "each step of decimals": (  # 2.453125 * 10 rounds to 24.5, which is a tie
        lambda x: x.round(decimals=1),
        [bfloat16(2.453125, 2.453125)],
        (2.5, 2.40625),
    ),
}


@on_every_target
@pytest.mark.parametrize("name", DEVICES_DIFFER)
def test_values_on_which_the_devices_differ(name, target):
    function, inputs, answers = DEVICES_DIFFER[name]
    fast = check(function, *inputs, target=target, exact=True)
    assert fast(*duplicate(inputs, device_of(target))).tolist() == [answers[target != "cpu"]] * 2


EXTREMES = {
    "sums of negative zeros": lambda x: [(x[:n].abs() * -0.0).sum(0) for n in (1, 2, 3, 64)],
    "integers that round twice": lambda x: (x + (2**60 + 2**36 + 1), x * -(2**60 + 2**36 - 1)),
    "far diagonals": lambda x: [x.view(8, 8).triu(n) for n in (-(2**63), 2**63 - 1)],
    "an integer tensor of one element": lambda x: [
        op(x.bfloat16(), x[:1].long() + 12345) for op in (torch.mul, torch.div, torch.add)
    ],
}


@on_every_target
@pytest.mark.parametrize("name", EXTREMES)
def test_extreme_operands(name, target):
    check(EXTREMES[name], torch.linspace(-3, 4, 64), target=target, exact=True)


@on_every_target
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_are_exact(dtype, target):
    limits = torch.iinfo(dtype)
    values = torch.tensor([limits.min, limits.max, 0, 1, 2, 3, 7, 100, -1, -2, -7]).to(dtype)
    a, b = torch.cartesian_prod(values, values).T.contiguous()
    # Eager itself traps on the least integer divided by -1.
    divisor = torch.where((b == 0) | ((a == limits.min) & (b == -1)), 5, b)

    def f(a, b, d):
        bits = a & b, a | b, a ^ b, ~a, a << b, a >> b
        quotients = a // d, a % d, a.fmod(d), a.div(d, rounding_mode="trunc"), a / d
        return (
            a + b,
            a - b,
            a * b,
            -a,
            a.abs(),
            a < b,
            a.maximum(b),
            a**3,
            a.sum(),
            *bits,
            *quotients,
        )

    check(f, a, b, divisor, target=target, exact=True)


@on_every_target
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_least_integer_by_minus_one_wraps(dtype, target):
    least = torch.iinfo(dtype).min
    a, b = (torch.full((35,), n, dtype=dtype, device=device_of(target)) for n in (least, -1))
    quotient, rest = build(lambda a, b: (a // b, a % b), (a, b), target)(a, b)
    assert quotient.tolist() == [least] * 35
    assert rest.tolist() == [0] * 35


@pytest.mark.parametrize("target", ["cpu", "interpret"])
@pytest.mark.parametrize("op", [operator.floordiv, operator.mod, torch.fmod])
def test_integer_division_by_zero_raises(op, target):
    a, b = torch.arange(35), torch.ones(35, dtype=torch.long)
    fast = build(lambda a, b: op(a, b), (a, b), target)
    assert torch.equal(fast(a, b), op(a, b))  # the lanes past the end hold zeros, and do not count
    b[34] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(a, b)


@on_every_target
@pytest.mark.parametrize("source", [*FLOAT8, torch.float16, torch.bfloat16], ids=str)
def test_casts_of_every_narrow_value(source, target):
    def f(x):
        return [x.to(dtype, copy=True) for dtype in (*FLOAT8, *FLOATS, torch.bool)]

    check(f, every_value(source), target=target, exact=True)


@on_every_target
@pytest.mark.parametrize("source", [torch.int16, torch.float16, torch.bfloat16], ids=str)
def test_casts_of_every_16_bit_value_that_fits(source, target):
    def f(x):
        if not x.is_floating_point():
            return [x.to(dtype, copy=True) for dtype in (torch.bool, *INTEGERS, *FLOAT8, *FLOATS)]
        limits = {dtype: torch.iinfo(dtype) for dtype in INTEGERS}
        fits = {d: (x.double() >= i.min) & (x.double() < i.max + 1.0) for d, i in limits.items()}
        return [x.to(dtype).where(fits[dtype], 0) for dtype in INTEGERS]

    check(f, every_value(torch.float16).view(source), target=target, exact=True)


@on_every_target
def test_casts_from_float32_round_to_even(target):
    halfway = torch.arange(1 << 16, dtype=torch.int32)[::7, None] << 16
    x = (
        halfway + torch.tensor([0, 1, 0x1000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    ).view(torch.float32)
    x[0, :2] = torch.tensor([0x7FFFFFFF, 0x7F800001], dtype=torch.int32).view(torch.float32)

    def f(x):
        return [(x * 1.5).to(torch.bfloat16), *(x.to(dtype) for dtype in (*FLOAT8, *FLOATS[:2]))]

    check(f, x, target=target, exact=True)


@on_every_target
@pytest.mark.parametrize("source", [torch.bool, *INTEGERS, *FLOATS], ids=str)
def test_casts_in_range(source, target):
    x = (
        (torch.arange(-200, 200) * 0.63).abs()
        if source.is_floating_point
        else torch.arange(-200, 200) * 12345677
    )

    def f(x):
        return [x.to(dtype, copy=True) for dtype in (torch.bool, *INTEGERS, *FLOATS)]

    check(f, x.to(source), target=target, exact=True)


# The bounds of docs/numerics.md, in units in the last place of float32.
ULP_BOUNDS = {
    **dict.fromkeys(["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos"], 2.5),
    **dict.fromkeys(["asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "atanh", "rsqrt"], 3),
    **dict.fromkeys(["tan", "acosh", "erfc"], 4),
    "erf": 6,
    "sqrt": 0.5,
}


def worst_ulps(name, target, step):
    """Over every `step`th float32."""
    function, device, worst = getattr(torch, name), device_of(target), 0.0
    count = min((1 << 32) // step, 1 << (24 if device == "cuda" else 16))
    fast = build(lambda x: function(x), (torch.empty(count),), target)
    steps = (step * torch.arange(count, device=device)).int()
    for first in range(-(1 << 31), 1 << 31, count * step):
        x = (steps + first).view(torch.float32)
        got, exact = fast(x), function(x[:: count - 1].double())
        # Over neighbouring floats, a function whose ends agree in float64 is constant. That spares
        # the reference its slowest arguments.
        if step > 1 or not torch.equal(*exact.view(torch.int64)):
            exact = function(x.double())
        else:
            got, exact = got.view(torch.int32).unique_consecutive().view(torch.float32), exact[:1]
        binade = (exact.view(torch.int64) & 0x7FF << 52).view(torch.float64).clamp_(min=2.0**-126)
        errors = (got - exact).abs_().div_(binade)
        if not (most := errors.max().item()) < math.inf:  # a NaN or an infinity must be exact
            rounded = exact.float()
            same = (got == rounded) & got.isinf() | got.isnan() & rounded.isnan()
            most = errors.masked_fill_(same, 0).nan_to_num_(math.inf).max().item()
        worst = max(worst, most * 2**23)
    return worst


@on_every_target
@pytest.mark.parametrize("name", ULP_BOUNDS)
def test_transcendentals_are_within_bounds(name, target):
    assert worst_ulps(name, target, step=4099) <= ULP_BOUNDS[name]


@on_every_target
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_transcendentals_of_every_16_bit_value_are_rounded_once(dtype, target):
    def f(x):
        return [getattr(torch, name)(x) for name in ULP_BOUNDS]

    x = every_value(dtype)
    results = build(f, (x,), target)(x.to(device_of(target)))
    for (name, bound), got, exact in zip(ULP_BOUNDS.items(), results, f(x.double()), strict=True):
        low, high = ((exact * (1 + side * bound * 2**-23)).to(dtype) for side in (-1, 1))
        got = got.cpu()
        assert ((got == low) | (got == high) | (got.isnan() & exact.isnan())).all(), name


@pytest.mark.sweep
@on_every_target
@pytest.mark.parametrize("name", ULP_BOUNDS)
def test_transcendentals_on_every_float32(name, target):
    """Or on every 257th, in the simulator."""
    worst = worst_ulps(name, target, step=257 if target == "simulate" else 1)
    print(f"{name}: {worst:.3f} ULP")
    assert worst <= ULP_BOUNDS[name]


@on_every_target
@pytest.mark.parametrize("dim", [0, -1])
def test_glu_rounds_once_as_in_eager(dim, target):
    x = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    x = x.to(device_of(target))
    got = build(lambda x: torch.nn.functional.glu(x, dim), (x,), target, kernels=1)(x)
    want = torch.nn.functional.glu(x, dim)
    assert_same(got, want)
    assert (got != want).sum() <= 4  # only where the last bit of an exponential tips it


def test_powers_are_rounded_almost_once():
    torch.manual_seed(0)
    edges = torch.tensor([0.0, -0.0, 1, -1, 2, -2, 0.5, 3, 1e-40, 3e38, 1e-9, torch.inf, torch.nan])
    x = torch.cat([(torch.randn(1 << 16) * torch.rand(1 << 16) * 20).exp(), edges.repeat(13)])
    y = torch.cat([torch.randn(1 << 16) * 8, edges.repeat_interleave(13)])
    got, exact = build(lambda x, y: x**y, (x, y))(x, y), x.double() ** y.double()
    torch.testing.assert_close(got, exact.float(), rtol=2**-23, atol=2**-149, equal_nan=True)
    assert (got == exact.float()).float().mean() > 0.98


def test_values_that_programs_count_on_are_exact():
    def f(twos, tens, zeros, ones):
        odd = [getattr(zeros, name)() for name in ("sin", "tan", "asin", "atan", "erfinv")]
        return twos.log2(), tens.log10(), zeros.cos(), ones.acos(), ones.asin(), ones.erfinv(), odd

    inputs = 2 ** torch.arange(-149.0, 128).double(), 10 ** torch.arange(11.0).double()
    inputs = *(x.float() for x in inputs), torch.tensor([0.0, -0.0]), torch.tensor([1.0, -1.0])
    check(f, *inputs, exact=True)


def test_angles_next_to_multiples_of_half_pi_keep_their_digits():
    def f(x):
        return x.sin(), x.cos(), x.tan()

    x = (torch.arange(100_000, dtype=torch.float64) * math.pi / 2).float()
    for got, exact in zip(build(f, (x,))(x), f(x.double()), strict=True):
        torch.testing.assert_close(got.double(), exact, rtol=2.5 * 2**-23, atol=0)


def test_sine_depends_on_no_other_element():
    """Large angles take another path."""
    x = torch.randn(256) * 100
    fast = build(lambda x: (x.sin(), x.cos(), x.tan()), (x,))
    for alone, beside in zip(
        fast(x), fast(x.index_fill(0, torch.arange(0, 256, 2), 1e9)), strict=True
    ):
        assert torch.equal(alone[1::2], beside[1::2])


@on_every_target
def test_fast_numerics_keep_intermediates_in_float32(target):
    def f(a, b):
        return (a + b) - a

    a = torch.full((35,), 256.0, dtype=torch.bfloat16, device=device_of(target))
    b = torch.full_like(a, 0.5)
    assert build(f, (a, b), target)(a, b).tolist() == [0.0] * 35
    assert build(f, (a, b), target, numerics="fast")(a, b).tolist() == [0.5] * 35


def test_meta_graph_follows_the_device_of_its_first_call():
    def f(x):
        return x / 3 + 0.1234567, torch.ones_like(x).cumsum(0)

    x = floats(torch.bfloat16, 0)
    fast = fxmlir.compile(f, (x.to("meta"),), strict=True)
    assert fast(x.to("meta"))[0].is_meta
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        torch.testing.assert_close(
            fast(x.to(device)), f(x.to(device)), rtol=0, atol=0, equal_nan=True
        )


SPECIAL = ["gammaln", "digamma", "erfinv", "ndtri", "erfcx", "i0", "i0e", "i1", "i1e"]


@on_every_target
@pytest.mark.parametrize("name", [*SPECIAL, 2, 3, 6])
def test_special_functions_round_like_float64(name, target):
    def f(x):
        return x.polygamma(name) if isinstance(name, int) else getattr(torch.special, name)(x)

    torch.manual_seed(0)
    scales = torch.tensor([1e-30, 1e-6, 0.3, 1, 5, 30])[:, None]
    x = torch.cat(
        [
            (torch.randn(6, 99) * scales).flatten(),
            1 - torch.rand(30) ** 9,
            torch.tensor([1, 2, math.inf, -math.inf, math.nan]),
        ]
    )
    got = build(f, (x,), target)(x.to(device_of(target))).cpu()
    torch.testing.assert_close(got, f(x.double()).float(), rtol=2**-22, atol=1e-9, equal_nan=True)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["erfinv", "ndtri"])
def test_fitted_special_functions_on_every_17th_float32_up_to_one(name):
    function, count, worst = getattr(torch.special, name), 1 << 20, 0.0
    fast = build(lambda x: function(x), (torch.empty(count),))
    for last in range(0x3F7FFFFF, 0, -17 * count):
        x = (last - 17 * torch.arange(count)).clamp(min=1).int().view(torch.float32)
        exact = function(x.double())
        worst = max(worst, ((fast(x) - exact).abs() / (exact.abs() + 2**-126)).max().item())
    print(f"{name}: {worst * 2**22:.2f} of the bound")
    assert worst <= 2**-22


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16])
def test_integers_meet_numbers_in_the_default_dtype(default):
    def f(n):
        return n > 2**24 + 0.5, n == 257.0, n * 0.1, n / 3, n.sinc()

    n = torch.tensor([256, 257, 2**24, 2**24 + 1])
    check(f, n)
    with set_default_dtype(default):
        check(f, n)
