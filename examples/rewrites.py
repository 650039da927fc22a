"""The two matmul rewrites, on one decoding step of grouped-query attention."""

import torch

import fxmlir


def repeat_kv(x, times):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, times, length, width).flatten(1, 2)


def step(q, k, v, weight, bias):
    scores = (q @ repeat_kv(k, 8).transpose(2, 3) / 8).softmax(-1)
    mixed = scores @ repeat_kv(v, 8)
    return mixed.transpose(1, 2).flatten(2) @ weight + bias


def allocated(function, *inputs):
    """The MiB that a call allocates."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*inputs)
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) / 2**20


q, k, v = torch.randn(2, 32, 1, 64), torch.randn(2, 4, 2048, 64), torch.randn(2, 4, 2048, 64)
inputs = q, k, v, torch.randn(2048, 512), torch.randn(512)
module = torch.nn.Module()
module.forward = step
fused, infos = fxmlir.Pipeline().run(torch.export.export(module, inputs))

torch.testing.assert_close(fused(*inputs), step(*inputs), rtol=1e-4, atol=1e-4)
for name in ("fold_repeated_kv", "fuse_addmm"):
    print(f"{name}: {infos[name].num_matches} matches")
before, after = allocated(step, *inputs), allocated(fused, *inputs)
print(f"allocated: {before:.1f} MiB in eager, {after:.1f} MiB rewritten")
