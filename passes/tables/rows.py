"""Analysis: the rows of a region, and which of them are alike.

A row is the ops that large tensors link, with the ops on scalars that serve them alone. Below, each
line but the first is a row. `decay` serves both, so it stays in the graph and is passed to each.

    decay = 1 - lr * 0.1
    n += 1;  p *= decay;  p -= g / n
    m += 1;  q *= decay;  q -= h / m

Rows that are alike all run at once, where the last of their ops stands. A row may be of scalars
alone, as a counter is that nothing else reads. Those get a table only beside one of large tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from fxmlir.dialects.core import context, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import tables
from fxmlir.passes.aliasing import Aliasing
from fxmlir.passes.disjoint_sets import DisjointSets
from fxmlir.passes.tables.regions import Step

FEWEST = 8  # rows of a table. Fewer gain more from sharing a kernel with the ops around them.


@dataclass(eq=False)
class Row:
    steps: list[Step]
    inputs: list[ir.Value]
    results: list[ir.Value]  # the tensors that it makes for other ops
    size: Size
    structure: Hashable  # equal for rows that are alike


@context.cached
def _layout(type_: ir.Type) -> Hashable:
    """Equal for tensors whose elements lie alike. It is empty for a scalar."""
    tensor = types.from_ir(type_)
    assert isinstance(tensor, types.Tensor)
    pairs = zip(tensor.shape, tensor.strides, strict=True)
    return tuple((size, 0 if size == 1 else stride) for size, stride in pairs)


@context.cached
def flattened(type_: ir.Type) -> ir.Type:
    tensor = types.from_ir(type_)
    assert isinstance(tensor, types.Tensor)
    return types.to_ir(tables.flattened(tensor))


def is_large(value: ir.Value) -> bool:
    return bool(_layout(value.type))


def _in_canonical_order(steps: list[Step]) -> list[Step]:
    """A functional graph ends in copies into its inputs, in whatever order it has those."""
    numbers = {step.result: at for at, step in enumerate(steps) if not step.writes}
    start = len(steps)
    targets: set[ir.Value] = set()
    while start and steps[start - 1].name == "aten.copy_.default":
        target, source = steps[start - 1].operands
        if source not in numbers or target in numbers or target in targets:
            break
        targets.add(target)
        start -= 1
    return steps[:start] + sorted(steps[start:], key=lambda step: numbers[step.operands[1]])


class Finder:
    """`uses` has the positions of the ops that use each tensor, and `end` that of the return."""

    def __init__(
        self,
        region: Sequence[Step],
        aliasing: Aliasing,
        uses: Mapping[ir.Value, Sequence[int]],
        end: int,
    ) -> None:
        self.region = region
        self.aliasing = aliasing
        self.uses = uses
        self.end = end
        values = {value for step in region for value in (*step.operands, step.result)}
        self.storages = {value: aliasing.storage(value) for value in values}
        self.large = set(filter(is_large, values))
        self.writes: dict[Hashable, list[int]] = defaultdict(list)  # the positions, by storage
        self.touches: dict[Hashable, list[int]] = defaultdict(list)
        for step in region:
            if step.writes:
                self.writes[self.storages[step.result]].append(step.position)
            for value in step.operands:
                self.touches[self.storages[value]].append(step.position)
        self.linked = self._linked()
        self.movable = {step.position for steps in self.linked for step in steps}

    def _link(self, value: ir.Value) -> Hashable:
        storage = self.storages[value]
        return storage if storage in self.writes else value

    def _linked(self) -> list[list[Step]]:
        """The steps of each row, in their order."""
        made = {step.result for step in self.region}
        cores = DisjointSets()  # of ops on large tensors
        clusters = DisjointSets()  # of ops on scalars
        on_large: list[tuple[Step, Hashable]] = []
        on_scalars: list[Step] = []
        for step in self.region:
            values = (*step.operands, step.result)
            if links := [self._link(value) for value in values if value in self.large]:
                cores.join(links)
                on_large.append((step, links[0]))
            else:
                own = (x for x in values if x in made or self.storages[x] in self.writes)
                clusters.join(list(map(self._link, own)))
                on_scalars.append(step)
        rows: dict[Hashable, list[Step]] = defaultdict(list)
        served: dict[Hashable, set[Hashable]] = defaultdict(set)  # the cores, for each cluster
        for step, link in on_large:
            core = cores.root(link)
            rows[core].append(step)
            for value in (*step.operands, step.result):
                if value not in self.large:
                    served[clusters.root(self._link(value))].add(core)
        for step in on_scalars:
            cluster = clusters.root(self._link(step.result))
            if len(users := served[cluster]) <= 1:
                rows[next(iter(users), cluster)].append(step)
        return [sorted(steps, key=lambda step: step.position) for steps in rows.values()]

    def _size(self, values: Iterable[ir.Value]) -> Size | None:
        """None unless the large ones lie alike, so that each can be taken as flat."""
        found = {value.type: value for value in values}
        large = [value for value in found.values() if value in self.large]
        devices = {types.tensor_of(value).device for value in found.values()}
        if len(devices) > 1 or len({_layout(value.type) for value in large}) > 1:
            return None
        if not large:
            return 1
        tensor = types.tensor_of(large[0])
        # Eager treats one element as a scalar, and rounds it otherwise.
        return tensor.numel if tensor.is_dense and tensor.numel not in (0, 1) else None

    def _row(self, steps: list[Step]) -> Row | None:
        """None where a table would store a large value that a kernel might have kept to itself."""
        steps = _in_canonical_order(steps)
        numbers: dict[ir.Value, int] = {}
        inputs: list[ir.Value] = []
        body: list[Hashable] = []
        for step in steps:
            for value in step.operands:
                if value not in numbers:
                    numbers[value] = len(numbers)
                    inputs.append(value)
            numbers.setdefault(step.result, len(numbers))
            body.append((step.name, step.attrs, *map(numbers.get, step.operands)))
        size = self._size(numbers)
        if size is None or any(x in self.large and self.aliasing.is_local(x) for x in inputs):
            return None
        own = {step.position for step in steps}
        results = []
        for value in (step.result for step in steps if not step.writes):
            if others := set(self.uses.get(value, ())) - own:
                if value in self.large and others != {self.end}:
                    return None
                results.append(value)
        if not results and not any(step.writes and step.result in inputs for step in steps):
            return None
        general = tuple(flattened(value.type) for value in numbers)
        structure = tuple(body), general, tuple(map(numbers.get, results))
        return Row(steps, inputs, results, size, structure)

    def _can_run_at(self, row: Row, place: int) -> bool:
        own = {step.position for step in row.steps}
        first = min(own)
        if any(at <= place and at not in own for x in row.results for at in self.uses[x]):
            return False
        storages = [self.storages[value] for value in row.inputs]
        for storage in filter(self.writes.__contains__, storages):
            writes = self.writes[storage]
            if own.isdisjoint(writes):
                if any(at in self.movable or first < at < place for at in writes):
                    return False
            elif storages.count(storage) > 1 or not own.issuperset(self.touches[storage]):
                return False
        return True

    def tables(self) -> list[list[Row]]:
        alike: dict[Hashable, list[Row]] = defaultdict(list)
        for row in filter(None, map(self._row, self.linked)):
            alike[row.structure].append(row)
        found = []
        for rows in alike.values():
            place = last_step(rows).position
            found.append([row for row in rows if self._can_run_at(row, place)])
        found = [rows for rows in found if len(rows) >= FEWEST]
        return found if any(rows[0].size != 1 for rows in found) else []


def last_step(rows: Sequence[Row]) -> Step:
    return max((step for row in rows for step in row.steps), key=lambda step: step.position)
