"""Marks the last op of each computation that depends on weights and on nothing else.

The weights are not in the IR, so whoever holds them computes the marked values. Under `freeze`,
what unpacks a quantised or narrow weight is not marked: it is better done in registers.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import native, program
from fxmlir.passes.aliasing import Aliasing

_WEIGHTS = (native.PARAMETER, native.ATTRIBUTE)
_FOLDED_BESIDES_ATEN = (native.GETITEM, native.PACK_PANELS, *native.QUANTISERS)


def run(module: ir.Operation) -> None:
    settings = program.Settings.read(module)
    for function in program.graphs(module):
        constants = _constants(function)
        needed: set[ir.Value] = set()
        for op in reversed(ops.children(function)):
            if not op.results or op.results[0] not in constants:
                needed.update(op.operands)
            elif op.result in needed and not _is_weight(op):
                constant, type_ = constants[op.result], types.type_of(op.result)
                is_view = (native.is_view(op) and op.name != native.GETITEM) or _is_piece(op)
                if not constant.weights or not isinstance(type_, Tensor) or is_view:
                    needed.update(op.operands)
                elif op.name == native.PACK_PANELS or not (
                    settings.frozen and constant.widens_to(type_)
                ):
                    op.attributes[native.CONSTANT] = ir.UnitAttr.get()


@dataclass(frozen=True)
class _Constant:
    weights: frozenset[ir.Value]  # that go into it

    def widens_to(self, type_: Tensor) -> bool:
        """Whether it is larger than its weights, and the largest of those has narrower elements."""

        def size(of: Tensor) -> int:
            return program.typical(of.numel, {}) * of.dtype.bytes

        sources = list(map(types.tensor_of, self.weights))
        largest = max(sources, key=size).dtype
        is_narrower = largest.is_quantised or largest.bits < type_.dtype.bits
        return is_narrower and size(type_) > sum(map(size, sources))


def _path_of(op: ir.Operation) -> str | None:
    """Of the weight that it reads, or reads a tensor inside of."""
    if op.name == native.INNER_TENSOR:
        whole = ops.producer(op.operands[0])
        return None if whole is None else _path_of(whole)
    return attributes.get(op, "py.target", "") if op.name in _WEIGHTS else None


def _is_weight(op: ir.Operation) -> bool:
    return _path_of(op) is not None


def _unchanging_weights(function: ir.Operation) -> Iterator[ir.Value]:
    body, aliasing = ops.children(function), Aliasing(function)

    def path(value: ir.Value) -> str | None:
        op = ops.producer(aliasing.root(value))
        return None if op is None else attributes.get(op, "py.target")

    written = {path(value) for op in body for value in native.written(op)}
    unfrozen = set(program.Settings.read(function.parent).unfrozen)
    for op in filter(_is_weight, body):
        may_change = path(op.result) in written or _path_of(op) in unfrozen
        if isinstance(types.type_of(op.result), Tensor) and not may_change:
            yield op.result


def _matrices_of_scores(function: ir.Operation) -> set[ir.Value]:
    """The masks and biases of `flex_attention`, which have an element for each query and key."""
    pairs: dict[ir.Value, int] = {}  # of the attention that a value is needed for
    for op in reversed(ops.children(function)):
        if op.name == native.FLEX_MIX:
            *_, queries, keys = types.tensor_of(op.operands[0]).shape
            pairs[op.operands[0]] = program.typical(queries * keys, {})
        elif op.name.startswith("aten.") and op.result in pairs:
            least = pairs[op.result]
            for value in op.operands:
                type_ = types.type_of(value)
                if isinstance(type_, Tensor) and program.typical(type_.numel, {}) >= least:
                    pairs[value] = least
    return set(pairs)


def _constants(function: ir.Operation) -> dict[ir.Value, _Constant]:
    found = {value: _Constant(frozenset({value})) for value in _unchanging_weights(function)}
    too_large = _matrices_of_scores(function)
    for op in ops.children(function):
        is_foldable = _can_run_early(op) and op.result not in too_large
        if is_foldable and all(value in found for value in op.operands):
            found[op.result] = _Constant(
                frozenset().union(*(found[x].weights for x in op.operands))
            )
    return found


def of_weights(function: ir.Operation) -> dict[ir.Value, frozenset[ir.Value]]:
    """The weights, and all that depends on them alone, each with the weights that go into it."""
    return {x: constant.weights for x, constant in _constants(function).items() if constant.weights}


def fixed(function: ir.Operation) -> set[ir.Value]:
    """The weights, and the tensors that `freeze` will compute from them."""
    constants = ((x, types.type_of(x), c) for x, c in _constants(function).items() if c.weights)
    return {x for x, type_, c in constants if isinstance(type_, Tensor) and not c.widens_to(type_)}


def _can_run_early(op: ir.Operation) -> bool:
    """Whether it gives the same each time, in storage that nothing changes or keeps."""
    known = op.name.startswith("aten.") or op.name in _FOLDED_BESIDES_ATEN
    return known and native.is_pure(op) and native.IDENTITY not in op.attributes


def _is_piece(op: ir.Operation) -> bool:
    """Whether it is one of the views that a split gives."""
    source = ops.producer(op.operands[0]) if op.name == native.GETITEM else None
    return source is not None and native.is_view(source)
