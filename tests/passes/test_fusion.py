"""What is fused with what: ops, views, mutation, and the graphs nested in a graph."""

import pytest
import torch
import torch.nn.functional as F
from harness import build, check, compare, device_of, native_ops, on_every_target, report_of
from torch.export import Dim

from fxmlir import fuse
from fxmlir.api import as_module

aten, randn = torch.ops.aten, torch.randn


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


# Functions of two [6, 20] tensors, each of which must become one kernel.
ONE_KERNEL = {
    "activations": lambda x, y: (
        F.mish(x)
        + F.elu(y, 0.5)
        + F.hardswish(x)
        + F.softplus(y, 2, 1)
        + F.glu(torch.cat([x, y], 1))
    ),
    "more activations": lambda x, y: (
        F.leaky_relu(x, 0.2) + F.hardtanh(y) + F.logsigmoid(x) + F.softshrink(y) + F.prelu(x, y[0])
    ),
    "backward of activations": lambda g, x: (
        aten.silu_backward(g, x)
        + aten.gelu_backward(g, x)
        + aten.threshold_backward(g, x, 0)
        + aten.tanh_backward(g, x)
        + aten.sigmoid_backward(g, x)
    ),
    "backward of softmax": lambda g, x: aten._softmax_backward_data(g, x.softmax(1), 1, x.dtype),
    "backward of layer norm": lambda g, x: aten.native_layer_norm_backward(
        g, x, [20], x[:, :1] * 2, g[:, :1] * 2, x[0], None, [True, False, False]
    )[0],
    "three operands": lambda x, y: (
        torch.lerp(x, y, 0.3)
        + torch.addcmul(x, x, y, value=2)
        + torch.addcdiv(x, y, x)
        + x.clamp(y - 1, y)
    ),
    "rounding modes": lambda x, y: (
        x.div(y, rounding_mode="floor"),
        x.div(0.3, rounding_mode="trunc"),
        x.round(decimals=1),
    ),
    "max with indices": lambda x, y: (*(x * y).max(1), (x * y).argmin(1)),
    "moments": lambda x, y: (*torch.var_mean(x + y, 1), (x + y).std(1, keepdim=True)),
    "norms": lambda x, y: x.norm(dim=1) + y.norm(1, dim=1) + F.normalize(x, dim=1).prod(1),
    "any and all": lambda x, y: (x > 1).any(1) ^ (y < 2).all(1),
    "group norm": lambda x, y: F.silu(F.group_norm(x.view(2, 6, 10), 3, y[:, 0], y[:, 1])),
    "rms norm": lambda x, y: F.rms_norm(x + y, (20,), y[0]),
    "summed outer product": lambda x, y: (x[:, None] * y[None]).sum(-1),
    "reshape across a transpose": lambda x, y: x.T.reshape(8, 15) + y.view(8, 15),
    "split, flip and roll": lambda x, y: (
        x.chunk(2, 1)[1].flip(0, 1) * y.split([10, 3, 7], 1)[0].roll((1, -3), (0, 1))
    ),
    "repeat": lambda x, y: x[:2].repeat(3, 1) + y[:, :5].repeat_interleave(4, 1),
    "stack and unbind": lambda x, y: torch.stack(
        [a * b for a, b in zip(x.unbind(), y.unbind(), strict=True)], 1
    ),
    "pad": lambda x, y: F.pad(x, (2, -3, 1, 1), value=0.5).exp(),
    "rarer views": lambda x, y: x.narrow(1, 2, 6).movedim(0, 1) * y.tensor_split([6], 1)[0].mT,
    "scatter of a slice": lambda x, y: x.slice_scatter(y[:, :5], 1, 3, 8).select_scatter(
        y[0], 0, -1
    ),
    "generated": lambda x, y: (
        x * torch.ones_like(x).triu(2)
        + torch.arange(1, 11, 0.5, device=x.device)
        + y.new_full((6, 1), 3)
    ),
    "gather": lambda x, y: (
        (x * 2).gather(1, y.argmax(1, keepdim=True).expand(6, 20).clone().fill_(3)) + 1
    ),
    "index": lambda x, y: (
        x[(y[:, :1] > 0).long(), (y[0] > 0).long() - 1] + x.index_select(1, (y[1] > 0).long())
    ),
    "embedding and norm": lambda x, y: F.layer_norm(F.embedding((y[:, :3] > 0).long(), x), (20,)),
    "in place on intermediates": lambda x, y: (
        (x * 2).add_(y).relu_().masked_fill_(y > 1, 3).mul_(x)
    ),
    "independent results": lambda x, y: (x.exp(), y[:2].tanh()),
}


