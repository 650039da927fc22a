"""Merges trees into groups, and orders the groups among the native ops.

Native ops keep their order. A group stays *open*, and can grow, until a native op needs its result
or overwrites its input; it is then *placed* just before that op. So no group can straddle a native
op, and cycles need checking only among the few that are open. With a tree for each of `a` to `d`:

                      open groups    order so far
    a = x.sum(1)      {a}
    b = a.exp()       {a, b}                          merged with its producer
    c = x.amax(1)     {a, b} {c}
    m = b @ c                        {a, b, c}, mm    siblings, as both read x: one launch
    d = m * a         {d}            {a, b, c}, mm    too late to join the group of `a`
"""

from __future__ import annotations

from collections.abc import Iterable

from fxmlir.dialects.core import attributes
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native, traits
from fxmlir.passes.fuse import launches, limits
from fxmlir.passes.fuse.groups import Boundary, Group
from fxmlir.passes.fuse.trees import Forest, Tree
from fxmlir.passes.space import Illegal

_GROWING = 4  # the newest open groups, whose consumers may be just about to come
# Why a group was placed, as a consumer that comes too late tells it.
_FOR_NATIVE_OP = "a native op runs after its producer"
_FOR_PRODUCT = "a matrix product runs after its producer"
_FOR_MEMORY = "its producer had to finish before a kernel used a stored tensor"
_FOR_WRITE = "its producer had to finish before a write"
_FOR_ROOM = "too many other kernels come between it and its producer"


