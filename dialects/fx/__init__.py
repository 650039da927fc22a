"""The `fx` dialect: pure primitives on tensor values, and the ops that connect them to memory.

Values have a shape and an element type, and no layout. Casts and broadcasts are explicit, and
arithmetic is on 32 and 64 bits only, so each rounding that eager performs is a visible `fx.cast`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ext, ir
from fxmlir.dialects.core.dtypes import BOOL, F32, F64, I32, I64, DType
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import SymInt, Tensor, tensor_of, type_of


class Dialect(ext.Dialect, name="fx"):  # type: ignore[misc, call-arg]
    pass


class _Int(Dialect.Type, name="int"):  # type: ignore[misc, call-arg, name-defined]
    value: ir.StringAttr


class _DType(Dialect.Type, name="dtype"):  # type: ignore[misc, call-arg, name-defined]
    torch_name: ir.StringAttr


class _Object(Dialect.Type, name="object"):  # type: ignore[misc, call-arg, name-defined]
    pass


@dataclass(frozen=True)
class Pointwise:
    """A pointwise primitive, and the upstream op that computes it on each kind of scalar."""

    name: str
    arity: int
    on_float: str | None = None
    on_int: str | None = None
    on_bool: str | None = None
    cost: int = 1  # in additions
    keeps_digits: bool = False  # whether the result is one of the operands, but for its sign

    @property
    def compares(self) -> bool:
        return self.on_float == "arith.cmpf"

    def scalar_op(self, dtype: DType) -> str | None:
        if dtype in (F32, F64):
            return self.on_float
        if dtype in (I32, I64):
            return self.on_int
        return self.on_bool if dtype is BOOL else None


_TRANSCENDENTALS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
POINTWISE = {
    f"fx.{row.name}": row
    for row in (
        Pointwise("add", 2, "arith.addf", "arith.addi"),
        Pointwise("sub", 2, "arith.subf", "arith.subi"),
        Pointwise("mul", 2, "arith.mulf", "arith.muli"),
        # On integers these two truncate, and give some value, with no trap, for any operands.
        Pointwise("div", 2, "arith.divf", "arith.divsi", cost=6),
        Pointwise("rem", 2, "arith.remf", "arith.remsi", cost=16),
        Pointwise("fma", 3, "math.fma"),
        Pointwise("neg", 1, "arith.negf", keeps_digits=True),
        Pointwise("abs", 1, "math.absf", "math.absi", keeps_digits=True),
        Pointwise("copysign", 2, "math.copysign"),
        Pointwise("min", 2, "arith.minimumf", "arith.minsi", keeps_digits=True),
        Pointwise("max", 2, "arith.maximumf", "arith.maxsi", keeps_digits=True),
        Pointwise("and", 2, None, "arith.andi", "arith.andi"),
        Pointwise("or", 2, None, "arith.ori", "arith.ori"),
        Pointwise("xor", 2, None, "arith.xori", "arith.xori"),
        # The amount of a shift counts modulo the width.
        Pointwise("shl", 2, None, "arith.shli"),
        Pointwise("shr", 2, None, "arith.shrsi"),
        *(Pointwise(name, 2, "arith.cmpf", "arith.cmpi") for name in ("eq", "ne", "lt", "le")),
        *(Pointwise(name, 1, f"math.{name}") for name in ("floor", "ceil", "trunc", "roundeven")),
        *(Pointwise(name, 1, f"math.{name}", cost=6) for name in ("sqrt", "rsqrt")),
        *(Pointwise(name, 1, f"math.{name}", cost=16) for name in _TRANSCENDENTALS),
        Pointwise("pow", 2, "math.powf", cost=40),
        Pointwise("atan2", 2, "math.atan2", cost=40),
    )
}


# Each kind of reduction, and the primitive that it folds with.
REDUCTIONS = {"sum": "fx.add", "prod": "fx.mul", "min": "fx.min", "max": "fx.max"}
SCANS = (*REDUCTIONS, "logsumexp")
PART = "part"  # on a store in a kernel
WRITES = ("fx.write", "fx.scatter")  # the stores into a tensor that exists, their first operand

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIER = 0xD256D193
PHILOX_KEY_STEP = 0x9E3779B9

# What `fx.check` can report.
ERRORS = ("index", "zero_division", "domain")

Check = Callable[..., None]  # takes the result's type, the operands' types, and the attributes
CHECKS: dict[str, Check] = {}


def identity(kind: str, dtype: DType) -> float:
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype.is_float:
        return float("inf" if kind == "min" else "-inf")
    return dtype.wrap((1 << (dtype.bits - 1)) - (kind == "min"))


def _register(name: str, operands: int, check: Check) -> None:
    def verify(op: ir.Operation) -> None:
        result = tensor_of(op.result)
        require(result.dtype.bits, f"cannot compute on {result.dtype}")
        check(result, *map(tensor_of, op.operands), attributes.get_all(op))

    verify.__doc__, CHECKS[f"fx.{name}"] = check.__doc__, check
    ops.define(Dialect, name, operands, verify)


def _op(check: Check) -> Check:
    _register(check.__name__.strip("_"), check.__code__.co_argcount - 2, check)
    return check


def _alike(result: Tensor, *operands: Tensor, dtype: bool = True) -> None:
    for x in operands:
        if x.shape != result.shape or (dtype and x.dtype is not result.dtype):
            require(False, f"cannot make {result} of {x}")


def _check_part(part: Any) -> None:
    require(type(part) is int and part >= 0, "needs a part of 0 or more")


def _dim(x: Tensor, dim: Any) -> int:
    require(isinstance(dim, int) and 0 <= dim < len(x.shape), f"has no dimension {dim} in {x}")
    return int(dim)


def _pointwise(row: Pointwise) -> Check:
    def check(result: Tensor, *rest: Any) -> None:
        operands = rest[:-1]
        dtype = operands[0].dtype
        require(row.scalar_op(dtype), f"is not defined on {dtype}")
        _alike(operands[0], *operands)
        _alike(result, Tensor(operands[0].shape, BOOL if row.compares else dtype))

    return check


for _row in POINTWISE.values():
    _register(_row.name, _row.arity, _pointwise(_row))

Attrs = dict[str, Any]


@_op
def _constant(result: Tensor, attrs: Attrs) -> None:
    """Every element is `value`."""
    require(not result.dtype.held_as, f"is not defined on {result.dtype}")
    kind = float if result.dtype.is_float else int
    require(isinstance(attrs["value"], kind), f"needs a value of kind {kind.__name__}")


@_op
def _iota(result: Tensor, attrs: Attrs) -> None:
    """Each element is `value`, an expression of sizes and of its own index `d0`, `d1`, ..."""
    expr.parse(str(attrs["value"]))
    require(result.dtype is I64, "yields int64")


@_op
def _cast(result: Tensor, x: Tensor, attrs: Attrs) -> None:
    """Converts as eager does. `implicit` marks a rounding that fast numerics may skip."""
    _alike(result, x, dtype=False)
    for dtype in (x.dtype, result.dtype):
        require(not dtype.held_as, f"is not defined on {dtype}")


@_op
def _bitcast(result: Tensor, x: Tensor, attrs: Attrs) -> None:
    """Reinterprets the bits as a type of the same width."""
    _alike(result, x, dtype=False)
    require(x.dtype.bits == result.dtype.bits, f"cannot reinterpret {x.dtype} as {result.dtype}")


@_op
def _select(result: Tensor, condition: Tensor, a: Tensor, b: Tensor, attrs: Attrs) -> None:
    """Takes `a` where the condition holds, and `b` elsewhere."""
    _alike(Tensor(result.shape, BOOL), condition)
    _alike(result, a, b)


@_op
def _check(result: Tensor, x: Tensor, ok: Tensor, attrs: Attrs) -> None:
    """Yields `x`, and makes the call fail with `error` where `ok` is false."""
    _alike(result, x)
    _alike(Tensor(result.shape, BOOL), ok)
    require(attrs["error"] in ERRORS, f"needs an error among {ERRORS}")


@_op
def _philox(result: Tensor, counter: Tensor, key: Tensor, attrs: Attrs) -> None:
    """64 random bits: Philox-2x32-10 of a counter, low word first, and of a key's low word."""
    _alike(result, counter, key)
    require(result.dtype is I64, "needs int64")


