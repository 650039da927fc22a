"""What tests/archives/released-*.pt2 hold. It must not change.

Run it with a release first on the path, to write that release's files beside it.
"""

from pathlib import Path

import torch
from torch import nn
from torch.export import Dim


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 8, 3)
        self.norm = nn.BatchNorm2d(8)
        self.gate = nn.Linear(8, 16)
        self.up = nn.Linear(8, 16)

    def forward(self, x):
        y = self.norm(self.convolution(x)).relu().flatten(2).mT
        return (self.gate(y).sigmoid() * self.up(y)).softmax(-1)


class Residual(nn.Module):
    """In format 2, each of its layers is a call of `fxmlir_library`."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(1, 8, 3, stride=2)
        self.second = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2, bias=False)
        self.third = nn.Conv2d(8, 40, 1)
        self.last = nn.Linear(3, 6, bias=False)

    def forward(self, x):
        x = nn.functional.silu(self.first(x))
        x = (self.second(x) + x).relu()
        return self.last(self.third(x))


class Squeezed(nn.Module):
    def forward(self, x):
        return (x + 1).squeeze() * 2


class Reshaped(nn.Module):
    def forward(self, x):
        x.reshape(-1).mul_(2)
        return x + 1


class Overwriting(nn.Module):
    """Its kernel in format 2 reads `a` in the place of `old`."""

    def forward(self, a, b, at):
        old = a.clone()
        a.add_(old)
        b.add_(1)
        return torch.zeros(5, 8).index_copy(0, at, old[:2])

    @staticmethod
    def inputs():
        return torch.randn(3, 8), torch.randn(3, 8), torch.tensor([2, 0])


def with_fixed_weights(model):
    """They do not depend on torch's generator."""
    model.eval().requires_grad_(False)
    for number, weight in enumerate(model.state_dict().values()):
        values = (torch.arange(weight.numel()) * 1.7 + number).sin() / 3
        weight.copy_(values.view_as(weight))
    return model


def network():
    model = with_fixed_weights(Network())
    model.norm.running_var.add_(1)
    return model


if __name__ == "__main__":
    import fxmlir
    from fxmlir.archive import FORMAT

    rows = ({0: Dim("rows")},)
    cases = {"network": (network(), (torch.randn(2, 3, 6, 6),), rows, {})}
    if FORMAT == 1:  # which had no `freeze`
        cases["squeezed"] = Squeezed(), (torch.randn(4, 6),), rows, {}
        cases["reshaped"] = Reshaped(), (torch.randn(4, 6),), None, {}
    else:
        cases["frozen"] = network(), (torch.randn(4, 3, 6, 6),), None, {"freeze": True}
        residual = with_fixed_weights(Residual())
        cases["residual"] = residual, (torch.randn(2, 1, 7, 7),), None, {"products": "fused"}
        cases["overwriting"] = Overwriting(), Overwriting.inputs(), None, {}
    for name, (model, inputs, shapes, options) in cases.items():
        exported = torch.export.export(model, inputs, dynamic_shapes=shapes)
        for node in exported.graph.nodes:
            node.meta.pop("stack_trace", None)
        fused, _ = fxmlir.fuse(exported, strict=True, **options)
        fxmlir.save(fused, Path(__file__).with_name(f"released-{name}-format-{FORMAT}.pt2"))
