"""A pipeline whose graph is inconsistent between its stages, on purpose.

One transform feeds attention a packed tensor. The op that expects it arrives two stages later, so
shapes cannot be propagated in between. Fusion runs in between all the same.
"""

import logging
from pathlib import Path

import torch
from torch import Tensor

import fxmlir


@torch.library.custom_op("example::attention", mutates_args=())
def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.T / 45).softmax(-1) @ v


@torch.library.custom_op("example::packed_attention", mutates_args=())
def packed_attention(qkv: Tensor) -> Tensor:
    return attention(*qkv.chunk(3, -1))


attention.register_fake(lambda q, k, v: q.new_empty(q.shape))
packed_attention.register_fake(lambda qkv: qkv.new_empty(qkv.shape[0], qkv.shape[1] // 3))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = torch.nn.RMSNorm(2048), torch.nn.Linear(2048, 6144, bias=False)

    def forward(self, x):
        return x + attention(*self.qkv(self.norm(x)).chunk(3, -1)).tanh()


def calls(graph_module, op):
    return graph_module.graph.find_nodes(op="call_function", target=op)


@fxmlir.register_transform("pack_qkv")
def pack_qkv(graph_module, config):
    (packed,) = calls(graph_module, torch.ops.aten.linear.default)
    (node,) = calls(graph_module, torch.ops.example.attention.default)
    node.args = (packed, packed, packed)
    return graph_module, fxmlir.TransformInfo(num_matches=1)


@fxmlir.register_transform("swap_attention")
def swap_attention(graph_module, config):
    (node,) = calls(graph_module, torch.ops.example.attention.default)
    node.target, node.args = torch.ops.example.packed_attention.default, node.args[:1]
    return graph_module, fxmlir.TransformInfo(num_matches=1)


logging.basicConfig(format="%(message)s")
logging.getLogger("fxmlir").setLevel(logging.INFO)

block = Block().requires_grad_(False)
tokens = torch.export.Dim("tokens")
exported = torch.export.export(block, (torch.randn(5, 2048),), dynamic_shapes=({0: tokens},))
fused, infos = fxmlir.Pipeline.from_yaml(Path(__file__).with_suffix(".yaml")).run(exported)

x = torch.randn(7, 2048)
torch.testing.assert_close(fused(x), block(x))
print("matches eager")
