"""Exact simplifications. A rule takes an op and returns its replacement, or None.

No rule uses the algebra of real numbers: `x*0`, `x-x` and `x+0.0` all stay.
"""

import math
from collections import defaultdict
from collections.abc import Callable

from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BF16, BOOL, F16, F32, I32, U8, Category, DType
from fxmlir.dialects.core.types import Tensor, tensor_of, type_of
from fxmlir.dialects.fx import bounds, native, program, traits, values
from fxmlir.dialects.fx.traits import Kind
from fxmlir.dialects.fx.values import Value

Rule = Callable[[ir.Operation], ir.Value | None]
_RULES: dict[str, list[Rule]] = defaultdict(list)


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in names:
            _RULES[name].append(function)
        return function

    return register


def run(module: ir.Operation) -> None:
    for function in program.graphs(module):
        # Operands are simplified before their users, so one sweep reaches the fixed point.
        for op in ops.children(function):
            _simplify(op)
        erase_dead(function)


def _simplify(op: ir.Operation) -> None:
    for rewrite in _RULES.get(op.name, ()):
        with (
            ir.InsertionPoint(op),
            op.location,
            values.on_device(attributes.get(op, program.DEVICE)),
        ):
            replacement = rewrite(op)
        if replacement is not None:
            op.result.replace_all_uses_with(replacement)
            if (new := ops.producer(replacement)) is not None and traits.is_primitive(new.name):
                _simplify(new)
            return


def erase_dead(function: ir.Operation) -> None:
    ops.erase_unused(ops.children(function), traits.is_removable)


def _constant(value: ir.Value) -> float | None:
    op = ops.producer(value, "fx.constant")
    return None if op is None else attributes.get(op, "value")


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one type is a value of the other."""
    if narrow in (wide, BOOL):
        return True
    if wide.category != narrow.category or wide is U8:
        return False
    return wide.bits > narrow.bits and (not wide.is_float or wide.bits >= 32)


@rule("fx.cast", "fx.bitcast", "fx.reshape", "fx.broadcast")
def drop_conversion_to_same_type(op: ir.Operation) -> ir.Value | None:
    return op.operands[0] if op.operands[0].type == op.result.type else None


@rule(*(f"aten.to.{o}" for o in ("dtype", "dtype_layout", "device", "other")))
@rule("aten.type_as.default", "aten.dropout.default")
def drop_native_identity(op: ir.Operation) -> ir.Value | None:
    """A cast that changes nothing, or dropout outside training, returns its very argument."""
    keep = native.REASON in op.attributes or attributes.get(op, "memory_format")
    same = op.operands[0].type == op.result.type and isinstance(type_of(op.result), Tensor)
    return op.operands[0] if same and native.is_view(op) and not keep else None


@rule("fx.cast")
def skip_lossless_cast(op: ir.Operation) -> ir.Value | None:
    """cast(cast(x)) -> cast(x), if the inner one loses nothing."""
    inner = ops.producer(op.operands[0], "fx.cast")
    if inner is None:
        return None
    x = Value(inner.operands[0])
    middle = tensor_of(inner.result).dtype
    are_integers = bounds.is_integer(x.ir) and bounds.is_integer(inner.result)
    is_lossless = holds(middle, x.dtype) or (are_integers and bounds.of(x.ir).fit(middle))
    return x.to(tensor_of(op.result).dtype).ir if is_lossless else None


def _fits(value: ir.Value, dtype: DType, depth: int = 6) -> bool:
    """Whether a float32 value is known to be one of a narrower float type's."""
    op = ops.producer(value)
    if op is None or not depth or not traits.is_primitive(op.name):
        return False
    if op.name == "fx.cast":
        return holds(dtype, tensor_of(op.operands[0]).dtype)
    if (number := _constant(value)) is not None:
        return values.rounded(number, dtype) == number
    if traits.of(op.name).keeps_digits or attributes.get(op, "kind") in ("min", "max"):
        operands = list(op.operands)[op.name == "fx.select" :]
        return all(_fits(operand, dtype, depth - 1) for operand in operands)
    return False


@rule("fx.cast")
def skip_idle_rounding(op: ir.Operation) -> ir.Value | None:
    """widen(round(x)) -> x, if x has no more digits than the rounding keeps."""
    inner = ops.producer(op.operands[0], "fx.cast")
    if inner is None or inner.operands[0].type != op.result.type:
        return None
    narrow = tensor_of(inner.result).dtype
    rounds = tensor_of(op.result).dtype is F32 and narrow.is_float and narrow.bits == 16
    return inner.operands[0] if rounds and _fits(inner.operands[0], narrow) else None


@rule("fx.cast", *traits.names(Kind.INDEX_MAP, "fx"))
def fold_constant(op: ir.Operation) -> ir.Value | None:
    """A constant that is moved about or converted is a constant."""
    number, result = _constant(op.operands[0]), tensor_of(op.result)
    if number is None or result.dtype.held_as or (result.dtype.is_float and result.dtype.bits == 8):
        return None
    # Eager rounds a big integer once, and a big float has no defined integer.
    same_kind = tensor_of(op.operands[0]).dtype.category == result.dtype.category
    if not same_kind and not (math.isfinite(number) and abs(number) < 2**31):
        return None
    return values.full(result.shape, number, result.dtype).ir


@rule("fx.reshape")
def merge_reshapes(op: ir.Operation) -> ir.Value | None:
    inner = ops.producer(op.operands[0], "fx.reshape")
    if inner is None or tensor_of(inner.operands[0]).numel != tensor_of(op.result).numel:
        return None
    return Value(inner.operands[0]).reshape(tensor_of(op.result).shape).ir


