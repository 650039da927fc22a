"""Describes a subgraph without naming its values, so that repeated layers are planned once."""

from collections.abc import Hashable, Iterable, Mapping

from fxmlir.dialects.core import types
from fxmlir.dialects.core.bindings import ir
from fxmlir.passes.space import Output, Subgraph


def operands(subgraph: Subgraph, value: ir.Value) -> tuple[ir.Value, ...]:
    """What the subgraph computes a value from. That is nothing if it loads the value."""
    definition = subgraph.definitions[value]
    return definition.operands if value in subgraph.inside and not definition.traits.is_load else ()


def numbered(subgraph: Subgraph, outputs: Iterable[Output]) -> dict[ir.Value, int]:
    """Its values and inputs, operands first, in an order that depends on nothing outside it."""
    numbers: dict[ir.Value, int] = {}

    def visit(value: ir.Value) -> None:
        for operand in operands(subgraph, value):
            if operand not in numbers:
                visit(operand)
        numbers.setdefault(value, len(numbers))

    for value in (value for output in outputs for value in output.values):
        visit(value)
    return numbers


def key(subgraph: Subgraph, outputs: Iterable[Output], numbers: Mapping[ir.Value, int]) -> Hashable:
    """Equal for subgraphs that would be planned alike. `numbers` is from `numbered`."""
    definitions = subgraph.definitions
    parts: list[Hashable] = [subgraph.target]
    for value in numbers:
        definition = definitions[value]
        if value not in subgraph.inside:
            parts.append(subgraph.layout(value))
        elif definition.traits.is_load:
            parts.append(types.tensor_of(definition.operands[0]))
        else:
            inputs = map(numbers.__getitem__, definition.operands)
            parts.append((definition.name, definition.type, *definition.attrs.items(), *inputs))
    for output in outputs:
        reads = (v for v in numbers if v in subgraph.inside and definitions[v].traits.is_load)
        overwritten = (numbers[v] for v in reads if definitions[v].operands[0] in {output.target})
        how = output.scatter and (numbers[output.scatter.position], *output.scatter[1:])
        parts.append((numbers[output.value], output.type, how, *overwritten))
    return tuple(parts)