@_op
def _per_device(result: Tensor, on_cpu: Tensor, on_gpu: Tensor, attrs: Attrs) -> None:
    """Where eager's devices differ, and the device is not known yet."""
    _alike(result, on_cpu, on_gpu)


@_op
def _reshape(result: Tensor, x: Tensor, attrs: Attrs) -> None:
    """Sizes that are not visibly equal are compared when the kernel is called."""
    gap = result.numel - x.numel
    signs = {coefficient > 0 for _, coefficient in expr.terms(gap)}
    possible = gap == 0 or len(signs) > 1 or any(atom.args for atom in expr.atoms(gap))
    require(possible and x.dtype is result.dtype, f"cannot make {result} of {x}")


@_op
def _permute(result: Tensor, x: Tensor, attrs: Attrs) -> None:
    """Dimension `i` is dimension `dims[i]` of the operand."""
    dims = attrs["dims"]
    require(sorted(dims) == list(range(len(x.shape))), f"cannot permute {x} by {list(dims)}")
    _alike(result, Tensor(tuple(x.shape[d] for d in dims), x.dtype))


@_op
def _broadcast(result: Tensor, x: Tensor, attrs: Attrs) -> None:
    """Stretches dimensions of size 1. The rank stays."""
    fits = len(x.shape) == len(result.shape) and x.dtype is result.dtype
    fits = fits and all(a in (1, b) for a, b in zip(x.shape, result.shape, strict=True))
    require(fits, f"cannot broadcast {x} to {result}")


