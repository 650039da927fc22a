"""Code for other processors than this one. For an x86 without F16C, LLVM too is told of it."""

import platform
import re
from dataclasses import replace

import pytest
import torch
from harness import assert_same, build

from fxmlir import machine
from fxmlir.backends.llvm import jit
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.target import CPU

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86")


def compile_for(monkeypatch, **facts):
    monkeypatch.setattr(machine, "actual", lambda *_: replace(CPU, **facts))


@pytest.fixture
def without_f16c(monkeypatch):
    lower = jit.lower

    def for_an_old_processor(module):
        lower(module)
        for function in ops.children(module.operation):
            if function.name == "llvm.func":
                features = '#llvm.target_features<["-f16c"]>'
                function.attributes["target_features"] = ir.Attribute.parse(features)

    compile_for(monkeypatch, vector_bits=128, features=())
    monkeypatch.setattr(jit, "lower", for_an_old_processor)


def check_code(function, inputs, folder):
    """Each test's sizes are its own, so that no kernel has been compiled before."""
    fast = build(function, inputs, dump_dir=folder)
    assert_same(fast(*inputs), function(*inputs), exact=True)
    code = b"".join(path.read_bytes() for path in folder.rglob("*.o"))
    assert code
    for helper in (b"__extendhfsf2", b"__truncsfhf2"):  # which not every process has
        assert helper not in code


@pytest.mark.usefixtures("without_f16c")
def test_every_float16_widens(tmp_path):
    x = torch.arange(-(2**15), 2**15 + 3).to(torch.int16).view(torch.float16)
    e5m2, e4m3 = (x.view(torch.int8).view(t) for t in (torch.float8_e5m2, torch.float8_e4m3fn))

    def function(x, e5m2, e4m3):
        return x.float(), x * 3 + x, x[7] * 2, e5m2.float(), e4m3.half()

    check_code(function, (x, e5m2.clone(), e4m3.clone()), tmp_path)


@pytest.mark.usefixtures("without_f16c")
def test_every_tie_rounds_to_float16(tmp_path):
    steps = torch.arange(-(2**19), 2**19 + 3).int() << 12
    x = torch.cat([steps, steps + 1, steps - 1]).view(torch.float32)
    check_code(lambda x: x.half(), (x,), tmp_path)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("f16c"), reason="needs F16C")
def test_a_processor_with_f16c_converts_by_instruction(tmp_path):
    check_code(lambda x: x.half(), (torch.randn(1031),), tmp_path)
    assert "fptrunc" in next(tmp_path.rglob("*.ll")).read_text()


@pytest.mark.parametrize("bits", [128, 256])
def test_the_code_follows_the_target_and_not_this_processor(bits, monkeypatch, tmp_path):
    def function(x):
        return x.exp(), x.double().sin(), x.cumsum(1), x.bfloat16() * 3

    if machine.vector_bits() < bits:
        pytest.skip("this processor cannot run it")
    compile_for(monkeypatch, vector_bits=bits)
    x = torch.randn(3, bits + 7)
    assert_same(build(function, (x,), dump_dir=tmp_path)(x), function(x))
    code = "".join(path.read_text() for path in tmp_path.rglob("*.ll"))
    assert "avx512" not in code
    assert set(re.findall(r"Sleef_sind(\d+)", code)) <= {str(bits // 64)}


@pytest.fixture(params=[256, 512])
def bits(request, monkeypatch):
    if machine.vector_bits() < request.param:
        pytest.skip("this processor cannot run it")
    compile_for(monkeypatch, vector_bits=request.param)
    return request.param


def test_every_tie_rounds_to_bfloat16(bits):
    steps = torch.arange(-(2**16), 2**16 + bits).int() << 15
    x = torch.cat([steps, steps + 1, steps - 1]).view(torch.float32)
    assert_same(build(lambda x: x.bfloat16(), (x,))(x), x.bfloat16(), exact=True)


def test_cheaper_exponentials_have_the_same_bits(bits):
    def general(x):
        return x.exp(), (-x).exp()

    def special(x, rows):
        return 1 + (-x).exp(), (rows - rows.amax(1, keepdim=True)).exp()

    edges = torch.tensor([float("inf"), float("-inf"), float("nan"), 3e38, -3e38, 1e-40])
    x = torch.cat([torch.linspace(-110, 110, 1000 * bits), edges])
    rows = -x[: -len(edges)].abs().view(-1, 1000)
    rows[:, 0], rows[:, 1] = 0, float("-inf")
    plain = build(general, (x,))
    sums, shares = build(special, (x, rows))(x, rows)
    assert_same(sums, 1 + plain(x)[1], exact=True)
    padded = torch.cat([rows.flatten(), edges])
    assert_same(shares.flatten(), plain(padded)[0][: rows.numel()], exact=True)


def test_each_width_has_accurate_functions(bits):
    def function(x):
        return x.exp(), x.tanh(), x.erf()

    tiny = torch.logspace(-30, 0, 50 * bits)
    x = torch.cat([torch.linspace(-87, 88, 200 * bits), torch.linspace(-5, 5, 50_000), tiny])
    results = build(function, (x,))(x)
    for got, exact, bound in zip(results, function(x.double()), (2.5, 3, 6), strict=True):
        unit = 2.0 ** (exact.abs().log2().floor() - 23)
        assert ((got - exact).abs() <= bound * unit).all()
    assert (results[2][x.abs() > 4].abs() == 1).all()
