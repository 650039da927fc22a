"""Training through `torch.compile`, with fused forward and backward. It needs no import."""

import torch
from torch import nn

net = nn.Sequential(
    nn.ReflectionPad2d(1),
    nn.Conv2d(3, 8, 3),
    nn.GroupNorm(2, 8),
    nn.SiLU(),
    nn.Upsample(scale_factor=2, mode="bilinear"),
    nn.ReflectionPad2d(1),
    nn.Conv2d(8, 3, 3),
    nn.Tanh(),
)
compiled = torch.compile(net, backend="fxmlir", options={"strict": True})
x, target = torch.randn(4, 3, 16, 16), torch.randn(4, 3, 32, 32)


def gradients(model):
    return torch.autograd.grad(nn.functional.mse_loss(model(x), target), list(net.parameters()))


torch.testing.assert_close(gradients(compiled), gradients(net))
print("gradients match eager")
