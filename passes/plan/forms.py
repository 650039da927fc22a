"""The form that an op takes in a run, or the reason that it needs Python.

A model's weights flush the caches, so each trip through the dispatcher costs tens of microseconds,
and a `linear` takes five. What views do to sizes and strides follows from the types. So

    linear(x, w).view(2, n, 4, 16).transpose(1, 2)

is one `plan.product`, which is a call of `mm`, and two `plan.view`, which cost nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fxmlir.backends.executor import arguments, scalars, symbols
from fxmlir.dialects import plan
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import I8, I16, I32, I64, U8
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.core.types import SymInt, Tensor, contiguous_strides
from fxmlir.dialects.fx import native, program, views
from fxmlir.dialects.fx.views import Conditions, Layout

_PRODUCT_DTYPES = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = (U8, I8, I16, I32, I64)
_OVERWRITE = ("copy_", "fill_", "zero_", "index_copy_", "index_fill_")  # so twice is as once


@dataclass(frozen=True)
class Form:
    name: str  # of the step
    results: tuple[types.Type, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    conditions: tuple[Size, ...] = ()  # each must be at least 0


def check_type(type_: types.Type) -> None:
    """Raises unless a run can hold such a value."""
    require(isinstance(type_, Tensor | SymInt), "the type of an operand or result is not known")
    if isinstance(type_, Tensor):
        require(type_.device is None, "one of its tensors is on another device than the graph")
        require(0 not in type_.shape, "one of its tensors is empty")
        symbols.code("dtype", type_.dtype.name)


def _divides_by_a_symbol(size: Size) -> bool:
    return any(
        (atom.kind in ("//", "%") and not (isinstance(atom.args[1], int) and atom.args[1] > 0))
        or any(map(_divides_by_a_symbol, atom.args))
        for atom in expr.atoms(size)
    )


def _decoded(op: ir.Operation, operands: Sequence[types.Type]) -> tuple[list[Any], dict[str, Any]]:
    """An op's arguments, with its type in the place of each tensor, and its value of each size."""

    def decode(argument: Any) -> Any:
        if isinstance(argument, OperandRef):
            type_ = operands[argument.position]
            return type_.value if isinstance(type_, SymInt) else type_
        return tuple(map(decode, argument)) if isinstance(argument, tuple) else argument

    named = native.arguments(op)
    return list(decode(native.leading(op, named))), {key: decode(x) for key, x in named.items()}


def _by_a_constant(divide: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size]:
    def checked(size: Size, divisor: Size) -> Size:
        require(isinstance(divisor, int) and divisor > 0, "its divisor may not be positive")
        return divide(size, divisor)

    return checked


_ARITHMETIC: dict[str, Callable[..., Size]] = {
    **{f"py.{f.__name__}": f for f in (operator.add, operator.sub, operator.mul, operator.neg)},
    "py.floordiv": _by_a_constant(expr.floordiv),
    "py.mod": _by_a_constant(expr.mod),
    "py.sym_min": expr.minimum,
    "py.sym_max": expr.maximum,
}
SIZE_OPS = frozenset({*_ARITHMETIC, "aten.sym_size.int", "aten.sym_numel.default"})


def size(op: ir.Operation, operands: Sequence[types.Type]) -> Form:
    """Its value follows from its operands, since an edit may have left its own type stale."""
    args, named = _decoded(op, operands)
    match op.name, [*args, *(named[key] for key in sorted(named))]:
        case "aten.sym_size.int", [Tensor(shape), int(dim)] if -len(shape) <= dim < len(shape):
            value = shape[dim]
        case "aten.sym_numel.default", [Tensor(shape)]:
            value = expr.product(shape)
        case name, sizes:
            are_sizes = all(type(item) in (int, expr.Expr) for item in sizes)
            fits = name in _ARITHMETIC and len(sizes) == (1 if name == "py.neg" else 2)
            require(fits and are_sizes, "it computes on other numbers than sizes")
            value = _ARITHMETIC[name](*sizes)
    return Form("plan.size", (SymInt(value),))


def view(op: ir.Operation, operands: Sequence[types.Type], settings: program.Settings) -> Form:
    (base, *args), named = _decoded(op, operands)
    require(isinstance(base, Tensor), "it has no tensor")
    sizes = [*base.shape, *base.strides, *(t.value for t in operands if isinstance(t, SymInt))]
    require(not any(map(_divides_by_a_symbol, sizes)), "a size is divided by a symbol")
    names = sorted(expr.symbols_of(sizes))  # the rules take each to be positive
    conditions = Conditions(Ranges(dict.fromkeys(names, (1, None))), settings.typical)
    whole = Layout(base.dtype, base.shape, base.strides)
    layout = views.apply(op.name, conditions, whole, *args, **named)
    require(layout.rank <= types.MAX_RANK and layout.dtype is base.dtype, "it is no plain view")
    is_usual = layout.strides == contiguous_strides(layout.shape)
    result = Tensor(layout.shape, layout.dtype, None if is_usual else layout.strides)
    found = (*(expr.symbol(name) - 1 for name in names), *conditions.found)
    return Form("plan.view", (result,), {plan.OFFSET: layout.offset}, found)


