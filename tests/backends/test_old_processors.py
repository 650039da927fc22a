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
