"""An MLP block whose weights are split over the ranks. Run it as

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce
from torch.nn.functional import layer_norm, linear, silu

import fxmlir


def block(x, gate, up, down, add_up):
    normed = layer_norm(x, x.shape[-1:])
    hidden = silu(linear(normed, gate)) * linear(normed, up)
    return layer_norm(x + add_up(linear(hidden, down) * 0.5), x.shape[-1:])


def sharded(*tensors):
    return block(*tensors, lambda part: all_reduce(part, "sum", dist.group.WORLD))


dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
x, gate, up, down = torch.randn(6, 64), *torch.randn(2, 256, 64) / 8, torch.randn(64, 256) / 16
mine = x, gate.chunk(ranks)[rank], up.chunk(ranks)[rank], down.chunk(ranks, 1)[rank].contiguous()

fast = fxmlir.compile(sharded, mine, strict=True)
compiled = torch.compile(sharded, backend="fxmlir", fullgraph=True, options={"strict": True})
expected = block(x, gate, up, down, lambda whole: whole)
torch.testing.assert_close((fast(*mine), compiled(*mine)), (expected, expected))

ops = [str(node.target) for node in fast.graph.nodes if node.op == "call_function"]
steps = [op.split(".")[1].partition("_")[0] if "kernel" in op else op.split(".")[1] for op in ops]
print(f"rank {rank} matches eager: {' '.join(steps)}\n", end="")
dist.destroy_process_group()