def _linear_shape(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> types.Shape:
    """Only where eager itself comes down to one `mm` or `addmm`, so that the bits are the same."""
    require(len(x.shape) >= 2 and len(weight.shape) == 2, "it multiplies a vector or a batch")
    require(x.shape[-1] == weight.shape[1], "its sizes are not known to agree")
    is_row = bias is None or (bias.shape, bias.strides) == (weight.shape[:1], (1,))
    require(is_row, "its bias is not one contiguous row")
    # Without a bias it is a `matmul`, which minds the strides of dimensions of size 1 too.
    folds = x.layout is None or (bias and Layout(x.dtype, x.shape, x.strides).is_contiguous)
    require(len(x.shape) == 2 or folds, "its input is not contiguous")
    return (*x.shape[:-1], weight.shape[0])


def _matrix_shape(a: Tensor, b: Tensor, rank: int) -> types.Shape:
    agree = len(a.shape) == len(b.shape) == rank and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
    require(agree, "its sizes are not known to agree")
    return (*a.shape[:-1], b.shape[-1])


def product(op: ir.Operation, operands: Sequence[types.Type]) -> Form:
    tensors, named = _decoded(op, operands)
    name = op.name
    numbers = ("alpha", "beta") if name == plan.ADDMM else ()
    counts = {plan.LINEAR: (2, 3), plan.ADDMM: (3,)}.get(name, (2,))
    fits = len(tensors) in counts and all(isinstance(x, Tensor) for x in tensors)
    given = {key: x for key, x in named.items() if (key, x) != ("bias", None)}
    fits &= all(key in numbers and type(x) in (int, float) for key, x in given.items())
    require(fits, "its arguments are unusual")
    dtype, *others = {x.dtype for x in (*tensors, types.tensor_of(op.result))}
    require(not others and dtype.name in _PRODUCT_DTYPES, "it converts, or multiplies integers")
    if name == plan.LINEAR:
        shape = _linear_shape(*tensors)
    elif op.name == plan.MATMUL:
        shape = _linear_shape(tensors[0], plan.transposed(tensors[1]))
    else:
        shape = _matrix_shape(tensors[-2], tensors[-1], rank=3 if op.name == plan.BMM else 2)
    return Form("plan.product", (Tensor(shape, dtype),))


def item_position(getitem: ir.Operation) -> int | None:
    position = attributes.get(getitem, "arg1") if getitem.name == native.GETITEM else None
    return position if type(position) is int else None


def used_items(result: ir.Value) -> frozenset[int | None] | None:
    """Of a tuple that is only ever taken apart."""
    if not isinstance(items := types.type_of(result), tuple):
        return None
    used = frozenset(map(item_position, ops.users(result)))
    return used if used <= set(range(len(items))) else None


def _can_run_again(op: ir.Operation, operands: Sequence[types.Type]) -> bool:
    """Whether Python may repeat it after it has failed, as a run does to get its error.

    A bad index or a zero divisor stops an op in place halfway. Its work would then count twice.
    """
    takes_integers = any(x.dtype in _INTEGERS for x in types.tensors_in(tuple(operands)))
    return not (native.written(op) and takes_integers) or op.name.split(".")[1] in _OVERWRITE


def dispatch(op: ir.Operation, operands: Sequence[types.Type], device: str) -> Form:
    if plan.is_custom(op.name):
        arguments.check_custom_op(op.name, device)
    else:
        can_fail_halfway = device == "cpu" and not _can_run_again(op, operands)
        require(not can_fail_halfway, "if it failed halfway, it could not be run again")
    call = arguments.call_of(op.name, op, operands)
    result = types.type_of(op.result)
    if isinstance(call, scalars.Call):  # which autocast does not see
        floats = {x.dtype for x in types.tensors_in((*operands, result)) if x.dtype.is_float}
        require(len(floats) <= 1, "it has a Scalar argument, and converts")
    returns = 1 if isinstance(call, scalars.Call) else call.returns
    if returns == 1:
        require(isinstance(result, Tensor), "the type of an operand or result is not known")
        check_type(result)
        return Form("plan.dispatch", (result,))
    if returns == 0:
        require(not ops.is_used(op.result), "it gives None, and that is used")
        return Form("plan.dispatch", ())
    used = used_items(op.result)
    if used is None or not isinstance(result, tuple) or returns not in (None, len(result)):
        raise Unsupported("its results are used as a whole")
    # If the list has another length, the op runs again in Python.
    require(returns or native.is_pure(op), "it gives a list, and has an effect")
    items = tuple(item if at in used else None for at, item in enumerate(result))
    for at in filter(used.__contains__, range(len(items))):
        check_type(items[at])
    return Form("plan.dispatch", items, {plan.ITEMS: True})


def read_only_views(
    body: Sequence[ir.Operation], written: Mapping[str, Sequence[int]]
) -> set[ir.Value]:
    """The views that are neither returned nor written, themselves or through a view of theirs.

    Only these may be `plan.view`, which autograd does not know to be one. `written` has the
    positions of the arguments that each kernel writes to.
    """
    found: set[ir.Value] = set()

    def only_reads(user: ir.Operation, value: ir.Value) -> bool:
        name = user.name
        if program.is_call(user):
            positions = written.get(attributes.get(user, "callee"), ())
            return all(user.operands[at] != value for at in positions)
        if plan.may_be_view(name) and native.is_pure(user):
            return user.result in found
        is_op = native.is_native(name) and not name.startswith("py.")
        return is_op and value not in (*native.written(user), *native.aliased(user))

    for op in (op for op in reversed(body) if plan.may_be_view(op.name)):
        if all(only_reads(user, op.result) for user in ops.users(op.result)):
            found.add(op.result)
    return found