@rule("fx.permute")
def merge_permutes(op: ir.Operation) -> ir.Value | None:
    dims, inner = attributes.get(op, "dims"), ops.producer(op.operands[0], "fx.permute")
    if list(dims) == sorted(dims):
        return op.operands[0]
    if inner is None:
        return None
    first = attributes.get(inner, "dims")
    return Value(inner.operands[0]).permute([first[dim] for dim in dims]).ir


@rule("fx.neg")
def cancel_double_neg(op: ir.Operation) -> ir.Value | None:
    """neg(neg(x)) -> x. Sign flips cancel."""
    inner = ops.producer(op.operands[0], "fx.neg")
    return None if inner is None else inner.operands[0]


@rule("fx.mul", "fx.div")
def drop_unit_factor(op: ir.Operation) -> ir.Value | None:
    """x*1 -> x and x/1 -> x. Exact for zeros, infinities and NaNs too."""
    a, b = op.operands
    if _constant(b) == 1:
        return a
    return b if op.name == "fx.mul" and _constant(a) == 1 else None


@rule("fx.add", "fx.sub")
def drop_integer_zero(op: ir.Operation) -> ir.Value | None:
    """x+0 -> x, on integers only: -0.0 + 0.0 is +0.0."""
    on_integers = tensor_of(op.result).dtype.category is Category.INT
    return op.operands[0] if on_integers and _constant(op.operands[1]) == 0 else None


@rule("fx.sub")
def drop_subtracted_zero(op: ir.Operation) -> ir.Value | None:
    """x - 0.0 -> x, since -0.0 - 0.0 is -0.0."""
    zero = _constant(op.operands[1])
    return op.operands[0] if zero == 0 and math.copysign(1, zero) > 0 else None


@rule("fx.div")
def multiply_by_exact_reciprocal(op: ir.Operation) -> ir.Value | None:
    """x / 2^k -> x * 2^-k. Both round the same real number."""
    divisor = _constant(op.operands[1])
    if not isinstance(divisor, float) or not 2.0**-100 < abs(divisor) < 2.0**100:
        return None
    is_power_of_two = abs(math.frexp(divisor)[0]) == 0.5
    return (Value(op.operands[0]) * (1 / divisor)).ir if is_power_of_two else None


@rule("fx.slice")
def reduce_to_one_of_a_scan(op: ir.Operation) -> ir.Value | None:
    """scan(x)[..., k:k+1] -> the maximum of that element and of nothing, which shares its loop."""
    source, dim, result = op.operands[0], attributes.get(op, "dim"), tensor_of(op.result)
    if cast := ops.producer(source, "fx.cast"):
        source = cast.operands[0]
    scan = ops.producer(source, "fx.scan")
    if scan is None or attributes.get(scan, "dim") != dim or result.shape[dim] != 1:
        return None
    x, start = Value(source), expr.parse(attributes.get(op, "start"))
    if not isinstance(x.shape[dim], int) and start != x.shape[dim] - 1:
        return None  # a slice refuses a call in which it is out of range
    is_it = values.iota(x.shape, values.position(dim) - start).eq(0)
    one = values.where(is_it, x, fx.identity("max", x.dtype)).reduce("max", [dim])
    is_implicit = cast is not None and "implicit" in cast.attributes
    return (one.round_to if is_implicit else one.to)(result.dtype).ir


@rule("aten.view_as_real.default")
def cancel_view_as_complex(op: ir.Operation) -> ir.Value | None:
    inner = ops.producer(op.operands[0], "aten.view_as_complex.default")
    is_same = inner is not None and inner.operands[0].type == op.result.type
    return inner.operands[0] if inner and is_same and native.REASON not in op.attributes else None


@rule("fx.select")
def select_known_arm(op: ir.Operation) -> ir.Value | None:
    condition = _constant(op.operands[0])
    return None if condition is None else op.operands[1 if condition else 2]


@rule("fx.lt", "fx.le")
def decide_comparison(op: ir.Operation) -> ir.Value | None:
    """(x & 15) < 16 -> true, from the bounds of integers."""
    if not bounds.is_integer(op.operands[0]):
        return None
    a, b = map(bounds.of, op.operands)
    gap = 1 if op.name == "fx.lt" else 0
    is_always = a.most + gap <= b.least
    is_never = a.least + gap > b.most
    shape = tensor_of(op.result).shape
    return values.full(shape, is_always, BOOL).ir if is_always or is_never else None


@rule("fx.and")
def drop_true_condition(op: ir.Operation) -> ir.Value | None:
    """x & true -> x."""
    if tensor_of(op.result).dtype is not BOOL:
        return None
    a, b = op.operands
    return a if _constant(b) else b if _constant(a) else None


@rule("fx.check")
def drop_passed_check(op: ir.Operation) -> ir.Value | None:
    return op.operands[0] if _constant(op.operands[1]) else None


@rule("fx.pow", "fx.exp2")
def build_power_of_two(op: ir.Operation) -> ir.Value | None:
    """2 ** n -> its bits, for an integer from -127 to 128, such as the exponent of an MX format."""
    *base, exponent = op.operands
    if tensor_of(op.result).dtype is not F32 or any(_constant(x) != 2 for x in base):
        return None
    while tensor_of(exponent).dtype in (BF16, F16, F32):  # each holds such an integer
        if (cast := ops.producer(exponent, "fx.cast")) is None:
            return None
        exponent = cast.operands[0]
    if not bounds.is_integer(exponent):
        return None
    least, most = bounds.of(exponent)
    if least < -127 or most > 128:
        return None
    bits = values.apply("shl", Value(exponent).to(I32) + 127, 23)
    return values.apply("max", bits, 1 << 22).bitcast(F32).ir  # 2^-127 is subnormal
