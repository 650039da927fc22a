"""Replaces a residual add and an RMSNorm, wherever a model has them, with an op of one's own."""

import torch

import fxmlir


@torch.library.custom_op("example::add_rms_norm", mutates_args=())
def add_rms_norm_op(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Stands for a kernel of your own."""
    total = x + residual
    return total, torch.nn.functional.rms_norm(total, weight.shape, weight, eps)


add_rms_norm_op.register_fake(lambda x, *_: (torch.empty_like(x), torch.empty_like(x)))


def add_rms_norm(x, residual, weight, eps):
    total = x + residual
    return total, weight * (total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + eps))


example = torch.randn(2, 8), torch.randn(2, 8), torch.randn(8), 1e-5
fxmlir.register_pattern(add_rms_norm, add_rms_norm_op, example)


class Block(torch.nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.linear, self.eps = torch.nn.Linear(width, width), eps
        self.weight = torch.nn.Parameter(torch.randn(width))

    def forward(self, x):
        x = x + self.linear(x)
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        return x + (normed * self.weight).tanh()


# Another rank, width and eps than the example's, and any length.
model = torch.nn.Sequential(Block(64, 1e-6), Block(64, 1e-3))
fast = fxmlir.compile(
    model,
    (torch.randn(2, 16, 64),),
    dynamic_shapes=({1: torch.export.Dim("length")},),
    transforms={"add_rms_norm": {}},
    verify=True,
    strict=True,
)
x = torch.randn(2, 40, 64)
torch.testing.assert_close(fast(x), model(x))
print(fast.meta["fxmlir_report"])
print("matches eager")
