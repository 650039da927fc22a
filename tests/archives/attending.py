"""The model in `attending-format-3.pt2`. It must not change. Run this file to write one."""

import sys

import torch
import torch.nn.functional as F
from torch.export import Dim

import fxmlir


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.arange(24 * 32).view(24, 32).sin() / 8)
        self.register_buffer("narrow", (torch.arange(20 * 32).view(20, 32) % 5 - 2).bfloat16())
        self.register_buffer("codes", (torch.arange(20 * 32).view(20, 32) % 15 - 7).to(torch.int8))
        self.register_buffer("experts", (torch.arange(32 * 32).view(2, 16, 32) % 7 - 3).bfloat16())

    def forward(self, x):
        q, k, v = F.linear(x, self.weight)[None, None].chunk(3, -1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        signs = x.sign()
        ends = (x[:, 0] < torch.arange(2)[:, None] * 100).sum(1, dtype=torch.int32)
        return (
            mixed,
            F.linear(signs.bfloat16(), self.narrow),
            F.linear(signs, self.codes.float()),
            torch._grouped_mm(signs.bfloat16(), self.experts.mT, ends),
            torch.rand_like(x) < 1,
        )


def inputs(rows):
    return (torch.randn(rows, 32),)


if __name__ == "__main__":
    exported = torch.export.export(Attending(), inputs(5), dynamic_shapes=({0: Dim("rows")},))
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    fxmlir.save(fxmlir.fuse(exported, strict=True, freeze=True, numerics="fast")[0], sys.argv[1])
