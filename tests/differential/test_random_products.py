"""Random products and attentions, with prologues and epilogues, between guard pages.

Operands are small integers, so every order of summation gives the same bits as eager's.
"""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from accuracy import MACHINES, on_machine
from guard_pages import SIDES, fenced, fenced_results
from harness import assert_same, build
from torch.export import Dim
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

ROWS = (1, 2, 3, 5, 7, 13, 50, 97, 260)
COLUMNS = (1, 3, 5, 8, 16, 24, 40, 47, 64, 130, 600)
DEPTHS = (2, 3, 7, 16, 30, 64, 96, 130, 385, 768, 1001, 2600, 9000)


def small(rng, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    return torch.randint(-2, 3, shape, generator=generator).to(dtype)


def laid_out(rng, x):
    """The same elements, transposed in memory, or as part of a larger tensor."""
    match rng.choice(("plain", "plain", "transposed", "spaced")):
        case "transposed":
            return x.mT.contiguous().mT
        case "spaced":
            return F.pad(x, (0, 3))[..., :-3]
    return x


PROLOGUES = (
    lambda x: x,
    lambda x: x,
    lambda x: x.relu(),
    lambda x: x.flip(-1),
    lambda x: F.pad(x[..., 1:], (0, 1)),
    lambda x: x - x.amax(-1, keepdim=True).clamp(max=1),
)
EPILOGUES = (
    lambda y: y,
    lambda y: (y + 1).relu(),
    lambda y: y.mT.contiguous(),
    lambda y: (y, y.abs()),
    lambda y: y[..., : y.shape[-1] // 2] - y[..., (y.shape[-1] + 1) // 2 :],
    lambda y: y.unflatten(-1, (-1, math.gcd(y.shape[-1], 8))).transpose(-2, -3).contiguous(),
    lambda y: y * (torch.arange(y.shape[-1]) % 3),
    lambda y: y.amax(-1),
    lambda y: y[..., -1:, :] + 1,
    lambda y: y.flip(-1),
)
DEQUANTISERS = (
    lambda codes, scales: codes.to(scales.dtype) * scales,
    lambda codes, scales: scales * (codes.int() - 3).to(scales.dtype),
    lambda codes, scales: (codes.to(scales.dtype) - scales.abs()) * scales * 2,
    lambda codes, scales: codes.to(scales.dtype) * scales - scales.abs(),
    lambda codes, scales: (1 - (codes & 3)).to(scales.dtype) * scales,
    lambda codes, scales: (torch.arange(4).to(scales.dtype) - 1)[(codes & 3).long()] * scales,
)


class Product(torch.nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.dtype = rng.choice((torch.float32, torch.bfloat16) * 2 + (torch.float64,))
        self.depth = rng.choice(DEPTHS)
        self.batch = rng.choice(((), (), (2,), (3,)))
        columns = rng.choice(COLUMNS)
        stack = rng.choice(((), self.batch))
        self.group = math.gcd(self.depth, rng.choice((0, 8, 16, 32, 96)))
        self.is_quantised = not stack and rng.random() < 0.5
        dtype = torch.int8 if self.is_quantised else self.dtype
        weight = small(rng, *stack, columns, self.depth, dtype=dtype)
        self.register_buffer("weight", laid_out(rng, weight))
        scales = small(rng, columns, self.depth // self.group, 1, dtype=self.dtype)
        self.register_buffer("scales", scales)
        self.dequantise = rng.choice(DEQUANTISERS)
        self.prologue = rng.choice(PROLOGUES)
        self.epilogue = rng.choice(EPILOGUES)

    def inputs(self, rng, rows):
        return (small(rng, *self.batch, rows, self.depth, dtype=self.dtype),)

    def forward(self, x):
        weight = self.weight
        if self.is_quantised:
            groups = weight.unflatten(1, (-1, self.group))
            weight = self.dequantise(groups, self.scales).flatten(1)
        return self.epilogue(self.prologue(x) @ weight.mT)


class IntegerProduct(torch.nn.Module):
    def __init__(self, rng):
        super().__init__()
        weight = small(rng, rng.choice(COLUMNS), rng.choice(DEPTHS)) * 64 - 1
        self.register_buffer("weight", laid_out(rng, weight.clamp(min=-128).to(torch.int8)))
        self.epilogue = rng.choice(EPILOGUES)

    def inputs(self, rng, rows):
        return (small(rng, rows, self.weight.shape[1], dtype=torch.int8) * 64,)

    def forward(self, x):
        if torch.compiler.is_exporting():
            return self.epilogue(torch._int_mm(x, self.weight.t()))
        return self.epilogue(x.int() @ self.weight.int().t())  # eager's own can saturate


class GroupedProduct(torch.nn.Module):
    """Its rows choose their groups, as tokens choose experts."""

    def __init__(self, rng):
        super().__init__()
        pytest.importorskip("transformers.integrations.moe")
        self.dtype = rng.choice((torch.float32, torch.bfloat16))
        shape = rng.choice((1, 3, 9)), rng.choice((8, 16, 40, 64, 600)), rng.choice((7, 64, 900))
        self.register_buffer("weight", small(rng, *shape, dtype=self.dtype))
        self.epilogue = rng.choice(EPILOGUES)

    def inputs(self, rng, rows):
        return (small(rng, rows, self.weight.shape[2], dtype=self.dtype),)

    def forward(self, x):
        groups = torch.arange(len(self.weight))
        choices = (x[:, :1].long() + x[:, 1:2].long()) % len(groups)
        ends = (choices == groups).sum(0).cumsum(0, dtype=torch.int32)
        return self.epilogue(torch.ops.transformers.grouped_mm_fallback(x, self.weight.mT, ends))


class Attention(torch.nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.heads = rng.choice((1, 3))
        self.depth = rng.choice((3, 8, 20, 64))
        keys = rng.choice((1, 5, 64, 129, 300))
        own = rng.choice((1, self.heads))
        self.register_buffer("k", laid_out(rng, small(rng, 2, own, keys, self.depth)))
        self.register_buffer(
            "v", laid_out(rng, small(rng, 2, own, keys, rng.choice((1, 7, 64, 300))))
        )
        self.register_buffer("seen", torch.arange(keys) >= rng.randrange(keys))
        self.mask = rng.choice((None, "causal", "padding"))
        self.epilogue = rng.choice(EPILOGUES)

    def inputs(self, rng, rows):
        return (small(rng, 2, self.heads, rows, self.depth),)

    def forward(self, q):
        mask = self.seen[None] if self.mask == "padding" else None
        options = {"is_causal": self.mask == "causal", "enable_gqa": True}
        return self.epilogue(F.scaled_dot_product_attention(q, self.k, self.v, mask, **options))


class AttentionGradients(Attention):
    """The result and the log-sum-exp are arbitrary, and keep the shares small."""

    def __init__(self, rng):
        super().__init__(rng)
        self.k = self.k.contiguous()
        self.v = small(rng, *self.k.shape)

    def forward(self, q):
        q = q.contiguous()
        mask = torch.where(self.seen, 0.0, -math.inf)[None] if self.mask == "padding" else None
        found = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(q.flip(-1), q, self.k, self.v, q.roll(1, -1), q[..., 0] + 10),
            *(0.0, self.mask == "causal"),
            attn_mask=mask,
            scale=1 / self.depth,
        )
        return [self.epilogue(x) for x in found]


class FlexAttention(Attention):
    """With up to three chunks of keys."""

    def __init__(self, rng):
        super().__init__(rng)
        keys = rng.choice((1, 70, 512, 513, 1100))
        for name in ("k", "v"):
            held = getattr(self, name)
            setattr(self, name, laid_out(rng, small(rng, *held.shape[:2], keys, held.shape[3])))
        self.seen = torch.arange(keys) >= rng.randrange(keys)
        self.register_buffer("slopes", small(rng, self.heads) / 64)
        self.block_size = rng.choice((None, 16, 100, 128))

    def forward(self, q):
        def biased(score, b, h, i, j):
            return torch.where(self.seen[j], score + self.slopes[h] * ((i - j) % 9), -math.inf)

        def is_near(b, h, i, j):
            return (j - 5 * i + b).abs() < 600

        sizes = 2, None, q.shape[2], self.k.shape[2], "cpu", self.block_size
        mask = self.block_size and create_block_mask(is_near, *sizes)
        return self.epilogue(flex_attention(q, self.k, self.v, biased, mask, enable_gqa=True))


PRODUCTS = Product, Product, Product, IntegerProduct, GroupedProduct


@torch.no_grad()
def check(seed, kinds=(*PRODUCTS, Attention), native=()):
    rng = random.Random(seed)
    model = rng.choice(kinds)(rng)
    rows = rng.choice(ROWS)
    is_dynamic = rows > 1 and rng.random() < 0.4 and not getattr(model, "block_size", None)
    (x,) = model.inputs(rng, rows)
    x = x if is_dynamic else laid_out(rng, x)
    options = rng.choice(({"freeze": True}, {"products": "fused"}))
    if is_dynamic:
        options["dynamic_shapes"] = ({x.dim() - 2: Dim.AUTO},)
    tolerance = {"atol": 2e-5 if isinstance(model, Attention) else 0, "rtol": 0}
    for name, held in model.named_buffers():
        setattr(model, name, fenced(held, rng.choice(SIDES)))
    with on_machine(rng.choice(list(MACHINES))), fenced_results() as results:
        fast = build(model, (x,), native=native, **options)
        for results.side in SIDES:
            assert_same(fast(fenced(x, results.side)), model(x), **tolerance)
            (x,) = model.inputs(rng, rng.choice(ROWS[1:])) if is_dynamic else (x,)


@pytest.mark.parametrize("seed", range(24))
def test_a_sample(seed):
    check(seed)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(24, 1000))
def test_many(seed):
    check(seed)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 200))]
)
def test_gradients_of_attention(seed):
    check(seed, [AttentionGradients])


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 200))]
)
@torch.no_grad()
def test_on_a_simulated_gpu(seed):
    """The simulator has bounds of its own. Large cases are drawn again, since it is slow."""
    rng = random.Random(seed)
    while True:
        model = rng.choice(PRODUCTS)(rng)
        rows = rng.choice(ROWS)
        if max(rows, 64) * model.weight.numel() < 1 << 22:
            break
    (x,) = model.inputs(rng, rows)
    options = rng.choice(({"freeze": True}, {"products": "fused"}))
    if rows > 1 and rng.random() < 0.4:
        options["dynamic_shapes"] = ({x.dim() - 2: Dim.AUTO},)
    else:
        x = laid_out(rng, x)
    arch = rng.choice(("sm_80", "sm_90"))
    fast = build(model, (x,), "simulate", arch=arch, autotune=True, **options)
    assert_same(fast(x), model(x), atol=0, rtol=0)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(60))
def test_flex_attention(seed):
    torch.compiler.reset()
    check(seed, [FlexAttention], native=["argsort"])