@on_every_target
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel(name, target):
    check(ONE_KERNEL[name], randn(6, 20), randn(6, 20), target=target, kernels=1)


def write_cache(cache, x):
    cache[:, 3:5].copy_(x * 2)
    cache[:, -1] = x.sum(1)
    return cache.sum(1)


def shift_in_place(x, y):
    x[1:] += x[:-1] * 2
    x.copy_(x.flip(1) + 1)
    return x * 2


def read_around_native_write(x, y):
    before = x * 2
    x.cumsum_(1)
    return before + x * 2


def write_to_returned_view(x, y):
    z = x + 1
    row = z[1]
    z.mul_(3)
    return row, z + 1, x + 1


def swap(x, y):
    old = x[:, :2].clone()
    x[:, :2] = y
    y.copy_(old)


@on_every_target
@pytest.mark.parametrize(
    "function",
    [write_cache, shift_in_place, read_around_native_write, write_to_returned_view, swap],
)
def test_writes_keep_their_order_and_effect(function, target):
    check(function, randn(6, 20), randn(6, 2), target=target, native=["cumsum_"])


@on_every_target
def test_inputs_that_alias_only_at_run_time(target):
    def f(a, b):
        early = b * 2
        a.add_(b.flip(0))
        return early + b

    fast, x = build(f, (randn(99), randn(99)), target), randn(99)
    compare(fast, f, (x, x), target)


def test_buffer_update_is_seen_by_the_original():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x * 2
            return self.total + 1

    module = Counter()
    fast = build(module, (torch.ones(3),))
    version = module.total._version
    assert [fast(torch.ones(3))[0].item() for _ in range(3)] == [3, 5, 7]
    assert module.total.tolist() == [6, 6, 6]
    assert module.total._version >= version + 3


def test_random_ops_draw_the_same_numbers():
    def f(x):
        torch.rand_like(x)  # unused, but it moves the generator on
        return torch.rand_like(x) * 2 + F.dropout(x, 0.5)

    x = randn(50)
    fast = build(f, (x,), native=["rand_like", "empty", "bernoulli_", "dropout"])
    results = [(torch.manual_seed(1), g(x))[1] for g in (fast, f)]
    assert torch.equal(*results)


@on_every_target
def test_layouts_are_eagers(target):
    def f(x, w):
        y = F.relu(x * 2)
        return (
            y,
            y.flatten(2).contiguous(),
            (w.T * 2) @ w,
            y.to(torch.float16, memory_format=torch.contiguous_format),
        )

    x = randn(2, 5, 3, 7).contiguous(memory_format=torch.channels_last)
    check(f, x, randn(4, 6), target=target, native=["matmul"])


def test_view_that_only_feeds_a_native_op_stays_a_view():
    fast = check(
        lambda x, w: (x + 1).view(4, 6).T @ w.T,
        randn(24),
        randn(5, 4),
        native=["matmul"],
        kernels=1,
    )
    assert report_of(fast).calls[0].ops == ("aten.add.Tensor",)
    assert len(fast.graph.find_nodes(op="call_function", target=aten.view.default)) == 1


def test_costly_value_is_not_recomputed_along_a_broadcast():
    def f(x, angles):
        return x * angles.sin().exp().cos()

    fast = check(f, randn(512, 512), randn(512), kernels=2)
    assert "repeat more work" in report_of(fast).calls[1].boundaries[0]


def test_reductions_along_different_axes_say_why_they_are_apart():
    fast = check(lambda x: (x - x.mean(0)).softmax(1), randn(40, 50), kernels=2)
    assert "different axes" in report_of(fast).calls[1].boundaries[0]


def test_equal_layers_share_one_kernel():
    def f(x, w):
        for _ in range(5):
            x = F.gelu(x @ w)
        return x

    fast = check(f, randn(4, 4), randn(4, 4) / 2, native=["matmul"], kernels=5)
    assert len({call.kernel for call in report_of(fast).calls}) == 1


def test_long_chain_is_cut_into_kernels():
    def f(x):
        for step in range(400):
            x = (x + step).flip(0) * 0.5
        return x

    assert len(report_of(check(f, randn(9), exact=True)).calls) <= 12


def test_many_pieces_stay_within_the_argument_limit():
    check(lambda *xs: torch.cat(xs) * 2, *(randn(i % 3 + 1, 4) for i in range(100)), exact=True)


@pytest.mark.parametrize("target", ["cpu", "simulate", "interpret"])
@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x[i], -6),
        (lambda x, i: x.index_select(0, i), 5),
        (lambda x, i: x.gather(1, i[None]), 2**40),
        (lambda x, i: torch.cat([x, x[i]], 0), 5),
    ],
)
def test_index_out_of_range_raises_as_in_eager(function, bad, target):
    x, i = randn(5, 8), torch.tensor([0, 4, 2])
    fast = check(function, x, i, target=target)
    i[1] = bad
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(x, i)
    with pytest.raises(eager.type, match="out of range"):
        fast(x, i)


