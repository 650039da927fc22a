"""Cuts a graph into regions: runs of ops that cannot fail, and that mind no tensor's shape.

Such an op is elementwise, or reduces a whole tensor, or works on scalars alone. So it does the same
to a dense tensor as to its elements in the order of memory, and it may be moved past its like.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fxmlir.dialects.core import attributes, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import Category
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import native, program
from fxmlir.passes import effects
from fxmlir.passes.decompose import policy
from fxmlir.passes.decompose.custom import DECOMPOSITIONS
from fxmlir.passes.decompose.rules import find_op
from fxmlir.passes.fuse.launches import is_free

# Elementwise, though torch does not tag them so.
_UNTAGGED = (
    *("copy", "_to_copy", "convert_element_type", "fma", "rsub", "fill", "zero"),
    *("zeros_like", "ones_like", "full_like"),
)
_REDUCTIONS = ("linalg_vector_norm", "sum", "mean", "amax", "amin", "max", "min")
_FAIL_ON_INTEGERS = ("div", "divide", "floor_divide", "remainder", "fmod", "pow")
_IDENTIFYING = frozenset((native.NODE, native.MADE_FOR, native.REWRITES, *effects.MARKS))


class Step(NamedTuple):
    """An op of a region."""

    position: int  # in the graph
    op: ir.Operation
    name: str
    attrs: tuple[tuple[str, ir.Attribute], ...]  # those that say what it computes
    operands: tuple[ir.Value, ...]  # each as the tensor that it is a version of
    result: ir.Value  # of an op that works in place, its first operand
    writes: bool


@functools.cache
def _packet(name: str) -> str:
    return name.split(".")[1].removesuffix("_")


@functools.cache
def _is_elementwise(name: str) -> bool:
    try:
        tags = find_op(name, functional=False).tags
    except Unsupported:
        return False
    return torch.Tag.pointwise in tags or _packet(name) in _UNTAGGED


def _minds_no_shape(
    op: ir.Operation, name: str, tensors: list[Tensor], settings: program.Settings
) -> bool:
    """`tensors` has the types of its operands, and then that of its result."""
    if tensors[-1].dtype.category is Category.INT and _packet(name) in _FAIL_ON_INTEGERS:
        return False
    if _is_elementwise(name) or not any(tensor.shape for tensor in tensors):
        return True
    if _packet(name) not in _REDUCTIONS or tensors[-1].shape or attributes.get(op, "dim"):
        return False
    guarded = settings.examples if settings.inputs_are_guarded else {}
    return all(name in guarded for name in tensors[0].symbols)  # or it may have no element


def count_ends(body: Sequence[ir.Operation]) -> int:
    """At least as many as there are rows, since each writes, reduces or is returned."""
    count = len(body[-1].operands)
    for op in body:
        if native.WRITES in op.attributes:
            count += 1
        elif _packet(op.name) in _REDUCTIONS:
            results = types.tensors_in(tuple(map(types.type_of, op.results)))
            count += not any(result.shape for result in results)
    return count


class Regions:
    def __init__(self, body: Sequence[ir.Operation], settings: program.Settings) -> None:
        self._body = body
        self._settings = settings
        self._types = functools.cache(types.type_of)
        self._tensors: dict[ir.Value, ir.Value] = {}  # for the later versions of one

    def tensor(self, value: ir.Value) -> ir.Value:
        """The tensor that a value is a version of, among those of the regions so far."""
        return self._tensors.get(value, value)

    def _step(self, position: int, op: ir.Operation, name: str) -> Step | None:
        if not name.startswith(("aten.", "prims.")) or name in DECOMPOSITIONS:
            return None
        operands = list(op.operands)
        result = op.result
        tensors = [x for x in map(self._types, (*operands, result)) if isinstance(x, Tensor)]
        if len(tensors) <= len(operands):
            return None
        if not _minds_no_shape(op, name, tensors, self._settings):
            return None
        attrs = {key: value for key, value in op.attributes.items() if key not in _IDENTIFYING}
        writes = native.WRITES in attrs or native.ALIASES in attrs
        if native.EFFECT in attrs or (writes and not policy.is_in_place(op)):
            return None
        given = tuple(map(self._tensors.get, operands, operands))
        if writes:
            self._tensors[result] = given[0]
            result = given[0]
        return Step(position, op, name, tuple(attrs.items()), given, result, writes)

    def __iter__(self) -> Iterator[list[Step]]:
        """Views and the like may stand in a region, and are not listed."""
        region: list[Step] = []
        for position, op in enumerate(self._body):
            name = op.name
            if name == "fx.after":
                self._tensors[op.result] = self.tensor(op.operands[0])
            elif step := self._step(position, op, name):
                region.append(step)
            elif region and not is_free(op):
                yield region
                region = []