def _resized(x: Tensor, dim: int, *sizes: expr.Size) -> Tensor:
    return Tensor((*x.shape[:dim], *sizes, *x.shape[dim + 1 :]), x.dtype)


@_op
def _slice(result: Tensor, x: Tensor, attrs: Attrs) -> None:
    """Element `i` along `dim` is `start + step*i` of the operand. A negative step flips."""
    dim = _dim(x, attrs["dim"])
    length = result.shape[_dim(result, dim)]
    _alike(result, _resized(x, dim, length))
    start, step = expr.parse(str(attrs["start"])), expr.parse(str(attrs["step"]))
    for end in (start, start + step * (length - 1)) if length != 0 else ():
        # Symbolic bounds are checked when the kernel is called.
        outside = any(isinstance(room, int) and room < 0 for room in (end, x.shape[dim] - 1 - end))
        require(not outside, f"reaches element {end} of dimension {dim} in {x}")


@_op
def _concat(result: Tensor, a: Tensor, b: Tensor, attrs: Attrs) -> None:
    """Joins two values along `dim`."""
    dim = _dim(a, _dim(b, attrs["dim"]))
    for piece in (a, b):
        _alike(result, _resized(piece, dim, a.shape[dim] + b.shape[dim]))


@_op
def _gather(result: Tensor, x: Tensor, index: Tensor, attrs: Attrs) -> None:
    """Replaces `dim` with the dimensions of `index`, whose values are clamped into range."""
    require(index.dtype is I64, "needs int64 indices")
    _alike(result, _resized(x, _dim(x, attrs["dim"]), *index.shape))


@_op
def _reduce(result: Tensor, x: Tensor, attrs: Attrs) -> None:
    """Folds `dims`, which stay with size 1."""
    require(attrs["kind"] in REDUCTIONS, f"needs a kind among {tuple(REDUCTIONS)}")
    require(x.dtype in (F32, F64, I32, I64), f"is not defined on {x.dtype}")
    dims = [_dim(x, dim) for dim in attrs["dims"]]
    _alike(result, Tensor(tuple(1 if d in dims else n for d, n in enumerate(x.shape)), x.dtype))


@_op
def _scan(result: Tensor, x: Tensor, attrs: Attrs) -> None:
    """Each element folds those up to it along `dim`. Arithmetic on floats is in float64."""
    kinds = SCANS if x.dtype.is_float else tuple(REDUCTIONS)
    require(attrs["kind"] in kinds, f"needs a kind among {kinds}")
    require(x.dtype in (F32, F64, I32, I64), f"is not defined on {x.dtype}")
    require(x.shape[_dim(x, attrs["dim"])] != 1, "needs more than one element to fold")
    _alike(result, x)


@_op
def _contract(result: Tensor, left: Tensor, right: Tensor, attrs: Attrs) -> None:
    """Element `[b, m, n]` sums `left[b, m, k] * right[b, n, k]` over `k`, in any order.

    Where `right` is unpacked from narrower elements, it need not be rounded to 16 bits on the way.
    """
    require(result.dtype in (F32, F64, I32), f"is not defined on {result.dtype}")
    require(len(left.shape) == len(right.shape) == 3, "needs two batches of matrices")
    (batch, rows, depth), columns = left.shape, right.shape[1]
    require(depth not in (0, 1), "needs more than one term in a sum")
    _alike(right, Tensor((batch, columns, depth), left.dtype))
    _alike(result, Tensor((batch, rows, columns), left.dtype))


@_op
def _grouped_contract(
    result: Tensor, left: Tensor, right: Tensor, ends: Tensor, attrs: Attrs
) -> None:
    """Like `fx.contract` of one matrix, each of whose rows takes the `right` of its own group.

    Group `g` has the rows from `ends[g - 1]` up to `ends[g]`, which must not decrease. The first
    starts at 0, and the last has all the rest.
    """
    require(len(right.shape) == 3 and right.shape[0] != 0, "needs a matrix for each group")
    require(left.shape[:1] == (1,), "needs one matrix of rows")
    _alike(ends, Tensor(right.shape[:1], I64))
    _contract(result, left, Tensor((1, *right.shape[1:]), right.dtype), attrs)


