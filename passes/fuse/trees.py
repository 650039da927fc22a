"""Cuts a graph of primitives into expression trees.

A tree's root is a store to memory, or a value that is computed once for all its users. Every other
primitive is copied into each tree that needs it.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from fxmlir.dialects import attributes, fx, ops, program, types
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.types import Tensor
from fxmlir.passes.aliasing import Aliasing
from fxmlir.passes.fuse import cost
from fxmlir.passes.space import Definition, Definitions

SINKS = ("fx.materialize", "fx.write")
_CHEAP = 8  # the most work, in additions, that is repeated rather than shared
_WORTH_HOISTING = 6  # the least work that is not repeated along a broadcast
_MAX_OPS, _MAX_LEAVES = 128, 40
_NEVER = 1 << 62


@dataclass(eq=False)
class Tree:
    op: ir.Operation
    position: int
    value: ir.Value  # what it computes
    device: str | None
    is_sink: bool
    inline: set[ir.Value] = field(default_factory=set)
    inputs: dict[ir.Value, None] = field(default_factory=dict)  # the roots of other trees
    memory: dict[ir.Value, None] = field(default_factory=dict)
    size: int = 0
    leaves: int = 0


@dataclass
class _Upstream:
    """What it takes to compute a value."""

    work: int  # all the way back to loads and reductions
    own_work: int  # back to values that have other users too
    loads: dict[ir.Value, int]  # in bytes; kept only while the work is cheap
    deadline: int  # the position of the first write to something that it reads


def _is_free(definition: Definition, definitions: Definitions) -> bool:
    """Whether storing its result could never beat storing its operand."""
    if definition.name in ("fx.cast", "fx.bitcast"):
        return definitions[definition.operands[0]].type.dtype.bytes <= definition.type.dtype.bytes
    return definition.name in fx.INDEX_MAPS or definition.name == "fx.read"


class Forest:
    def __init__(self, function: ir.Operation, settings: program.Settings) -> None:
        self.settings, self.aliasing = settings, Aliasing(function)
        self.body = ops.children(function)
        self.positions = {r: at for at, op in enumerate(self.body) for r in op.results}
        self.definitions = Definitions()
        self.trees: dict[ir.Operation, Tree] = {}
        self.roots: dict[ir.Value, Tree] = {}
        self.readers: dict[ir.Value, list[Tree]] = defaultdict(list)
        self.costs: dict[Hashable, float] = {}  # of groups, by their structure
        self._cut(self._look_upstream())
        for tree in self.trees.values():
            self._collect(tree)

    def _bytes(self, type_: Tensor) -> int:
        return self.settings.typical(type_.numel) * type_.dtype.bytes

    def _look_upstream(self) -> dict[ir.Value, _Upstream]:
        writes: dict[Hashable, list[int]] = defaultdict(list)
        for position, op in enumerate(self.body):
            for storage in self.aliasing.writes(op):
                writes[storage].append(position)
        found: dict[ir.Value, _Upstream] = {}
        uses: dict[ir.Value, int] = {}
        for position, op in enumerate(self.body):
            if not fx.is_primitive(op.name):
                continue
            value = op.result
            definition = self.definitions[value]
            uses[value] = sum(1 for _ in value.uses)
            entry = found[value] = _Upstream(0, 0, {}, _NEVER)
            if definition.name in ("fx.read", "fx.reduce"):
                entry.loads = {value: self._bytes(definition.type)}
                if definition.name == "fx.read":
                    later = writes[self.aliasing.storage(definition.operands[0])]
                    entry.deadline = [*later[bisect.bisect(later, position) :][:1], _NEVER][0]
                continue
            entry.work = entry.own_work = cost.work(definition)
            for operand in dict.fromkeys(definition.operands):
                source = found[operand]
                entry.work = min(entry.work + source.work, _NEVER)
                entry.own_work += source.own_work if uses[operand] == 1 else 0
                entry.loads |= source.loads if entry.work <= _CHEAP else {}
                if source.deadline > position:  # otherwise the operand becomes a root
                    entry.deadline = min(entry.deadline, source.deadline)
        return found

    def _cut(self, upstream: dict[ir.Value, _Upstream]) -> None:
        """Walks from users to operands. A view is (tree, the index maps on the way, expanded)."""
        views: dict[ir.Value, set[tuple[Tree, int, bool]]] = defaultdict(set)
        forced: set[ir.Value] = set()
        for position, op in reversed(list(enumerate(self.body))):
            name = op.name
            if name in SINKS:
                value = op.operands[-1]
                device = types.tensor_of(op.operands[0] if name == "fx.write" else op.result).device
                tree = self.trees[op] = Tree(op, position, value, device, is_sink=True)
                views[value].add((tree, 0, False))
                if name == "fx.write" and self._reads_storage(value, op.operands[0]):
                    forced.add(value)
            elif fx.is_primitive(name) and (seen := views.pop(op.result, None)):
                value = op.result
                definition = self.definitions[value]
                if value in forced or self._is_root(definition, upstream[value], seen):
                    device = attributes.get(op, program.DEVICE)
                    tree = Tree(op, position, value, device, is_sink=False)
                    self.trees[op] = self.roots[value] = tree
                    seen = {(tree, 0, False)}
                self._pass_on(definition, seen, views)

    def _reads_storage(self, value: ir.Value, target: ir.Value) -> bool:
        """Whether a value might be computed straight from the storage of `target`."""
        seen, pending = {value}, [value]
        while pending and len(seen) < 4 * _MAX_OPS:
            definition = self.definitions[pending.pop()]
            if definition.name != "fx.read":
                pending += set(definition.operands) - seen
                seen.update(definition.operands)
            elif self.aliasing.root(definition.operands[0]) == self.aliasing.root(target):
                return True
        return bool(pending)

    def _is_root(
        self, definition: Definition, upstream: _Upstream, seen: set[tuple[Tree, int, bool]]
    ) -> bool:
        if definition.name in fx.GENERATORS:
            return False
        trees = {tree for tree, _, _ in seen}
        if definition.name == "fx.reduce" or any(t.position > upstream.deadline for t in trees):
            return True
        if any(tree.size > _MAX_OPS for tree in trees) and definition.name != "fx.read":
            return True
        if _is_free(definition, self.definitions):
            return False
        if any(tree.leaves > _MAX_LEAVES for tree in trees):
            return True
        if upstream.own_work >= _WORTH_HOISTING and any(expanded for _, _, expanded in seen):
            return True
        cheap = upstream.work <= _CHEAP and sum(upstream.loads.values()) <= self._bytes(
            definition.type
        )
        return len(seen) > 1 and not cheap

    def _pass_on(
        self,
        definition: Definition,
        seen: set[tuple[Tree, int, bool]],
        views: dict[ir.Value, set[tuple[Tree, int, bool]]],
    ) -> None:
        name = definition.name
        operands = [] if name == "fx.read" else list(definition.operands)
        varying = [v for v in operands if self.definitions[v].name not in fx.GENERATORS]
        for tree in {tree for tree, _, _ in seen}:
            tree.size += 1
            tree.leaves += max(len(set(varying)) - 1, 0)
        moves = name in fx.INDEX_MAPS or name in ("fx.concat", "fx.gather")
        for i, operand in enumerate(operands):
            if moves:
                expands = name == "fx.broadcast"
                step = (id(definition), i)
                views[operand] |= {(t, hash((way, step)), e or expands) for t, way, e in seen}
            elif operand in varying or self.definitions[operand].name == "fx.iota":
                views[operand] |= seen

    def _collect(self, tree: Tree) -> None:
        pending = [tree.value]
        while pending:
            value = pending.pop()
            if self.roots.get(value, tree) is not tree:
                tree.inputs[value] = None
            elif value not in tree.inline:
                tree.inline.add(value)
                definition = self.definitions[value]
                if definition.name == "fx.read":
                    tree.memory[definition.operands[0]] = None
                else:
                    pending += definition.operands
        for value in tree.inputs:
            self.readers[value].append(tree)

    def layout(self, value: ir.Value) -> Tensor:
        """How a root is stored if it must be: like a tensor of its shape that it comes from."""
        type_, source = self.definitions[value].type, self.definitions[value]
        for _ in range(_MAX_OPS):
            if source.name == "fx.read":
                memory = types.tensor_of(source.operands[0])
                layout = memory.layout if memory.is_dense else None
                break
            operands = (self.definitions[operand] for operand in source.operands)
            alike = (d for d in operands if d.type.shape == type_.shape)
            found = next((d for d in alike if d.name not in fx.INDEX_MAPS | fx.GENERATORS), None)
            if found is None:
                layout = None
                break
            source = found
        else:
            layout = None
        return Tensor(type_.shape, type_.dtype, layout, self.roots[value].device)
