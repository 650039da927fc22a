"""`fuse` as one transform of someone else's pipeline, before the weights are loaded."""

from dataclasses import dataclass

import torch

import fxmlir


@dataclass
class TheirInfo:
    """Stands for the result type of the host pipeline."""

    num_matches: int
    is_clean: bool
    has_valid_shapes: bool


class FxmlirFusion:
    """The whole adapter."""

    def __init__(self, bypass_ops=()):
        self.bypass_ops = bypass_ops

    def apply(self, graph_module):
        fused, info = fxmlir.fuse(graph_module, bypass_ops=self.bypass_ops, strict=True)
        return fused, TheirInfo(info.num_matches, info.is_clean, info.has_valid_shapes)


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64))


with torch.device("meta"):
    graph_module = torch.export.export(make_model(), (torch.empty(8, 64),)).module()
fused, info = FxmlirFusion().apply(graph_module)
print(info)

trained, x = make_model(), torch.randn(8, 64)
fused.load_state_dict(trained.state_dict(), assign=True)
torch.testing.assert_close(fused(x), trained(x))  # the kernels compile now, for this device
print("matches eager")
