"""Recognises attention that is written out by hand, so that it becomes `fx.attend`.

Among native ops, it finds the two products. Among primitives, it finds the softmax between them.
"""

import contextlib
from collections.abc import Callable, Container

import torch

from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.fx import native
from fxmlir.dialects.fx.values import Value
from fxmlir.passes.decompose.rules import find_op

_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
_SOFTMAXES = ("softmax", "_softmax")
# These keep each element at its row-major position.
_CONVERSIONS = (
    *("view", "_unsafe_view", "reshape", "expand", "contiguous", "clone", "detach"),
    *("to", "_to_copy", "type_as"),
)
_POINTWISE = ("masked_fill", "where")  # though torch has no tag to say so


def _name(op: ir.Operation) -> str:
    return op.name.split(".")[1].removesuffix("_") if op.name.startswith("aten.") else ""


def _converts(op: ir.Operation) -> bool:
    return _name(op) in _CONVERSIONS or (_name(op) == "dropout" and native.is_view(op))


def _is_pointwise(op: ir.Operation) -> bool:
    if _converts(op) or _name(op) in _POINTWISE:
        return True
    with contextlib.suppress(Unsupported):
        return torch.Tag.pointwise in find_op(op.name, functional=False).tags
    return False


def _only_end(
    op: ir.Operation, passes_on: Callable[[ir.Operation], bool], names: Container[str]
) -> ir.Operation | None:
    """The op with one of these names, if it alone gets the result, through ops that pass it on."""
    ends: list[ir.Operation] = []
    reached = [op]
    for source in reached:  # breadth first, so that it does not run down a residual stream
        for user in ops.users(source.result):
            if user in reached or user in ends or _name(user) == "_assert_tensor_metadata":
                continue
            if user.name == "fx.after" or (_name(user) and passes_on(user)):
                reached.append(user)
            elif not ends and _name(user) in names:
                ends.append(user)
            else:
                return None
    return ends[0] if ends else None


def _is_along_rows(softmax: ir.Operation) -> bool:
    type_ = types.type_of(softmax.result)
    last = len(type_.shape) - 1 if isinstance(type_, types.Tensor) else -1
    return attributes.get(softmax, "dim") in (-1, last)


def attention_products(function: ir.Operation) -> set[ir.Value]:
    """The results of both products of each `softmax(f(q @ k)) @ v`, if nothing else needs `f`."""
    found = set()
    for first in (op for op in ops.children(function) if _name(op) in _PRODUCTS):
        softmax = _only_end(first, _is_pointwise, _SOFTMAXES)
        if softmax is None or not _is_along_rows(softmax):
            continue
        if (second := _only_end(softmax, _converts, _PRODUCTS)) is not None:
            found |= {first.result, second.result}
    return found


def _operands(value: ir.Value | None, name: str) -> list[ir.Value] | None:
    op = None if value is None else ops.producer(value, name)
    return None if op is None else list(op.operands)


def _folded(value: ir.Value, kind: str) -> ir.Value | None:
    """What a value is a reduction of, along the last dimension alone."""
    (value,) = _operands(value, "fx.broadcast") or [value]
    op = ops.producer(value, "fx.reduce")
    last = len(types.tensor_of(value).shape) - 1
    if op is None or (attributes.get(op, "kind"), attributes.get(op, "dims")) != (kind, (last,)):
        return None
    return op.operands[0]


def _before_reshapes_and_rounding(value: ir.Value) -> ir.Value:
    while operands := _operands(value, "fx.reshape") or _operands(value, "fx.cast"):
        if types.tensor_of(value).dtype.is_quantised or not types.tensor_of(value).dtype.is_float:
            break
        (value,) = operands
    return value


def scores_of(shares: Value) -> Value | None:
    """`x`, if the value is `e * (1 / sum(e))` with `e = exp(x - max(x))`, as in our `softmax`."""
    match _operands(_before_reshapes_and_rounding(shares.ir), "fx.mul"):
        case [exponentials, factor]:
            (reciprocal,) = _operands(factor, "fx.broadcast") or [factor]
        case _:
            return None
    match _operands(reciprocal, "fx.div"), _operands(exponentials, "fx.exp"):
        case [one, total], [shifted] if _folded(total, "sum") == exponentials:
            constant = ops.producer(one, "fx.constant")
        case _:
            return None
    match _operands(shifted, "fx.sub"):
        case [x, top] if constant and attributes.get(constant, "value") == 1:
            is_along_depth = types.tensor_of(x).shape[-1] == shares.shape[-1]
            if is_along_depth and _folded(top, "max") == x:
                return Value(x).reshape(shares.shape)
    return None
