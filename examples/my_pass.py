"""An MLIR pass of one's own, which turns `x * sigmoid(x)` into `silu(x)`.

It is also a flag: `fxmlir-opt model.pt2 --import examples/my_pass.py --form-silu`.
"""

import torch
from torch_mlir import ir

import fxmlir


@fxmlir.register_pass("form-silu")
def form_silu(module):
    """turn x * sigmoid(x) into silu(x)"""
    for function in module.regions[0].blocks[0]:
        for op in list(function.regions[0].blocks[0]):
            if op.name != "aten.mul.Tensor" or len(op.operands) != 2:
                continue
            x, gate = op.operands
            is_gate = isinstance(gate, ir.OpResult) and gate.owner.name == "aten.sigmoid.default"
            if is_gate and gate.owner.operands[0] == x:
                with ir.InsertionPoint(op):
                    silu = ir.Operation.create("aten.silu.default", [op.result.type], [x])
                op.result.replace_all_uses_with(silu.result)


def model(x, y):
    return x * x.sigmoid() * y


if __name__ == "__main__":
    x, y = torch.randn(2, 8, 64)
    fast = fxmlir.compile(model, (x, y), transforms={"form-silu": {}}, strict=True)
    torch.testing.assert_close(fast(x, y), model(x, y))
    print(fast.meta["fxmlir_report"])
    print("matches eager")
