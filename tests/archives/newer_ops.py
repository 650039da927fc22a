"""The program in `newer-ops-format-2.pt2`. It must not change. Run this file to write one."""

import sys

import torch
import torch.nn.functional as F
from torch.export import Dim

import fxmlir
from fxmlir.api import as_module


def newer_ops(x, weight, ids, cache, counts, *many):
    cache.index_copy_(0, ids, x[:3])
    counts.index_add_(0, ids // 2, x[:3, 0])
    for number, tensor in enumerate(many):
        tensor.add_(number)
    scale = x.abs().to(torch.float8_e8m0fnu).float()
    return F.linear(x[:2], weight), x.cumsum(0), x.cumprod(1), x.cummax(1)[0], scale


def inputs(rows):
    first = torch.randn(rows, 8), torch.randn(5, 8), torch.tensor([3, 0, 1])
    return *first, torch.randn(4, 8), torch.ones(2), *(torch.randn(2 + n) for n in range(60))


if __name__ == "__main__":
    shapes = {0: Dim("rows", min=4)}, *[None] * 4, (None,) * 60
    exported = torch.export.export(as_module(newer_ops), inputs(5), dynamic_shapes=shapes)
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    fxmlir.save(fxmlir.fuse(exported, strict=True, products="fused")[0], sys.argv[1])
