"""Gives each intermediate of a run a slot of its arena. Values that never live at once share one.

Sizes are symbolic, so this decides which values share a slot, and a call adds up the offsets. The
largest values choose first, so that small ones fill the gaps and no slot has to grow. The layers
of a model then take turns in the same few slots, however many there are.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxmlir.dialects import plan
from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import program


def run(module: ir.Operation) -> None:
    typical = program.Settings.read(module).typical
    for function in program.plans(module):
        for op in plan.runs(function):
            if plan.SLOTS not in op.attributes:
                _assign_slots(op, typical)


@dataclass
class _Life:
    """The steps from a value's making to its last use, or that of those written over it."""

    first: int
    last: int
    values: list[ir.Value]

    def sizes(self) -> list[Size]:
        return [plan.reach(types.tensor_of(value)) for value in self.values]


@dataclass
class _Slot:
    lives: list[_Life]  # in order, and none overlapping

    def take(self, life: _Life) -> bool:
        """Returns whether it was free for so long."""
        at = bisect.bisect_left(self.lives, life.first, key=lambda other: other.last)
        if at < len(self.lives) and self.lives[at].first <= life.last:
            return False
        self.lives.insert(at, life)
        return True

    def sizes(self) -> list[Size]:
        return list(dict.fromkeys(size for life in self.lives for size in life.sizes()))


def _with_storage_of_their_own(steps: Sequence[ir.Operation], owners: plan.Owners) -> set[ir.Value]:
    """Results, what the result of a `plan.dispatch` may lie in, and what a custom op may keep.

    So do the operands of the last step, which lets the arena go before that one's result is
    allocated. For a language model that is the logits, and the peak.
    """
    work = [step for step in steps if step.name in ("plan.launch", "plan.product", "plan.dispatch")]
    values = [*steps[-1].operands, *(work[-1].operands if work else ())]
    values += (v for step in work for v in plan.shared_with(step))
    values += (v for step in work if plan.is_custom(plan.callee(step)) for v in step.operands)
    return {owners[value] for value in values}


def _overwritten(launch: ir.Operation, position: int, owners: plan.Owners) -> list[ir.Value]:
    """The values that a result may lie over. The kernel is given each once, from its start."""
    given = [owners[value] for value in launch.operands]

    def is_at_start(value: ir.Value) -> bool:
        while (view := ops.producer(value, "plan.view")) is not None and plan.offset(view) == 0:
            value = view.operands[0]
        return view is None

    operands = (
        n for result, n in attributes.get(launch, plan.OVERWRITES, ()) if result == position
    )
    return [
        given[n] for n in operands if given.count(given[n]) == 1 and is_at_start(launch.operands[n])
    ]


def _lives(steps: Sequence[ir.Operation]) -> list[_Life]:
    owners = plan.Owners(steps)
    excluded = _with_storage_of_their_own(steps, owners)
    last_use = {
        owners[value]: at
        for at, step in enumerate(steps)
        for value in (*step.results, *step.operands)
    }
    latest: dict[ir.Value, _Life] = {}  # each life, by the last of its values
    for at, step in enumerate(steps):
        for position, result in enumerate(step.results):
            if step.name in ("plan.launch", "plan.product") and result not in excluded:
                under = _overwritten(step, position, owners)
                dead = [value for value in under if value in latest and last_use[value] == at]
                latest[result] = life = latest.pop(dead[0]) if dead else _Life(at, at, [])
                life.last = last_use[result]
                life.values.append(result)
    return list(latest.values())


def _assign_slots(op: ir.Operation, typical: Callable[[Size], int]) -> None:
    def largest_first(life: _Life) -> tuple[int, int]:
        try:
            return -typical(life.sizes()[0]), life.first
        except ZeroDivisionError:
            return 0, life.first

    steps = [step for step in ops.children(op) if step.name != "plan.free"]
    slots = list[_Slot]()
    for life in sorted(_lives(steps), key=largest_first):
        if not any(slot.take(life) for slot in slots):
            slots.append(_Slot([life]))
    numbers = {v: n for n, slot in enumerate(slots) for life in slot.lives for v in life.values}
    for step in steps:
        if any(result in numbers for result in step.results):
            attributes.put(step, plan.SLOTS, list(map(numbers.get, step.results)))
    if slots:
        attributes.put(op, plan.SLOTS, [slot.sizes() for slot in slots])
