"""Recognises a softmax among primitives, so that hand-written attention becomes `fx.attend`."""

from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx.values import Value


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
