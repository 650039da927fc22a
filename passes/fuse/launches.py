"""Gives one launch to groups that cannot share loops, as the parts of one kernel.

- Independent groups, of any sizes. Each joins the first launch that comes after all that it needs.
- A scatter, with the groups that fill its tensor before it and read that tensor after it.
- A launch of many groups, with its neighbours. For gradients that are clipped by their norm:

      the norm of each  |  the norm of those  |  the update of each      ->      one kernel

A group that hands large values to a later one takes no part, lest all such values live at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from fxmlir.dialects.core import types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native, program, views
from fxmlir.passes.aliasing import unversioned
from fxmlir.passes.fuse import limits
from fxmlir.passes.fuse.chaining import Chain
from fxmlir.passes.fuse.groups import Group

_MANY = 8  # groups
_LITTLE = 1 << 12  # elements


def is_free(op: ir.Operation) -> bool:
    """Whether it only names a tensor or a size, and so can stand anywhere after its operands."""
    if op.name in ("fx.after", "fx.size", native.PARAMETER, native.ATTRIBUTE):
        return True
    keeps_place = native.REASON in op.attributes or op.name.split(".")[1] in views.VIEW_OR_COPY
    return native.is_view(op) and not keeps_place and op.name.startswith("aten.")


@dataclass(eq=False)
class _Launch:
    groups: list[Group]
    tensors: dict[Hashable, set[ir.Value]]  # that it touches, by their storage
    stored: set[Hashable]  # the storages that it writes or makes
    kinds: set[Hashable]
    count: int  # of tensors, roughly
    is_shared: bool
    followers: list[ir.Operation] = field(default_factory=list)  # free ops

    @classmethod
    def of(cls, group: Group, *, is_shared: bool) -> _Launch:
        storage, tensors = group.forest.aliasing.storage, defaultdict(set)
        stored = [program.stored_to(tree.op) for tree in group.trees if tree.is_sink]
        for tensor in (*group.tensors_read, *stored):
            tensors[storage(tensor)].add(unversioned(tensor))
        kind = tuple(
            (group.forest.definitions[v].name, types.tensor_of(v).dtype) for v in group.values
        )
        # Checks and writes that take turns have phases of their own, and so share no code.
        turn = group if group.checks else None
        count = len(group.inputs) + len(tensors) + len(group.outputs)
        return cls([group], tensors, set(map(storage, stored)), {(kind, turn)}, count, is_shared)

    @property
    def is_wide(self) -> bool:
        """Whether it has many groups, or gathers the scalars of many, as of a table's rows."""
        read = (tensor for group in self.groups for tensor in group.tensors_read)
        return len(self.groups) >= _MANY or sum(not types.tensor_of(x).shape for x in read) >= _MANY

    def can_take(self, later: _Launch) -> bool:
        """Parts see each other's stores only through the very same tensor."""
        shared = (key for key in later.tensors if key in self.tensors)
        stored = (key for key in shared if key in self.stored or key in later.stored)
        return (
            self.groups[0].device == later.groups[0].device
            and len(self.kinds | later.kinds) <= limits.LAUNCH_KINDS
            and self.count + later.count <= limits.LAUNCH_TENSORS
            and all(len(self.tensors[key] | later.tensors[key]) == 1 for key in stored)
        )

    def take(self, later: _Launch) -> None:
        self.groups += later.groups
        self.followers += later.followers
        self.stored |= later.stored
        self.kinds |= later.kinds
        self.count += later.count
        self.is_shared &= later.is_shared
        for key, tensors in later.tensors.items():
            self.tensors[key] |= tensors


def _is_scattered_into(group: Group, storages: set[Hashable]) -> bool:
    aliasing = group.forest.aliasing
    targets = (tree.op.operands[0] for tree in group.trees if tree.op.name == "fx.scatter")
    return any(aliasing.is_local(x) and aliasing.storage(x) in storages for x in targets)


