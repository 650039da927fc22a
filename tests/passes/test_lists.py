"""Many tensors in one launch: list ops, independent writes, and optimizers."""

import io

import pytest
import torch
from harness import (
    assert_same,
    build,
    check,
    compare,
    host_steps,
    natively,
    on_every_target,
)
from profiling import reports
from torch.export import Dim

import fxmlir


def tensors(count, dtype=torch.float32):
    torch.manual_seed(count)
    return [torch.randn((3, 5 + i) if i % 2 else (7 * i + 1,)).to(dtype) for i in range(count)]


def add_to_each(*xs):
    for i, x in enumerate(xs):
        x.add_(i)


@on_every_target
def test_independent_writes_share_a_launch(target):
    fast = build(add_to_each, tensors(12), target, kernels=1)
    assert not host_steps(fast)
    with natively():
        compare(fast, add_to_each, tensors(12), target, exact=True)


def through_lists(xs, ys):
    torch._foreach_lerp_(xs, ys, 0.25)
    torch._foreach_mul_(xs, [0.5 + i for i in range(len(xs))])
    larger = torch._foreach_maximum(xs, ys)
    torch._foreach_addcdiv_(ys, larger, torch._foreach_add(torch._foreach_abs(xs), 1.0), -0.5)
    return torch._foreach_norm(larger, 1)


@on_every_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_list_ops(dtype, target):
    xs = tensors(5, dtype)[1:]
    check(through_lists, xs, [x.flip(0) for x in xs], target=target, kernels=1)


@pytest.mark.parametrize("count", [5, 70])
@pytest.mark.parametrize("compile_", ["compile", "fuse"])
def test_inputs_that_turn_out_to_overlap_get_eagers_answer(count, compile_):
    xs = tensors(count)
    fast = build(add_to_each, xs, kernels=1)
    if compile_ == "fuse":
        fast, _ = fxmlir.fuse(
            torch.fx.experimental.proxy_tensor.make_fx(add_to_each)(*xs), strict=True
        )
    compare(fast, add_to_each, xs)
    xs[2] = xs[4][3:18]
    compare(fast, add_to_each, xs)


def test_examples_that_overlap_are_compiled_as_such():
    def f(a, b, c):
        a.add_(1)
        b.mul_(2)
        c.add_(b[0])

    base = torch.randn(12)
    inputs = base[:8], base[4:], torch.randn(3)
    fast = build(f, inputs)
    assert "apart" not in fast.code
    compare(fast, f, inputs, exact=True)


def test_a_buffer_that_an_input_overlaps():
    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (torch.nn.Buffer(torch.arange(n * 1.0)) for n in (4, 6))

        def forward(self, x):
            self.a.add_(1)
            self.b.mul_(2)
            return x + 1

    ours, theirs = Counts(), Counts()
    fast = fxmlir.compile(ours, (torch.zeros(4),), strict=True)
    for _ in range(3):
        assert_same(fast(fast.a), theirs(theirs.a), exact=True)
        assert_same(fast(fast.a.clone()), theirs(theirs.a.clone()), exact=True)


def test_a_tensor_that_is_in_a_list_twice():
    def f(a, b):
        torch._foreach_mul_([a, b, a], 3.0)

    check(f, *tensors(2), exact=True)


def test_a_kernel_of_many_tensors_is_verified_saved_and_loaded():
    xs = tensors(70)
    compare(build(add_to_each, xs, verify=True), add_to_each, xs, exact=True)
    fxmlir.save(build(add_to_each, xs, kernels=1), file := io.BytesIO())
    file.seek(0)
    with natively():
        compare(fxmlir.load(file, warm=True), add_to_each, xs, exact=True)


@on_every_target
def test_a_table_with_dynamic_sizes(target):
    def f(*xs):
        torch._foreach_mul_(xs, 2.0)
        return torch._foreach_norm(xs)

    def make(n):
        return [torch.randn(n, 3 + i) for i in range(5)]

    fast = build(f, make(4), target, dynamic_shapes=(({0: Dim("n")},) * 5,), kernels=1)
    for n in (4, 1, 700):
        compare(fast, f, make(n), target)


OPTIMIZERS = {
    "adamw": lambda p, **kwargs: torch.optim.AdamW(p, lr=0.01, **kwargs),
    "sgd": lambda p, **kwargs: torch.optim.SGD(p, lr=0.01, momentum=0.9, **kwargs),
    "rmsprop": lambda p, **kwargs: torch.optim.RMSprop(p, lr=0.01, **kwargs),
}


@pytest.mark.parametrize("count", [16, pytest.param(200, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_step(name, foreach, count):
    torch.compiler.reset()
    ours, theirs = ([torch.nn.Parameter(x) for x in tensors(count)] for _ in range(2))
    fast, slow = (OPTIMIZERS[name](p, foreach=foreach) for p in (ours, theirs))
    step = torch.compile(fast.step, backend="fxmlir", options={"strict": True})
    with reports() as found:
        for i in range(3):
            for a, b in zip(ours, theirs, strict=True):
                a.grad = torch.randn_like(a)
                b.grad = a.grad.clone()
            (step if i else fast.step)()
            slow.step()
    assert 0 < sum(len(report.calls) + len(report.native) for report in found) <= 4, found
    torch.testing.assert_close(ours, theirs)
