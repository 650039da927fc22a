"""Says which step of a fused module does the work of each eager op.

Several steps may have a part in one op. A convolution's input is laid out by one kernel, multiplied
by the next, and its result read through a view by a third. Rewrites also rename, merge and drop
ops. An op counts towards the first of these that there is:

| the step that | as for |
|---|---|
| is the op, or a native op that a rewrite made for it | `add_matrix`, the `addmm` of an `add` |
| computes it, or an op that a rewrite made for it | the kernel with a convolution's product |
| computes the product that its result is cut from | `k_proj`, which `freeze` merged with `q_proj` |
| moves its data | a `cat`, or a view |
| does the work of its first user | a convolution that took its batch norm's name |
"""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass

from fxmlir.diagnosis import work
from fxmlir.diagnosis.laps import Step


@dataclass(frozen=True)
class Op:
    """A node of a graph from before fusion."""

    target: str  # as `aten.add.Tensor`; empty if it calls nothing
    operands: tuple[str, ...]

    @property
    def is_product(self) -> bool:
        return work.is_product(self.target) or self.is_flex_attention

    @property
    def is_flex_attention(self) -> bool:
        return self.target == "higher_order.flex_attention"


def _origin(name: str, known: Container[str]) -> str:
    """A rewrite names what it makes after a node and a role: `linear_4`, of `linear_4_merged`."""
    while name and name not in known:
        name = name.rpartition("_")[0]
    return name


def _first_steps(
    steps: Mapping[int, Step], nodes_of: Callable[[Step], Iterable[str]], known: Container[str]
) -> dict[str, int]:
    """For each node, the first step that has it or, failing that, something made for it."""
    pairs = [(name, at) for at in sorted(steps, reverse=True) for name in nodes_of(steps[at])]
    return {_origin(name, known): at for name, at in pairs if name not in known} | dict(pairs)


def _cut_from(name: str, rewritten: Mapping[str, Op]) -> str:
    """The product that a node is a view or a copy of."""
    while name in rewritten and not rewritten[name].is_product and rewritten[name].operands:
        name = rewritten[name].operands[0]
    return name


def _written_out(steps: Mapping[int, Step], user: int) -> int:
    """The last step, up to a user's, that has the products of a `flex_attention`."""
    found = (
        at
        for at, step in steps.items()
        if at <= user and step.work.products and any(x.startswith("flex_") for x in step.computes)
    )
    return max(found, default=user)


def owners(
    eager: Mapping[str, Op], rewritten: Mapping[str, Op], steps: Mapping[int, Step]
) -> dict[str, int]:
    """The position of the step for each op of one graph. `rewritten` is that graph once frozen."""
    natives = _first_steps(steps, lambda step: () if step.kernel else step.computes, eager)
    computing = _first_steps(steps, lambda step: step.computes, eager) | natives
    listing = _first_steps(steps, lambda step: step.replaces, eager) | computing
    found: dict[str, int] = {}
    first_users: dict[str, int] = {}
    for name, op in reversed(list(eager.items())):
        owner = listing.get(name, first_users.get(name))
        if op.is_product and name not in computing:
            product = _cut_from(name, rewritten)
            owner = computing.get(product, owner)
        if op.is_flex_attention and name not in listing and owner is not None:
            owner = _written_out(steps, owner)
        if owner is not None:
            found[name] = owner
            first_users |= dict.fromkeys(op.operands, owner)
    return {name: found[name] for name, op in eager.items() if op.target and name in found}
