"""Prepares the left operand of a product with quantised weights, in a nest that runs before it.

Unpacking is then what takes the time, so all that can be is done to the left operand, once. It is
widened, and laid out as the weights are: for interleaved int4, even elements before odd ones.
"""

from collections.abc import Hashable

from fxmlir.dialects import kernel
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.kernel.analysis import Nest
from fxmlir.passes.schedule import scalars
from fxmlir.passes.schedule.loop import reshape_nests
from fxmlir.passes.schedule.matmul.dots import Dot, Dots


def _choice_of_fields(nest: Nest, dot: Dot) -> ir.Operation | None:
    """The select in a right operand like `float(select(c, a >> 28, b >> 4)) * scale`."""
    factors = nest.sources(dot.right) if dot.right.name == "arith.mulf" else [dot.right]
    for select in (nest.sources(op)[0] for op in factors if op.name == "arith.sitofp"):
        condition, *arms = nest.sources(select) if select.name == "arith.select" else [select]
        if condition.name == "kernel.when" and nest.axes[condition] <= set(nest.inner):
            shifts = [nest.sources(arm)[1] for arm in arms if arm.name == "arith.shrsi"]
            if [shift.name for shift in shifts] == ["arith.constant"] * 2:
                return select
    return None


def _move_shifts(dots: Dots) -> None:
    """`x * (w >> n)` is `(x / 2^n) * (w & -2^n)`, and a CPU masks faster than it shifts."""
    nest, scaled = dots.nest, dict[Hashable, ir.Value]()
    changes = []
    for dot in dots.all:
        if (select := _choice_of_fields(nest, dot)) is None:
            continue
        (term,), (condition, *arms) = nest.sources(dot.op), nest.sources(select)
        shifts = [attributes.get(nest.sources(arm)[1], "value") for arm in arms]
        dtype, key = kernel.dtype_moved(term), (dot.left, *kernel.conditions(condition), *shifts)
        with ir.InsertionPoint(term), term.location:
            if key not in scaled:
                factors = (scalars.constant(2.0**-n, dtype) for n in shifts)
                scaled[key] = scalars.apply(
                    "mul", dot.left.result, scalars.select(condition.result, *factors)
                )
            masked = (
                scalars.apply("and", arm.operands[0], -1 << n)
                for arm, n in zip(arms, shifts, strict=True)
            )
            right = scalars.build("arith.sitofp", dtype, scalars.select(condition.result, *masked))
            if dot.right.name == "arith.mulf":
                scale = next(x for x in nest.sources(dot.right) if nest.sources(x) != [select])
                right = scalars.apply("mul", right, scale.result)
        changes.append((term, scaled[key], right))
    for term, left, right in changes:
        term.operands[0], term.operands[1] = left, right


def stage_left(nest: Nest, function: ir.Operation) -> list[Nest]:
    """Returns the nests that take this one's place."""
    dots, made = Dots(nest), []
    if not dots.is_quantised or nest.style != "rows":
        return [nest]
    _move_shifts(dots)
    dots = Dots(nest := Nest(nest.op))
    lefts = {dot.left: nest.axes[dot.left] for dot in dots.all}
    terms = [(nest.sources(dot.op)[0], dot.left) for dot in dots.all]
    staged: dict[ir.Value, ir.Value] = {}
    for left, axes in lefts.items():
        is_load = left.name == "kernel.load"
        if not axes or (is_load and expr.stride_of(kernel.offset(left), nest.inner[-1]) == 1):
            continue
        within = dots.within_element
        order = [a for a in nest.extents if a not in within]
        order[-1:-1] = within
        extents = {axis: nest.extents[axis] for axis in order if axis in axes}
        type_ = Tensor(tuple(extents.values()), kernel.dtype_moved(left))
        buffer = ops.body(function).add_argument(types.to_ir(type_), left.location)
        at = expr.dot(list(map(expr.symbol, extents)), type_.strides)
        made.append(kernel.create_nest(extents, len(extents), "flat", phase=-1))
        with ir.InsertionPoint(ops.body(made[-1])), left.location:
            scalars.store(buffer, reshape_nests.Copier(nest, {}, extents).value(left), at)
        with ir.InsertionPoint(left), left.location:
            staged[left.result] = scalars.addressed("kernel.load", type_.dtype, [buffer], {}, at)
    for term, left in terms:
        term.operands[0] = staged.get(left.result, left.result)
    return list(map(reshape_nests.coalesce, [*made, nest.op]))
