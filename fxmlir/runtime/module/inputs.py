"""Checks a module's inputs against what it was traced with, in the caller's own terms."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph

from fxmlir import torch_internals, torch_types
from fxmlir.runtime.kernel.signature import ArgumentError

CONSTANTS = (type(None), bool, int, float, str, enum.Enum)


class InputError(RuntimeError, AssertionError):
    """Export's own guards raise the second."""


@dataclass(frozen=True)
class _Tensor:
    dtype: torch.dtype
    shape: tuple[str, ...]
    device: torch.device


class _AnyInt:
    pass


def example_of(value: Any) -> Any:
    """All that `Inputs` reads of a `meta["val"]`, with no fake tensor or symbol in it."""
    if isinstance(value, torch.Tensor):
        return _Tensor(value.dtype, tuple(map(str, value.shape)), value.device)
    return _AnyInt() if isinstance(value, torch.SymInt) else value


def _describe(value: Any) -> str:
    if isinstance(value := example_of(value), _Tensor):
        return f"{torch_types.dtype_from_torch(value.dtype)}[{', '.join(value.shape)}]"
    if isinstance(value, _AnyInt):
        return "any int"
    kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
    return repr(value) if isinstance(value, CONSTANTS) else f"a {kind}"


def is_same_constant(value: Any, example: Any) -> bool:
    """Unlike `==`, this tells 1 from True and from 1.0, and 0.0 from -0.0."""
    if isinstance(example, enum.Enum):
        return value is example
    if isinstance(example, float):
        return isinstance(value, float) and value.hex() == example.hex()
    same_kind = isinstance(value, type(example)) and (type(value) is bool) == (
        type(example) is bool
    )
    return same_kind and value == example


class Inputs:
    def __init__(self, graph: Graph) -> None:
        nodes = list(graph.find_nodes(op="placeholder"))
        self.names = [node.name for node in nodes]
        self.examples = {
            at: example_of(node.meta["val"]) for at, node in enumerate(nodes) if "val" in node.meta
        }
        tensors = (x for x in self.examples.values() if isinstance(x, _Tensor))
        self.all_floats = all(x.dtype.is_floating_point for x in tensors)
        # Export's guards check the other constants.
        self.constants = [
            (at, x) for at, x in self.examples.items() if x is None or isinstance(x, enum.Enum)
        ]

    def check_constants(self, values: Sequence[Any]) -> None:
        """Dynamo can trace this."""
        for at, example in self.constants:
            if at < len(values) and values[at] is not example:
                raise self.error(at, f"must be {example!r}, as when the module was compiled")

    def error(self, position: int, problem: str) -> InputError:
        return InputError(f"argument {position} ({self.names[position]!r}) {problem}")

    def _fits(self, value: Any, example: Any) -> bool:
        if isinstance(example, _Tensor):
            is_tensor = isinstance(value, torch.Tensor)
            return is_tensor and (value.dtype, value.dim()) == (example.dtype, len(example.shape))
        if isinstance(example, _AnyInt):
            return not isinstance(value, torch.Tensor | float | bool) and hasattr(
                value, "__index__"
            )
        if self.all_floats and {type(value), type(example)} == {int, float}:  # they meet alike
            return value == example and is_same_constant(float(value), float(example))
        return not isinstance(example, CONSTANTS) or is_same_constant(value, example)

    def mismatch(self, values: Sequence[Any]) -> InputError | None:
        """Of a kind, a dtype, a rank or a constant. Sizes are for export's guards."""
        for at, example in self.examples.items():
            if not self._fits(values[at], example) and not isinstance(values[at], torch.fx.Proxy):
                was = f"the module was compiled for {_describe(example)}"
                return self.error(at, f"is {_describe(values[at])}, but {was}")
        return None

    def blame(self, values: Sequence[Any], error: ArgumentError) -> InputError | None:
        """What a kernel said of its operand, as a statement about the input that is at fault."""
        for at, example in self.examples.items():
            if isinstance(example, _Tensor) and example.device.type != "meta":  # noqa: SIM102
                if error.problem.startswith("is on") and values[at].device != example.device:
                    problem = f"is on {values[at].device}, but its example was on {example.device}"
                    return self.error(at, problem)
        found = (at for at, value in enumerate(values) if _is_or_holds(value, error.value))
        return next((self.error(at, error.problem) for at in found), None)


def _is_or_holds(value: Any, operand: Any) -> bool:
    are_ordinary = torch_types.is_ordinary(value) and torch_types.is_ordinary(operand)
    if are_ordinary and not torch_internals.is_transforming():  # its wrappers have no storage
        return torch_internals.storage_id(value) == torch_internals.storage_id(operand)
    return value is operand


def matcher(values: Sequence[Any]) -> Callable[..., bool]:
    """A fast test that inputs are like these in all but the data of their tensors."""
    tensors = [at for at, x in enumerate(values) if not isinstance(x, CONSTANTS)]
    plain = (values[at] for at in tensors)
    if not all(type(x) in torch_types.PLAIN_TENSORS and torch_types.is_ordinary(x) for x in plain):
        return lambda *given: False
    matches = torch_internals.matcher([values[at] for at in tensors])
    constants = {at: x for at, x in enumerate(values) if at not in tensors}

    def with_constants(*given: Any) -> bool:
        same = all(given[at] is x or is_same_constant(given[at], x) for at, x in constants.items())
        return same and matches(*[given[at] for at in tensors])

    return with_constants if constants else matches
