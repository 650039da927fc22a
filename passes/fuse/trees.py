"""Cuts a graph of primitives into expression trees.

A tree ends in a *sink*, which is a store to memory, or in a *root*, which is a value that is
computed once for all its users. Every other primitive is copied into each tree that needs it.

    h = x + 1                     cheap, so it is copied into the trees of both `m` and `e`
    m = h.amax(1, keepdim=True)   a root, as every reduction is
    e = (h - m).exp()             a root, since it is costly and two trees need it
    s = e.sum(1, keepdim=True)    a root
    return e / s                  a sink

A root is stored only if `grouping` then leaves it and one of its users in different kernels.

One sweep forwards finds what each value takes to compute (`_Upstream`). One backwards finds how it
is used (`_Demand`), and weighs the two. More roots are added where a tree exceeds the `limits`.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import program, traits
from fxmlir.dialects.fx.products import CONTRACTIONS
from fxmlir.dialects.fx.traits import Kind
from fxmlir.passes import space
from fxmlir.passes.aliasing import Aliasing
from fxmlir.passes.fuse import limits, products, structure
from fxmlir.passes.fuse.failures import Failures
from fxmlir.passes.layouts import Layouts
from fxmlir.passes.space import Definition, Definitions, Output

_CHEAP = 8  # the most work, in additions, that is repeated rather than shared
_WORTH_HOISTING = 6  # the least work that is not repeated along a broadcast
_WORTH_HOISTING_A_SCALE = 14  # likewise in a weight, where a product repeats it only for each group
_FEW_ROWS = 4  # a lookup takes few if its table is so many times its size
_NEAR = 8  # views between a value and what it views
_HARMLESS_COMPLICATIONS = 3  # so few reshapes and concats cannot multiply an index by much
_LARGE = 2 << 20  # bytes
_NEVER = 1 << 62


@dataclass(eq=False)
class Tree:
    op: ir.Operation  # its sink, or the op of its root
    position: int  # of that op in the graph
    value: ir.Value  # what it computes
    device: str | None
    is_sink: bool
    inside: set[ir.Value] = field(default_factory=set)  # the values that it computes
    inputs: dict[ir.Value, None] = field(default_factory=dict)  # the roots of other trees
    tensors_read: dict[ir.Value, None] = field(default_factory=dict)

    @property
    def writes(self) -> bool:
        return self.op.name in fx.WRITES

    @property
    def results(self) -> tuple[ir.Value, ...]:
        """Its value and, for a scatter, the index."""
        return Output.of(self.op).values if self.writes else (self.value,)


@dataclass
class _Upstream:
    """What it takes to compute a value."""

    work: int  # in additions for each element, all the way back to loads and reductions
    own_work: int  # back to values that have other users too
    loads: dict[ir.Value, int]  # in bytes; kept only while the work is cheap
    next_write: int  # the position of the first later write to something that it reads


@dataclass(frozen=True)
class _Demand:
    """How the trees that need a value read it."""

    last_use: int  # the position of the last of them
    # Identifies one tree and the changes of index between it and the value. None if there are
    # several, so that the value would be computed more than once.
    path: int | None
    is_broadcast: bool = False  # whether a broadcast lies on any path
    is_weight: bool = False  # whether each path ends as a product's right operand, or in a lookup

    def merged(self, other: _Demand) -> _Demand:
        path = self.path if self.path == other.path else None
        last_use, is_weight = max(self.last_use, other.last_use), self.is_weight and other.is_weight
        return _Demand(last_use, path, self.is_broadcast or other.is_broadcast, is_weight)

    def through(self, user: Definition, operand: int) -> _Demand:
        """The demand on an operand, given this one on its user."""
        if user.traits.is_product:
            return replace(self, is_weight=operand == 1)
        if user.traits.kind not in (Kind.INDEX_MAP, Kind.LOOKUP):
            return self
        path = None if self.path is None else hash((self.path, id(user), operand))
        is_broadcast = self.is_broadcast or user.name == "fx.broadcast"
        return _Demand(self.last_use, path, is_broadcast, self.is_weight)


class _TreeSize(NamedTuple):
    """Generators count as neither."""

    ops: int
    tensors: int

    @property
    def fits(self) -> bool:
        return self.ops <= limits.TREE_OPS and self.tensors <= limits.TREE_TENSORS


def _value_operands(definition: Definition) -> tuple[ir.Value, ...]:
    return () if definition.traits.is_load else definition.operands


def _viewed(definition: Definition, definitions: Definitions) -> ir.Value | None:
    """The operand that it is a view of. A pad counts as one, and so does a gather by an iota."""
    if definition.traits.is_index_map:
        return definition.operands[0]
    if definition.name == "fx.gather":
        table, index = definition.operands
        return table if definitions[index].name == "fx.iota" else None
    if definition.name == "fx.concat":
        pieces = [x for x in definition.operands if definitions[x].name != "fx.constant"]
        return pieces[0] if len(pieces) == 1 else None
    return None


def _is_free(definition: Definition, definitions: Definitions) -> bool:
    """Whether storing its result could never beat storing its operand."""
    if definition.traits.converts:
        return definitions[definition.operands[0]].type.dtype.bytes <= definition.type.dtype.bytes
    return definition.traits.is_load or _viewed(definition, definitions) is not None


class Forest:
    """The trees of one graph."""

    def __init__(
        self, function: ir.Operation, settings: program.Settings, failures: Failures
    ) -> None:
        self.failures = failures
        self.settings, self.aliasing = settings, Aliasing(function)
        self.body = ops.children(function)
        self.positions = {r: at for at, op in enumerate(self.body) for r in op.results}
        self.definitions = Definitions()
        self._layouts = Layouts(self.definitions, settings)
        self.trees: dict[ir.Operation, Tree] = {}
        self.roots: dict[ir.Value, Tree] = {}
        self.consumers: dict[ir.Value, list[Tree]] = defaultdict(list)  # of each root
        self.costs: dict[Hashable, float] = {}  # of groups, by their structure
        self._within_limits: set[Hashable] = set()  # the structures of trees that need no cut
        self._writes: dict[Hashable, list[int]] = defaultdict(list)  # the positions, by storage
        for position, op in enumerate(self.body):
            for storage in self.aliasing.writes(op):
                self._writes[storage].append(position)
        self._scores = products.scores(self.body, self.definitions)
        self._recomputed = products.recomputed(self.body, self.definitions)
        self._running_sums = set(
            filter(self.is_large, products.running_sums(self.body, self.definitions))
        )
        upstream = self._look_upstream()
        self._cut(upstream)
        if self._cut_large_trees(upstream):
            self._cut(upstream)  # the pieces may now share costly values
        for op in reversed(self.body):  # a cut adds a tree further up
            if op in self.trees:
                self._cut_long_indices(self.trees[op])
        for tree in self.trees.values():
            self._collect(tree)
            for value in tree.inputs:
                self.consumers[value].append(tree)

    def bytes_of(self, type_: Tensor) -> int:
        return self.settings.typical(type_.numel) * type_.dtype.bytes

    def is_large(self, value: ir.Value) -> bool:
        """Whether it is worth a launch to free it early."""
        return self.bytes_of(self.definitions[value].type) >= _LARGE

    def is_last_store(self, sink: Tree) -> bool:
        """Whether its tensor holds its value for good."""
        written_at = self._writes[self.aliasing.storage(program.stored_to(sink.op))]
        return sink.op.name != "fx.scatter" and max(written_at, default=0) <= sink.position

    def _look_upstream(self) -> dict[ir.Value, _Upstream]:
        found: dict[ir.Value, _Upstream] = {}
        uses: dict[ir.Value, int] = {}
        for position, op in enumerate(self.body):
            if not traits.is_primitive(op.name):
                continue
            value = op.result
            definition = self.definitions[value]
            uses[value] = sum(1 for _ in value.uses)
            entry = found[value] = _Upstream(0, 0, {}, _NEVER)
            if definition.traits.is_load or (definition.traits.folds and value not in self._scores):
                entry.loads = {value: self.bytes_of(definition.type)}
                if definition.traits.is_load:
                    written_at = self._writes[self.aliasing.storage(definition.operands[0])]
                    if (later := bisect.bisect(written_at, position)) < len(written_at):
                        entry.next_write = written_at[later]
                continue
            entry.work = entry.own_work = definition.traits.cost
            for operand in dict.fromkeys(definition.operands):
                source = found[operand]
                entry.work = min(entry.work + source.work, _NEVER)
                entry.own_work += source.own_work if uses[operand] == 1 else 0
                entry.loads |= source.loads if entry.work <= _CHEAP else {}
                if source.next_write > position:  # otherwise the operand becomes a root
                    entry.next_write = min(entry.next_write, source.next_write)
        return found

    def _add_root(self, value: ir.Value) -> Tree:
        op = self.definitions[value].op
        device = attributes.get(op, program.DEVICE)
        tree = Tree(op, self.positions[value], value, device, is_sink=False)
        self.trees[op] = self.roots[value] = tree
        return tree

    def _cut(self, upstream: dict[ir.Value, _Upstream]) -> None:
        """Walks from users to operands, and adds the roots that are worth having."""
        demands: dict[ir.Value, _Demand] = {}
        forced = {*self.roots, *self._running_sums}
        next_visible_write = _NEVER

        def ask(value: ir.Value, demand: _Demand) -> None:
            demands[value] = demand.merged(demands.get(value, demand))

        for position, op in reversed(list(enumerate(self.body))):
            name = op.name
            if not self.failures.writes.isdisjoint(op.results):
                next_visible_write = position
            if traits.is_store(name):
                device = types.tensor_of(program.stored_to(op)).device
                tree = self.trees[op] = Tree(op, position, op.operands[-1], device, is_sink=True)
                for value in tree.results:
                    ask(value, _Demand(position, path=position))
                    if self._is_stored_image(tree):
                        forced.add(value)  # so that it is read from there, and not stored twice
                    if tree.writes and self._reads_storage(value, op.operands[0]):
                        forced.add(value)  # so that it can be stored apart, if need be
            elif traits.is_primitive(name) and (demand := demands.pop(op.result, None)):
                value = op.result
                definition = self.definitions[value]
                if value in self.failures.checks and demand.last_use > next_visible_write:
                    forced.add(value)  # or it would be made only after that write
                if value in forced or self._is_root(definition, upstream[value], demand):
                    self._add_root(value)
                    demand = _Demand(position, path=position)
                if definition.traits.is_product:
                    forced.update(products.stored_operands(definition, self.definitions))
                if self._has_overlapping_windows(definition):
                    demand = replace(demand, path=None, is_weight=False)
                for i, operand in enumerate(_value_operands(definition)):
                    further = demand.through(definition, i)
                    is_table = i == 0 and self._looks_up_few_rows(definition)
                    ask(operand, replace(further, is_weight=True) if is_table else further)

    def _is_stored_image(self, sink: Tree) -> bool:
        """Whether it stores a view of a convolution's product just as other trees would."""
        if sink.writes or not self.has_convolutions(sink.device):
            return False
        source = self.definitions[sink.value]
        while source.name in ("fx.permute", "fx.reshape"):
            source = self.definitions[source.operands[0]]
        if source.name not in CONTRACTIONS or len(list(sink.value.uses)) == 1:
            return False
        memory = types.tensor_of(sink.op.result)
        strides = self._layouts.channels_last(sink.value)
        return strides is not None and replace(memory, layout=strides).runs == memory.runs

    def _looks_up_few_rows(self, definition: Definition) -> bool:
        """As an embedding does. That is no reason to store its table, which a head may unpack."""
        if definition.name != "fx.gather":
            return False
        table, index = (self.definitions[operand] for operand in definition.operands)
        is_few = _FEW_ROWS * self.bytes_of(definition.type) <= self.bytes_of(table.type)
        return is_few and not index.traits.is_generator

    def _has_overlapping_windows(self, definition: Definition) -> bool:
        if definition.name != "fx.gather":
            return False
        table, index = (self.definitions[operand] for operand in definition.operands)
        is_window = index.name == "fx.iota" and len(index.type.shape) > 1
        return is_window and self.bytes_of(definition.type) > self.bytes_of(table.type)

    def _reads_storage(self, value: ir.Value, target: ir.Value) -> bool:
        """Whether a value might be computed straight from the storage of `target`."""
        seen, pending = {value}, [value]
        while pending and len(seen) < 4 * limits.TREE_OPS:
            definition = self.definitions[pending.pop()]
            if not definition.traits.is_load:
                pending += set(definition.operands) - seen
                seen.update(definition.operands)
            elif self.aliasing.root(definition.operands[0]) == self.aliasing.root(target):
                return True
        return bool(pending)

    def _is_root(self, definition: Definition, upstream: _Upstream, demand: _Demand) -> bool:
        if definition.traits.is_generator:
            return False
        if demand.last_use > upstream.next_write:
            return True  # by then, what it is computed from has changed
        if definition.op.result in self._scores or definition.op.result in self._recomputed:
            return False
        if definition.traits.folds:
            return True
        if _is_free(definition, self.definitions) or (demand.is_weight and not demand.is_broadcast):
            return False
        worth_hoisting = _WORTH_HOISTING_A_SCALE if demand.is_weight else _WORTH_HOISTING
        if upstream.own_work >= worth_hoisting and demand.is_broadcast:
            return True
        loaded = sum(upstream.loads.values())
        cheap = upstream.work <= _CHEAP and loaded <= self.bytes_of(definition.type)
        # A product's epilogue costs nothing, since its result would be stored otherwise.
        is_epilogue = any(self.definitions[x].name in CONTRACTIONS for x in upstream.loads)
        return demand.path is None and (is_epilogue or not cheap)

    def _is_loaded(self, value: ir.Value) -> bool:
        return value in self.roots or self.definitions[value].traits.is_load

    def _measure(self, value: ir.Value) -> _TreeSize:
        """The size that the tree of a value would have."""
        seen, pending, tensors = {value}, [value], 0
        while pending:
            for operand in _value_operands(self.definitions[pending.pop()]):
                if operand not in seen and not self.definitions[operand].traits.is_generator:
                    seen.add(operand)
                    if self._is_loaded(operand):
                        tensors += 1
                    else:
                        pending.append(operand)
        return _TreeSize(len(seen) - tensors, tensors)

    def _computed_operands(self, value: ir.Value) -> list[ir.Value]:
        operands = _value_operands(self.definitions[value])
        varying = (v for v in operands if not self.definitions[v].traits.is_generator)
        return [operand for operand in varying if not self._is_loaded(operand)]

    def _worth_storing(self, value: ir.Value) -> ir.Value:
        """What a value is a view or a widening of, if that is near. Otherwise the value itself."""
        source = value
        for _ in range(_NEAR):
            if not _is_free(self.definitions[source], self.definitions):
                return source
            source = next(iter(self._computed_operands(source)), source)
        return value

    def _cut_large_trees(self, values: Iterable[ir.Value]) -> bool:
        """Walks from operands to users, and cuts off the largest operand of a tree that is full.

        So a long sum is cut along its spine, and each term stays with its addition.
        Returns whether it cut anything.
        """
        before = len(self.roots)
        estimates: dict[ir.Value, _TreeSize] = {}  # of `_measure`, and never less
        for value in values:
            operands = set(_value_operands(self.definitions[value]))
            parts = [_TreeSize(0, 1) if self._is_loaded(v) else estimates[v] for v in operands]
            size = _TreeSize(1 + sum(p.ops for p in parts), sum(p.tensors for p in parts))
            while not size.fits and not (size := self._measure(value)).fits:
                largest = max(self._computed_operands(value), key=self._measure)
                self._add_root(self._worth_storing(largest))
            estimates[value] = size
        return len(self.roots) > before

    def _collect(self, tree: Tree) -> None:
        """Finds what a tree computes and loads, given the roots that there are now."""
        tree.inside, tree.inputs, tree.tensors_read = set(), {}, {}
        pending = list(tree.results)
        while pending:
            value = pending.pop()
            if self.roots.get(value, tree) is not tree:
                tree.inputs[value] = None
            elif value not in tree.inside:
                tree.inside.add(value)
                definition = self.definitions[value]
                if definition.traits.is_load:
                    tree.tensors_read[definition.operands[0]] = None
                else:
                    pending += definition.operands

    def _cut_long_indices(self, tree: Tree) -> None:
        """Plans a tree on its own, and cuts it wherever that exceeds a limit."""
        outputs = [Output(value, self.definitions[value].type) for value in tree.results]
        while True:
            self._collect(tree)
            rows = (self.definitions[value].traits for value in tree.inside)
            if sum(row.complicates_index for row in rows) <= _HARMLESS_COMPLICATIONS:
                return
            subgraph = self.subgraph(tree.inside, tree.device)
            key = structure.key(subgraph, outputs, structure.numbered(subgraph, outputs))
            try:
                if key not in self._within_limits:
                    space.plan(subgraph, outputs, limits.check)
                    self._within_limits.add(key)
                return
            except limits.Exceeded as excess:
                self._add_root(excess.value)

    def subgraph(self, inside: Container[ir.Value], device: str | None) -> space.Subgraph:
        """For planning these values as one kernel."""
        settings, target = self.settings, self.settings.target_of(device)
        return space.Subgraph(
            self.definitions, inside, self.layout, settings.ranges, settings.typical, target
        )

    def has_convolutions(self, device: str | None) -> bool:
        """Whether those on this device are kernels of ours."""
        is_cpu = self.settings.target_of(device).processor == "cpu"
        return is_cpu and self.settings.products == "fused"

    def channels_last(self, value: ir.Value) -> types.Shape | None:
        """The strides of a root that lies between the convolutions of a CPU's network."""
        is_ours = self.has_convolutions(self.roots[value].device)
        return self._layouts.channels_last(value) if is_ours else None

    def layout(self, value: ir.Value) -> Tensor:
        """How a root is stored if it must be: like a tensor of its shape that it comes from."""
        type_, source = self.definitions[value].type, self.definitions[value]
        if strides := self.channels_last(value):
            return Tensor(type_.shape, type_.dtype, strides, self.roots[value].device)
        for _ in range(limits.TREE_OPS):
            if source.traits.is_load:
                memory = types.tensor_of(source.operands[0])
                layout = memory.layout if memory.is_dense else None
                break
            operands = (self.definitions[operand] for operand in source.operands)
            alike = (d for d in operands if d.type.shape == type_.shape)
            unmoved = (d for d in alike if d.traits.kind not in (Kind.INDEX_MAP, Kind.GENERATOR))
            found = next(unmoved, None)
            if found is None:
                layout = None
                break
            source = found
        else:
            layout = None
        return Tensor(type_.shape, type_.dtype, layout, self.roots[value].device)
