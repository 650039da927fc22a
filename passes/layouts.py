"""Analysis: along which dimension a value is best computed and stored.

A value has no layout, but it comes from tensors that do, and from contractions, whose columns are
neighbours. This follows that *innermost* direction forwards. For a convolution's result:

    y = contract(left, right)      [1, n*h*w, c]    innermost along c, the last
    z = y.reshape(n, h, w, c)      [n, h, w, c]     likewise
    z.permute(0, 3, 1, 2).relu()   [n, c, h, w]     along dimension 1, so it has channels last
"""

from typing import NamedTuple

from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.types import Shape
from fxmlir.dialects.fx import program
from fxmlir.dialects.fx.products import CONTRACTIONS
from fxmlir.passes.space import Definition, Definitions


class _Direction(NamedTuple):
    # How far a step along it moves a row-major position. So a reshape leaves it as it is.
    step: Size
    elements: int  # of what it comes from; where operands differ, the largest decides
    is_of_a_product: bool


def _dim_with(step: Size, shape: Shape, strides: Shape) -> int | None:
    dims = (dim for dim, size in enumerate(shape) if size != 1 and strides[dim] == step)
    return next(dims, None)


def _dim_of(direction: _Direction, shape: Shape) -> int | None:
    return _dim_with(direction.step, shape, types.contiguous_strides(shape))


def _sources(definition: Definition) -> tuple[ir.Value, ...]:
    if definition.traits.is_load or definition.name in CONTRACTIONS:
        return ()
    return definition.operands[:1] if definition.name == "fx.gather" else definition.operands


def _moved(definition: Definition, operand: Shape, dim: int) -> int:
    """The dimension of an op's result that one of its operand's becomes."""
    if definition.name == "fx.permute":
        return int(definition.attrs["dims"].index(dim))
    if definition.name == "fx.gather" and dim >= definition.attrs["dim"]:
        return dim + len(definition.type.shape) - len(operand)
    return dim


class Layouts:
    def __init__(self, definitions: Definitions, settings: program.Settings) -> None:
        self._definitions = definitions
        self._typical = settings.typical
        self._directions: dict[ir.Value, _Direction | None] = {}

    def innermost(self, value: ir.Value) -> int | None:
        """None if nothing decides it, or a reshape has merged it with a later dimension."""
        pending = [value]
        while pending:
            definition = self._definitions[pending[-1]]
            if unknown := [x for x in _sources(definition) if x not in self._directions]:
                pending += unknown
            elif (current := pending.pop()) not in self._directions:
                self._directions[current] = self._find(definition)
        direction = self._directions[value]
        return direction and _dim_of(direction, self._definitions[value].type.shape)

    def channels_last(self, value: ir.Value) -> Shape | None:
        """Strides for a value whose innermost dimension is not its last.

        Those between the batch and that one go with it, as the groups of a group norm do.
        """
        shape = self._definitions[value].type.shape
        dim = self.innermost(value)
        if dim is None or expr.product(shape[dim + 1 :]) == 1:
            return None
        first = min(dim, 1)
        order = [*range(first), *range(dim + 1, len(shape)), *range(first, dim + 1)]
        strides = types.contiguous_strides([shape[each] for each in order])
        return tuple(strides[order.index(each)] for each in range(len(shape)))

    def _find(self, definition: Definition) -> _Direction | None:
        shape = definition.type.shape
        elements = self._typical(definition.type.numel)
        if definition.name in CONTRACTIONS:
            return _Direction(1, elements, is_of_a_product=True)
        if definition.traits.is_load:
            dim = _dim_with(1, shape, types.tensor_of(definition.operands[0]).strides)
            if dim is None:
                return None
            return _Direction(expr.product(shape[dim + 1 :]), elements, is_of_a_product=False)
        found = filter(None, (self._through(definition, x) for x in _sources(definition)))
        capped = (each._replace(elements=min(each.elements, elements)) for each in found)
        return max(capped, key=lambda each: (each.elements, each.is_of_a_product), default=None)

    def _through(self, definition: Definition, operand: ir.Value) -> _Direction | None:
        direction = self._directions[operand]
        if direction is None or definition.traits.is_elementwise or definition.name == "fx.reshape":
            return direction
        before = self._definitions[operand].type.shape
        after = definition.type.shape
        dim = _dim_of(direction, before)
        if dim is None or after[dim := _moved(definition, before, dim)] == 1:
            return None
        return direction._replace(step=expr.product(after[dim + 1 :]))
