"""Runs a function through the compiler, and holds the result against eager's."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fxmlir
from fxmlir.diagnosis.cuda_eager import CudaArithmetic
from fxmlir.runtime.plan.runs import RunSite

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
# For the host's side of CUDA. With no GPU, tests/gpu/test_stand_in.py runs these under a stand-in.
needs_cuda_host = [*needs_gpu, pytest.mark.cuda_host]
CUDA = pytest.param("cuda", marks=needs_gpu)
TARGETS = ["cpu", "simulate", CUDA]
on_every_target = pytest.mark.parametrize("target", TARGETS)


def device_of(target):
    return "cuda" if target == "cuda" else "cpu"


def eager(function, target):
    """The function as eager computes it on the device that a target stands for."""

    def as_on_a_gpu(*args, **kwargs):
        with CudaArithmetic():
            return function(*args, **kwargs)

    return as_on_a_gpu if target == "simulate" else function


def duplicate(inputs, device="cpu"):
    """Copies that keep strides, offsets and shared storage."""
    storages = {}

    def copy(t):
        key = t.untyped_storage().data_ptr()
        if key not in storages:
            raw = torch.empty(0, dtype=torch.uint8, device=t.device).set_(t.untyped_storage())
            storages[key] = raw.to(device, copy=True).untyped_storage()
        empty = torch.empty(0, dtype=t.dtype, device=device)
        return empty.set_(storages[key], t.storage_offset(), t.shape, t.stride())

    return tree_map_only(torch.Tensor, copy, inputs)


def report_of(fast):
    return fast.meta["fxmlir_report"]


def native_ops(fast):
    return [entry.op for entry in report_of(fast).native]


def host_steps(fast):
    return [(entry.op, entry.reason) for entry in report_of(fast).host_steps]


@contextlib.contextmanager
def detours():
    """Lists why runs left native code: a reason, or the function that failed in the middle."""
    found, in_python, take_over = [], RunSite.in_python, RunSite.take_over

    def from_the_start(site, integers, tensors, why):
        found.append(why)
        return in_python(site, integers, tensors, why)

    def from_a_step(site, binding, operands, stopped_at, *state):
        found.append(site.assembly.functions[stopped_at])
        return take_over(site, binding, operands, stopped_at, *state)

    with mock.patch.multiple(RunSite, in_python=from_the_start, take_over=from_a_step):
        yield found


@contextlib.contextmanager
def natively():
    with detours() as found:
        yield
    assert not found, found


def _sharing(tensors):
    pairs = itertools.combinations(enumerate(tensors), 2)
    return {
        (i, j)
        for (i, a), (j, b) in pairs
        if a.numel()
        and b.numel()
        and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    }


def has_strides_of(got, want):
    """Symbolic strides count as their examples."""
    ours = [s.node.hint if isinstance(s, torch.SymInt) else s for s in got.stride()]
    strides = zip(want.shape, ours, want.stride(), strict=True)
    return not want.numel() or all(n == 1 or a == b for n, a, b in strides)


def assert_same(actual, expected, *, exact=False, strides=True, **tolerance):
    """Values, dtypes, strides and shared storage. `exact` includes the signs of zeros."""
    actual, expected = (tree_leaves(x) for x in (actual, expected))
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        if not isinstance(want, torch.Tensor):
            assert got == want
            continue
        assert (got.dtype, got.shape, got.device) == (want.dtype, want.shape, want.device)
        assert not strides or has_strides_of(got, want), (got.stride(), want.stride())
        if want.dtype.is_floating_point and want.element_size() == 1:
            got, want, exact = got.float(), want.float(), True
        limits = {"rtol": 0, "atol": 0} if exact else tolerance
        torch.testing.assert_close(got, want, equal_nan=True, **limits)
        if exact and want.is_floating_point():
            assert torch.equal(got.signbit() | want.isnan(), want.signbit() | want.isnan())
    tensors = [[t for t in leaves if isinstance(t, torch.Tensor)] for leaves in (actual, expected)]
    assert _sharing(tensors[0]) == _sharing(tensors[1])


def rearranged(x):
    """The same tensor with its own elements elsewhere, so that an index stays in range."""
    dims = [dim for dim, stride in enumerate(x.stride()) if stride]
    distinct = x.detach()[tuple(slice(None if stride else 1) for stride in x.stride())]
    bits = distinct.view(torch.uint8) if x.element_size() == 1 else distinct
    bits.copy_(bits.flip(dims))
    return x


def compare(fast, function, inputs, target="cpu", **tolerance):
    """Results, and the inputs after the call.

    A module learns quicker ways over its first calls, so those have other values than the last.
    """
    device = device_of(target)
    theirs = duplicate(inputs, device)
    expected = eager(function, target)(*theirs)
    for is_compared in (True, False, False, True):
        ours = duplicate(inputs, device)
        if is_compared:
            assert_same((fast(*ours), ours), (expected, theirs), **tolerance)
        else:
            fast(*tree_map_only(torch.Tensor, rearranged, ours))


def build(function, inputs, target="cpu", *, kernels=None, native=(), **options):
    """Compiles strictly. Only the ops in `native` may stay unfused; None allows any."""
    inputs = duplicate(inputs, device_of(target))
    fast = fxmlir.compile(function, inputs, target=target, strict=True, **options)
    report = report_of(fast)
    assert report.calls, report
    if native is not None:
        assert {op.split(".")[1] for op in native_ops(fast)} <= set(native), report
    if kernels is not None:
        assert len(report.calls) == kernels, report
    return fast


def check(function, *inputs, target="cpu", exact=False, tolerance=None, **options):
    fast = build(function, inputs, target, **options)
    compare(fast, function, inputs, target, exact=exact, **(tolerance or {}))
    return fast
