"""A plan as Python runs it: a table of steps over a list of *registers*.

Register 0 holds the module, the next ones the inputs, and the rest whatever the steps make. For
`custom_op(x.sin(), 3)`, where `sin` is a kernel:

    registers[2:3] = the native call, on registers[1]
    registers[3] = custom_op(registers[2], 3)
    registers[2] = None

Each step is a function of that list. Nothing is generated as source.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import calls
from fxmlir.dialects.fx.solving import Binding
from fxmlir.frontend import checks
from fxmlir.runtime.kernel.calls import CallSite
from fxmlir.weights import Weights

Registers = list[Any]
Step = Callable[[Registers], None]
Reader = Callable[[Registers], Any]

MODULE = 0  # its register
# Quicker ways to call these ops than through their overloads.
_FUNCTIONS = {**checks.FUNCTIONS, torch.ops.aten.linear.default: torch.nn.functional.linear}


@dataclass(frozen=True)
class Table:
    steps: tuple[Step, ...]
    blank: tuple[None, ...]  # the registers after the inputs
    read_result: Reader

    def run(self, registers: Registers, first: int = 0) -> Any:
        """`registers` is `[module, *inputs, *blank]`, or what the steps before `first` left."""
        for step in self.steps[first:]:
            step(registers)
        return self.read_result(registers)


def gather(indices: Sequence[int]) -> Callable[[Registers], list[Any]]:
    """Reads these registers into a new list."""
    start = indices[0] if indices else 0
    if list(indices) == list(range(start, start + len(indices))):
        return operator.itemgetter(slice(start, start + len(indices)))
    pick = operator.itemgetter(*indices)
    return lambda registers: list(pick(registers))


def _has_nodes(argument: Any) -> bool:
    found: list[Node] = []
    torch.fx.map_arg(argument, found.append)
    return bool(found)


def reader(argument: Any, register_of: Mapping[Node, int]) -> Reader:
    """Builds a node's argument, with a register's value in the place of each node in it."""
    if isinstance(argument, Node):
        return operator.itemgetter(register_of[argument])
    if not _has_nodes(argument):
        constant = list(argument) if isinstance(argument, list) else argument
        return lambda registers: constant
    if isinstance(argument, slice):
        bounds = reader([argument.start, argument.stop, argument.step], register_of)
        return lambda registers: slice(*bounds(registers))
    if isinstance(argument, dict):
        values = reader(list(argument.values()), register_of)
        return lambda registers: dict(zip(argument, values(registers), strict=True))
    if isinstance(argument, tuple):
        if all(isinstance(item, Node) for item in argument):
            pick = operator.itemgetter(*(register_of[item] for item in argument))
            return pick if len(argument) > 1 else lambda registers: (pick(registers),)
        items = reader(list(argument), register_of)
        return lambda registers: tuple(items(registers))
    if all(isinstance(item, Node) for item in argument):
        return gather([register_of[item] for item in argument])
    readers = [reader(item, register_of) for item in argument]
    return lambda registers: [read(registers) for read in readers]


def call_node(node: Node, register_of: Mapping[Node, int], site: CallSite | None) -> Reader:
    """Runs one node as FX would. `site` calls its kernel, if it is one."""
    target: Any = node.target
    args = reader(list(node.args) if site is None else calls.flat(node.args), register_of)
    if site is not None:
        return lambda registers: site.run(*args(registers))
    kwargs = reader(dict(node.kwargs), register_of)
    if node.op == "call_module":
        submodule = operator.attrgetter(target)
        return lambda registers: submodule(registers[MODULE])(*args(registers), **kwargs(registers))

    def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, target)(*args, **kwargs)

    is_method = node.op == "call_method"
    function: Any = (
        method if is_method else _FUNCTIONS.get(target) or torch_internals.direct(target)
    )
    if not node.kwargs:
        return lambda registers: function(*args(registers))
    return lambda registers: function(*args(registers), **kwargs(registers))


def store(compute: Reader, results: Sequence[int], *, unpacks: bool) -> Step:
    """Puts what `compute` gives in one register, or in none, or each of its items in one."""

    def store_whole(registers: Registers) -> None:
        registers[results[0]] = compute(registers)

    def store_items(registers: Registers) -> None:
        items = compute(registers)
        for position, register in enumerate(results):
            registers[register] = items[position]

    return store_items if unpacks or not results else store_whole


def free(indices: Sequence[int]) -> Step:
    def step(registers: Registers) -> None:
        for register in indices:
            registers[register] = None

    return step


def look_up(paths: Sequence[str], first: int) -> Step:
    """Puts attributes of the module in consecutive registers."""
    weights = Weights(paths)
    places = slice(first, first + len(paths))

    def step(registers: Registers) -> None:
        registers[places] = weights.of(registers[MODULE])

    return step


def solve_symbol(
    name: str, binding: Binding[Any], holder: int, symbols: Mapping[str, int], result: int
) -> Step:
    """Reads a symbol off the value in `holder`. `symbols` has the registers of those before it."""
    is_the_size = str(binding.size) == name

    def step(registers: Registers) -> None:
        try:
            size = torch_types.read_size(binding, registers[holder])
        except (AttributeError, IndexError, RuntimeError):
            size = 0  # as after an edit, or for a nested tensor. No run is native at that size.
        if not is_the_size:
            known = {symbol: registers[register] for symbol, register in symbols.items()}
            size = torch_types.symbol_value(name, binding, size, known)
        registers[result] = size

    return step


def evaluate(size: Size, symbols: Mapping[str, int]) -> Reader:
    """Computes a size, given the register of each of its symbols."""

    def compute(registers: Registers) -> Any:
        known = {symbol: registers[register] for symbol, register in symbols.items()}
        return torch_types.size_to_torch(size, known)

    return compute
