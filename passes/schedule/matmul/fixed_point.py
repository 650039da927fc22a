"""Multiplies 16-bit floats by integer codes as integers, which a CPU does twice as fast as floats.

Each group of up to 32 activations becomes 16-bit integers that share a *step*: 2^-14 of the power
of two at or below the largest. In [3.0, -0.5, 0.01] that power is 2, and the integers are 24576,
-4096 and 82. A bfloat16 is kept exactly unless it is under 1/128 of that power, and none is off by
more than 2^-15 of the largest. The codes are never converted, and a group's sum is exact:

    sum(x * ((codes + zero) * scale + offset))
        = (sum(integers * codes) + zero * sum(integers)) * step * scale
          + offset * step * sum(integers)

A group with an infinity or a NaN has a step of NaN.

Codes that index a table of up to 16 floats are multiplied likewise, by the table as integers of 11
bits and a sign. That holds the table of MXFP4 exactly, and that of NF4 in bfloat16.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import F32, I16, I32, I64
from fxmlir.dialects.fx import bounds
from fxmlir.dialects.kernel import blocks
from fxmlir.dialects.kernel.blocks import TABLE_ENTRIES, Axis
from fxmlir.passes.schedule import grids, scalars
from fxmlir.passes.schedule.grids import ROWS
from fxmlir.passes.schedule.matmul.dequantise import Addend, Affine, OperandLowering
from fxmlir.passes.schedule.matmul.operands import COLUMN
from fxmlir.passes.schedule.scalars import apply
from fxmlir.passes.space import Point, Space

GROUP = 32
_LARGEST_CODE = 255
_FRACTION = 14  # bits
_TABLE_FRACTION = 11  # with more, a group's sum could overflow
_EXPONENT_ONE = 1 << 23  # in the bits of a float32
_EXPONENT_MASK = 255 * _EXPONENT_ONE


def can_multiply(weight: Affine, space: Space) -> bool:
    codes = weight.plain_codes.definition.op.result
    if weight.table(space) is not None:
        return space.subgraph.target.vector_bits >= 256
    return bounds.is_integer(codes) and bounds.of(codes).magnitude <= _LARGEST_CODE


class DotOperands(NamedTuple):
    """Those of a `kernel.dot`, with its `scale`, `correction` and `offset` in `per_group`."""

    left: ir.Value
    right: ir.Value
    per_group: list[ir.Value]


def _as_float(bits: ir.Value) -> ir.Value:
    return scalars.build("arith.bitcast", F32, bits)


def _bits(x: ir.Value) -> ir.Value:
    return scalars.build("arith.bitcast", I32, x)


def _in_steps(x: ir.Value, power: ir.Value, fraction: int) -> tuple[ir.Value, ir.Value]:
    """As integers, and their step: 2^-fraction of the power of two that has these bits."""
    least = (fraction + 1) * _EXPONENT_ONE  # whose step is still a normal number
    step_bits = apply("sub", apply("max", power, least), fraction * _EXPONENT_ONE)
    reciprocal = _as_float(apply("sub", 254 * _EXPONENT_ONE, step_bits))
    integers = scalars.cast(apply("roundeven", apply("mul", x, reciprocal)), F32, I16)
    step = scalars.select(apply("eq", power, 0), scalars.constant(0, F32), _as_float(step_bits))
    is_finite = apply("ne", power, _EXPONENT_MASK)
    return integers, scalars.select(is_finite, step, scalars.constant(math.nan, F32))


def _quantise(x: ir.Value, axes: Sequence[str], terms: Sequence[str]) -> tuple[ir.Value, ir.Value]:
    """The integers, and each group's step. `axes` are in the order that `x` lies in."""
    exponents = apply("and", _bits(x), _EXPONENT_MASK)
    power = grids.reduce(exponents, "max", [axis for axis in axes if axis in terms])
    integers, step = _in_steps(x, power, _FRACTION)
    groups = [axis for axis in axes if axis not in terms]
    return grids.stage(integers, [ROWS, *axes]), grids.stage(step, [ROWS, *groups])


def _look_up(lowering: OperandLowering, weight: Affine, table: Point) -> tuple[ir.Value, ir.Value]:
    """The integers that the codes stand for, and their step."""
    builder = lowering.builder
    type_ = table.definition.type
    axis = builder.fresh("t")
    entry = builder.add_block_axis(Axis(axis, type_.numel, TABLE_ENTRIES))
    buffer = [builder.context.buffers[table.buffer]]
    loaded = scalars.addressed("kernel.load", type_.dtype, buffer, {}, entry)
    x = scalars.cast(loaded, type_.dtype, F32)
    size = apply("min", _bits(apply("abs", x)), _EXPONENT_MASK)
    rounded_up = apply("and", apply("add", size, _EXPONENT_ONE - 1), _EXPONENT_MASK)
    integers, step = _in_steps(x, grids.reduce(rounded_up, "max", [axis]), _TABLE_FRACTION)
    index = scalars.cast(scalars.cast(lowering.index_of(weight.codes), I64, I32), I32, I16)
    found = scalars.build(blocks.LOOK_UP, I16, grids.stage(integers, [axis]), index)
    return found, step


def operands(
    lowering: OperandLowering,
    x: ir.Value,
    weight: Affine,
    axes: Sequence[str],
    terms: Sequence[str],
) -> DotOperands:
    """`axes` are those of a block's depth, as `x` lies. `terms` are those of a group, as summed."""
    integers, step = _quantise(x, axes, terms)
    groups = [axis for axis in axes if axis not in terms]
    left = integers
    if axes[-1] != terms[-1]:  # a pair must be one word
        left = grids.stage(integers, [ROWS, *groups, *terms])
    scales = [lowering.converted(point, F32) for point in weight.scales]
    if table := weight.table(lowering.space):
        right, table_step = _look_up(lowering, weight, table)
        step_of_both = grids.stage(apply("mul", step, table_step), [ROWS, *groups])
        scale = scalars.product([step_of_both, *scales])
    else:
        right = scalars.cast(lowering.converted(weight.plain_codes, I32), I32, I16)
        scale = scalars.product([step, *scales])
    if not weight.addends:
        return DotOperands(left, right, [scale])

    def held(value: ir.Value) -> ir.Value:
        return grids.stage(value, [ROWS, *groups])

    def total_of(addends: Sequence[Addend], *, scaled: bool) -> ir.Value:
        def term(addend: Addend) -> ir.Value:
            points = (addend.point, *addend.scales) if scaled else (addend.point,)
            factors = (lowering.converted(point, F32) for point in points)
            return apply("mul", scalars.product(factors), addend.sign)

        return scalars.total(map(term, addends))

    in_order = [axis for axis in axes if axis in terms]
    total = scalars.cast(grids.reduce(scalars.cast(integers, I16, I32), "sum", in_order), I32, F32)
    zero_points = [x for x in weight.addends if x.scales == weight.scales and table is None]
    offsets = [addend for addend in weight.addends if addend not in zero_points]
    if not zero_points:
        correction = scalars.constant(0, F32)
    elif any(COLUMN in addend.point.axes for addend in zero_points):
        correction = apply("mul", held(total), total_of(zero_points, scaled=False))
    else:
        correction = held(apply("mul", total, total_of(zero_points, scaled=False)))
    if not offsets:
        return DotOperands(left, right, [scale, correction])
    offset = apply("mul", held(apply("mul", total, step)), total_of(offsets, scaled=True))
    return DotOperands(left, right, [scale, correction, offset])
