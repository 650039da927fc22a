"""Reorders primitives that work on many tensors, so that those on each tensor are together.

List ops go through all their tensors, one op at a time. `grouping` looks only a little way ahead:

    a *= 2;  b *= 2;  ...  a += g;  b += h;  ...    ->    a *= 2;  a += g;  b *= 2;  b += h;  ...

A *cluster* is ops that are linked by values of one size, or by a storage. Its ops keep their order.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence

from fxmlir.dialects import fx
from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import traits
from fxmlir.passes.aliasing import Aliasing
from fxmlir.passes.disjoint_sets import DisjointSets
from fxmlir.passes.fuse import launches, limits
from fxmlir.passes.fuse.failures import Failures


def _links(op: ir.Operation, aliasing: Aliasing) -> Iterator[Hashable]:
    """What puts it in one cluster with other ops."""
    if not traits.is_primitive(op.name) and not traits.is_store(op.name):
        yield from map(aliasing.storage, (*op.operands[:1], *op.results))
        return
    touches_memory = op.name in ("fx.read", *fx.WRITES)
    if touches_memory or op.name == "fx.materialize":
        yield aliasing.storage(op.operands[0] if touches_memory else op.result)
    size = types.tensor_of(op.operands[-1] if traits.is_store(op.name) else op.result).numel
    for value in list(op.operands)[touches_memory:]:
        if types.tensor_of(value).numel == size and not _is_shared(value):
            yield value


def _is_shared(value: ir.Value) -> bool:
    """Whether CSE may have given it to ops that have nothing else in common."""
    op = ops.producer(value)
    return op is not None and (traits.of(op.name).is_generator or op.name == "fx.broadcast")


def _clusters(region: Sequence[ir.Operation], aliasing: Aliasing) -> list[Hashable]:
    """That of each op."""
    clusters = DisjointSets()
    for op in region:
        clusters.join([*_links(op, aliasing), op.result])
    return [clusters.root(op.result) for op in region]


def _reorder(region: Sequence[ir.Operation], end: ir.Operation, aliasing: Aliasing) -> None:
    clusters, positions = (
        _clusters(region, aliasing),
        {op.result: at for at, op in enumerate(region)},
    )
    waiting: dict[Hashable, deque[int]] = defaultdict(deque)
    for at, key in enumerate(clusters):
        waiting[key].append(at)

    def is_waiting(at: int) -> bool:
        return bool(waiting[clusters[at]]) and waiting[clusters[at]][0] <= at

    with_stores = {clusters[at] for at, op in enumerate(region) if traits.is_store(op.name)}
    lasts = sorted((key not in with_stores, queue[-1]) for key, queue in waiting.items())
    wanted = [at for _, at in reversed(lasts)]
    while wanted:
        if not is_waiting(wanted[-1]):
            wanted.pop()
            continue
        op = region[(queue := waiting[clusters[wanted[-1]]])[0]]
        if needed := [
            positions[x] for x in op.operands if x in positions and is_waiting(positions[x])
        ]:
            wanted += reversed(needed)
        else:
            op.move_before(end)
            queue.popleft()


def cluster(function: ir.Operation, failures: Failures) -> None:
    """Nothing moves past a native op, or past a check that must keep its place among writes."""
    region, aliasing = list[ir.Operation](), None
    for op in ops.children(function):
        can_move = traits.is_primitive(op.name) or traits.is_store(op.name) or launches.is_free(op)
        if can_move and op.result not in failures.checks:
            region.append(op)
            continue
        if sum(traits.is_store(each.name) for each in region) > limits.OPEN_GROUPS // 2:
            _reorder(region, op, aliasing := aliasing or Aliasing(function))
        region = []