class _Grouper:
    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        self.order: list[ir.Operation | Group] = []
        self.open: list[Group] = []
        self.group_of: dict[Tree, Group] = {}
        self.stored_by: dict[ir.Value, Tree] = {}  # tensors and tokens that wait for this tree
        self.writes_before: dict[Tree, list[Tree]] = {}  # a tree of each group that a check follows

    def open_groups(self, trees: Iterable[Tree]) -> list[Group]:
        groups = {self.group_of[tree] for tree in trees}
        return [group for group in self.open if group in groups]

    def earlier_writes(self, group: Group) -> list[Tree]:
        return [write for tree in group.trees for write in self.writes_before.get(tree, ())]

    def producers(self, group: Group) -> list[Group]:
        """The open groups that compute its inputs, or whose writes come before its checks."""
        roots = (self.forest.roots[value] for value in group.inputs)
        return self.open_groups([*roots, *self.earlier_writes(group)])

    def groups_storing(self, tensors: Iterable[ir.Value]) -> list[Group]:
        """The open groups that must run before these tensors exist."""
        return self.open_groups(self.stored_by[t] for t in tensors if t in self.stored_by)

    def ancestors(self, groups: Iterable[Group]) -> set[Group]:
        found: set[Group] = set()
        frontier = list(groups)
        while frontier:
            fresh = set(self.producers(frontier.pop())) - found
            found |= fresh
            frontier += fresh
        return found

    def merge(self, a: Group, b: Group) -> Group:
        """Replaces two groups with one, or raises the reason not to."""
        if a.device != b.device:
            raise Illegal("they are on different devices")
        if any(self.group_of[w] in (a, b) for g in (a, b) for w in self.earlier_writes(g)):
            raise Illegal("a write must be done before a later check can fail")
        others = {*self.producers(a), *self.producers(b)} - {a, b}
        if not self.ancestors(others).isdisjoint((a, b)):
            raise Illegal("another kernel must run between them")
        trees = sorted(a.trees + b.trees, key=lambda tree: tree.position)
        merged = Group(self.forest, trees, a.views + b.views, a.boundaries + b.boundaries)
        if merged.cost > a.cost + b.cost:
            raise Illegal(
                "one kernel would repeat more work than the launch and bytes that it saves"
            )
        self.open = [group for group in self.open if group not in (a, b)] + [merged]
        self.group_of.update(dict.fromkeys(trees, merged))
        return merged

    def add(self, tree: Tree) -> None:
        """Opens a group for a tree, and merges its producers into it, the latest first."""
        group = Group(self.forest, [tree])
        writes = self.forest.aliasing.writes(tree.op)
        self.place_with_siblings(
            self.groups_storing([*tree.tensors_read, *native.written(tree.op)]), _FOR_MEMORY
        )
        if not tree.is_sink and traits.of(tree.op.name).is_product:
            self.place_before_product(group)
        feeding = self.producers(group)
        self.place_with_siblings(
            [g for g in self.open if g.storages_read & writes and g not in feeding], _FOR_WRITE
        )
        if group.writes_visibly:  # a check that feeds it runs first, even if the two are merged
            checking = [g for g in self.open if g.checks and g not in feeding]
            self.place_with_siblings(checking, _FOR_WRITE)
        if group.checks:
            self.writes_before[tree] = [g.trees[0] for g in self.open if g.writes_visibly]
        self.open.append(group)
        self.group_of[tree] = group
        folds = (value for value in tree.inputs if self.forest.definitions[value].traits.folds)
        folded = len({frozenset(self.forest.roots[value].tensors_read) for value in folds})
        for value in sorted(tree.inputs, key=lambda v: -self.forest.roots[v].position):
            producer = self.group_of[self.forest.roots[value]]
            if producer not in self.open:
                group.boundaries.append(Boundary(value, producer.why_placed))
            elif folded > limits.GATHERED_REDUCTIONS:
                group.boundaries.append(Boundary(value, "it gathers many tensors' reductions"))
            elif producer is not group:
                try:
                    group = self.merge(producer, group)
                except Illegal as reason:
                    group.boundaries.append(Boundary(value, str(reason)))
        for other in list(self.open) if tree.op.name == "fx.attend" else ():
            if other is not group and not set(other.products).isdisjoint(group.products):
                group = self.merge_siblings(other, group) or group  # they compute the same scores
        if tree.is_sink:
            self.stored_by[tree.op.result] = tree
        if len(self.open) > limits.OPEN_GROUPS:
            self.place_oldest()

    def place_before_product(self, product: Group) -> None:
        """Keeps products in the graph's order, so that layers are cut alike and values die soon.

        Its producers cannot share its loops, and a finished product has nothing to wait for. If it
        is large, neither should a group wait that keeps another large value in memory.
        """
        is_large = self.forest.is_large
        adds_much = is_large(product.trees[0].value)

        def is_due(group: Group) -> bool:
            if adds_much and any(is_large(x) and x not in product.inputs for x in group.inputs):
                return True
            if group.products and self.read_alike(group, product):
                return False  # they may share a launch
            return (bool(group.products) or group.frees_memory) and self.is_complete(group)

        producers = self.producers(product)
        self.place_with_siblings(
            [g for g in self.open if g in producers or is_due(g)], _FOR_PRODUCT
        )

    def place_oldest(self) -> None:
        """Makes room. Its siblings, which may all wait for one late consumer, share its launch."""
        before, oldest = list(self.open), self.open[0]
        siblings = [g for g in before[1:-_GROWING] if self.are_siblings(oldest, g)]
        for group in self.merge_neighbours([oldest, *siblings]):
            if group is oldest or group not in before:
                self.place(group, _FOR_ROOM)

    def merge_neighbours(self, groups: list[Group]) -> list[Group]:
        """Merges neighbours by halves, so that few of the groups that it plans are large."""
        if len(groups) == 1:
            return groups
        half = len(groups) // 2
        (*left, a), (b, *right) = (
            self.merge_neighbours(groups[:half]),
            self.merge_neighbours(groups[half:]),
        )
        merged = self.merge_siblings(a, b)
        return [*left, *([a, b] if merged is None else [merged]), *right]

    def merge_siblings(self, a: Group, b: Group) -> Group | None:
        """Merges two siblings, if neither feeds the other and one launch gains."""
        if a.writes or b.writes:  # `launches` joins those
            return None
        if a in self.producers(b) or b in self.producers(a) or not self.are_siblings(a, b):
            return None
        try:
            return self.merge(a, b)
        except Illegal:
            return None

    def is_complete(self, group: Group) -> bool:
        """Whether no tree that is still to come could join it as a consumer."""
        consumers = (self.forest.consumers[t.value] for t in group.trees if not t.is_sink)
        return all(tree in self.group_of for trees in consumers for tree in trees)

    def are_siblings(self, a: Group, b: Group) -> bool:
        """Whether they read the same tensor, or make tensors of like shape."""
        shapes = [
            {(len(o.type.shape), o.type.shape[-1:]) for o in g.outputs.values()} for g in (a, b)
        ]
        return self.read_alike(a, b) or bool(shapes[0] & shapes[1] - {(0, ())})

    def read_alike(self, a: Group, b: Group) -> bool:
        return not {*a.tensors_read, *a.inputs}.isdisjoint((*b.tensors_read, *b.inputs))

    def place_with_siblings(self, groups: list[Group], why: str) -> None:
        """Places groups, each in one launch with whatever siblings are ready."""
        for first in (group.trees[0] for group in groups):
            group = self.group_of[first]
            for other in list(self.open) if group in self.open else ():
                wanted = other in groups or self.is_complete(other)
                if other is not group and other in self.open and wanted:
                    group = self.merge_siblings(group, other) or group
            self.place(group, why)

    def place(self, group: Group, why: str) -> None:
        if group in self.open:
            for producer in self.producers(group):
                self.place(producer, why)
            group.why_placed = why
            self.open.remove(group)
            self.order.append(group)

    def visit(self, op: ir.Operation) -> None:
        """Places a native op, or lets a view wait with the group that makes its tensor."""
        storing = self.groups_storing(op.operands)
        if len(storing) == 1 and (native.is_view(op) or op.name == "fx.after"):
            storing[0].views.append(op)
            self.stored_by[op.result] = storing[0].trees[0]
            return
        writes = self.forest.aliasing.writes(op)
        everything = op.name == "func.return" or attributes.get(op, native.EFFECT) == native.UNKNOWN
        due = [g for g in self.open if everything or g in storing or g.storages_read & writes]
        if not launches.is_free(op):  # it may fail, and then the writes before it are done
            due += [group for group in self.open if group.writes and group not in due]
            due += [g for g in self.open if g not in due and g.frees_memory and self.is_complete(g)]
        if not self.forest.failures.writes.isdisjoint(op.results):
            due += [group for group in self.open if group.checks and group not in due]
        self.place_with_siblings(due, _FOR_NATIVE_OP)
        self.order.append(op)


def group(forest: Forest) -> list[ir.Operation | Group]:
    """The native ops and the groups of a graph, in the order in which they are to run.

    The `views` of a group are not listed. They are to follow it.
    """
    grouper = _Grouper(forest)
    for op in forest.body:
        if op in forest.trees:
            grouper.add(forest.trees[op])
        elif not traits.is_primitive(op.name):
            grouper.visit(op)
    return grouper.order
