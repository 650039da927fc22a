"""The checks and the writes of a kernel's part, which run in order so that an error loses nothing.

A kernel stops after the phase in which a check fails. So for `total.add_(table[rows])`:

    phase 0    for i:     check rows[i]
    phase 1    for i, j:  total[i, j] += table[rows[i], j]

A GPU needs no such phase. A failed check destroys its context, and with it every tensor.
"""

import functools
from collections.abc import Collection

from fxmlir.dialects import ops
from fxmlir.dialects.bindings import ir
from fxmlir.passes.space import Output, Subgraph


def writes_argument(part: Collection[Output], subgraph: Subgraph) -> bool:
    """Whether it writes a tensor that the caller could see after an error."""
    if subgraph.target.arithmetic != "cpu":
        return False
    targets = (output.target for output in part if output.target is not None)
    return any(ops.producer(target) is None for target in targets)


def checks_of(part: Collection[Output], subgraph: Subgraph) -> list[ir.Value]:
    """The results of its `fx.check` ops, in order."""
    values = {value for output in part for value in output.values}
    computed = (x for x in values | subgraph.ancestors(values) if x in subgraph.inside)
    checks = [x for x in computed if subgraph.definitions[x].name == "fx.check"]
    return sorted(checks, key=functools.cmp_to_key(_by_position))


def _by_position(a: ir.Value, b: ir.Value) -> int:
    return -1 if a.owner.is_before_in_block(b.owner) else 1
