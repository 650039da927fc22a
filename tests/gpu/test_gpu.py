"""What only a real GPU can show. The differential tests run on it too; select all with `-m gpu`."""

import subprocess
import sys

import pytest
import torch
from harness import assert_same, build, natively, needs_gpu
from test_cuda_calls import block, inputs

from fxmlir.diagnosis.cuda_eager import CudaArithmetic

pytestmark = needs_gpu


def test_a_call_never_synchronises():
    x, w = inputs()
    fast = build(block, (x, w), "cuda", native=["matmul"])
    fast(x, w)
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    fast(x, w)
    assert not torch.cuda.current_stream().query()


def test_launch_takes_the_current_stream():
    x = torch.zeros(1 << 20, device="cuda")
    fast, side = build(lambda x: x + 1, (x,), "cuda"), torch.cuda.Stream()
    fast(x)
    torch.cuda.synchronize()
    with natively(), torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        result = fast(x.fill_(2))
    side.synchronize()
    assert result.eq(3).all()


def test_overlapped_launches_wait_for_their_inputs():
    x = torch.arange(1 << 22, device="cuda")
    fast, result = build(lambda x: x.flip(0) + 1, (x,), "cuda"), x
    for _ in range(200):
        result = fast(result)
    assert torch.equal(result, x + 200)


def test_past_two_to_the_31_elements():
    def f(x):
        return x + 1, x.amax(1)

    x = torch.randint(100, (2**19 + 3, 4096), dtype=torch.int8, device="cuda")
    x[-1, -1] = 120
    for got, want in zip(build(f, (x,), "cuda")(x), f(x), strict=True):
        assert torch.equal(got, want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_simulators_reference_has_this_gpus_bits(dtype):
    def f(a, b, one, host):
        pairs = [(a, 0.001), (a, host), (host, a), (a, b), (a, one)]
        modes = (None, "trunc", "floor")
        quotients = [torch.div(x, y, rounding_mode=mode) for x, y in pairs for mode in modes]
        others = [op(x, y) for x, y in pairs for op in (torch.add, torch.sub, torch.mul)]
        return *quotients, *others, a.round(decimals=2), a**3, a.addcmul(a, b, value=0.3)

    tensors, host = [torch.randn(n).to(dtype) * 9 for n in (4096, 4096, 1)], torch.tensor(3.3)
    with CudaArithmetic([host]):
        modelled = f(*tensors, host)
    assert_same(modelled, [x.cpu() for x in f(*(x.cuda() for x in tensors), host)], exact=True)


def test_index_out_of_range_is_a_device_assert():
    """In a process of its own, since the assert ends the CUDA context."""
    script = (
        "import torch, fxmlir\n"
        "x, i = torch.randn(5, 8, device='cuda'), torch.tensor([1, 5], device='cuda')\n"
        "fxmlir.compile(lambda x, i: x[i] * 2, (x, i), strict=True)(x, i).cpu()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert "device-side assert" in done.stderr
