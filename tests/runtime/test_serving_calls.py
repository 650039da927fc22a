"""A call stays native with grad enabled, under the profiler, and through C++ ops and Scalars."""

import io
import threading

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, build, compare, detours, host_steps, natively, report_of
from torch import nn, randn
from torch.export import Dim

import fxmlir


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.LayerNorm(8))


def assert_no_derivative(y, x):
    with pytest.raises(RuntimeError, match="have no backward"):
        torch.autograd.grad(y.sum() + x.sum(), x)


def test_a_new_thread_calls_natively():
    model, x, found = mlp(), randn(3, 8), []
    fast = build(model, (x,), native=["linear"])
    with natively():
        thread = threading.Thread(target=lambda: found.extend([fast(x), fast(x)]))
        thread.start()
        thread.join()
    assert_same(found, [model(x), model(x)])
    assert_no_derivative(found[0].mul_(2), model[0].weight)
    with torch.no_grad():
        assert not fast(x).requires_grad


def test_only_what_depends_on_a_tracked_tensor_requires_grad():
    def f(x, w):
        y = (x @ w).tanh()
        return y, y.argmax(-1), (x @ x.T).sin(), (y @ w).detach()

    inputs = randn(3, 8), randn(8, 8, requires_grad=True)
    fast = build(f, inputs, native=None)
    with natively():
        results = fast(*inputs)
    assert [x.requires_grad for x in results] == [True, False, False, False]
    assert_no_derivative(results[0], inputs[1])


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("total", torch.zeros(3, 8))

    def forward(self, x, out):
        self.total += super().forward(x).tanh()
        out.copy_(self.total * 2)
        return self.total + 1


def test_writes_with_grad_enabled():
    model, x, out = Caching(), randn(3, 8), torch.zeros(3, 8)
    with torch.no_grad():
        fast = build(model, (x, out), native=["linear"])
    with natively():
        for _ in range(3):
            y = fast(x, out)
    assert_same(out, 6 * F.linear(x, model.weight, model.bias).tanh())
    assert model.total.grad_fn is None  # its history would grow with each call
    assert_no_derivative(y, model.weight)
    assert_no_derivative(out, model.weight)
    with detours() as found, pytest.raises(RuntimeError, match="leaf Variable"):
        fast(x, torch.zeros(3, 8, requires_grad=True))
    assert found == ["autograd needs to see its ops"]


def test_the_profiler_sees_each_kernel_and_product_of_a_native_call():
    fast = build(mlp(), (x := randn(3, 8),), native=["linear"])
    with natively(), torch.profiler.profile() as profile:
        fast(x)
    names = [event.name for event in profile.events()]
    assert names.count("aten::addmm") == 2
    for call in report_of(fast).calls:
        (event,) = [event for event in profile.events() if event.name == call.label]
        assert event.cpu_parent.name == f"fxmlir::{call.kernel}"


class Deformed(nn.Module):
    def __init__(self):
        super().__init__()
        from torchvision.ops import DeformConv2d

        self.offsets = nn.Conv2d(4, 18, 1)
        self.deform = DeformConv2d(4, 4, 3, padding=1)

    def forward(self, x):
        operands = self.deform.weight, self.offsets(x).tanh(), x[:, :1], self.deform.bias
        y = torch.ops.torchvision.deform_conv2d(x, *operands, 1, 1, 1, 1, 1, 1, 1, 1, False)
        return x + F.silu(y)


def test_twelve_layers_with_a_custom_op_have_no_host_step():
    pytest.importorskip("torchvision")
    model = nn.Sequential(*(Deformed() for _ in range(12)))
    shapes = ({2: Dim.DYNAMIC},)
    with torch.no_grad():
        fast = build(model, (randn(2, 4, 6, 6),), native=None, dynamic_shapes=shapes)
    assert sum("deform_conv2d" in entry.op for entry in report_of(fast).native) == 12
    fxmlir.save(fast, file := io.BytesIO())
    for module in (fast, fxmlir.load(io.BytesIO(file.getvalue()))):
        assert not host_steps(module)
        for x in (randn(2, 4, 6, 6), randn(2, 4, 9, 6)):
            with natively():
                assert_same(module(x), model(x), rtol=1e-4, atol=1e-4)


