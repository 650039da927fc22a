"""Chooses the values that a CPU keeps in cache, and computes only once.

In a softmax, the loop that sums `exp(x - max)` also stores it, and the loop that divides loads it.

A loop across columns or channels is the innermost, so nothing that varies along it can stay in a
register. A batch norm's `rsqrt(variance)` is *hoisted* instead: into an array, for all its pixels.
"""

from collections.abc import Iterable, Sequence

from fxmlir.dialects import kernel
from fxmlir.dialects.core import attributes, expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL
from fxmlir.dialects.fx import traits
from fxmlir.dialects.kernel import stages
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.stages import Loop
from fxmlir.dialects.kernel.views import ScalarOp, Style
from fxmlir.passes.schedule import functions

_MAX_ELEMENTS = 1 << 14  # of one value, so that it stays in cache
_MAX_VALUES = 4
_MAX_HOISTED = 8
_LONGEST_COLUMN = 1024
_NARROWEST_STRIP = 64
WIDEST_STRIP = {Style.FLAT: 4096, Style.TILED: 64, Style.COLUMNS: 1024}  # elements
_WORTH_CACHING = 3  # instructions, against a store and a load
# A CPU holds a narrow float widened, and rounds one with integer arithmetic.
_CONVERSION_COSTS = {"arith.extf": 0, "arith.truncf": 5}


def _varying(nest: NestAnalysis, op: ir.Operation) -> list[str]:
    return [axis for axis in nest.inner if axis in nest.axes[op]]


def _can_be_cached(nest: NestAnalysis, op: ir.Operation) -> bool:
    has_lanes = nest.across is None or nest.across in nest.axes[op]
    is_bool = attributes.dtype_of(op.result.type) is BOOL
    return has_lanes and not is_bool and not traits.of(op.name).reduces


def cost_of(steps: Iterable[ir.Operation]) -> int:
    """In instructions."""
    return sum(_CONVERSION_COSTS.get(op.name, traits.of(op.name).cost) for op in steps)


def _is_costly(steps: Sequence[ir.Operation], along: str) -> bool:
    loads = (o for o in steps if o.name == "kernel.load")
    is_gathered = any(expr.stride_of(kernel.offset(o), along) not in (0, 1) for o in loads)
    return cost_of(steps) >= _WORTH_CACHING or is_gathered


def _is_worth_caching(nest: NestAnalysis, op: ir.Operation, first: Loop) -> bool:
    most = _LONGEST_COLUMN if nest.across else _MAX_ELEMENTS
    size = nest.sizes.upper(nest.volume(_varying(nest, op)))
    beside = [t for t in stages.tasks_in(first.stages) if nest.domain(t) == nest.domain(op)]
    if size is None or size > most or op not in nest.cone(beside, stop="kernel.reduce"):
        return False
    steps = [op, *(o for o in nest.cone([op], stop="kernel.reduce") if _varying(nest, o))]
    return _can_be_cached(nest, op) and _is_costly(steps, nest.across or nest.inner[-1])


def _cached_values(nest: NestAnalysis) -> dict[ir.Operation, int]:
    """Each value to cache, and the number of the loop that first computes it."""
    if not nest.inner or (nest.scans and nest.style is not Style.ROWS):
        return {}
    outermost = stages.of(nest)
    cached: dict[ir.Operation, Loop] = {}
    for loops in stages.levels(outermost):
        _cache_between(nest, loops, cached)
    return {op: stages.all_loops(outermost).index(loop) for op, loop in cached.items()}


def _cache_between(
    nest: NestAnalysis, loops: Sequence[Loop], cached: dict[ir.Operation, Loop]
) -> None:
    """Adds the values that one of these loops computes, and a later one needs again."""
    first: dict[ir.Operation, Loop] = {}
    for loop in loops:
        pending = [s for task in stages.tasks_in(loop.stages) for s in nest.sources(task)]
        seen = set()
        while pending:
            op = pending.pop()
            if op in seen or op in cached or nest.axes[op].isdisjoint(nest.inner):
                continue
            seen.add(op)
            is_repeated = first.setdefault(op, loop) is not loop and len(cached) < _MAX_VALUES
            if is_repeated and _is_worth_caching(nest, op, first[op]):
                cached[op] = first[op]
            else:
                pending += nest.sources(op)


def strip_for(nest: NestAnalysis, cached: Iterable[ir.Operation]) -> int:
    """A strip of columns that is narrow enough for these values to stay in cache."""
    widest = WIDEST_STRIP[nest.style] if nest.across else 0
    size = max((nest.sizes.upper(nest.volume(_varying(nest, op))) or 1 for op in cached), default=1)
    return min(max(1 << (_MAX_ELEMENTS // size).bit_length() - 1, _NARROWEST_STRIP), widest)


def _hoisted_values(nest: NestAnalysis, strip: int) -> list[ir.Operation]:
    """Those that vary along the lanes, and not along the loops just outside of theirs."""
    if (across := nest.across) is None or nest.is_sequential:
        return []
    repeats = nest.inner or (nest.parallel[-2:-1] if nest.fits_in_strip(strip) else ())
    if not repeats:
        return []
    users = (op for op in nest.body if op in nest.reductions or nest.axes[op] & set(repeats))
    found = []
    for op in dict.fromkeys(source for user in users for source in nest.sources(user)):
        if nest.axes[op].isdisjoint(repeats) and _can_be_cached(nest, op):
            cone = [op, *nest.cone([op], stop="kernel.reduce")]
            steps = [o for o in cone if across in nest.axes[o]]
            if _is_costly(steps, across) and not any(map(kernel.conditions, cone)):
                found.append(op)
    return found[:_MAX_HOISTED]


def run(module: ir.Operation) -> None:
    for nest in functions.all_open_nests(module, "cpu"):
        cached = _cached_values(nest)
        hoisted = _hoisted_values(nest, strip_for(nest, cached))
        for op, loop in list(cached.items()):
            ScalarOp(op).cached_by = loop
        for op in hoisted:
            ScalarOp(op).hoisted = True
