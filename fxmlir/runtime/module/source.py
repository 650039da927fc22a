"""Has a compiled module follow the model that it came from, when that gets other weights.

`load_state_dict(..., assign=True)` and `layer.weight = ...` replace entries of the model's tables,
of which the compiled module has copies. Each call compares the entries with what they last were.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule
from torch.nn import Module

from fxmlir import torch_internals, weights
from fxmlir.dialects.core.locks import ForkSafeLock
from fxmlir.freezing import watches

KEY = "fxmlir_source"  # in a module's `meta`
_lock = ForkSafeLock()


@dataclass(frozen=True)
class Entry:
    table: Any  # a dict or a list
    key: Any
    value: Any  # a module, a tensor, or None for a parameter such as an absent bias

    def now(self) -> Entry:
        keys = self.table if isinstance(self.table, dict) else range(len(self.table))
        return Entry(self.table, self.key, self.table[self.key] if self.key in keys else None)


def _entries(prefix: str, root: Module) -> Iterator[tuple[str, Entry]]:
    for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
        for kind, table in torch_internals.attribute_tables(module):
            for key, value in list(table.items()):
                is_absent = value is None and kind == "_parameters"
                if is_absent or isinstance(value, torch.Tensor) or kind == "_modules":
                    yield f"{path}.{key}".removeprefix("."), Entry(table, key, value)


def _held(module: Module, path: str) -> Any:
    return weights.find(module, [path]).get(path)


def _put(module: Module, path: str, weight: torch.Tensor) -> None:
    """In whichever table has that path, if any does."""
    parent, _, name = path.rpartition(".")
    owner = _held(module, parent) if parent else module
    for _, table in torch_internals.attribute_tables(owner) if owner is not None else ():
        if name in table:
            table[name] = weight


def _is_same_memory(a: Any, b: Any) -> bool:
    if a is b or not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return a is b
    return torch_internals.is_plain(a) and torch_internals.is_plain(b) and a.is_set_to(b)


def _refuse(path: str, problem: str) -> NoReturn:
    raise RuntimeError(f"the model's '{path}' {problem} since it was compiled; compile it again")


class Source:
    """It holds the model's own modules weakly. Once those are gone, nothing can change."""

    def __init__(
        self,
        module: Module,
        roots: Mapping[str, Module],
        used: set[str],
        elsewhere: Mapping[str, Entry],
    ) -> None:
        """Each argument goes by paths in the module.

        `used` has those that its trace read, and `elsewhere` the constants that no root may hold.
        """
        self._module = weakref.ref(module)
        self._roots = {path: weakref.ref(root, self._forget) for path, root in roots.items()}
        self._elsewhere: dict[str, Entry] = {}
        entries = self._survey()
        self._elsewhere = {path: x for path, x in elsewhere.items() if path not in entries}
        entries |= self._elsewhere
        read = {id(entries[path].value) for path in used & entries.keys()}
        self._entries = {
            path: entry
            for path, entry in entries.items()
            if id(entry.value) in read or not isinstance(entry.value, torch.Tensor)
        }
        # A transform may have made other weights of these.
        folded = {name for watch in watches.of(module) for name in watch.names}
        derived = set()
        for path in used & entries.keys():
            weight = entries[path].value
            if path in folded or not _is_same_memory(_held(module, path), weight):
                derived.add(id(weight))
        self._derived = {path for path, entry in entries.items() if id(entry.value) in derived}
        parts = (part for root in roots.values() for part in root.modules())
        self._nested = [weakref.ref(part) for part in parts if of(part)]  # compiled modules
        self._index()

    def _survey(self) -> dict[str, Entry]:
        roots = ((path, reference()) for path, reference in self._roots.items())
        found = dict(itertools.chain(*(_entries(path, r) for path, r in roots if r is not None)))
        self._elsewhere = {path: entry.now() for path, entry in self._elsewhere.items()}
        return found | self._elsewhere

    def _index(self) -> None:
        entries = self._entries.values()
        self.last = (
            [entry.table for entry in entries],
            [entry.key for entry in entries],
            [entry.value for entry in entries],
        )

    def _forget(self, gone: weakref.ref[Module]) -> None:
        prefix = next(path for path, reference in self._roots.items() if reference is gone)
        start = f"{prefix}." if prefix else ""
        self._entries = {p: e for p, e in self._entries.items() if not p.startswith(start)}
        self._elsewhere = {p: e for p, e in self._elsewhere.items() if p in self._entries}
        self._index()

    @property
    def is_empty(self) -> bool:
        """Whether the model has nothing that could be replaced."""
        return not (self._entries or self._nested)

    def follow(self, module: Module) -> None:
        for reference in self._nested:
            if (part := reference()) is not None:
                follow(part)
        tables, keys, values = self.last
        try:
            if all(map(operator.is_, map(operator.getitem, tables, keys), values)):
                return
        except LookupError:
            pass
        with _lock:
            self._update(module)

    def has_changed(self) -> bool:
        """Dynamo can trace this, and so guards on each entry."""
        entries = zip(*self.last, strict=True)
        return any([table[key] is not value for table, key, value in entries])  # noqa: C419

    def _update(self, module: Module) -> None:
        now = self._survey()
        if any(isinstance(entry.value, torch_internals.FakeTensor) for entry in now.values()):
            return  # another thread is exporting the model, and will put its weights back
        tied: dict[int, Any] = {}
        for path, entry in self._entries.items():
            new = now[path].value if path in now else None
            if new is not entry.value:
                self._check_replacement(module, path, entry.value, new)
            is_weight = isinstance(entry.value, torch.Tensor)
            if is_weight and not _is_same_memory(tied.setdefault(id(entry.value), new), new):
                _refuse(path, "has stopped being tied to another weight")
        for path, entry in self._entries.items():
            if isinstance(entry.value, torch.Tensor) and now[path].value is not entry.value:
                weight = now[path].value
                _put(module, path, weight.detach() if path in self._elsewhere else weight)
        self._entries = {path: now[path] for path in self._entries if path in now}
        self._index()

    def _check_replacement(self, module: Module, path: str, old: Any, new: Any) -> None:
        if path in self._derived:
            folded_by = next((w.folded_by for w in watches.of(module)), "a transform")
            raise watches.changed_after_folding([path], folded_by)
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                _refuse(path, f"has become {new.dtype}{list(new.shape)}")
        elif type(old) is not type(new) or repr(old) != repr(new):
            _refuse(path, "has been replaced by something else")

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of a module has weights of its own."""


def of(module: Module) -> Source | None:
    """A module that a transform makes of this one gets its `meta`, but does not follow."""
    meta = vars(module).get("meta")
    source = meta.get(KEY) if isinstance(meta, dict) else None
    return source if isinstance(source, Source) and source._module() is module else None


def follow(module: Module) -> None:
    if (source := of(module)) is not None:
        source.follow(module)


def follow_under_dynamo(module: GraphModule) -> None:
    """A change breaks its graph."""
    source = module.meta.get(KEY)
    if source is not None and source.has_changed():
        torch.compiler.disable(follow)(module)
