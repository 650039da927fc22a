"""Joins the weights of several layers along their columns, without unpacking them.

    cat([a.float() * s, b.float() * t])  ->  cat([a, b]).float() * cat([s, t])

That is possible if the same ops unpack each weight, and treat each of its columns alike.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Hashable, Sequence
from typing import Any

import torch

from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import native
from fxmlir.passes.decompose.rules import find_op
from fxmlir.passes.rewrite import building
from fxmlir.passes.rewrite.building import Rewriter

# Where a value has the columns: in its first dimension, or in its last.
FIRST = 0
LAST = -1

_DEQUANTISE = "custom.torchao.dequantize_affine.default"
_UNTAGGED_POINTWISE = ("to", "_to_copy", "__and__", "__or__", "__xor__", "__lshift__", "__rshift__")
_RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "unsqueeze", "squeeze")
_TRANSPOSES = ("t", "transpose", "permute")


class _CannotJoin(Exception):
    pass


def _is_pointwise(op: ir.Operation) -> bool:
    packet = building.packet(op)
    if packet is None or packet in _UNTAGGED_POINTWISE:
        return packet is not None
    return torch.Tag.pointwise in find_op(op.name, functional=False).tags


def _is_transpose(op: ir.Operation) -> bool:
    if building.packet(op) not in _TRANSPOSES:
        return False
    source, result = map(types.tensor_of, (op.operands[0], op.result))
    is_swapped = (source.shape[::-1], source.strides[::-1]) == (result.shape, result.strides)
    return len(result.shape) == 2 and is_swapped


def _operand_dims(op: ir.Operation, dim: int) -> list[int | None]:
    """Where each operand has the columns. None is for one that all columns share."""
    operands = building.tensors(*op.operands)
    if operands is None:
        raise _CannotJoin
    shape = types.tensor_of(op.result).shape
    if _is_transpose(op):
        return [LAST if dim == FIRST else FIRST]
    has_columns = [
        bool(x.shape) and x.shape[dim] == shape[dim] and (dim == LAST or len(x.shape) == len(shape))
        for x in operands
    ]
    if _is_pointwise(op):
        return [dim if has else None for has in has_columns]
    if op.name == _DEQUANTISE and all(has_columns):
        return [dim] * len(operands)
    keeps_columns = all(x.shape and x.shape[dim] == shape[dim] for x in operands)
    if building.packet(op) in ("cat", "stack"):
        keeps_columns &= attributes.get(op, "dim", 0) % len(shape) != dim % len(shape)
    elif building.packet(op) not in _RESHAPES or not building.is_reshape(op):
        raise _CannotJoin
    if not keeps_columns:
        raise _CannotJoin
    return [dim] * len(operands)


def _arguments(op: ir.Operation) -> dict[str, Any]:
    return native.arguments(op) | (building.IS_VIEW if native.is_view(op) else {})


class Joiner:
    """`fixed` has the tensors that `freeze` will hold, and `constant` all that never change."""

    def __init__(self, fixed: Container[ir.Value], constant: Container[ir.Value]) -> None:
        self.fixed = fixed
        self.constant = constant

    def is_held(self, value: ir.Value) -> bool:
        """A transposed or expanded view is not, since a copy of it would lie otherwise."""
        strides = [expr.evaluate(stride, {}) for _, stride in types.tensor_of(value).runs]
        return value in self.fixed and 0 not in strides and strides == sorted(strides, reverse=True)

    def form(self, weight: ir.Value, dim: int) -> Hashable | None:
        """What is equal for the weights that can be joined. None if it would be held twice."""
        inside: set[ir.Value] = set()

        @functools.cache
        def find(value: ir.Value, dim: int | None) -> Hashable:
            op = ops.producer(value)
            if dim is None and (value in self.constant or op is None or op.operands):
                return "shared", value
            if op is None or not native.is_pure(op):
                raise _CannotJoin
            if dim is None:
                return op.name, str(_arguments(op))
            type_ = types.tensor_of(value)
            if type_.symbols or value not in self.constant:
                raise _CannotJoin
            inside.add(value)
            rest = type_.dtype, type_.shape[1:] if dim == FIRST else type_.shape[:-1]
            if self.is_held(value):
                return rest
            if not type_.is_dense:
                raise _CannotJoin
            operands = tuple(map(find, op.operands, _operand_dims(op, dim)))
            is_reshape = building.packet(op) in _RESHAPES
            return dim, rest, operands, "reshape" if is_reshape else (op.name, str(_arguments(op)))

        try:
            found = find(weight, dim)
        except _CannotJoin:
            return None
        users = (user for value in inside - {weight} for user in ops.users(value))
        return found if all(len(x.results) == 1 and x.result in inside for x in users) else None

    def join(self, rewriter: Rewriter, weights: Sequence[ir.Value], dim: int) -> ir.Value:
        """Of weights of one form."""

        @functools.cache
        def make(values: tuple[ir.Value, ...], dim: int | None) -> ir.Value:
            if dim is None:
                return values[0]
            first = types.tensor_of(values[0])
            shape = list(first.shape)
            shape[dim] = sum(types.tensor_of(value).shape[dim] for value in values)
            if self.is_held(values[0]):
                type_ = Tensor(tuple(shape), first.dtype, device=first.device)
                listed = [OperandRef(at) for at in range(len(values))]
                return rewriter.make(
                    "cat.default", "joined", type_, values, tensors=listed, dim=dim
                )
            op = values[0].owner.operation
            each = zip(*(value.owner.operation.operands for value in values), strict=True)
            operands = list(map(make, each, _operand_dims(op, dim)))
            if building.packet(op) in _RESHAPES:
                return rewriter.reshape(operands[0], shape, "joined")
            type_ = types.strided(shape, first.dtype, _in_order_of(first, shape), first.device)
            return rewriter.call(op.name, "joined", type_, operands, **_arguments(op))

        return make(tuple(weights), dim)


def _in_order_of(like: Tensor, shape: Sequence[Size]) -> list[Size]:
    """Dense strides for a shape, with its dimensions in the order of another tensor's."""
    order = sorted(range(len(shape)), key=lambda dim: -expr.evaluate(like.strides[dim], {}))
    strides = types.contiguous_strides([shape[dim] for dim in order])
    return [strides[order.index(dim)] for dim in range(len(shape))]
