"""Chooses the values of a row that a CPU keeps in cache for later loops, and computes only once.

In a softmax, the loop that sums `exp(x - max)` also stores it, and the loop that divides loads it.
"""

from collections.abc import Sequence

from fxmlir.dialects import attributes, expr, kernel, stages, traits
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.dtypes import BOOL
from fxmlir.dialects.kernel import Nest
from fxmlir.dialects.stages import Loop, Stage

_MAX_ELEMENTS, _MAX_VALUES = 1 << 14, 4  # so that they stay in cache
_WORTH_KEEPING = 3  # instructions, against a store and a load
# A CPU holds a narrow float widened, and rounds one with integer arithmetic.
_CONVERSION_COSTS = {"arith.extf": 0, "arith.truncf": 5}


def _varying(nest: Nest, op: ir.Operation) -> list[str]:
    return [axis for axis in nest.inner if axis in nest.axes[op]]


def _is_worth_keeping(nest: Nest, op: ir.Operation, first: Loop) -> bool:
    if attributes.dtype_of(op.result.type) is BOOL or traits.of(op.name).reduces:
        return False
    size = nest.sizes.upper(nest.volume(_varying(nest, op)))
    beside = [t for t in stages.tasks_in(first.stages) if nest.domain(t) == nest.domain(op)]
    if size is None or size > _MAX_ELEMENTS or op not in nest.cone(beside, stop="kernel.reduce"):
        return False
    steps = [op, *(o for o in nest.cone([op], stop="kernel.reduce") if _varying(nest, o))]
    cost = sum(_CONVERSION_COSTS.get(o.name, traits.of(o.name).cost) for o in steps)
    loads = (o for o in steps if o.name == "kernel.load")
    is_gathered = any(expr.stride_of(kernel.offset(o), nest.inner[-1]) not in (0, 1) for o in loads)
    return cost >= _WORTH_KEEPING or is_gathered


def kept_values(nest: Nest, outermost: Sequence[Stage]) -> dict[ir.Operation, int]:
    """Each value to keep, and the number of the outermost loop that first computes it."""
    loops = stages.loops_in(outermost) if nest.style == "rows" else []
    kept: dict[ir.Operation, int] = {}
    first: dict[ir.Operation, int] = {}
    for number, loop in enumerate(loops):
        pending = [s for task in stages.tasks_in(loop.stages) for s in nest.sources(task)]
        seen = set()
        while pending:
            op = pending.pop()
            if op in seen or op in kept or not _varying(nest, op):
                continue
            seen.add(op)
            is_repeated = first.setdefault(op, number) != number and len(kept) < _MAX_VALUES
            if is_repeated and _is_worth_keeping(nest, op, loops[first[op]]):
                kept[op] = first[op]
            else:
                pending += nest.sources(op)
    return kept