@on_every_target
def test_sizes_that_depend_on_data(target):
    def f(x):
        rows = x[x[:, 0] > 0]
        return (rows * 2).softmax(1), rows.sum(0) + torch.ones(rows.shape[0], device=x.device).sum()

    fast = build(f, (randn(9, 4),), target, native=["index"])
    for x in (randn(9, 4), -torch.ones(9, 4), torch.ones(9, 4)):
        compare(fast, f, (x,), target)


@on_every_target
def test_derived_sizes_and_integer_inputs(target):
    def f(x, start):
        return x.view(-1, 2, 3).sum(1) + start, x[1:] * x[:-1], F.softplus(x).diff(dim=0)

    fast = build(
        f, (randn(8, 3), 5), target, dynamic_shapes=({0: 2 * Dim("half", min=2)}, Dim.DYNAMIC)
    )
    for rows, start in ((8, 5), (8, 2**35), (14, 0)):
        compare(fast, f, (randn(rows, 3), start), target)


GUARDED = {
    "halves": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "glu": lambda x: F.glu(x),
    "pairs": lambda x: torch.stack((-x[:, 1::2], x[:, ::2]), -1).flatten(1) * x,
    "cat": lambda x: torch.cat([x[:, ::2] * 2, x[:, 1::2]]),
    "a last piece of one": lambda x: torch.where(x.chunk(2)[1] > 0, x, 3),
}


@on_every_target
@pytest.mark.parametrize("name", GUARDED)
def test_sizes_that_only_a_guard_makes_equal_are_fused(name, target):
    shapes = ({0: Dim.AUTO, 1: Dim.AUTO},)
    fast = build(GUARDED[name], (randn(3, 16),), target, kernels=1, dynamic_shapes=shapes)
    for width in (16, 22):
        compare(fast, GUARDED[name], (randn(3, width),), target)


def test_a_product_of_sizes_that_a_guard_fixes_is_fused():
    def f(x):
        return torch.where(x.flatten()[47:] > 0, x, 3)

    fast = build(f, (randn(3, 16),), kernels=1, dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    for shape in ((3, 16), (8, 6)):
        compare(fast, f, (randn(shape),))


@pytest.mark.parametrize("name", ["halves", "cat"])
def test_kernel_compares_those_sizes_if_the_guard_is_gone(name):
    shapes = ({1: Dim.AUTO},)
    exported = torch.export.export(as_module(GUARDED[name]), (randn(3, 16),), dynamic_shapes=shapes)
    unguarded = exported.module(check_guards=False)
    unguarded.validate_inputs = False
    with pytest.raises(RuntimeError, match="a view does not fit"):
        fuse(unguarded, strict=True)[0](randn(3, 7))


def test_slice_past_the_end_of_a_table_is_an_error_not_a_read():
    def f(x, table):
        return x + table[: x.shape[0]]

    exported = torch.export.export(
        as_module(f), (randn(4), randn(8)), dynamic_shapes=({0: Dim("n", max=7)}, None)
    )
    unguarded = exported.module(check_guards=False)
    unguarded.validate_inputs = False
    with pytest.raises(RuntimeError, match="was exported for"):
        fuse(unguarded, strict=True)[0](randn(9), randn(8))


@on_every_target
def test_nested_graphs_are_fused(target):
    def f(x, w):
        with torch.no_grad():
            x = (x + 1).sigmoid()
        with torch.autocast(device_of(target), dtype=torch.bfloat16):
            x = F.relu(x @ w) * 2
        return torch.cond(x.sum() > 8, lambda v: v.sin() + 1, lambda v: v.cos() * 2, (x,))

    inputs = randn(4, 4), randn(4, 4)
    fast = build(f, inputs, target, native=None)
    fused = {op for call in report_of(fast).calls for op in call.ops}
    assert {f"aten.{name}.default" for name in ("sigmoid", "relu", "sin", "cos")} <= fused
    for scale in (1, 0):
        compare(fast, f, (inputs[0], inputs[1].abs() * scale), target)
    torch.compiler.reset()  # Torch 2.11 cannot export a `cond` after one ran under a dispatch mode.


def test_unknown_dtype_or_op_makes_only_that_node_native():
    def f(x):
        return torch.complex(x + 1, x).sinh().abs().msort() * 3

    fast = check(f, randn(9), native=None, kernels=3)
    assert [op.split(".")[1] for op in native_ops(fast)] == ["sinh", "msort"]
