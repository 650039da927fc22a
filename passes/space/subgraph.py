"""What the analysis is given: some primitives, and what is known of their sizes and inputs."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import traits
from fxmlir.dialects.fx.traits import Traits


@dataclass(frozen=True, eq=False)
class Definition:
    """What the analyses read of an op, read once."""

    op: ir.Operation
    name: str
    operands: tuple[ir.Value, ...]
    attrs: dict[str, Any]
    type: Tensor
    traits: Traits


class Definitions(dict[ir.Value, Definition]):
    def __missing__(self, value: ir.Value) -> Definition:
        op = ops.producer(value)
        assert op is not None
        name, operands, attrs = op.name, tuple(op.operands), attributes.get_all(op)
        self[value] = Definition(op, name, operands, attrs, types.tensor_of(value), traits.of(name))
        return self[value]


@dataclass(frozen=True)
class Subgraph:
    """The primitives that are to share a kernel."""

    definitions: Definitions
    inside: Container[ir.Value]  # their results; any other value is loaded
    layout: Callable[[ir.Value], Tensor]  # of a value that is loaded
    sizes: Ranges
    typical: Callable[[Size], int]  # a size as it was in the example inputs
    target: Target

    def ancestors(self, values: Iterable[ir.Value]) -> set[ir.Value]:
        """What these values are computed from, as far back as the loads."""
        seen: set[ir.Value] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            if value in self.inside:
                unseen = set(self.definitions[value].operands) - seen
                seen |= unseen
                pending += unseen
        return seen

    def needs_a_fold(self, value: ir.Value) -> bool:
        """Whether it is computed from a reduction or a scan of this subgraph."""
        computed = (x for x in self.ancestors([value]) if x in self.inside)
        return any(self.definitions[x].traits.folds for x in computed)