_ACCUMULATE = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>

static at::Tensor kept;

at::Tensor accumulate(at::Tensor cache, at::Tensor rows, at::Tensor x, std::string_view) {
  at::Tensor previous = kept.defined() ? kept : x;
  kept = x;
  for (int64_t i = 0; i < rows.numel(); ++i)
    cache.select(0, rows[i].item<int64_t>()).add_(x[i]);
  return previous.clone();
}

TORCH_LIBRARY(test_serving, m) {
  m.def("accumulate(Tensor(a!) cache, Tensor rows, Tensor x, str name) -> Tensor");
  m.impl("accumulate", c10::kCPU, &accumulate);
}
"""


@pytest.mark.sweep
def test_a_cpp_op_that_writes_a_cache_and_keeps_its_operand(tmp_path):
    from torch.utils import cpp_extension

    how = {"is_python_module": False, "no_implicit_headers": True}
    cpp_extension.load_inline("test_serving", _ACCUMULATE, build_directory=tmp_path, **how)
    torch.library.register_fake("test_serving::accumulate", lambda c, r, x, n: torch.empty_like(x))

    def f(cache, rows, x):
        previous = torch.ops.test_serving.accumulate(cache, rows, x.sin(), "name")
        return (previous.cos() @ cache.T).tanh()

    cache, rows, x = torch.zeros(4, 8), torch.tensor([1, 3]), randn(2, 8)
    fast = build(f, (cache, rows, x), native=None)
    assert not host_steps(fast)
    with natively():
        fast(cache, rows, x)
        assert_same(fast(cache, rows, -x), torch.zeros(2, 4))
        assert_same(fast(cache, rows, x), ((-x).sin().cos() @ cache.T).tanh())
    cache.zero_()
    with pytest.raises(IndexError, match="index 9 out of range"):
        fast(cache, torch.tensor([2, 9]), x)
    assert_same(cache[2], x[0].sin())


WITH_SCALARS = {
    "add": lambda x: torch.add(x, x.T, alpha=3),
    "sub": lambda x: torch.sub(x, x[0], alpha=0.5),
    "mul": lambda x: torch.ops.aten.mul.Scalar(x, 3),
    "pow": lambda x: x**2 + 1.5**x,
    "addmv": lambda x: torch.addmv(x[0], x, x[1], beta=2, alpha=0.5),
    "addbmm": lambda x: torch.addbmm(x, x[None], x.T[None], alpha=2),
    "baddbmm": lambda x: torch.baddbmm(x, x[None], x.T[None], beta=0.5),
    "_addmm_activation": lambda x: torch._addmm_activation(x[0], x, x, use_gelu=True),
    "histc": lambda x: torch.histc(x, 5, -1, 1),
    "scatter": lambda x: x.scatter(1, x.argmax(1, keepdim=True), 7),
    "searchsorted": lambda x: torch.searchsorted(x[0].cumsum(0), 1.5, right=True),
}


def test_ops_with_scalars_are_native():
    def f(x):
        return [function(x.sigmoid()) for function in WITH_SCALARS.values()]

    x = randn(6, 6)
    fast = build(f, (x,), native=None, bypass_ops=[*WITH_SCALARS, "sigmoid"])
    assert set(WITH_SCALARS) <= {entry.op.split(".")[1] for entry in report_of(fast).native}
    assert not host_steps(fast)
    with natively():
        compare(fast, f, (x,), exact=True)


def test_a_whole_number_beside_integers_needs_python():
    def f(x):
        return torch.add(x * x, x, alpha=3)

    x = torch.tensor([1 << 30, 5])
    fast = build(f, (x,), native=["add"], bypass_ops=["add"])
    assert [reason.endswith("only as a float") for _, reason in host_steps(fast)] == [True]
    compare(fast, f, (x,), exact=True)
