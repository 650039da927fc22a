"""float16 on an x86 without F16C, for which LLVM is told to compile."""

import platform

import pytest
import torch
from harness import assert_same, build

from fxmlir import machine
from fxmlir.backends.llvm import jit
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86")


@pytest.fixture(autouse=True)
def _without_f16c(monkeypatch):
    lower = jit.lower

    def for_an_old_processor(module):
        lower(module)
        for function in ops.children(module.operation):
            if function.name == "llvm.func":
                features = '#llvm.target_features<["-f16c"]>'
                function.attributes["target_features"] = ir.Attribute.parse(features)

    def forget():
        for cached in vars(machine).values():
            getattr(cached, "cache_clear", lambda: None)()

    capabilities = {**torch.cpu.get_capabilities(), "f16c": False}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(machine, "vector_bits", lambda: 128)
    monkeypatch.setattr(jit, "lower", for_an_old_processor)
    forget()
    yield
    monkeypatch.undo()
    forget()


def check_code(function, inputs, folder):
    """Each test's sizes are its own, so that no kernel has been compiled before."""
    fast = build(function, inputs, dump_dir=folder)
    assert_same(fast(*inputs), function(*inputs), exact=True)
    code = b"".join(path.read_bytes() for path in folder.rglob("*.o"))
    assert code
    for helper in (b"__extendhfsf2", b"__truncsfhf2"):  # which not every process has
        assert helper not in code


def test_every_float16_widens(tmp_path):
    x = torch.arange(-(2**15), 2**15 + 3).to(torch.int16).view(torch.float16)
    e5m2, e4m3 = (x.view(torch.int8).view(t) for t in (torch.float8_e5m2, torch.float8_e4m3fn))

    def function(x, e5m2, e4m3):
        return x.float(), x * 3 + x, x[7] * 2, e5m2.float(), e4m3.half()

    check_code(function, (x, e5m2.clone(), e4m3.clone()), tmp_path)


def test_every_tie_rounds_to_float16(tmp_path):
    steps = torch.arange(-(2**19), 2**19 + 3).int() << 12
    x = torch.cat([steps, steps + 1, steps - 1]).view(torch.float32)
    check_code(lambda x: x.half(), (x,), tmp_path)
