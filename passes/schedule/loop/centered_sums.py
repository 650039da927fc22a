"""Recognises the sum in a softmax or a variance, whose terms need an earlier reduction's result."""

from dataclasses import dataclass

from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.views import ReduceOp

_ANCHOR_KINDS = {"math.exp": "max", "arith.mulf": "sum"}  # by the op that makes a term


@dataclass(frozen=True)
class CenteredSum:
    """A sum of `exp(x - center)` or of `(x - center)**2`.

    The center is one number for the row. It is computed from the `anchor`, which is the maximum of
    `x` in the first case and its sum in the second.
    """

    x: ir.Operation
    center: ir.Operation
    anchor: ir.Operation

    @property
    def is_softmax(self) -> bool:
        return ReduceOp(self.anchor).kind == "max"


def match(nest: NestAnalysis, reduction: ir.Operation) -> CenteredSum | None:
    (term,) = nest.sources(reduction)
    kind = _ANCHOR_KINDS.get(term.name)
    factors = set(nest.sources(term))
    if ReduceOp(reduction).kind != "sum" or kind is None or len(factors) != 1:
        return None
    (difference,) = factors
    if difference.name != "arith.subf":
        return None
    x, center = nest.sources(difference)
    if not nest.axes[center].isdisjoint(nest.inner):
        return None
    for anchor in (center, *nest.cone([center], stop="kernel.reduce")):
        is_reduction = anchor.name == "kernel.reduce" and ReduceOp(anchor).kind == kind
        if is_reduction and nest.sources(anchor) == [x]:
            return CenteredSum(x, center, anchor)
    return None
