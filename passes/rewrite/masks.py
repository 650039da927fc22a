"""Converts a boolean mask once for all the attention ops that share it.

On the CPU, each would begin by making of it the same tensor of 0 and -inf. Our own attention
kernels read the mask as it is.
"""

import math
from collections import defaultdict

from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, DType
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import program
from fxmlir.passes.decompose import policy
from fxmlir.passes.rewrite import building
from fxmlir.passes.rewrite.building import Rewriter

_MASK = 3  # its position among the operands


def run(module: ir.Operation) -> None:
    settings = program.Settings.read(module)
    if policy.is_bypassed(building.ATTENTION, settings) or settings.products == "fused":
        return
    for function in program.graphs(module):
        sharers: dict[tuple[ir.Value, DType], list[ir.Operation]] = defaultdict(list)
        for op in ops.children(function):
            found = building.tensors(*op.operands) if op.name == building.ATTENTION else None
            masked = found and len(found) > _MASK and found[_MASK].dtype is BOOL
            if found and masked and (found[0].device or settings.device) == "cpu":
                sharers[op.operands[_MASK], found[0].dtype].append(op)
        with Rewriter(function, "share-masks") as rewriter:
            for (mask, dtype), users in sharers.items():
                if len(users) > 1:
                    _convert(rewriter, mask, dtype, users)


def _convert(rewriter: Rewriter, mask: ir.Value, dtype: DType, users: list[ir.Operation]) -> None:
    old = types.tensor_of(mask)
    new = Tensor(old.shape, dtype, device=old.device)
    layout = {"dtype": dtype, "memory_format": {"torch": "contiguous_format"}}
    with rewriter.in_place_of(users[0]):
        closed = rewriter.make(
            "full_like.default", "closed", new, [mask], fill_value=-math.inf, **layout
        )
        bias = rewriter.make("masked_fill.Scalar", "bias", new, [closed, mask], value=0.0)
    for user in users:
        user.operands[_MASK] = bias
        rewriter.record(user)
