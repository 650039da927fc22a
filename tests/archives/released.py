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


class Squeezed(nn.Module):
    def forward(self, x):
        return (x + 1).squeeze() * 2


class Reshaped(nn.Module):
    def forward(self, x):
        x.reshape(-1).mul_(2)
        return x + 1


def network():
    """Its weights do not depend on torch's generator."""
    model = Network().eval().requires_grad_(False)
    for number, weight in enumerate(model.state_dict().values()):
        values = (torch.arange(weight.numel()) * 1.7 + number).sin() / 3
        weight.copy_(values.view_as(weight))
    model.norm.running_var.add_(1)
    return model


if __name__ == "__main__":
    import fxmlir
    from fxmlir.archive import FORMAT

    rows = ({0: Dim("rows")},)
    cases = {"network": (network(), torch.randn(2, 3, 6, 6), rows, {})}
    if FORMAT == 1:  # which had no `freeze`
        cases["squeezed"] = Squeezed(), torch.randn(4, 6), rows, {}
        cases["reshaped"] = Reshaped(), torch.randn(4, 6), None, {}
    else:
        cases["frozen"] = network(), torch.randn(4, 3, 6, 6), None, {"freeze": True}
    for name, (model, x, shapes, options) in cases.items():
        exported = torch.export.export(model, (x,), dynamic_shapes=shapes)
        for node in exported.graph.nodes:
            node.meta.pop("stack_trace", None)
        fused, _ = fxmlir.fuse(exported, strict=True, **options)
        fxmlir.save(fused, Path(__file__).with_name(f"released-{name}-format-{FORMAT}.pt2"))
