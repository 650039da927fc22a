"""The loops of a nest, in the order in which to run them. `schedule` and every back end follow it.

A softmax has three stages for each row: a loop that takes the maximum, a loop that sums, and a loop
that stores. Each of those loops holds one stage, with one task.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.views import Style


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


def loops_in(stages: Sequence[Stage]) -> list[Loop]:
    """Those of these stages themselves, and not those nested in them."""
    return [loop for stage in stages for loop in stage.loops]


def levels(stages: Sequence[Stage]) -> list[list[Loop]]:
    """The loops that follow each other, at any depth. Those of these stages come first."""
    loops = loops_in(stages)
    return [loops, *(level for loop in loops for level in levels(loop.stages))]


def all_loops(stages: Sequence[Stage]) -> list[Loop]:
    """In the order by which `kernel.cached_by` numbers them."""
    return [loop for level in levels(stages) for loop in level]


def vector_stages(nest: NestAnalysis, stages: Sequence[Stage]) -> dict[Stage, str]:
    """The stages whose tasks a CPU runs in a vector loop, in order, and the axis of each loop."""
    found: dict[Stage, str] = {}
    for stage in stages:
        for loop in stage.loops:
            if nest.style is Style.ROWS and loop.is_innermost:
                found |= dict.fromkeys(loop.stages, loop.axis)
            else:
                found |= vector_stages(nest, loop.stages)
        if stage.tasks and nest.across is not None:
            found[stage] = nest.across
    return found


def of(nest: NestAnalysis) -> list[Stage]:
    """What to do for one point of the parallel axes."""
    return _stages(nest, nest.writes, depth=0)


def _with_scans_innermost(
    nest: NestAnalysis, axis: str, tasks: list[ir.Operation]
) -> list[list[ir.Operation]]:
    """The tasks of each loop along an axis. One that scans it has no other loop inside."""
    deeper = [task for task in tasks if nest.domain(task)[-1] != axis] if nest.scans else []
    rest = [task for task in tasks if task not in deeper]
    if not deeper or not nest.scans_in(axis, rest):
        return [tasks]
    return sorted([rest, deeper], key=lambda group: any(map(nest.is_in_place, group)))


def _reductions_needed(nest: NestAnalysis, depth: int) -> dict[ir.Operation, set[ir.Operation]]:
    """For each op, the reductions that finish at this depth, and that it needs here or deeper."""
    inner = frozenset(nest.inner)
    levels = {op: len(nest.axes[op] & inner) for op in nest.reductions}
    needs: dict[ir.Operation, set[ir.Operation]] = defaultdict(set)
    for op in nest.body if depth in levels.values() else ():
        needed = needs[op]
        for source in nest.sources(op):
            level = levels.get(source)
            if level is None or level >= depth:
                needed |= needs[source]
            if level == depth:
                needed.add(source)
    return needs


def _stages(nest: NestAnalysis, tasks: list[ir.Operation], depth: int) -> list[Stage]:
    needs = _reductions_needed(nest, depth)
    local = set().union(*(needs[op] for op in tasks))
    numbers: dict[ir.Operation, int] = {}
    for op in [op for op in nest.reductions if op in local] + tasks:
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
        loops = [
            Loop(axis, _stages(nest, sharing, depth + 1))
            for (axis,), group in by_axis.items()
            for sharing in _with_scans_innermost(nest, axis, group)
        ]
        stages.append(Stage([op for op in due if op in local], loops, direct))
    return stages
