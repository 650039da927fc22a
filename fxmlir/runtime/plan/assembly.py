"""The executor's program for a `plan.run`.

Whatever depends on the sizes of a call, or on its device, is a key in the program's frame, which
`binding` looks up. Each instruction belongs to a step, from which Python can take over if it fails.
"""

from __future__ import annotations

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from fxmlir.backends.executor.program import Cell, Program
from fxmlir.dialects.core import expr
from fxmlir.dialects.core.dtypes import U8, DType
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.types import SymInt, Tensor
from fxmlir.runtime.plan import tracking

# Symbols that a binding adds to those of the graph. They are in bytes.
ARENA_SIZE = "arena0"
SCRATCH_OFFSET = "scratch0"
ARENA = Tensor((expr.symbol(ARENA_SIZE),), U8)
DISPATCHER = "aoti_torch_call_dispatcher"


def slot_offset(slot: int) -> str:
    return f"slot{slot}"


class Key(enum.Enum):
    DEVICE = enum.auto()


@dataclass(frozen=True)
class Function:
    """A routine or a C function. `{device}` in its name stands for the device's type."""

    name: str


@dataclass(frozen=True)
class AddressGetter:
    """Torch's function for an operand's address. `writes` takes a writable one for a write."""

    operand: int | None  # its position, or None for an op's result


@dataclass(frozen=True)
class Allocator:
    type: Tensor


@dataclass(frozen=True)
class KernelCall:
    """All that a launch depends on, which is the same in each layer of a model."""

    kernel: str
    options: tuple[tuple[str, Any], ...]
    arguments: tuple[Tensor | SymInt, ...]
    results: tuple[Tensor, ...]
    overwrites: tuple[tuple[int, int], ...]  # as the plan takes it to allow


@dataclass(eq=False)
class Block:
    """The memory of a tensor that is no view: an operand, a result of a step, or the arena."""

    type: Tensor
    handle: Cell
    address: Cell
    operand: int | None = None  # its position, if it is one
    is_owned: bool = True  # whether the handle is the program's, or lies in a Python object


@dataclass(frozen=True)
class Place:
    """A tensor, as part of a block."""

    block: Block
    type: Tensor
    offset: Size = 0  # in bytes

    @property
    def is_whole(self) -> bool:
        return self.offset == 0 and self.type == self.block.type


@dataclass
class Value:
    """A value of the plan, which Python needs if it takes over after step `born`, up to `freed`."""

    register: int
    place: Place | SymInt
    born: int
    freed: int | None = None


@dataclass
class Assembly:
    dependencies: tracking.Dependencies
    program: Program = field(default_factory=Program)
    steps: list[int] = field(default_factory=list)  # for each instruction, the first to run again
    functions: list[str] = field(default_factory=list)  # for each instruction
    values: list[Value] = field(default_factory=list)
    integers: list[Size] = field(default_factory=list)  # the run's operands that are
    integer_results: list[Size] = field(default_factory=list)
    conditions: list[Size] = field(default_factory=list)
    slots: list[list[Size]] = field(default_factory=list)
    allocations: Counter[Tensor] = field(default_factory=Counter)
    dispatched_nodes: list[Node] = field(default_factory=list)  # which allocate for themselves
    random_nodes: list[Node] = field(default_factory=list)
    kernels: dict[KernelCall, None] = field(default_factory=dict)
    product_dtypes: set[DType] = field(default_factory=set)
    written: set[int] = field(default_factory=set)  # the positions of such tensor operands
    written_by_kernels: set[int] = field(default_factory=set)
    # By the step of each custom op that writes: the registers of the tensors that it does.
    written_by_custom_ops: dict[int, list[int]] = field(default_factory=dict)
