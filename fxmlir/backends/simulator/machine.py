"""Runs a kernel's grid, some blocks at a time.

Threads that are at the same instruction run it together, so a branch that they disagree on splits
them into groups. The group at the earliest instruction goes first, which joins them again where the
paths meet. A group waits at a shuffle until no other can run, and at a barrier until every group is
at one. No result may depend on that order, which `memory` and `races` check.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fxmlir.backends.simulator import (  # noqa: F401
    arithmetic,
    conversions,
    copies,
    matrices,
    memory,
    syntax,
    transfers,
)
from fxmlir.backends.simulator.faults import Fault
from fxmlir.backends.simulator.formats import Array
from fxmlir.backends.simulator.syntax import Address, Instruction, Module, Operand, Register
from fxmlir.backends.simulator.threads import INSTRUCTIONS, Step, Threads, vector

_THREADS_AT_ONCE = 1 << 14  # enough to hide Python's cost, and few enough to stay in the cache
_BRANCHES = ("bra", "ret", "exit")
_MIXING_TYPES = ("cvt", "add", "sub", "fma", "mma", "wgmma")
_NO_ONE, _WARP, _BLOCK = range(3)  # whom an instruction waits for


def _waits_for(op: Instruction) -> int:
    if op.opcode in ("bar", "barrier") and "warp" not in op.modifiers:
        return _BLOCK
    return _WARP if "sync" in op.modifiers else _NO_ONE


def _flattened(operands: Sequence[Operand]) -> Iterator[Operand]:
    for item in itertools.chain.from_iterable(map(vector, operands)):
        yield item.base if isinstance(item, Address) else item


def _prepare(op: Instruction, module: Module) -> Step | None:
    """None for a branch, which is the machine's own business."""
    names = {x for x in _flattened(op.operands) if isinstance(x, str)} - module.labels.keys()
    prepare, known = INSTRUCTIONS.get(op.opcode, (None, frozenset({"uni"})))
    has_two_types = len(op.types) > 1 and op.opcode not in _MIXING_TYPES
    is_known = (prepare or op.opcode in _BRANCHES) and op.modifiers <= known and not has_two_types
    if not is_known or names - {"_"}:
        raise op.unknown()
    return prepare and prepare(op)


def _last_uses(module: Module) -> dict[int, list[Register]]:
    """For a position, the registers that no thread needs once all have passed it."""
    last = {
        operand: position
        for position, op in enumerate(module.code)
        for operand in _flattened([*op.operands, op.guard or 0])
        if isinstance(operand, Register)
    }
    # A branch back may need again whatever is used from its target on.
    again = np.arange(len(module.code))
    for position, op in enumerate(module.code):
        if op.opcode == "bra" and isinstance(label := op.operands[0], str):
            again[module.labels[label] : position] = position
    found = defaultdict(list)
    for register, position in last.items():
        while again[position] > position:
            position = int(again[position])
        found[position].append(register)
    return dict(found)


class Kernel:
    def __init__(self, ptx: str) -> None:
        """Raises a `Fault` for an instruction that it does not know, even on a path never taken."""
        self.module = module = syntax.parse(ptx)
        self.steps = [_prepare(op, module) for op in module.code]
        self.waits_for = [_waits_for(op) for op in module.code]
        self.last_uses = _last_uses(module)

    def launch(
        self,
        blocks: int,
        arguments: Sequence[int],
        tensors: Sequence[memory.Region],
        shared_bytes: int,
        *,
        overlaps: bool = False,
    ) -> None:
        """With `overlaps`, the previous kernel counts as running for each thread until it waits."""
        module, at_once = self.module, max(_THREADS_AT_ONCE // self.module.threads, 1)
        global_memory = memory.Global(module.constants, tensors)
        for first in reversed(range(0, blocks, at_once)):  # a GPU promises no order
            some = range(first, min(first + at_once, blocks))
            count = len(some) * module.threads
            global_memory.start(first * module.threads, count, overlaps=overlaps)
            with np.errstate(all="ignore"):
                _Run(self, Threads(module, some, arguments, global_memory, shared_bytes)).finish()
        try:
            global_memory.check_races(module.threads)
        except Fault as fault:
            raise Fault(f"{module.name}: {fault}") from None


class _Run:
    def __init__(self, kernel: Kernel, threads: Threads) -> None:
        self.kernel, self.module, self.threads = kernel, kernel.module, threads
        # The threads that are at each position, in order.
        self.groups: dict[int, Array] = {self.module.labels[self.module.name]: threads.all}

    def send(self, group: Array, position: int) -> None:
        if len(group):
            if position in self.groups:
                group = np.sort(np.concatenate([group, self.groups[position]]))
            self.groups[position] = self.whole_or(group)

    def whole_or(self, group: Array) -> Array:
        """All threads are always the same array, which `Threads` knows by its identity."""
        return self.threads.all if len(group) == len(self.threads.all) else group

    def finish(self) -> None:
        waits_for = self.kernel.waits_for
        while self.groups:
            position = min(self.groups, key=lambda at: (waits_for[at], at))
            if waits_for[position] == _BLOCK:  # so all groups are at barriers
                arrived, self.groups = self.groups, {}
                for barrier, group in arrived.items():
                    self.execute(group, barrier)
                    self.send(group, barrier + 1)
            else:
                self.advance(self.groups.pop(position), position)

    def advance(self, group: Array, position: int) -> None:
        """Runs a group up to a branch, or until it must wait for others."""
        kernel, others = self.kernel, self.groups
        while kernel.steps[position] is not None:
            self.execute(group, position)
            for register in () if others else kernel.last_uses.get(position, ()):
                self.threads.registers.pop(register, None)
            position += 1
            if others and (position in others or kernel.waits_for[position]):
                self.send(group, position)
                return
        self.branch(group, position)

    def guard(self, op: Instruction, group: Array) -> Array:
        assert op.guard is not None
        self.threads.active = group
        passes: Array = self.threads.read_each(op.guard, 1) == op.runs_if
        return passes

    def execute(self, group: Array, position: int) -> None:
        op, step = self.module.code[position], self.kernel.steps[position]
        assert step is not None
        if op.guard is not None:
            group = self.whole_or(group[self.guard(op, group)])
        self.threads.active = group
        self.threads.global_memory.instruction = op.text
        try:
            if len(group):
                step(self.threads)
        except Fault as fault:
            raise Fault(f"{self.module.name}: {fault}, in `{op.text}`") from None

    def branch(self, group: Array, position: int) -> None:
        op = self.module.code[position]
        if op.guard is not None:
            taken = self.guard(op, group)
            self.send(group[~taken], position + 1)
            group = group[taken]
        if op.opcode != "bra" or not len(group):
            return
        if isinstance(target := op.operands[0], str):
            self.send(group, self.module.labels[target])
            return
        self.threads.active = group  # which return, each to its own caller
        places = self.threads.read_each(target, 32)
        for place in np.unique(places):
            self.send(group[places == place], int(place))
