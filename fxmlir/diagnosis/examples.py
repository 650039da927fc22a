"""Values to run IR on: seeded ones, or given ones in the layouts that the types declare."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.types import SymInt, Tensor
from fxmlir.dialects.fx import program
from fxmlir.dialects.fx.solving import Bindings
from fxmlir.runtime.kernel.signature import concrete

_DEFAULT_SIZE = 8
_INTEGERS = 4  # so few that they are usually valid as indices


def symbols_in(declared: Sequence[types.Type], values: Sequence[Any]) -> dict[str, int]:
    bindings = Bindings[int]()
    bindings.learn_inputs(enumerate(declared))
    return torch_types.symbol_values(bindings, values)


def conform(value: Any, type_: types.Type, symbols: Mapping[str, int]) -> Any:
    """A tensor with the strides of its type, on which views of it rely."""
    if not isinstance(type_, Tensor) or not type_.is_dense or type_.symbols - symbols.keys():
        return value
    if value.stride() == concrete(type_.strides, symbols):
        return value
    return torch_types.empty(type_, symbols, value.device).copy_(value)


def example_sizes(settings: program.Settings, declared: Sequence[types.Type]) -> dict[str, int]:
    """As they were in the example inputs, or else a small size in range."""
    names = set(settings.symbols).union(*(t.symbols for t in types.tensors_in(tuple(declared))))
    names |= expr.symbols_of(type_.value for type_ in declared if isinstance(type_, SymInt))

    def size(facts: Mapping[str, int]) -> int:
        usual = max(facts.get("min", 0), min(_DEFAULT_SIZE, facts.get("max", _DEFAULT_SIZE)))
        return facts.get("example", usual)

    return {name: size(settings.symbols.get(name, {})) for name in names}


def seeded(
    type_: types.Type,
    symbols: Mapping[str, int],
    generator: torch.Generator,
    *,
    is_weight: bool = False,
) -> Any:
    """Normal floats, or small natural numbers, on the CPU."""
    if isinstance(type_, tuple):
        return tuple(seeded(item, symbols, generator) for item in type_)
    if not isinstance(type_, Tensor):
        return None if type_ is None else expr.evaluate(type_.value, symbols)
    tensor = torch_types.empty(type_, symbols, "cpu")
    count = (tensor.untyped_storage().nbytes() // tensor.element_size(),)
    if tensor.is_floating_point() or tensor.is_complex():
        fan_in = max(tensor.shape[1:].numel(), 1) if is_weight else 1  # keeps layers in range
        drawn = torch.randn(count, generator=generator) * fan_in**-0.5
    else:
        drawn = torch.randint(
            2 if tensor.dtype is torch.bool else _INTEGERS, count, generator=generator
        )
    tensor.as_strided(count, (1,)).copy_(drawn)
    return tensor


def duplicate(values: Any) -> Any:
    """Copies of the tensors, which a run may overwrite and a file can hold."""
    return torch_internals.tree_map(
        lambda x: x.detach().clone() if isinstance(x, torch.Tensor) else x, values
    )
