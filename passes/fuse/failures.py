"""Analysis: the checks and the writes that must keep their order, in case a check fails.

After an error, the caller's tensors are as eager leaves them. Each write before the failing op is
done, and none after it:

    count.add_(1)               done
    total.add_(table[rows])     not done, if a row is out of range

Only a write to a tensor that the caller can reach counts. So does only a check on a CPU: on a GPU a
failed one destroys the context, as in eager, and no tensor can be read afterwards.

`trees` keeps each check ahead of the next write, `grouping` and `launches` keep the order among
groups, and `schedule` makes the checks of one group before its writes.
"""

from fxmlir.dialects.core import attributes, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native, program
from fxmlir.passes.aliasing import Aliasing


def _is_check(op: ir.Operation, settings: program.Settings) -> bool:
    """One that only a CPU makes goes together with the `fx.per_device` that says so."""
    if op.name == "fx.per_device":
        return ops.producer(op.operands[0], "fx.check") is not None
    if op.name != "fx.check":
        return False
    return settings.target_of(attributes.get(op, program.DEVICE)).arithmetic != "cuda"


def _is_visible_write(op: ir.Operation, aliasing: Aliasing) -> bool:
    if attributes.get(op, native.EFFECT) == native.UNKNOWN:
        return True
    return not all(map(aliasing.is_local, native.written(op)))


class Failures:
    """Ops go by their last results. A graph that lacks checks or writes has neither here."""

    def __init__(self, function: ir.Operation, settings: program.Settings) -> None:
        body = [op for op in ops.children(function) if op.results]
        self.checks = {op.result for op in body if _is_check(op, settings)}
        self.writes: set[ir.Value] = set()
        if self.checks:
            aliasing = Aliasing(function)
            self.writes = {op.results[-1] for op in body if _is_visible_write(op, aliasing)}
        if not self.writes:
            self.checks = set()
