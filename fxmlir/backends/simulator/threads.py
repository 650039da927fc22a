"""The state of the threads of some blocks, as instructions see it."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from fxmlir.backends.simulator import formats, memory
from fxmlir.backends.simulator.faults import Fault
from fxmlir.backends.simulator.formats import BITS, HOLDERS, Array
from fxmlir.backends.simulator.memory import WARP
from fxmlir.backends.simulator.syntax import (
    SPECIAL,
    Address,
    Instruction,
    Module,
    Operand,
    Register,
)

_GARBAGE = 0xBAD0_BAD1_BAD2_BAD3  # what a register holds before it is written


@functools.lru_cache(maxsize=1 << 12)
def constant(value: int, bits: int) -> Array:
    return np.array([value % (1 << bits)], HOLDERS[bits])


class Threads:
    """A register is an array with an element for each thread, or with one if all agree.

    Arrays are never changed in place, so registers can share them.
    """

    def __init__(
        self,
        module: Module,
        blocks: range,
        arguments: Sequence[int],
        global_memory: memory.Global,
        shared_bytes: int,
    ) -> None:
        self.all = np.arange(len(blocks) * module.threads)
        self.active = self.all  # those that run the current instruction
        block, thread = np.divmod(self.all.astype(np.uint32), module.threads)
        self.arguments = np.array(arguments, np.uint64)
        self.registers = {SPECIAL["%tid.x"]: thread}
        self.registers[SPECIAL["%laneid"]] = thread % WARP
        self.registers[SPECIAL["%ctaid.x"]] = block + blocks.start
        self.global_memory = global_memory
        self.local = memory.Local(len(self.all), module.local_bytes)
        self.shared = memory.Shared(len(blocks), module.threads, shared_bytes)

    def read(self, operand: Operand, bits: int) -> Array:
        """The low `bits` of an operand, in the active threads."""
        if not isinstance(operand, Register):
            assert isinstance(operand, int)
            return constant(operand, bits)
        held = self.registers.get(operand)
        if held is None:
            return constant(_GARBAGE, bits)
        if self.active is not self.all and len(held) > 1:
            held = held[self.active]
        return held if operand.bits == bits else held.astype(HOLDERS[bits])

    def read_each(self, operand: Operand, bits: int) -> Array:
        """As `read`, with an element for each thread even if all agree."""
        found = self.read(operand, bits)
        return found.repeat(len(self.active)) if len(found) == 1 else found

    def address(self, operand: Operand) -> Array:
        assert isinstance(operand, Address)
        addresses: Array = self.read_each(operand.base, 64).view(np.int64) + operand.offset
        return addresses

    def write(self, target: Operand, bits: Array, type_: str = "b64") -> None:
        """A register that is wider than `type_` is filled as the type's sign says."""
        if not isinstance(target, Register):  # the sink, `_`
            return
        if type_[0] == "s" and BITS[type_] < target.bits:
            bits = formats.decode(bits, type_)
        bits = bits.astype(HOLDERS[target.bits], copy=False)
        if self.active is not self.all:
            merged = np.empty(len(self.all), bits.dtype)
            merged[:] = self.registers.get(target, constant(_GARBAGE, target.bits))
            merged[self.active] = bits
            bits = merged
        self.registers[target] = bits

    def require_whole_warps(self) -> None:
        self._require_whole("warp", WARP)

    def require_whole_blocks(self) -> None:
        self._require_whole("block", self.shared.threads_in_block)

    def _require_whole(self, unit: str, size: int) -> None:
        firsts = self.active[::size] // size
        lasts = self.active[size - 1 :: size] // size
        if len(self.active) % size or (firsts != lasts).any():
            raise Fault(f"only a part of a {unit} reaches an instruction that needs all of it")


Step: TypeAlias = Callable[[Threads], None]
Prepare: TypeAlias = Callable[[Instruction], Step]

# For each opcode, the function that makes an instruction's step, and the modifiers that it knows.
INSTRUCTIONS: dict[str, tuple[Prepare, frozenset[str]]] = {}


def instruction(opcodes: str, modifiers: str = "") -> Callable[[Prepare], Prepare]:
    def register(prepare: Prepare) -> Prepare:
        INSTRUCTIONS.update(dict.fromkeys(opcodes.split(), (prepare, frozenset(modifiers.split()))))
        return prepare

    return register


def vector(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]