class _Region:
    """Groups and free ops, between two other ops. The launch at -1 is whatever came before."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.launches: list[_Launch] = []
        self.leading: list[ir.Operation] = []
        self.needed = {value for group in groups for value in group.inputs}
        self.read = {storage for group in groups for storage in group.storages_read}
        self.made_in: dict[ir.Value, int] = {}
        self.stored_in, self.touched_in = dict[Hashable, int](), dict[Hashable, int]()
        self.last_check = self.last_visible_write = -1

    def add_free(self, op: ir.Operation) -> None:
        at = self.made_in[op.result] = max(
            (self.made_in.get(x, -1) for x in op.operands), default=-1
        )
        (self.leading if at < 0 else self.launches[at].followers).append(op)

    def hands_on_little(self, group: Group) -> bool:
        forest = group.forest
        return all(
            forest.settings.typical(output.type.numel) <= _LITTLE
            for tree, output in group.outputs.items()
            if not tree.writes
            if tree.value in self.needed or forest.aliasing.storage(tree.op.result) in self.read
        )

    def home_of(self, own: _Launch, last_needed: int) -> int | None:
        (group,), launches = own.groups, self.launches
        earliest = max(
            0,
            self.last_check if group.writes_visibly else 0,
            self.last_visible_write if group.checks else 0,
        )
        if last_needed >= earliest and (before := launches[last_needed]).can_take(own):
            reads = (_is_scattered_into(g, group.storages_read) for g in before.groups)
            if _is_scattered_into(group, before.stored) or any(reads):
                return last_needed
        later = range(max(last_needed + 1, earliest), len(launches)) if own.is_shared else ()
        return next(
            (at for at in later if launches[at].is_shared and launches[at].can_take(own)), None
        )

    def add(self, group: Group) -> None:
        own = _Launch.of(group, is_shared=self.hands_on_little(group))
        targets = [tree.op.operands[0] for tree in group.trees if tree.writes]
        needs = [self.made_in.get(x, -1) for x in (*group.inputs, *group.tensors_read, *targets)]
        needs += (self.stored_in.get(key, -1) for key in own.tensors)
        needs += (self.touched_in.get(key, -1) for key in own.stored)
        if (at := self.home_of(own, max(needs, default=-1))) is None:
            self.launches.append(own)
            at = len(self.launches) - 1
        else:
            self.launches[at].take(own)
        if group.checks:
            self.last_check = max(self.last_check, at)
        if group.writes_visibly:
            self.last_visible_write = max(self.last_visible_write, at)
        self.made_in.update({tree.op.result: at for tree in group.trees})
        self.stored_in.update(dict.fromkeys(own.stored, at))
        self.touched_in.update({key: max(at, self.touched_in.get(key, 0)) for key in own.tensors})

    def items(self) -> Iterator[ir.Operation | Chain]:
        joined: list[_Launch] = []
        for launch in self.launches:
            last = joined[-1] if joined and joined[-1].is_shared and launch.is_shared else None
            if last and (last.is_wide or launch.is_wide) and last.can_take(launch):
                last.take(launch)
            else:
                joined.append(launch)
        yield from self.leading
        for launch in joined:
            yield from (Chain(launch.groups), *launch.followers)


def _shared(items: Sequence[ir.Operation | Chain]) -> Sequence[ir.Operation | Chain]:
    groups = [item.groups[0] for item in items if isinstance(item, Chain)]
    if len(groups) < 2:
        return items
    region = _Region(groups)
    for item in items:
        if isinstance(item, Chain):
            region.add(item.groups[0])
        else:
            region.add_free(item)
    joined = list(region.items())
    return joined if sum(isinstance(item, Chain) for item in joined) < len(groups) else items


def share_launches(order: Sequence[ir.Operation | Chain]) -> list[ir.Operation | Chain]:
    found: list[ir.Operation | Chain] = []
    region: list[ir.Operation | Chain] = []
    for item in order:
        if not item.product_nodes if isinstance(item, Chain) else is_free(item):
            region.append(item)
        else:
            found += [*_shared(region), item]
            region = []
    return found
