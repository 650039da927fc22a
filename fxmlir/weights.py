"""Looks up a module's weights on each call, in a few Python steps however many there are."""

import contextlib
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import getitem, is_
from typing import Any

import torch

from fxmlir import torch_internals


@dataclass
class _Attributes:
    """Stands for the table of an attribute that is in none, such as a property."""

    owner: Any

    def __getitem__(self, name: str) -> Any:
        return getattr(self.owner, name)


@dataclass
class _Entries:
    tables: list[Any] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)

    def add(self, table: Any, key: str) -> None:
        self.tables.append(table)
        self.keys.append(key)


class _Places:
    """The tables that hold the weights of one module, and the way to them from that module."""

    def __init__(self, root: torch.nn.Module, paths: Sequence[str]) -> None:
        self.root = root
        self.weights = _Entries()
        self.way = _Entries()
        self.expected: list[Any] = []  # what each entry of `way` was
        self._seen: set[tuple[int, str]] = set()
        for path in paths:
            *parents, name = path.split(".")
            owner = root
            for parent in parents:
                owner = self._through(self._table(owner, parent), parent)
            self.weights.add(self._table(owner, name), name)

    def _through(self, table: Any, key: str) -> Any:
        if (id(table), key) not in self._seen:
            self._seen.add((id(table), key))
            self.way.add(table, key)
            self.expected.append(table[key])
        return table[key]

    def _table(self, owner: Any, name: str) -> Any:
        tables = (
            torch_internals.attribute_tables(owner) if isinstance(owner, torch.nn.Module) else ()
        )
        for kind, table in tables:
            if name in table:
                return table if table is vars(owner) else self._through(vars(owner), kind)
        return _Attributes(owner)


class Weights:
    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self._places: _Places | None = None

    def of(self, root: torch.nn.Module) -> list[Any]:
        places = self._places
        if places is not None and root is places.root:
            way = places.way
            try:
                if all(map(is_, map(getitem, way.tables, way.keys), places.expected)):
                    return list(map(getitem, places.weights.tables, places.weights.keys))
            except KeyError:
                pass
        self._places = _Places(root, self.paths)
        return [operator.attrgetter(path)(root) for path in self.paths]


def find(root: torch.nn.Module, paths: Iterable[str]) -> dict[str, Any]:
    """What it has at these paths. A copy, or an archive, lacks what its graph does not read."""
    found = {}
    for path in paths:
        with contextlib.suppress(AttributeError):
            found[path] = operator.attrgetter(path)(root)
    return found
