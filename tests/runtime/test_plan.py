"""A compiled module's plan: native runs, the host steps between them, and the ways out of one."""

import copy
import functools
import signal
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from differential.test_random_programs import Recorder
from harness import (
    assert_same,
    build,
    compare,
    detours,
    device_of,
    host_steps,
    natively,
    on_every_target,
    report_of,
)
from torch import nn
from torch.autograd import forward_ad
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import fxmlir
from fxmlir.runtime.module.compiled import planned

randn = torch.randn


def heads(x, weight, bias):
    q = F.linear(x, weight, bias).view(x.shape[0], -1, 2, 3).transpose(1, 2)
    k = F.linear(x[:, 1:], weight[2:, :].T.T)[..., :3].unsqueeze(1)
    scores = (q @ k.transpose(2, 3)).transpose(1, 2).reshape(x.shape[0], -1)
    return (scores @ scores.T).tanh(), x[0]


def inputs(batch=2):
    return randn(batch, 5, 4), randn(6, 4), randn(6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + F.gelu(self.out(mixed.transpose(1, 2).flatten(2)))


def stack(layers):
    return nn.Sequential(*(Block() for _ in range(layers))).eval().requires_grad_(False)


def compiled(model, way="compile", folder=None):
    if way == "torch.compile":
        torch.compiler.reset()
        return torch.compile(model, backend="fxmlir", dynamic=True, options={"strict": True})
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    fast = build(model, (randn(2, 5, 16),), native=None, dynamic_shapes=shapes)
    if way == "load":
        fxmlir.save(fast, folder / "model.pt2")
        return fxmlir.load(folder / "model.pt2")
    return fast


def python_steps(function, *args, unit="opcode", within=""):
    """How many bytecodes or lines a call runs, in files whose names have `within`."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        frame.f_trace_opcodes = True
        count += event == unit and within in frame.f_code.co_filename
        return trace

    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("way", ["compile", "load", "torch.compile"])
def test_a_warm_calls_python_does_not_grow_with_depth(way, tmp_path):
    counts = []
    for layers in (2, 12 if way == "compile" else 4):
        fast = compiled(model := stack(layers), way, tmp_path)
        if way == "torch.compile":  # whose first call is under a dispatch mode
            fast(randn(2, 5, 16))
        with natively():
            for x in (randn(2, 5, 16), randn(3, 7, 16), randn(2, 5, 16)):
                assert_same(fast(x), model(x), rtol=1e-4, atol=1e-4)
        # Dynamo passes each weight as an argument, which takes a few bytecodes.
        ours = {"unit": "line", "within": "fxmlir"} if way == "torch.compile" else {}
        counts.append(python_steps(fast, x, **ours))
    assert 0 < counts[0] == counts[1] < 500


def test_both_graphs_of_torch_compile_are_native():
    model, x = stack(1).requires_grad_(), randn(2, 5, 16)
    fast, weights = compiled(model, "torch.compile"), list(model.parameters())
    torch.autograd.grad(fast(x).sum(), weights)  # AOTAutograd watches the first call
    with natively():
        for _ in range(2):
            found = torch.autograd.grad(fast(x).sum(), weights)
    assert_same(found, torch.autograd.grad(model(x).sum(), weights), rtol=1e-4, atol=1e-4)


@on_every_target
def test_kernels_products_and_native_ops_run_natively_on_each_target(target):
    def f(x, weight, total):
        y = F.linear(x.softmax(-1), weight).tanh().cumsum(0)
        total += y.sum(0)
        return (y @ weight).sort().values * 2

    given = randn(6, 32), randn(16, 32), randn(16)
    shapes = ({0: Dim.DYNAMIC}, None, None)
    fast = build(f, given, target, native=None, dynamic_shapes=shapes)
    assert not host_steps(fast)
    with natively():
        for rows in (6, 19):
            compare(fast, f, (randn(rows, 32), *given[1:]), target, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def fast():
    shapes = ({0: Dim("batch")}, None, None)
    return build(heads, inputs(), native=["linear", "matmul"], dynamic_shapes=shapes)


def test_eagers_results_for_any_sizes_strides_and_offsets(fast):
    x, weight, bias = inputs()
    calls = [inputs(), inputs(3), (randn(3, 5, 4)[1:], weight, bias), inputs(1)]
    calls += [(randn(4, 5, 2).permute(2, 1, 0), randn(4, 6).T, randn(12)[::2]), (x, weight, bias)]
    for arguments in (arguments for arguments in calls for _ in range(3)):
        assert_same((fast(*arguments), arguments), (heads(*arguments), arguments))


def test_the_first_call_at_new_sizes_is_native_in_copies_too(fast, tmp_path):
    fxmlir.save(fast, tmp_path / "heads.fxmlir")
    for twin in (fast, copy.deepcopy(fast), fxmlir.load(tmp_path / "heads.fxmlir")):
        with natively():
            assert_same(twin(*(arguments := inputs(7))), heads(*arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [(1,), (7,), (1, 1), (3, 1), (1, 9), (2, 3, 5)], ids=str)
def test_products_have_eagers_bits(rows, dtype):
    def f(x, weight, bias):
        y = F.linear(F.linear(x, weight, bias).neg(), weight.T)
        flat = y.reshape(-1, 96)
        z = torch.addmm(bias, flat, weight.T, beta=0.5, alpha=3)
        return y @ weight.T, flat @ weight.T, torch.bmm(z[None], weight[None]), torch.mm(flat.T, z)

    given = tuple(randn(shape).to(dtype) for shape in ((*rows, 96), (80, 96), (80,)))
    fast = build(f, given, native=None)
    with natively():
        compare(fast, f, given, exact=True)


def test_an_edit_is_planned_from_its_arguments_and_not_from_stale_types():
    def f(x, start=1):
        return x.sin()[1:3].t().cumsum(0)[start:].cummax(0)[0]

    edited = build(f, (x := randn(6, 4),), native=None, bypass_ops=["cumsum", "cummax"])
    slices = edited.graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor)
    with natively():
        assert_same(edited(x), f(x))
    slices[-1].update_arg(2, 2)
    edited.recompile()
    assert_same(edited(x), f(x, 2))


def test_python_takes_over_where_a_value_is_not_as_it_was_traced():
    @torch.library.custom_op("test_plan::by_columns", mutates_args=())
    def by_columns(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t()

    by_columns.register_fake(torch.empty_like)

    def f(x):
        return by_columns(x.sin())[1:].cumsum(0)

    wrong = build(f, (x := randn(4, 3),), native=["by_columns", "cumsum"])
    with detours() as found:
        assert_same(wrong(x), f(x))
    assert found == ["check"]


def test_python_takes_over_in_the_middle_and_no_effect_is_repeated():
    def f(x, count):
        count += 1
        early = (x @ x).sin()
        y = (early @ x).cumsum(0)
        return torch.rand(3), (y @ early).cos()

    def edited_f(x, count):
        count += 1
        early = (x @ x).sin()
        return torch.rand(3), ((early @ x).t() @ early).cos()

    fast = build(f, (x := randn(4, 4), torch.zeros(2)), native=None, bypass_ops=["cumsum"])
    (node,) = fast.graph.find_nodes(op="call_function", target=torch.ops.aten.cumsum.default)
    node.target, node.args = torch.ops.aten.adjoint.default, node.args[:1]
    fast.recompile()
    ours, theirs = torch.zeros(2), torch.zeros(2)
    with detours() as found:
        torch.manual_seed(0)
        result = fast(x, ours), ours
    torch.manual_seed(0)
    assert_same(result, (edited_f(x, theirs), theirs))
    assert found == ["check"]


@pytest.mark.parametrize(
    ("op", "bad"),
    [
        (torch.linalg.cholesky, -torch.eye(3)),
        (lambda x: torch.multinomial(x, 1), -torch.eye(3)),
        (torch.linalg.inv, torch.zeros(3, 3)),
    ],
)
def test_a_native_ops_error_is_eagers(op, bad):
    def f(x, count):
        count += 1
        return op(x * 2) + 1

    fast = build(f, (torch.eye(3), count := torch.zeros(2)), native=None)
    assert not host_steps(fast)
    with pytest.raises(Exception) as expected:
        f(bad, torch.zeros(2))
    with pytest.raises(expected.type) as raised:
        fast(bad, count)
    assert (raised.type, str(raised.value)) == (expected.type, str(expected.value))
    assert count.tolist() == [1, 1]


def test_each_host_step_is_in_the_report_with_its_reason():
    @torch.library.custom_op("test_plan::opaque", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    opaque.register_fake(torch.empty_like)

    def f(x):
        return opaque(x.sin()).cos().nonzero().float().exp()

    fast = build(f, (x := randn(8),), native=None)
    reasons = dict(host_steps(fast))
    assert (
        reasons["test_plan.opaque.default"] == "it is a custom op, which may be written in Python"
    )
    assert reasons["aten.nonzero.default"] == "a size is first known from its result"
    assert "steps need Python" in str(report_of(fast))
    assert "test_plan.py" in report_of(fast).host_steps[0].source
    with natively():
        compare(fast, f, (x,))


def test_weights_are_followed_however_they_change():
    model, x = stack(2), randn(2, 5, 16)
    fast = compiled(model)

    def changes(block):
        yield block.out.weight.mul_(2)
        block.out.weight.data = torch.eye(16)
        yield
        block.out.bias = nn.Parameter(torch.ones(16), requires_grad=False)
        yield
        block.qkv.weight = nn.Parameter(torch.linspace(0, 1, 768).view(16, 48).T, False)
        yield
        block.norm = nn.LayerNorm(16).requires_grad_(False)
        block.norm.weight.fill_(3)
        yield

    reference = copy.deepcopy(model)
    for _ in zip(changes(fast.get_submodule("1")), changes(reference[1]), strict=True):
        for _ in range(2):
            assert_same(fast(x), reference(x), rtol=1e-4, atol=1e-4)


def test_hooks_and_the_profiler_see_a_call():
    fast, x, seen = compiled(stack(1)), randn(2, 5, 16), []
    expected = fast(x)
    with fast.register_forward_hook(lambda module, args, result: seen.append(result)):
        assert_same(fast(x), expected, exact=True)
    assert len(seen) == 1
    with torch.profiler.profile() as profile:
        assert_same(fast(x), expected, exact=True)
    assert any(event.name.startswith("fxmlir::kernel") for event in profile.events())


@pytest.fixture(scope="module")
def slow():
    def f(x):
        for _ in range(40):
            x = (x @ x).tanh()
        return x

    return functools.partial(build(f, (x := randn(256, 256),), native=None), x)


def test_other_threads_run_during_a_call(slow):
    """With so long an interval, a thread gets the GIL only if another gives it up."""
    slow()
    progress, go, interval = [], threading.Event(), sys.getswitchinterval()
    other = threading.Thread(target=lambda: (go.wait(), progress.append("ran")))
    other.start()
    sys.setswitchinterval(1000)
    try:
        go.set()
        with natively():
            for _ in range(100):
                if progress:
                    break
                slow()
        assert progress
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_ctrl_c_is_heard_between_calls(slow):
    expected, main = slow(), threading.main_thread().ident
    handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.pthread_kill, (main, signal.SIGINT)).start()
            for _ in range(10_000):
                slow()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert torch.equal(slow(), expected)


@pytest.mark.parametrize("mode", ["backward", "forward", "autocast"])
def test_autograd_and_autocast_still_see_the_ops(mode):
    def f(x, weight, bias):
        return F.linear(x.flatten(0, 1), weight, bias).t() @ x.flatten(0, 1)

    x, weight, bias = inputs()
    fast = fxmlir.compile(f, (x, weight.requires_grad_(), bias), strict=True)

    def observe(function):
        if mode == "backward":
            return torch.autograd.grad(function(x, weight, bias).sum(), weight)
        with (
            torch.no_grad(),
            forward_ad.dual_level() if mode == "forward" else torch.autocast("cpu"),
        ):
            given = forward_ad.make_dual(x, torch.ones_like(x)) if mode == "forward" else x
            return tuple(forward_ad.unpack_dual(function(given, weight, bias)))

    with torch.no_grad():
        for _ in range(3):
            fast(x, weight, bias)
    for _ in range(3):
        assert_same(observe(fast), observe(f), exact=True)


@on_every_target
def test_a_graph_with_real_values_keeps_its_device(target):
    """Values that fusion adds had no real tensor, and must not make it a graph on `meta`."""

    def f(x, w):
        y = x.any(1).min(0).indices.expand(2, 3, 4).split(2, 1)[0]
        return ((y / (y + 1).amax(1, keepdim=True)) @ w,)

    x, w = (t.to(device_of(target)) for t in (randn(256, 0, 3, 4), randn(4, 3)))
    fused, _ = fxmlir.fuse(Recorder().trace(f, (x, w)), target=target, strict=True)
    values = tree_leaves([node.meta.get("val") for node in fused.graph.nodes])
    assert {v.device for v in values if isinstance(v, torch.Tensor)} == {x.device}
    fast = planned(fused)
    with natively():
        assert_same(fast(x, w), f(x, w))


def test_a_call_that_is_unlike_the_last_gives_eagers_answer():
    def f(x, index):
        return x[index] * 2

    x, index = torch.randn(5, 3), torch.tensor([4, 0])
    fast = build(f, (x, index), dynamic_shapes=({1: torch.export.Dim.AUTO}, None))
    assert_same(fast(x, index), f(x, index))
    assert_same(fast(-x, index), f(-x, index))
    with pytest.raises(IndexError):
        fast(x, index + 1)
    for other in (torch.randn(5, 9), torch.randn(3, 5).T, x, x._neg_view()):
        assert_same(fast(other, index), f(other, index), strides=False)
    with torch.no_grad():
        assert not fast(x.requires_grad_(), index).requires_grad
    assert fast(x, index).requires_grad
