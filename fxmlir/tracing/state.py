"""What a traced call does to Python state, which export would drop without a word.

| a call that | is |
|---|---|
| assigns a buffer a tensor of the same type | kept, as a write to that buffer |
| changes a dict, a list or an object among its arguments | kept, as an `Update` |
| leaves a tensor on its model, which the next call does not read | kept likewise |
| changes anything else | refused, unless calling again does just the same |
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxmlir import torch_internals
from fxmlir.runtime.module.updates import Update
from fxmlir.tracing.holders import Holder, describe

ABSENT = object()  # as the value of a key that a holder lacks
_NUMBERS_AND_TEXT = (bool, int, float, complex, str, bytes)


class DroppedState(RuntimeError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}, which a compiled module would not do. Keep that state in a buffer of a fixed "
            'shape or return it, or use torch.compile(backend="fxmlir"), which runs such Python'
        )


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _NUMBERS_AND_TEXT) and a == b)


@dataclass(frozen=True)
class Change:
    holder: Holder
    key: Any
    old: Any
    new: Any

    def __str__(self) -> str:
        return describe(self.holder.path_to(self.key))

    @property
    def current(self) -> Any:
        return self.holder.contents().get(self.key, ABSENT)


class Snapshot:
    def __init__(self, holders: Sequence[Holder]) -> None:
        self._before = [(holder, holder.contents()) for holder in holders]

    def changes(self) -> list[Change]:
        found = []
        for holder, before in self._before:
            after = holder.contents()
            for key in before | after:
                change = Change(holder, key, before.get(key, ABSENT), after.get(key, ABSENT))
                if not is_same(change.old, change.new):
                    found.append(change)
        return found

    def restore(self) -> None:
        changed = {change.holder for change in self.changes()}
        for holder, before in self._before:
            if holder in changed:
                holder.restore(before)


def _type_of(x: Any) -> Any:
    is_tensor = isinstance(x, torch.Tensor)
    return (tuple(map(str, x.shape)), x.dtype, x.device) if is_tensor else None


def write_assigned_buffers(
    changes: Sequence[Change], modules: Sequence[torch.nn.Module], outputs: Any
) -> tuple[list[Change], Any]:
    """Turns `self.total = new` into `self.total.copy_(new)`. Gives the other changes, and outputs.

    Assigning leaves the old tensor as it was, so whatever still needs that is copied first.
    """
    owners = {id(torch_internals.buffers_of(module)): module for module in modules}
    assigned = [
        change
        for change in changes
        if id(change.holder.target) in owners
        and _type_of(change.old) is not None
        and _type_of(change.old) == _type_of(change.new)
    ]
    if not assigned:
        return list(changes), outputs
    overwritten = {torch_internals.storage_id(change.old) for change in assigned}

    def spared(x: Any) -> Any:
        is_hit = isinstance(x, torch.Tensor) and torch_internals.storage_id(x) in overwritten
        return x.clone() if is_hit else x

    outputs, values = torch_internals.tree_map(spared, (outputs, [c.new for c in assigned]))
    for change, value in zip(assigned, values, strict=True):
        change.old.copy_(value.detach() if value.requires_grad else value)
        setattr(owners[id(change.holder.target)], change.key, change.old)
    kept = set(map(id, assigned))
    return [change for change in changes if id(change) not in kept], outputs


def _can_be_returned(value: Any) -> bool:
    kinds = (torch.Tensor, torch.SymInt, type(None), bool, int, float, str)
    return all(isinstance(leaf, kinds) for leaf in torch_internals.tree_leaves(value))


def as_left_value(change: Change) -> Update:
    if not isinstance(change.holder.target, dict) or not _can_be_returned(change.new):
        raise DroppedState(f"the call stores a tensor in {change}")
    return Update((("attribute", str(change)),), "leave")


def as_updates(changes: Sequence[Change], names: Sequence[str]) -> list[tuple[Update, Any]]:
    """For changes whose paths start at `(args, kwargs)`. `names` are of the positional ones."""
    found: dict[Update, Any] = {}
    for change in changes:
        holder = change.holder
        if isinstance(holder.target, dict):
            is_deleted = change.new is ABSENT
            update = Update(holder.path_to(change.key), "delete" if is_deleted else "set")
            value = None if is_deleted else change.new
        else:
            update = Update(holder.path, "refill")
            value = list(holder.contents().values())
        has_plain_keys = all(type(key) in (str, int) for _, key in update.path)
        if not (
            has_plain_keys and isinstance(holder.target, dict | list) and _can_be_returned(value)
        ):
            (_, is_keyword), (_, key), *rest = holder.path_to(change.key)
            name = key if is_keyword else names[key] if key < len(names) else f"args[{key}]"
            where = describe((("attribute", name), *rest))
            raise DroppedState(f"the call changes {where}")
        found[update] = value
    return list(found.items())
