"""Bounds on one kernel, so that ten times the graph takes ten times as long to compile.

Counting ops is not enough. A reshape that follows a permute writes each coordinate in terms of all
the others, so every such pair multiplies the length of the index:

    x.t().reshape(6, 35)    reads x at    ((35*i + j) % 6, (35*i + j) // 6)

How much of that cancels shows only in `space`'s walk. So `check` watches the walk, and names the
value at which to cut.
"""

from collections.abc import Container

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.passes.space import Definition, Index, Walk

TOO_LARGE = "one kernel would be too large"
TREE_OPS, TREE_TENSORS = 128, 40
GROUP_OPS, GROUP_TENSORS = 256, 56
CHAIN_PARTS = 8
# Groups of one kind share their code. A GPU takes 32 kB of arguments, and scratch adds some.
LAUNCH_KINDS, LAUNCH_TENSORS = 16, 2048
OPEN_GROUPS, GATHERED_REDUCTIONS = 24, 12
# Code grows faster than the ops do: a value is computed again for each index that it is read at,
# and for each reduction that comes after it.
GROUP_POINTS, GROUP_CHAINED_REDUCTIONS = 768, 8

_DIVISIONS = 32  # in one index
_NESTED_CONCATS = 16  # each piece of a loop tests them all
# Visits to a value, views included, at a further index. A concat brings conditions to each.
_REPEATS, _REPEATS_BEFORE_CONCAT = 4 * GROUP_POINTS, 192


class Exceeded(Exception):
    """A kernel must load `value` and not compute it. The message says why."""

    def __init__(self, value: ir.Value, reason: str) -> None:
        super().__init__(reason)
        self.value = value


def _divisions(e: Size, indices: Container[str]) -> int:
    """How many `//`, `%`, `min` and `max` its text applies to an index, and not to sizes alone."""
    return sum(
        1 + sum(_divisions(arg, indices) for arg in atom.args)
        for atom in expr.atoms(e)
        if any(name in indices for name in expr.symbols_of(atom.args))
    )


def check(walk: Walk, definition: Definition, index: Index) -> None:
    """Raises if computing a value at this index would take a kernel past a bound."""
    name, traits, value = definition.name, definition.traits, definition.op.result
    if traits.is_generator or traits.is_load or name == "fx.broadcast":
        return  # storing it gains nothing
    if sum(_divisions(i, walk.space.ranges.indices) for i in index) > _DIVISIONS:
        raise Exceeded(value, "one kernel's index expressions would be too long")
    if name == "fx.concat" and walk.open_concats >= _NESTED_CONCATS:
        raise Exceeded(value, "one kernel would nest too many pads and concatenations")
    if not traits.is_index_map and value in walk.computed:
        repeats = len(walk.space.points) - len(walk.computed)
        if repeats > (_REPEATS_BEFORE_CONCAT if name == "fx.concat" else _REPEATS):
            raise Exceeded(value, TOO_LARGE)
