"""Building scalar code in `arith` and `math`, for the primitives of `fx`."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fxmlir.dialects import fx, kernel
from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BOOL, F32, I8, I32, I64, U8, DType
from fxmlir.dialects.core.expr import Size


def scalar_type(dtype: DType) -> ir.Type:
    """Integers in `arith` have no sign; the ops on them do."""
    return attributes.parse_type((I8 if dtype is U8 else dtype.held_as or dtype).mlir)


def dtype_of(value: ir.Value) -> DType:
    return attributes.dtype_of(value.type)


def build(name: str, dtype: DType, *operands: ir.Value, **attrs: Any) -> ir.Value:
    return ops.create(name, [scalar_type(dtype)], operands, attrs).result


def constant(value: float, dtype: DType) -> ir.Value:
    type_ = scalar_type(dtype)
    if dtype.is_float:
        return build("arith.constant", dtype, value=ir.FloatAttr.get(type_, float(value)))
    value = I8.wrap(int(value)) if dtype is U8 else int(value)
    return build("arith.constant", dtype, value=ir.IntegerAttr.get(type_, value))


def select(condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    return build("arith.select", dtype_of(a), condition, a, b)


def apply(primitive: str, *operands: ir.Value | float) -> ir.Value:
    """A row of `fx.POINTWISE`, made safe for any operands."""
    dtype = next(dtype_of(x) for x in operands if isinstance(x, ir.Value))
    args = [x if isinstance(x, ir.Value) else constant(x, dtype) for x in operands]
    row = fx.POINTWISE[f"fx.{primitive}"]
    name = row.scalar_op(dtype)
    assert name is not None
    if row.compares:
        predicates = kernel.FLOAT_PREDICATES if dtype.is_float else kernel.INT_PREDICATES
        return build(name, BOOL, *args, predicate=predicates[primitive])
    if primitive in ("shl", "shr"):
        amount = ops.producer(args[1], "arith.constant")
        if amount is None or attributes.get(amount, "value") not in range(dtype.bits):
            args[1] = apply("and", args[1], dtype.bits - 1)
    elif primitive in ("div", "rem") and not dtype.is_float:
        # Dividing by 0 traps, and so does the least integer by -1. Both divide by 1 instead.
        x, y = args
        negates = apply("eq", y, -1)
        safe = select(apply("or", negates, apply("eq", y, 0)), constant(1, dtype), y)
        result = build(name, dtype, x, safe)
        return select(negates, apply("sub", 0, x), result) if primitive == "div" else result
    return build(name, dtype, *args)


def cast(x: ir.Value, source: DType, target: DType) -> ir.Value:
    """Narrow types convert through the type that they widen to, as in eager."""
    if source is target:
        return x
    if source.bits < 32 and (source.is_float or target.is_float or target.bits > source.bits):
        wide = F32 if source.is_float else target if not target.is_float else I32
        extend = "extf" if source.is_float else "extui" if source in (BOOL, U8) else "extsi"
        return cast(build(f"arith.{extend}", wide, x), wide, target)
    if target is BOOL:
        return apply("ne", x if source.bits >= 32 else cast(x, source, I32), 0)
    if source.is_float != target.is_float:
        name = "arith.fptosi" if source.is_float else "arith.sitofp"
        return cast(build(name, target.widened, x), target.widened, target)
    if source.bits == target.bits:
        return x
    if target.is_narrow_float and source is not F32:
        return cast(cast(x, source, F32), F32, target)
    widens = target.bits > source.bits
    names = ("truncf", "extf") if source.is_float else ("trunci", "extsi")
    return build(f"arith.{names[widens]}", target, x)


def addressed(
    name: str,
    dtype: DType,
    leading: Sequence[ir.Value],
    indices: dict[str, ir.Value],
    at: Size | None = None,
    when: Sequence[Size] = (),
) -> ir.Value:
    """A load, an index or a condition. Of `indices`, it takes those that it mentions."""
    operands, attrs = _address(indices, at, when)
    return build(name, dtype, *leading, *operands, **attrs)


def _address(
    indices: Mapping[str, ir.Value], at: Size | None, when: Sequence[Size]
) -> tuple[list[ir.Value], dict[str, Any]]:
    mentioned = expr.symbols_of([at or 0, *when])
    used = [symbol for symbol in indices if symbol in mentioned]
    names = {symbol: expr.symbol(f"g{i}") for i, symbol in enumerate(used)}
    attrs: dict[str, Any] = {} if at is None else {"at": str(expr.substitute(at, names))}
    if when:
        attrs["when"] = [str(expr.substitute(condition, names)) for condition in when]
    return [indices[symbol] for symbol in used], attrs


def index(value: Size) -> ir.Value:
    if isinstance(value, int):
        return constant(value, I64)
    return addressed("kernel.index", I64, [], {}, value)


def reduce(x: ir.Value, kind: str, axes: Sequence[str], within: Sequence[str] = ()) -> ir.Value:
    given = {"within": list(within)} if within else {}
    return build("kernel.reduce", dtype_of(x), x, kind=kind, axes=list(axes), **given)


def fold(kind: str, a: ir.Value, b: ir.Value) -> ir.Value:
    return apply(fx.POINTWISE[fx.REDUCTIONS[kind]].name, a, b)


def product(factors: Iterable[ir.Value]) -> ir.Value:
    return functools.reduce(functools.partial(apply, "mul"), factors)


def total(terms: Iterable[ir.Value]) -> ir.Value:
    return functools.reduce(functools.partial(apply, "add"), terms)


def store(
    buffer: ir.Value,
    value: ir.Value,
    at: Size,
    indices: Mapping[str, ir.Value] | None = None,
    when: Sequence[Size] = (),
) -> None:
    operands, attrs = _address(indices or {}, at, when)
    ops.create("kernel.store", [], [buffer, value, *operands], attrs)
