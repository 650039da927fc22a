"""Under `torch.compile`, no graph comes from a cache with a partial key. `aot_compile`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fxmlir


def afresh(function):
    """As a new process would compile it."""
    torch.compiler.reset()
    return torch.compile(function, backend="fxmlir", options={"strict": True})


def test_a_float_that_changes():
    def step(weight, gradient, rate):
        return torch.add(weight * (1 - rate / 10), gradient, alpha=-rate)

    fast, given = afresh(step), (torch.linspace(-1, 1, 8), torch.ones(8))
    for rate in (0.5, 0.4, 0.3, 0.2):
        assert_same(fast(*given, rate), step(*given, rate))


@pytest.mark.parametrize("is_new_process", [False, True])
def test_inputs_that_overlap_otherwise_than_before(is_new_process):
    def double_then_add(a, b):
        a.mul_(2)
        return a + b

    fast = afresh(double_then_add)
    for start in (4, 2, 1, 4):
        ours, theirs = torch.arange(1.0, 9), torch.arange(1.0, 9)
        fast = afresh(double_then_add) if is_new_process else fast
        found = fast(ours[:4], ours[start : start + 4])
        assert_same((found, ours), (double_then_add(theirs[:4], theirs[start : start + 4]), theirs))


GAIN = [1.0]


@torch.compiler.allow_in_graph
def amplify(x):
    return x * GAIN[0]


@torch.library.custom_op("caching::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)
opaque.register_autograd(lambda _, gradient: gradient * GAIN[0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: checkpoint(lambda t: amplify(t).sin(), x, use_reentrant=False),
        lambda x: opaque(x).sin(),
    ],
    ids=["allow_in_graph", "a custom backward"],
)
def test_a_body_that_dynamo_does_not_see(function):
    x = torch.linspace(0, 1, 4, requires_grad=True)
    for GAIN[0] in (2.0, 3.0):
        found, expected = afresh(function)(x), function(x)
        assert_same(found, expected)
        assert_same(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))


def test_the_back_end_of_attention():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    x = torch.randn(2, 5, 3, 8).transpose(1, 2)
    for backend in (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(backend):
            assert_same(afresh(attend)(x), attend(x))


SCRIPT = """
import pathlib, sys, torch, fxmlir

role, folder, home = sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3]
assert fxmlir.__file__ == home

def g(x):
    return x.cos().exp().sum(-1)

x, options = torch.randn(3, 8), {"strict": True, "bypass_ops": ["cos"]}
if role == "first":
    with torch._dynamo.config.patch(enable_aot_compile=True):
        fast = torch.compile(g, backend="fxmlir", fullgraph=True, dynamic=True, options=options)
        ahead = fast.aot_compile(((x,), {}))
    ahead.save_compiled_function(str(folder / "g"))
else:
    with (folder / "g").open("rb") as stream:
        ahead = torch.compiler.load_compiled_function(stream)
torch.testing.assert_close(ahead(x := torch.randn(5, 7)), g(x))
"""


def test_a_second_process_loads_a_compiled_function(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    for role in ("first", "second"):
        changes = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / role), "TORCH_LOGS": "+fxmlir"}
        done = subprocess.run(
            [sys.executable, script, role, tmp_path, Path(fxmlir.__file__)],
            env=os.environ | changes,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        assert done.stderr.count("1 kernels, called 1 times") == 1  # `TORCH_LOGS` prints it
        assert "aten.cos.default  is in bypass_ops" in done.stderr
