"""The loops of a nest, in the order in which to run them. Both back ends follow this plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fxmlir.dialects import attributes, kernel
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.dtypes import F32
from fxmlir.dialects.kernel import Nest

RUN = 32  # the most float32 terms that a lane adds in a row, since the error grows with each


@dataclass(frozen=True, eq=False)
class Loop:
    axis: str
    stages: list[Stage]

    @property
    def is_innermost(self) -> bool:
        return not any(stage.loops for stage in self.stages)


@dataclass(frozen=True, eq=False)
class Stage:
    """Work that needs no reduction of its own level but those of earlier stages."""

    reductions: list[ir.Operation]  # these start before its loops, and are finished after them
    loops: list[Loop]
    tasks: list[ir.Operation]  # stores, checks and accumulations that need no further loop


def tasks_in(stages: Sequence[Stage]) -> Iterator[ir.Operation]:
    for stage in stages:
        for loop in stage.loops:
            yield from tasks_in(loop.stages)
        yield from stage.tasks


def must_carry(nest: Nest, op: ir.Operation, lanes: int) -> bool:
    """Whether a reduction on so many lanes must set its total aside after each `RUN`."""
    if attributes.get(op, "kind") != "sum" or attributes.dtype_of(op.result.type) is not F32:
        return False
    terms = nest.sizes.upper(nest.volume(attributes.get(op, "axes")))
    return terms is None or terms > RUN * lanes


def plan(nest: Nest) -> list[Stage]:
    """What to do for one point of the parallel axes."""
    return _plan(nest, nest.named(*kernel.TASKS), depth=0)


def _plan(nest: Nest, tasks: list[ir.Operation], depth: int) -> list[Stage]:
    def level(op: ir.Operation) -> int:
        return len(nest.axes[op].intersection(nest.inner))

    # For each op, the reductions that finish at this depth, and that it needs here or deeper.
    needs: dict[ir.Operation, set[ir.Operation]] = {}
    for op in nest.body:
        needs[op] = set()
        for source in nest.sources(op):
            if source.name != "kernel.reduce" or level(source) > depth:
                needs[op] |= needs[source]
            elif level(source) == depth:
                needs[op] |= needs[source] | {source}

    local = set().union(*(needs[op] for op in tasks))
    numbers: dict[ir.Operation, int] = {}
    for op in [op for op in nest.body if op in local] + tasks:
        numbers[op] = max((numbers[needed] + 1 for needed in needs[op]), default=0)
    last = max(numbers.values(), default=0)
    in_place = [op for op in tasks if nest.is_in_place(op)]
    numbers.update(dict.fromkeys(in_place, last))

    stages = []
    for number in range(last + 1):
        due = sorted((op for op in numbers if numbers[op] == number), key=in_place.__contains__)
        by_axis: dict[tuple[str, ...], list[ir.Operation]] = defaultdict(list)
        for op in due:
            by_axis[nest.domain(op)[depth : depth + 1]].append(op)
        direct = by_axis.pop((), [])
        loops = [Loop(axis, _plan(nest, group, depth + 1)) for (axis,), group in by_axis.items()]
        stages.append(Stage([op for op in due if op in local], loops, direct))
    return stages
