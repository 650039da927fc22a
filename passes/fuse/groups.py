"""A group: trees that are to be one kernel. What it loads, what it stores and what it costs."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.locks import cached_property
from fxmlir.passes import space
from fxmlir.passes.fuse import cost, limits, products, stencils, structure
from fxmlir.passes.fuse.trees import Forest, Tree
from fxmlir.passes.space import Illegal, Output, checks

_SHRINKS = 4  # how many times less than it reads a group must make, to count as making little
_MEMORY_WORTH = 4  # freeing a byte early counts as saving the time to move so many


@dataclass(frozen=True)
class Boundary:
    """Why the root of another tree was not merged into a group that needs it."""

    value: ir.Value
    reason: str


@dataclass(eq=False)
class Group:
    forest: Forest
    trees: list[Tree]
    views: list[ir.Operation] = field(default_factory=list)  # of its results; they run after it
    boundaries: list[Boundary] = field(default_factory=list)
    why_placed: str = ""  # for a consumer that comes too late

    @property
    def device(self) -> str | None:
        return self.trees[0].device

    @cached_property
    def inside(self) -> set[ir.Value]:
        """The values that it computes."""
        return set().union(*(tree.inside for tree in self.trees))

    @cached_property
    def products(self) -> list[ir.Operation]:
        definitions = map(self.forest.definitions.__getitem__, self.inside)
        return [definition.op for definition in definitions if definition.traits.is_product]

    @property
    def writes(self) -> bool:
        return any(tree.writes for tree in self.trees)

    @cached_property
    def checks(self) -> set[ir.Value]:
        """Those that must keep their place among visible writes."""
        return self.inside & self.forest.failures.checks

    @cached_property
    def writes_visibly(self) -> bool:
        """Whether it has a write that must keep its place among checks."""
        return any(tree.op.result in self.forest.failures.writes for tree in self.trees)

    @cached_property
    def inputs(self) -> list[ir.Value]:
        """The roots that other groups compute for it."""
        return list({v: None for tree in self.trees for v in tree.inputs if v not in self.inside})

    @cached_property
    def tensors_read(self) -> list[ir.Value]:
        return list({value: None for tree in self.trees for value in tree.tensors_read})

    @cached_property
    def storages_read(self) -> set[Hashable]:
        return set(map(self.forest.aliasing.storage, self.tensors_read))

    @cached_property
    def outputs(self) -> dict[Tree, Output]:
        """Its sinks, and each root that another group needs and that no sink holds."""
        found = {}
        for tree in self.trees:
            if tree.is_sink:
                found[tree] = Output.of(tree.op)
            elif self.is_wanted_elsewhere(tree) and self.sink_holding(tree.value) is None:
                found[tree] = Output(tree.value, self.forest.layout(tree.value))
        return found

    @cached_property
    def frees_memory(self) -> bool:
        """Whether it should not wait: it makes little of much, or a result of no less."""
        forest = self.forest
        read = sum(forest.bytes_of(types.tensor_of(x)) for x in (*self.inputs, *self.tensors_read))
        made = sum(forest.bytes_of(output.type) for output in self.outputs.values())
        is_worth_a_launch = _MEMORY_WORTH * read >= self.subgraph.target.launch_cost
        users = (user for tree in self.outputs for user in ops.users(tree.op.result))
        is_returned = all(user.name == "func.return" for user in users)
        return is_worth_a_launch and made * (1 if is_returned else _SHRINKS) <= read

    def is_wanted_elsewhere(self, tree: Tree) -> bool:
        return not tree.is_sink and any(
            t not in self.trees for t in self.forest.consumers[tree.value]
        )

    def sink_holding(self, value: ir.Value) -> Tree | None:
        """One that stores a value where nothing overwrites it, so that others can load it."""
        sinks = (tree for tree in self.trees if tree.is_sink and tree.value == value)
        if self.forest.channels_last(value):  # its readers would be slow in another layout
            runs = self.forest.layout(value).runs
            sinks = (tree for tree in sinks if Output.of(tree.op).type.runs == runs)
        return next(filter(self.forest.is_last_store, sinks), None)

    @cached_property
    def subgraph(self) -> space.Subgraph:
        return self.forest.subgraph(self.inside, self.device)

    @cached_property
    def values(self) -> dict[ir.Value, int]:
        """Its values and inputs, each with its place in the kernel."""
        return structure.numbered(self.subgraph, self.outputs.values())

    def _chained_reductions(self) -> int:
        """The length of the longest chain in which each reduction needs the one before it.

        The rounds of a top-k, which are on integers and add little code, do not count.
        """
        depth: dict[ir.Value, int] = {}
        for value in self.values:
            definition = self.forest.definitions[value]
            is_round = definition.attrs.get("kind") == "max" and not definition.type.dtype.is_float
            reduces = value in self.inside and definition.traits.reduces and not is_round
            operands = structure.operands(self.subgraph, value)
            depth[value] = reduces + max(map(depth.__getitem__, operands), default=0)
        return max(depth.values(), default=0)

    def _check_merge(self) -> None:
        """Raises for what can be seen to rule out one kernel without planning its loops."""
        tensors = len(self.inputs) + len(self.tensors_read) + len(self.outputs)
        too_many = tensors > limits.GROUP_TENSORS or len(self.inside) > limits.GROUP_OPS
        if too_many or self._chained_reductions() > limits.GROUP_CHAINED_REDUCTIONS:
            raise Illegal(limits.TOO_LARGE)
        if self.writes_visibly and any(map(self.subgraph.needs_a_fold, self.checks)):
            raise Illegal("a check of a reduction's result must pass before anything is written")
        root = self.forest.aliasing.root
        for target in (o.target for o in self.outputs.values() if o.target is not None):
            if any(v != target and root(v) == root(target) for v in self.tensors_read):
                raise Illegal("it would overwrite elements that are still to be read")

    @cached_property
    def cost(self) -> float:
        """Raises `Illegal` if its trees cannot be one kernel."""
        forest, is_merged = self.forest, len(self.trees) > 1
        if is_merged:
            self._check_merge()
        subgraph, outputs = self.subgraph, list(self.outputs.values())
        if (key := structure.key(subgraph, outputs, self.values)) in forest.costs:
            return forest.costs[key]
        try:
            spaces = space.plan(subgraph, outputs, limits.check)
        except limits.Exceeded as excess:
            raise Illegal(str(excess)) from None
        if is_merged and sum(len(s.unique_points()) for s in spaces) > limits.GROUP_POINTS:
            raise Illegal(limits.TOO_LARGE)
        if is_merged and self.products:
            products.check(spaces, self.forest.roots)
        if is_merged and forest.has_convolutions(self.device):
            stencils.check(spaces)
        for check in checks.missed_by(spaces, outputs):
            spaces += space.plan(subgraph, [checks.only_checking(check, outputs, subgraph)])
        forest.costs[key] = cost.kernel(spaces, subgraph.target)
        return forest.costs[key]
