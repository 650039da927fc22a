"""Analysis: the least and the greatest value of an integer primitive.

For a byte `b`, `b >> 4` is between 0 and 15, so it is a safe index into a table of 16.
"""

from typing import NamedTuple

from fxmlir.dialects.core import attributes, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import U8, Category, DType
from fxmlir.dialects.core.types import Tensor, tensor_of, type_of
from fxmlir.dialects.fx import native, traits

_DEPTH = 16  # of the ops that are looked through
_FOLLOWED = {f"fx.{x}" for x in ("cast", "concat", "select", "and", "shr", "add", "sub", "min")}


class Bounds(NamedTuple):
    least: int
    most: int

    def fit(self, dtype: DType) -> bool:
        limits = of_type(dtype)
        return limits.least <= self.least and self.most <= limits.most

    @property
    def magnitude(self) -> int:
        return max(-self.least, self.most)


def is_integer(value: ir.Value) -> bool:
    """Whether it is of a type that has bounds."""
    dtype = tensor_of(value).dtype
    return dtype.category is Category.INT and dtype.held_as is None


def of_type(dtype: DType) -> Bounds:
    least = 0 if dtype is U8 else -(1 << dtype.bits - 1)
    return Bounds(least, least + (1 << dtype.bits) - 1)


def of(value: ir.Value) -> Bounds:
    return _find(value, _DEPTH, {})


def _find(value: ir.Value, depth: int, known: dict[ir.Value, Bounds]) -> Bounds:
    if value not in known:
        dtype = tensor_of(value).dtype
        op = ops.producer(value)
        found = _of_op(op, depth - 1, known) if op is not None and depth else None
        known[value] = found if found is not None and found.fit(dtype) else of_type(dtype)
    return known[value]


def _of_tensor(tensor: ir.Value) -> Bounds | None:
    """The indices that `topk` gives are within its dimension."""
    item = ops.producer(tensor, native.GETITEM)
    topk = item and item.operands and ops.producer(item.operands[0], "aten.topk.default")
    if not (item and topk) or attributes.get(item, "arg1") != 1:
        return None
    source = type_of(topk.operands[0])
    dim = attributes.get(topk, "dim", -1)
    if not (isinstance(source, Tensor) and source.shape and isinstance(dim, int)):
        return None
    length = source.shape[dim]
    return Bounds(0, length - 1) if isinstance(length, int) and length else None


def _of_op(op: ir.Operation, depth: int, known: dict[ir.Value, Bounds]) -> Bounds | None:
    """As if integers never wrapped around."""
    name = op.name
    if name == "fx.constant":
        number = attributes.get(op, "value")
        return Bounds(number, number)
    if name == "fx.read":
        return _of_tensor(op.operands[0])
    if name not in _FOLLOWED and not (traits.is_primitive(name) and traits.of(name).is_index_map):
        return None
    operands = list(op.operands)[1 if name == "fx.select" else 0 :]
    if not all(map(is_integer, operands)):
        return None
    match name, [_find(x, depth, known) for x in operands]:
        case _, [only]:
            return only
        case "fx.concat" | "fx.select", [a, b]:
            return Bounds(min(a.least, b.least), max(a.most, b.most))
        case "fx.and", both if masks := [x.most for x in both if x.least >= 0]:
            return Bounds(0, min(masks))
        case "fx.shr", [a, by] if 0 <= by.least == by.most < 32:
            return Bounds(a.least >> by.least, a.most >> by.least)
        case "fx.min", [a, b]:
            return Bounds(min(a.least, b.least), min(a.most, b.most))
        case "fx.add", [a, b]:
            return Bounds(a.least + b.least, a.most + b.most)
        case "fx.sub", [a, b]:
            return Bounds(a.least - b.most, a.most - b.least)
    return None
