"""Emits the reduction `sum_exp`, which `dialects/kernel/sum_exp.py` describes."""

import functools
import math

from fxmlir.backends.llvm import control
from fxmlir.backends.llvm.accumulators import Accumulator
from fxmlir.backends.llvm.exponentials import exp
from fxmlir.backends.llvm.lanes import Lanes, apply, constant, where
from fxmlir.dialects.core.dtypes import F32
from fxmlir.dialects.kernel import sum_exp


class References:
    """What each lane's total is relative to, and the largest term that it has seen."""

    def __init__(self, total: Accumulator) -> None:
        self.total = total
        first = constant(sum_exp.FIRST_REFERENCE, F32, total.width)
        self.reference = Accumulator(total.workspace, first).address
        self.maximum = Accumulator(total.workspace, first).address

    def term(self, x: Lanes, mask: Lanes | None) -> Lanes:
        """What to add to the total, which it rescales first where that is due."""
        width = self.total.width
        x = x if mask is None else where(mask, x, -math.inf)
        control.store(self.maximum, apply("max", control.load(self.maximum, F32, width), x))
        reference = control.load(self.reference, F32, width)
        gap = x - reference
        exceeds = gap > sum_exp.SLACK
        exponential = exp(where(exceeds, apply("neg", gap), gap))
        with control.only_if(exceeds.any()):
            self.total.scale(where(exceeds, exponential, 1.0))
            control.store(self.reference, where(exceeds, x, reference))
        return where(exceeds, 1.0, exponential)

    def correction(self) -> Lanes:
        """The factor that makes each lane's total relative to the row's maximum."""
        width = self.total.width
        maximum = control.load(self.maximum, F32, width).fold(functools.partial(apply, "max"))
        return exp(control.load(self.reference, F32, width) - maximum)
