"""`fxmlir demo`: a small Llama-style model, fused, checked against eager and timed."""

import functools
import time

import torch
from torch import Tensor, nn
from torch.nn import functional

import fxmlir
from fxmlir.tools.bench import timing

WIDTH, HEADS, LAYERS, VOCABULARY, TOKENS = 256, 4, 4, 1024, 16


class RMSNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * angles.cos() + torch.cat((-high, low), dim=-1) * angles.sin()


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = RMSNorm(), RMSNorm()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, False), nn.Linear(2 * WIDTH, WIDTH, False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = (
            self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = functional.scaled_dot_product_attention(
            rotate(q, angles), rotate(k, angles), v, is_causal=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.up(self.mlp_norm(x)).chunk(2, dim=-1)
        result: Tensor = x + self.down(functional.silu(gate) * up)
        return result


class Llama(nn.Module):
    frequencies: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), RMSNorm()
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY, False)
        half = WIDTH // HEADS // 2
        self.register_buffer("frequencies", (1e4 ** (-torch.arange(half) / half)).repeat(2))

    def forward(self, tokens: Tensor) -> Tensor:
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * self.frequencies
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, angles)
        logits: Tensor = self.head(self.norm(x))
        return logits


@torch.no_grad()
def run(device: str) -> None:
    torch.manual_seed(0)
    model, tokens = Llama().to(device).eval(), torch.randint(VOCABULARY, (1, TOKENS), device=device)
    print(f"A Llama-style model: {LAYERS} layers of width {WIDTH}, {TOKENS} tokens, on {device}\n")
    start = time.perf_counter()
    fast = fxmlir.compile(model, (tokens,), strict=True)
    logits, seconds, expected = fast(tokens), time.perf_counter() - start, model(tokens)
    torch.testing.assert_close(logits, expected)
    print(fast.meta["fxmlir_report"], end="\n\n")
    print(
        f"matches eager: the largest difference in a logit is {(logits - expected).abs().max():.1e}"
    )
    print(f"compile time:  {seconds:.1f} s, torch.export included")

    def call(module: nn.Module) -> None:
        module(tokens)[0, 0, 0].item()  # waits for a GPU

    times = timing.race(
        {"eager": functools.partial(call, model), "fused": functools.partial(call, fast)}
    )
    eager, fused = times["eager"] * 1e3, times["fused"] * 1e3
    print(f"speed-up:      {eager / fused:.2f}x ({eager:.2f} ms eager, {fused:.2f} ms fused)")
