"""The kinds of Python object that hold state, each of which can be read as a dict and restored."""

import abc
import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

Step = tuple[str, Any]  # "item" with a key, or "attribute" with a name
Path = tuple[Step, ...]


def describe(path: Path) -> str:
    """Such as `self.cache['sum']`."""
    parts = (f"[{key!r}]" if kind == "item" else f".{key}" for kind, key in path)
    return "".join(parts).removeprefix(".")


@dataclass(frozen=True, eq=False)
class Holder(abc.ABC):
    path: Path
    target: Any
    kind: ClassVar[str] = "attribute"  # of the step to what it holds

    @abc.abstractmethod
    def contents(self) -> dict[Any, Any]: ...

    @abc.abstractmethod
    def restore(self, contents: Mapping[Any, Any]) -> None: ...

    def path_to(self, key: Any) -> Path:
        return (*self.path, (self.kind, key))


class Attributes(Holder):
    """The `__dict__` of an object, or a table of a module."""

    def contents(self) -> dict[Any, Any]:
        return dict(list(self.target.items()))

    def restore(self, contents: Mapping[Any, Any]) -> None:
        for key in self.contents().keys() - contents.keys():
            del self.target[key]
        for key, value in contents.items():
            self.target[key] = value


class Dict(Attributes):
    kind = "item"


class Items(Holder):
    """Of a list, a deque or a set."""

    kind = "item"

    def contents(self) -> dict[Any, Any]:
        items = list(self.target)
        return {x: x for x in items} if isinstance(self.target, set) else dict(enumerate(items))

    def restore(self, contents: Mapping[Any, Any]) -> None:
        self.target.clear()
        add = self.target.update if isinstance(self.target, set) else self.target.extend
        add(contents.values())


class Array(Holder):
    """NumPy's."""

    kind = "item"

    def contents(self) -> dict[Any, Any]:
        return {...: self.target.tobytes()}

    def restore(self, contents: Mapping[Any, Any]) -> None:
        self.target.flat = type(self.target)(self.target.size, self.target.dtype, contents[...])


@dataclass(frozen=True, eq=False)
class Globals(Attributes):
    names: Collection[str]  # those that a function mentions

    def contents(self) -> dict[Any, Any]:
        return {name: self.target[name] for name in self.names if name in self.target}


@dataclass(frozen=True, eq=False)
class Fields(Holder):
    """Attributes that are in no dict of their own: slots, and those of a class."""

    names: Collection[str]

    def contents(self) -> dict[Any, Any]:
        found = {}
        for name in self.names:
            with contextlib.suppress(AttributeError):
                found[name] = getattr(self.target, name)
        return found

    def restore(self, contents: Mapping[Any, Any]) -> None:
        for name in self.contents().keys() - contents.keys():
            delattr(self.target, name)
        for name, value in contents.items():
            setattr(self.target, name, value)


@dataclass(frozen=True, eq=False)
class Cell(Holder):
    """A variable of a closure."""

    name: str

    def contents(self) -> dict[Any, Any]:
        with contextlib.suppress(ValueError):  # it is empty
            return {self.name: self.target.cell_contents}
        return {}

    def restore(self, contents: Mapping[Any, Any]) -> None:
        for value in contents.values():
            self.target.cell_contents = value
