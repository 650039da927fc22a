"""The `fx.check` ops that some outputs are computed from.

A space computes only the elements that its outputs need. For `table[rows][1:]` it would never look
at `rows[0]`, for which eager raises. Such a check needs a space of its own.
"""

from collections.abc import Collection, Sequence

from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.passes.space.placement import covers
from fxmlir.passes.space.spaces import Output, Space
from fxmlir.passes.space.subgraph import Subgraph


def of(outputs: Collection[Output], subgraph: Subgraph) -> dict[ir.Value, bool]:
    """The results of their `fx.check` ops, each with whether some output needs all its elements."""
    seen: dict[ir.Value, bool] = {}
    pending = [(value, True) for output in outputs for value in output.values]
    while pending:
        value, is_whole = pending.pop()
        if value not in subgraph.inside or seen.get(value) in (True, is_whole):
            continue
        seen[value] = is_whole
        definition = subgraph.definitions[value]
        operands = definition.operands
        if definition.name == "fx.per_device":
            operands = operands[:1] if subgraph.target.arithmetic == "cpu" else operands[1:]
        for position, operand in enumerate(operands):
            is_cut = position == 0 and definition.traits.reads_part
            pending.append((operand, is_whole and not is_cut))
    return {x: seen[x] for x in seen if subgraph.definitions[x].name == "fx.check"}


def only_checking(check: ir.Value, outputs: Collection[Output], subgraph: Subgraph) -> Output:
    """It cannot fail if the outputs that need it are empty, as eager then looks at no element."""
    users = (output for output in outputs if check in of([output], subgraph))
    elements = sum(expr.product(output.shape) for output in users)
    return Output(check, types.tensor_of(check), checked_for=elements)


def missed_by(spaces: Sequence[Space], outputs: Collection[Output]) -> list[ir.Value]:
    """The checks of which these spaces may skip an element."""
    if not spaces:
        return []

    def is_covered(check: ir.Value) -> bool:
        shape = types.tensor_of(check).shape
        return any(
            request.value == check and covers(found, request.at, shape)
            for found in spaces
            for request in found.points
        )

    checks = of(outputs, spaces[0].subgraph)
    return [x for x, is_whole in checks.items() if not is_whole and not is_covered(x)]
