"""The arithmetic of an online softmax, on blocks.

A `State` sums up the keys so far, for each row of a block. Each new block of keys rescales it:

    top'   = max(top, the largest score of the row)
    shares = exp(scores - top')
    total' = total * exp(top - top') + sum(shares)
    mixed' = mixed * exp(top - top') + shares @ values

Keys that are hidden from a row change no bit of its state, so skipping them changes none either.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import DType
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.kernel.views import ExpOp
from fxmlir.passes.schedule import grids, scalars
from fxmlir.passes.schedule.grids import COLUMNS, ROWS, GridBuilder
from fxmlir.passes.schedule.scalars import apply

AXES = (ROWS,), (ROWS,), (ROWS, COLUMNS)  # of the fields of a state


class State(NamedTuple):
    top: ir.Value
    total: ir.Value
    mixed: ir.Value


def fold(
    builder: GridBuilder, dtype: DType, count: Size, step: Callable[[Size, State], State]
) -> State:
    """A loop of so many steps, from the state of no keys. `step` gets its number."""
    axis = builder.fresh("k")
    builder.ranges.add_index(axis, count)
    number = 0 if count == 1 else expr.symbol(axis)
    empty = (scalars.constant(value, dtype) for value in (-math.inf, 0, 0))
    carried = list(zip(empty, AXES, strict=True))
    return State(*builder.loop(axis, count, carried, lambda *old: step(number, State(*old))))


def _exp_of_difference(x: ir.Value, shift: ir.Value, axes: list[str]) -> ir.Value:
    result = apply("exp", apply("sub", x, shift))
    ExpOp(result.owner.operation).is_share = True
    return grids.stage(result, axes)


def _top_and_shift(old: ir.Value, new: ir.Value) -> tuple[ir.Value, ir.Value]:
    """A row that has seen nothing yet is shifted by 0, since -inf - -inf is NaN."""
    top = grids.stage(apply("max", old, new), [ROWS])
    zero = scalars.constant(0, scalars.dtype_of(top))
    return top, grids.stage(scalars.select(apply("eq", top, -math.inf), zero, top), [ROWS])


def advance(
    state: State, scores: ir.Value, keys: str, mix: Callable[[ir.Value, ir.Value], ir.Value]
) -> State:
    """Takes in a block of scores. `mix(shares, earlier)` adds `shares @ values` to `earlier`."""
    scores = grids.stage(scores, [ROWS, keys])
    top, shift = _top_and_shift(state.top, grids.reduce(scores, "max", [keys]))
    shares = _exp_of_difference(scores, shift, [ROWS, keys])
    decay = _exp_of_difference(state.top, shift, [ROWS])
    total = apply("fma", state.total, decay, grids.reduce(shares, "sum", [keys]))
    return State(top, total, mix(shares, apply("mul", state.mixed, decay)))


def merge(old: State, new: State) -> State:
    """The state of both their keys."""
    top, shift = _top_and_shift(old.top, new.top)
    old_scale = _exp_of_difference(old.top, shift, [ROWS])
    new_scale = _exp_of_difference(new.top, shift, [ROWS])
    total = apply("fma", old.total, old_scale, apply("mul", new.total, new_scale))
    mixed = apply("fma", old.mixed, old_scale, apply("mul", new.mixed, new_scale))
    return State(top, total, mixed)


def statistic(state: State, name: str) -> ir.Value:
    if name == "logsumexp":
        return grids.stage(apply("add", state.top, apply("log", state.total)), [ROWS])
    has_nan = apply("and", apply("ne", state.total, state.total), apply("ne", state.top, math.inf))
    return scalars.select(has_nan, state.total, state.top)  # `top` passes over NaNs
