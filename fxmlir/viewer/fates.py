"""Says what became of a node that has no box, from the graph as it was before and after each step.

For `y = x * 1; z = y.exp()`, the node `mul` is needed until `canonicalize`, and `exp` reads `mul`
before that pass and `x` after it. So `mul` "was removed by the pass canonicalize, after which exp
reads x in its place".
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fxmlir.viewer.snapshots import Origin, Snapshot


@dataclass(frozen=True)
class Fate:
    why: str  # ends a sentence that starts with the node
    near: str | None = None  # the node that the sentence leads to


@dataclass(frozen=True)
class Step:
    name: str
    nodes: Snapshot

    def __str__(self) -> str:
        return "a transform of the FX graph" if self.name == "import" else f"the pass {self.name}"

    def needs(self, node: str) -> bool:
        return node in self.nodes and self.nodes[node].is_needed

    def is_item(self, node: str) -> bool:
        origin = self.nodes[node].origin
        return origin is not None and origin.item is not None

    @functools.cached_property
    def users(self) -> dict[str, list[str]]:
        """Those that are needed."""
        found = defaultdict(list)
        for name in filter(self.needs, self.nodes):
            for source in self.nodes[name].reads:
                found[source].append(name)
        return found

    @functools.cached_property
    def folded_into(self) -> dict[str, str]:
        """Each node that goes into a new weight, with the node that becomes that weight."""
        found: dict[str, str] = {}
        for name, node in reversed(self.nodes.items()):
            if node.origin and node.origin.is_folded:
                found[name] = name
            if name in found:
                found.update(dict.fromkeys(node.reads, found[name]))
        return found


def _removal(name: str, before: Step, after: Step) -> Fate:
    node = before.nodes[name]
    users = before.users[name]
    if after.name == "import" and (weight := before.folded_into.get(name)):
        near = next(iter(users), None)
        if weight == name:
            return Fate("was computed once, and its result is now a weight", near)
        return Fate(f"went into {weight}, which was computed once and is now a weight", near)
    if after.name == "fuse" and node.is_constant:
        return Fate("is a constant, which is written into the kernels that use it", users[0])
    removed = f"was removed by {after}"
    if after.name == "cse" and node.twin:
        how = "" if node.equals_twin else " on the way to its own result"
        return Fate(f"{removed}: {node.twin} computes the same{how}", node.twin)
    if after.name == "effects" and not users:
        return Fate(f"{removed}: the types prove what it checks", next(iter(node.reads), None))
    if not users or after.name == "fuse":
        return Fate(removed, next(iter([*users, *node.reads]), None))
    user = next(filter(after.needs, users), None)
    if user is None:
        return Fate(f"{removed}, together with {users[0]}, which read it", users[0])
    if before.is_item(user) and after.nodes[user].origin and not after.is_item(user):
        return Fate(f"was split by {after} into an op for each result, such as {user}", user)
    old, new = (step.nodes[user].reads.keys() for step in (before, after))
    if old - new == {name} and len(gained := new - old) == 1:
        return Fate(f"{removed}, after which {user} reads {gained.pop()} in its place", user)
    return Fate(f"{removed}, after which {user} no longer reads it", user)


class History:
    """The steps of a graph. From `fuse` on they have no nodes."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.first_ops: dict[str, str] = {}
        self.origins: dict[str, Origin] = {}  # of each node, when it was last a native op
        self._operands: dict[str, str] = {}  # the first, likewise
        self._rewritten_by: dict[str, Step] = {}
        self._last_needed: dict[str, int] = {}
        self._last_present: dict[str, int] = {}
        for at, step in enumerate(steps):
            for name, node in step.nodes.items():
                self._last_present[name] = at
                if node.is_needed:
                    self._last_needed[name] = at
                if node.origin is not None:
                    self.first_ops.setdefault(name, node.origin.op)
                    if self.origins.get(name, node.origin).op != node.origin.op:
                        self._rewritten_by[name] = step
                    self.origins[name] = node.origin
                    self._operands[name] = next(iter(node.reads), "")

    def removed_at(self, name: str) -> int | None:
        """The position of the step after which a node has no op."""
        at = self._last_present[name] + 1
        return at if at < len(self.steps) else None

    def _last_fate(self, name: str, kept: Fate | None) -> Fate:
        origin = self.origins[name]
        operand = self._operands[name]
        if name not in self._last_needed:
            return Fate("is unused: no result or effect of the graph depends on it")
        if origin.item is not None:
            return Fate(f"is result {origin.item} of {operand}", operand)
        if origin.is_identity:
            return Fate(f"gives {operand} as it is", operand)
        at = self._last_needed[name]
        return kept or _removal(name, *self.steps[at : at + 2])

    def fate(self, name: str, kept: Fate | None) -> Fate:
        """`kept` is what the final graph says of the node, if that still has it."""
        fate = self._last_fate(name, kept)
        if name not in self._rewritten_by:
            return fate
        return Fate(f"was rewritten by {self._rewritten_by[name]}, and then {fate.why}", fate.near)
