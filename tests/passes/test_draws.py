"""Dropout and `rand` inside kernels, under fast numerics."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import assert_same, build, host_steps, report_of
from profiling import reports
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import fxmlir
from fxmlir import library_ops

FAST = {"backend": "fxmlir", "options": {"numerics": "fast", "strict": True}}
BACK_ENDS = pytest.mark.parametrize("target", ["cpu", "simulate"])
SIGMAS = 4.5


def drawing(function, *inputs, target="cpu", **options):
    return build(function, inputs, target, native=["randint"], numerics="fast", **options)


def seeded(seed, function, *inputs):
    torch.manual_seed(seed)
    return function(*inputs)


def seeds(seed, count):
    torch.manual_seed(seed)
    return torch.randint(-(2**63), 2**63 - 1, (count, 2))


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        (0, 0, 0x6CD10DF2_FF1DAE59),
        (-1, -1, 0xAB4FD7AD_2C3F628B),
        (0x85A308D3_243F6A88 - 2**64, 0x13198A2E, 0xF62A4C12_DD7CE038),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, words):
    drawn = library_ops.uniform(torch.tensor([key, counter]), [], torch.float64)
    assert drawn.item() * 2**53 == words % 2**53


@BACK_ENDS
def test_a_kernel_draws_those_numbers_from_torchs_generator(target):
    dtypes = torch.float32, torch.float64, torch.bfloat16, torch.float16

    def draw(x):
        return [torch.rand(x.shape, dtype=dtype) for dtype in dtypes]

    x = torch.ones(3, 37)
    fast = drawing(draw, x, target=target)
    want = [library_ops.uniform(s, x.shape, d) for s, d in zip(seeds(5, 4), dtypes, strict=True)]
    assert_same(seeded(5, fast, x), want, exact=True)
    assert not torch.equal(fast(x)[0], want[0])
    assert not host_steps(fast)


def assert_uniform(x, bins=256):
    """By the chi-squared test."""
    expected = x.numel() / bins
    counts = (x.flatten() * bins).long().bincount(minlength=bins)
    chi_squared = ((counts - expected) ** 2 / expected).sum()
    assert len(counts) == bins and abs(chi_squared - bins + 1) < SIGMAS * math.sqrt(2 * bins)


def assert_independent(a, b):
    assert_uniform(((a * 16).floor() + b) / 16)


def test_the_draws_are_uniform_and_independent():
    x = torch.empty(1024, 1024)
    fast = drawing(lambda x: (torch.rand_like(x).double(), torch.rand_like(x).double()), x)
    first, second = seeded(0, fast, x)
    assert_uniform(first)
    assert_uniform(first * 2**16 % 1)
    assert_independent(first, second)
    assert_independent(first, fast(x)[0])
    assert_independent(first, seeded(1, fast, x)[0])
    assert_independent(first[::2], first[1::2])
    assert_independent(first[:, ::2], first[:, 1::2])


@pytest.mark.parametrize("p", [0.1, 0.75])
def test_dropout_keeps_its_share_and_scales_it(p):
    x = torch.rand(512, 512).T + 1
    x[0] = math.nan
    fast = drawing(lambda x: F.dropout(x, p), x, kernels=1, implicit_fallbacks=False)
    y = fast(x)
    assert y.stride() == x.stride() and y[0].isnan().all()
    kept = y[1:] != 0
    torch.testing.assert_close(y[1:], x[1:] * kept / (1 - p))
    for counts in (kept.flatten()[None], kept, kept.T):
        deviations = (counts.float().mean(1) - (1 - p)) / math.sqrt(p * (1 - p) / counts.shape[1])
        assert deviations.abs().max() < SIGMAS


def test_draws_in_place_with_dynamic_sizes_after_saving(tmp_path):
    def function(x):
        F.dropout(x, 0.5, inplace=True)
        return x * torch.ones_like(x).bernoulli_(0.25)

    fast = drawing(function, torch.ones(4, 9), dynamic_shapes=({0: Dim("rows")},), verify=True)
    fast(torch.ones(4, 9))
    fast = drawing(function, torch.ones(4, 9), dynamic_shapes=({0: Dim("rows")},))
    fxmlir.save(fast, tmp_path / "dropout.pt2")
    x = torch.ones(70, 9)
    y = seeded(2, fxmlir.load(tmp_path / "dropout.pt2"), x)
    first, second = (library_ops.uniform(seed, x.shape, x.dtype) for seed in seeds(2, 2))
    assert_same((x, y), (2.0 * (first >= 0.5), 2.0 * (first >= 0.5) * (second < 0.25)))


def test_equal_layers_share_their_kernel():
    def layers(x, w):
        for _ in range(3):
            x = F.dropout(x @ w, 0.2)
        return x

    inputs = torch.randn(5, 8), torch.randn(8, 8)
    fast = build(layers, inputs, native=["randint", "matmul"], kernels=3, numerics="fast")
    assert len({call.kernel for call in report_of(fast).calls}) == 1


def test_a_bypassed_draw_is_eagers():
    def function(x):
        return F.dropout(x.sin(), 0.5)

    x = torch.randn(40)
    fast = build(function, (x,), native=["dropout"], numerics="fast", bypass_ops=["aten.dropout"])
    assert_same(seeded(1, fast, x), seeded(1, function, x))


@pytest.mark.parametrize("is_checkpointed", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_the_backward_pass_draws_the_mask_again(is_checkpointed):
    def layer(x):
        return F.dropout(x * 3, 0.5)

    def function(x):
        return checkpoint(layer, x, use_reentrant=False) if is_checkpointed else layer(x)

    torch.compiler.reset()
    fast = torch.compile(function, dynamic=True, **FAST)
    x = torch.ones(64, 65, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        results = [fast(x), fast(x)]
    assert [t.nbytes for t in saved if t.data_ptr() != x.data_ptr()] == [16, 16]
    assert not torch.equal(*results)
    for y in results:
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize(
    ("target", "implementation"),
    [
        ("cpu", "sdpa"),
        pytest.param("cpu", "eager", marks=pytest.mark.sweep),
        pytest.param("simulate", "eager", marks=pytest.mark.sweep),
    ],
)
def test_a_training_step_of_bert_leaves_only_products_and_one_draw(target, implementation):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 48}
    config = transformers.BertConfig(
        vocab_size=100, num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    model = transformers.AutoModelForMaskedLM.from_config(
        config, attn_implementation=implementation
    )
    model.train()
    ids = torch.randint(100, (2, 40))
    torch.compiler.reset()
    options = {**FAST["options"], "target": target}
    fast = torch.compile(model, backend="fxmlir", fullgraph=True, options=options)

    def step():
        model.zero_grad()
        loss = fast(ids, labels=ids).loss
        loss.backward()
        return loss.detach(), [weight.grad for weight in model.parameters()]

    with reports() as found:
        loss, gradients = seeded(0, step)
    left = [entry for report in found for entry in report.native]
    others = [x.op for x in left if not x.reason.startswith(("matrix product", "attention"))]
    assert others == ["aten.randint.low"]
    assert_same(seeded(0, step), (loss, gradients), exact=True)
    assert step()[0] != loss
    # With the same masks, a small step against the gradient gains what the gradient says.
    squares = sum(gradient.square().sum() for gradient in gradients)
    with torch.no_grad():
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight -= 1e-3 * gradient / squares
    assert (loss - seeded(0, step)[0]).item() == pytest.approx(1e-3, rel=0.02)
