"""float8 on GPUs with and without instructions for it, simulated."""

import pytest
import torch
from harness import build, natively

import fxmlir

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
ARCHS = [
    "sm_80",
    "sm_89",
    "sm_90",
    *(pytest.param(f"sm_{n}", marks=pytest.mark.sweep) for n in (75, 86)),
]


def every_value(dtype):
    bits = 8 * dtype.itemsize
    integers = torch.arange(-(1 << bits - 1), 1 << bits - 1)
    return integers.to(torch.int8 if bits == 8 else torch.int16).view(dtype)


def float32_edges():
    """Every float8, tie and limit is a multiple of 2^19 in bits. These have both neighbours too."""
    steps = torch.arange(-(2**12), 2**12, dtype=torch.int32) << 19
    return torch.cat([steps, steps + 1, steps - 1]).view(torch.float32)


def assert_same_bits(actual, expected):
    """A NaN may have another sign or payload."""
    for got, want in zip(actual, expected, strict=True):
        assert got.dtype == want.dtype
        is_nan = want.float().isnan()
        assert torch.equal(got.float().isnan(), is_nan)
        integer = getattr(torch, f"int{8 * want.element_size()}")
        assert torch.equal(got.view(integer)[~is_nan], want.view(integer)[~is_nan])


def narrow(*tensors):
    return [x.to(dtype) for x in tensors for dtype in FLOAT8]


def widen(*tensors):
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    return [x.to(dtype) for x in tensors for dtype in dtypes]


@pytest.mark.parametrize("arch", ARCHS)
def test_rounding(arch):
    inputs = every_value(torch.float16), every_value(torch.bfloat16), float32_edges()
    inputs += (float32_edges().double() * (1 + 2**-40),)
    assert_same_bits(build(narrow, inputs, "simulate", arch=arch)(*inputs), narrow(*inputs))


@pytest.mark.parametrize("arch", ARCHS)
def test_widening(arch):
    inputs = tuple(map(every_value, FLOAT8))
    assert_same_bits(build(widen, inputs, "simulate", arch=arch)(*inputs), widen(*inputs))


def move(a, b, cache, rows):
    cache.index_put_((rows,), a.view(16, 16)[:3])
    filled = torch.full_like(a, 0.3)
    chosen = torch.where(a.float() > 1, a, filled)
    return chosen, torch.cat([b[3:], b]), a.to(b.dtype), b.to(a.dtype), cache


@pytest.mark.parametrize("target", ["simulate", "interpret"])
def test_loads_stores_and_constants(target):
    def inputs():
        a, b = map(every_value, FLOAT8)
        return a, b, torch.ones(5, 16).to(a.dtype), torch.tensor([4, 0, 2])

    fast = build(move, inputs(), target, arch="sm_75")
    assert_same_bits(fast(*inputs()), move(*inputs()))


def test_an_archive_runs_on_a_gpu_without_float8(tmp_path):
    def round_trip(x):
        return [y.float() for y in narrow(x)]

    x = float32_edges()
    fxmlir.save(build(round_trip, (x,), "simulate", arch="sm_90"), tmp_path / "m.pt2")
    loaded = fxmlir.load(tmp_path / "m.pt2")
    for node in loaded.graph.nodes:
        if "arch" in node.kwargs:
            node.update_kwarg("arch", "sm_86")
    loaded.recompile()
    assert "sm_86" in loaded.code
    with natively():
        assert_same_bits(loaded(x), round_trip(x))
