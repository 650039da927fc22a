"""What a training step needs besides norms and activations, alone and on two ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_same, build, native_ops
from profiling import reports
from torch._higher_order_ops import map as map_
from torch._higher_order_ops import scan

STRICT = {"backend": "fxmlir", "options": {"strict": True}}


def gradients(function, inputs):
    torch.manual_seed(1)
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*inputs)
    result.backward(torch.ones_like(result) * 0.5)
    return result, [x.grad for x in inputs], torch.rand(2)


def left_native(function, *inputs):
    """After holding its result, its gradients and the next random draw against eager's."""
    torch.compiler.reset()
    with reports() as found:
        actual = gradients(torch.compile(function, **STRICT), inputs)
    torch.testing.assert_close(actual, gradients(function, inputs))
    assert len(found) == 2 and all(report.calls for report in found)
    return {entry.op.split(".")[1] for report in found for entry in report.native}


LOSSES = {
    "cross_entropy": lambda x, y, label: F.cross_entropy(x, label, ignore_index=2),
    "weighted": lambda x, y, label: F.cross_entropy(x, label, y[0].detach(), reduction="none"),
    "smoothed": lambda x, y, label: F.cross_entropy(x, label, label_smoothing=0.1),
    "of_pixels": lambda x, y, label: F.cross_entropy(x.T[None, ..., None], label[None, :, None]),
    "mse": lambda x, y, label: F.mse_loss(x, y),
    "l1": lambda x, y, label: F.l1_loss(x, y),
    "huber": lambda x, y, label: F.huber_loss(x, y),
    "smooth_l1": lambda x, y, label: F.smooth_l1_loss(x, y),
    "bce": lambda x, y, label: F.binary_cross_entropy(x.sigmoid(), y.detach()),
    "bce_logits": lambda x, y, label: F.binary_cross_entropy_with_logits(x, y),
    "kl": lambda x, y, label: F.kl_div(x.log_softmax(-1), y, reduction="batchmean"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_its_backward_pass(name):
    torch.manual_seed(0)
    left = left_native(LOSSES[name], torch.randn(9, 7), torch.rand(9, 7), torch.arange(9) % 7)
    assert not left


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_is_fused_around_eagers_own_draw(dtype):
    def f(x, y):
        return F.dropout(x * y, 0.5) + y

    inputs = [torch.randn(8, 33).to(dtype) for _ in range(2)]
    assert left_native(f, *inputs) <= {"empty", "bernoulli_"}
    fast = build(f, inputs, native=("empty", "bernoulli_"))
    results = [(torch.manual_seed(3), function(*inputs))[1] for function in (fast, f)]
    assert_same(*results, exact=True)


def test_batch_norm_and_its_statistics():
    torch.compiler.reset()
    theirs = torch.nn.Sequential(torch.nn.BatchNorm2d(5), torch.nn.ReLU(), torch.nn.MaxPool2d(2))
    ours, x = copy.deepcopy(theirs), torch.randn(3, 5, 6, 4)
    with reports() as found:
        actual = gradients(torch.compile(ours, **STRICT), [x])
    torch.testing.assert_close(actual, gradients(theirs, [x]))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert [report.native for report in found] == [(), ()]


@pytest.mark.parametrize("tracks", [True, False])
@pytest.mark.parametrize("is_training", [True, False])
def test_batch_norm_of_bfloat16_with_float32_weights(is_training, tracks):
    layer = torch.nn.BatchNorm2d(5, track_running_stats=tracks).train(is_training)
    scales = torch.randn(3, 5, 6, 4)
    assert not left_native(lambda x: layer(x) * scales, torch.randn(3, 5, 6, 4).bfloat16())


def test_cheap_values_are_computed_again_and_not_saved():
    torch.compiler.reset()
    x, w, saved = torch.randn(64, 32, requires_grad=True), torch.randn(32, requires_grad=True), []
    fast = torch.compile(lambda x, w: F.silu(F.rms_norm(x, (32,), w) * 2).tanh() * x, **STRICT)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fast(x, w)
    assert [t.data_ptr() for t in saved if t.numel() == x.numel()] == [x.data_ptr()]


def test_repeated_kv_heads_are_folded_in_training(caplog):
    def repeated(x):
        return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)

    def f(q, k, v):
        return (q @ repeated(k * 2).mT).softmax(-1) @ repeated(v)

    left_native(f, *(torch.randn(2, heads, 6, 8) for heads in (4, 2, 2)))
    assert caplog.text.count("fold_repeated_kv: 2 matches") == 2


@pytest.mark.parametrize("name", ["scan", "map"])
def test_bodies_get_kernels(name):
    def step(state, x):
        state = (state * 0.5 + x).tanh()
        return state, state * 2

    def f(xs):
        if name == "map":
            return map_(lambda x: (x * 2).sigmoid() + 1, xs)
        return scan(step, torch.zeros_like(xs[0]), xs)

    xs = torch.randn(5, 3, 8)
    fast = build(f, (xs,), native=None)
    assert not {"tanh", "sigmoid", "mul"} & {op.split(".")[1] for op in native_ops(fast)}
    bodies = [module for module in fast.children() if isinstance(module, torch.fx.GraphModule)]
    assert any("torch.ops.fxmlir." in body.code for body in bodies)
    torch.testing.assert_close(fast(xs), f(xs))


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(16, 32), torch.nn.Linear(32, 4)
        self.norm = torch.nn.RMSNorm(32)

    def forward(self, x):
        return self.down(F.silu(self.norm(self.up(x))))


def on_one_rank(rank, store):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model, batches = Mlp(), torch.randn(2, 6, 16)
    whole, sharded = copy.deepcopy(model), copy.deepcopy(model)
    model(batches).square().mean().backward()
    fully_shard(sharded, mesh=dist.init_device_mesh("cpu", (2,)))
    for parallel in (torch.nn.parallel.DistributedDataParallel(whole), sharded):
        torch.compiler.reset()
        with reports() as found:
            torch.compile(parallel, **STRICT)(batches[rank]).square().mean().backward()
        assert any(report.calls for report in found)
        for ours, theirs in zip(parallel.parameters(), model.parameters(), strict=True):
            grad = ours.grad.full_tensor() if parallel is sharded else ours.grad
            torch.testing.assert_close(grad, theirs.grad)
    dist.destroy_process_group()


def test_gradients_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(on_one_rank, (tmp_path / "store",), nprocs=2)


def test_a_residual_is_saved_and_not_the_terms_of_its_sum():
    """To add those up again would fill the memory with every layer's residual at once."""

    def f(x, w):
        for _ in range(3):
            x = x + F.layer_norm(x, (32,)) @ w
        return x.sum()

    torch.compiler.reset()
    x = torch.randn(64, 32, requires_grad=True)
    w = torch.randn(32, 32, requires_grad=True) / 6
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torch.compile(f, **STRICT)(x, w)
    large = [t for t in saved if t.shape == x.shape]
    assert len(large) == 3
    for found in large:
        torch.testing.assert_close(found, x)
        x = x + F.layer_norm(x, (32,)) @ w


def saved_by(function, *inputs, **options):
    torch.compiler.reset()
    saved = []
    fast = torch.compile(function, backend="fxmlir", options={"strict": True, **options})
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = gradients(fast, inputs)
    torch.testing.assert_close(found, gradients(function, inputs))
    return saved


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_loss_saves_its_logits_and_no_logarithms(dtype):
    def loss(logits, labels):
        return F.cross_entropy(logits.float(), labels)

    logits = torch.randn(64, 4099).to(dtype)
    logits[:, 7] = -torch.inf
    labels = torch.randint(8, 4099, (64,)).index_fill(0, torch.tensor(3), -100)
    (large,) = (x for x in saved_by(loss, logits, labels) if x.numel() >= logits.numel())
    assert_same(large.detach(), logits, exact=True)


def test_a_log_softmax_that_is_bypassed_stays_whole():
    with reports() as found:
        saved_by(
            lambda x: (x * 2).log_softmax(0)[3] * 2,
            torch.randn(4096, 64),
            bypass_ops=["aten._log_softmax"],
        )
    assert [entry.op for entry in found[0].native] == ["aten._log_softmax.default"]


def test_autocasts_copy_of_a_weight_is_not_saved():
    model = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.GELU(), torch.nn.Linear(40, 56))

    def f(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    saved = saved_by(f, torch.randn(8, 24))
    assert {x.dtype for x in saved if x.numel() in (24 * 40, 40 * 56)} == {torch.float32}


def test_a_loss_for_each_row_with_a_dynamic_number_of_classes():
    """Eager's backward op writes out of bounds if it is probed with no classes."""

    def loss(x, labels):
        return F.cross_entropy(x, labels, reduction="none")

    torch.compiler.reset()
    fast = torch.compile(loss, dynamic=True, **STRICT)
    for rows, classes in ((9, 7), (5, 12)):
        inputs = torch.randn(rows, classes), torch.arange(rows) % classes
        with reports() as found:
            torch.testing.assert_close(gradients(fast, inputs), gradients(loss, inputs))
        assert not any(report.native for report in found)


def test_an_op_that_trusts_its_lengths_with_dynamic_sizes():
    """Eager's op reads out of bounds if it is probed with lengths that do not fit the data."""

    def loss(x, lengths):
        return torch.segment_reduce(x * 2, "sum", lengths=lengths, unsafe=True)

    torch.compiler.reset()
    inputs = torch.randn(5), torch.tensor([0, 1, 2, 2])
    with reports() as found:
        fast = torch.compile(loss, dynamic=True, **STRICT)
        torch.testing.assert_close(gradients(fast, inputs), gradients(loss, inputs))
    assert all(report.calls for report in found)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.unsafe_split(x, x.shape[1] - 2)[1].sin(),
        lambda x: torch.unsafe_chunk(x, 2)[1].sin(),
        lambda x: x[0].gather(0, torch.zeros(2, 0, dtype=torch.int64)).sum() + x.sin(),
    ],
    ids=["unsafe_split", "unsafe_chunk", "empty_gather"],
)
def test_ops_that_bend_their_schemas_with_dynamic_sizes(function):
    torch.compiler.reset()
    fast, inputs = torch.compile(function, dynamic=True, **STRICT), [torch.randn(7, 6)]
    with reports() as found:
        torch.testing.assert_close(gradients(fast, inputs), gradients(function, inputs))
    assert found and all(report.calls for report in found)