@_op
def _attend(result: Tensor, scores: Tensor, values: Tensor, attrs: Attrs) -> None:
    """Element `[b, m, n]` sums `softmax(scores[b, m])[k] * values[b, n, k]` over `k`.

    A row whose scores are all -inf gives `masked`, which is 0 or NaN. A key need not be read for
    the rows that a mask hides it from. With a `statistic`, it has one column, which is each row's
    `logsumexp` or `max` of the scores. With `recomputes`, `fuse` stores nothing that only the
    scores are computed from. With `rounds_shares`, the softmax may be rounded to the 16-bit type
    that the values are widened from. With `given_shares` there is no softmax: the first operand
    multiplies the values as it is, and a key whose share is a constant 0 need not be read.
    """
    require(result.dtype in (F32, F64), f"is not defined on {result.dtype}")
    require(len(scores.shape) == len(values.shape) == 3, "needs two batches of matrices")
    require(attrs["masked"] in ("zero", "nan"), "needs 'zero' or 'nan' for its masked rows")
    batch, rows, keys = scores.shape
    columns = values.shape[1]
    _alike(values, Tensor((batch, columns, keys), scores.dtype))
    statistic = attrs.get("statistic")
    require(statistic in (None, "logsumexp", "max"), "needs 'logsumexp' or 'max' for a statistic")
    require(not (statistic and "given_shares" in attrs), "has no statistic of given shares")
    _alike(result, Tensor((batch, rows, 1 if statistic else columns), scores.dtype))


@_op
def _read(result: Tensor, memory: Tensor, attrs: Attrs) -> None:
    """The value that a tensor holds at this point of the program."""
    _alike(result, memory)


@_op
def _materialize(result: Tensor, x: Tensor, attrs: Attrs) -> None:
    """A new tensor that holds a value. `identity` keeps CSE from merging it with an equal one.

    A kernel stores those of one `part` before it starts on the next, which may read them. One that
    it does not return is scratch.
    """
    _check_part(attrs.get(PART, 0))
    _alike(result, x)
    require(result.is_dense, "needs a dense layout")


def _verify_write(op: ir.Operation) -> None:
    """`fx.write(tensor, value)` stores a value, and yields a token for `fx.after`."""
    _check_part(attributes.get(op, PART, 0))
    _alike(*map(tensor_of, op.operands))


def _verify_scatter(op: ir.Operation) -> None:
    """`fx.scatter(tensor, index, value)` is like `fx.write`, for the elements that `index` names.

    For each dimension of the tensor, `follows` has that of the value whose position it takes, or
    none. `index` is the row-major position in the latter. One past the end stores nothing. With a
    `kind`, elements are folded into the tensor in row-major order. Without, any duplicate may win.
    """
    (tensor, index, value), attrs = map(tensor_of, op.operands), attributes.get_all(op)
    _check_part(attrs.get(PART, 0))
    _alike(Tensor(value.shape, I64), index)
    require(tensor.dtype is value.dtype, f"cannot store {value} in {tensor}")
    require(len(attrs["follows"]) == len(tensor.shape), "needs to follow or index each dimension")
    followed = [_dim(value, dim) for dim in attrs["follows"] if dim is not None]
    require(len(set(followed)) == len(followed) < len(tensor.shape), "needs a dimension to index")
    if "kind" in attrs:
        require(attrs["kind"] in REDUCTIONS, f"needs a kind among {tuple(REDUCTIONS)}")
        require(POINTWISE["fx.add"].scalar_op(value.dtype.widened), f"cannot fold {value.dtype}")


def _verify_after(op: ir.Operation) -> None:
    """`fx.after(tensor, token)` is the same tensor, once the write behind the token is done."""
    require(op.result.type == op.operands[0].type, "must keep the type of its first operand")


def _verify_size(op: ir.Operation) -> None:
    """`fx.size` is the integer that its type names, taken from where its symbols first appear."""
    require(isinstance(type_of(op.result), SymInt), "yields !fx.int")


ops.define(Dialect, "write", 2, _verify_write, traits=())
ops.define(Dialect, "scatter", 3, _verify_scatter, traits=())
ops.define(Dialect, "after", 2, _verify_after)
ops.define(Dialect, "size", 0, _verify_size)
