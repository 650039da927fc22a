"""What passes between a back end and the runtime."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from fxmlir import torch_internals
from fxmlir.dialects import kernel
from fxmlir.dialects.core import types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import names, program
from fxmlir.dialects.kernel.views import FunctionOp


@dataclass(frozen=True)
class Launch:
    """How the executor starts a kernel: by the C call `function(block, data)`.

    The block is 64-bit words: each buffer's address, and then `words`. The call gives 0, or 1 plus
    the position of an error in `fx.ERRORS`.

    A CPU's kernel has no data. Each thread calls it with the team instead, and its own number.
    """

    function: int
    words: tuple[int, ...] = ()
    data: int = 0
    owners: tuple[object, ...] = ()  # of the memory at those addresses
    openmp: int = 0  # for a kernel that is to use torch's threads: `host.openmp_table()`


# The words of a team that a kernel uses. `barrier(team)` waits for all its threads.
TEAM_STATUS, TEAM_SIZE, TEAM_BARRIER = range(3)


@dataclass(frozen=True)
class Interface:
    """The arguments of a function in kernel form, and what it assumes of their sizes."""

    buffers: tuple[Tensor, ...]
    roles: tuple[str, ...]
    symbols: program.Symbols
    requires: tuple[tuple[Size, ...], ...]
    launches: int  # one for each phase
    tuned_for: tuple[Size, ...]  # where its schedule is a good one; it is a correct one anywhere
    overwrites: tuple[tuple[int, int], ...]  # see `FunctionOp`

    @classmethod
    def read(cls, function: ir.Operation) -> Interface:
        """Every back end starts here, so this is where names are kept out of its source."""
        names.check_kernel_name(program.name_of(function))
        names.check_symbols(names.symbols_of(function))
        kernel.verify_function(function)
        view = FunctionOp(function)
        return cls(
            tuple(map(types.tensor_of, view.arguments)),
            view.roles,
            view.symbols,
            view.requires,
            len({step.phase for step in view.steps}),
            view.tuned_for,
            view.overwrites,
        )


class Program(Protocol):
    """A compiled kernel. The cache keeps it as a pickle."""

    interface: Interface
    alignment: int  # in bytes, of every buffer's address

    def wait(self, *, for_any_sizes: bool = False) -> None:
        """Returns once its code is made, which may go on in another thread, or raises.

        After `for_any_sizes`, no `bind` compiles.
        """

    def bind(self, sizes: Mapping[str, int], device: torch.device) -> Launch:
        """Prepares launches at these sizes."""

    def listings(self) -> dict[str, Any]:
        """Its code at each stage of compilation, by file extension."""


# Takes a function in kernel form, its target, and the sizes that are expected in the first call.
BackEnd = Callable[[ir.Operation, Target, Mapping[str, int]], Program]


@functools.cache
def e4m3_saturates() -> bool:
    """Whether eager converts too large a number to float8_e4m3fn's largest, or to NaN.

    That changed between releases of torch.
    """
    with torch_internals.without_dispatch_modes():
        return not torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).isnan().item()
