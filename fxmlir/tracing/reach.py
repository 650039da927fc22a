"""Finds the modules and the mutable Python state that a callable can reach.

    model = Model()
    history = []
    def step(x):
        history.append(x)
        return model(x)

From `step` this finds the module `model`, and the *holders* of state: the list, the two globals,
and the attributes of each submodule. It reads closures and the names in bytecode, and runs nothing.
"""

import collections
import contextlib
import functools
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fxmlir import torch_internals

Step = tuple[str, Any]  # "item" with a key, or "attribute" with a name
Path = tuple[Step, ...]

_OPAQUE_PACKAGES = frozenset({*sys.stdlib_module_names, "torch", "fxmlir"}) - {"__main__"}
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_PLAIN = (type(None), bool, int, float, complex, str, bytes, type, torch.Tensor)
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial, torch.nn.Module)


def describe(path: Path) -> str:
    """Such as `self.cache['sum']`."""
    parts = (f"[{key!r}]" if kind == "item" else f".{key}" for kind, key in path)
    return "".join(parts).removeprefix(".")


@dataclass(frozen=True, eq=False)
class Holder:
    """A container, the attributes of an object, some globals, or the cell of a closure."""

    path: Path
    target: Any
    kind: str = "item"  # of the step to what it holds
    names: Collection[str] | None = None  # for globals and cells, those that count

    def contents(self) -> dict[Any, Any]:
        if isinstance(self.target, types.CellType):
            with contextlib.suppress(ValueError):  # it is empty
                return dict.fromkeys(self.names or (), self.target.cell_contents)
            return {}
        if self.names is not None:
            return {name: self.target[name] for name in self.names if name in self.target}
        if isinstance(self.target, set):
            return {item: item for item in list(self.target)}
        is_dict = isinstance(self.target, dict)
        return dict(list(self.target.items() if is_dict else enumerate(self.target)))

    def restore(self, contents: Mapping[Any, Any]) -> None:
        if isinstance(self.target, types.CellType):
            for value in contents.values():
                self.target.cell_contents = value
        elif isinstance(self.target, dict):
            for key in self.contents().keys() - contents.keys():
                del self.target[key]
            for key, value in contents.items():
                self.target[key] = value
        else:
            self.target.clear()
            add = self.target.update if isinstance(self.target, set) else self.target.extend
            add(contents.values())

    def path_to(self, key: Any) -> Path:
        return (*self.path, (self.kind, key))


def _names_in(code: types.CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names_in, nested))


def _is_opaque(definition: Any) -> bool:
    """Whether a class or a function is Python's own, torch's or ours."""
    return str(definition.__module__).partition(".")[0] in _OPAQUE_PACKAGES


def _is_users(function: types.FunctionType) -> bool:
    file = function.__code__.co_filename
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package not in _OPAQUE_PACKAGES and not file.startswith(_INSTALLED)


def _methods(cls: type) -> Iterator[types.FunctionType]:
    for base in cls.__mro__:
        for member in () if _is_opaque(base) else list(vars(base).values()):
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, types.FunctionType) and function.__name__ != "__init__":
                yield function


class Reach:
    def __init__(self, values: Mapping[Path, Any]) -> None:
        self.holders: list[Holder] = []
        self.modules: list[tuple[Path, torch.nn.Module]] = []  # the nearest first
        self._seen: dict[int, Any] = {}
        self._queue = collections.deque(values.items())
        while self._queue:
            path, value = self._queue.popleft()
            if not isinstance(value, _PLAIN) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(path, value)

    def _hold(self, holder: Holder) -> None:
        self.holders.append(holder)
        for key, value in holder.contents().items():
            if not isinstance(value, _PLAIN):
                self._queue.append((holder.path_to(key), value))

    def _visit(self, path: Path, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._queue += [((("attribute", "self"),), value.__self__), (path, value.__func__)]
        elif isinstance(value, functools.partial):
            self._queue += [(path, part) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, tuple):
            self._queue += [((*path, ("item", at)), item) for at, item in enumerate(value)]
        elif isinstance(value, dict | list | set | collections.deque):
            self._hold(Holder(path, value))
        elif isinstance(value, torch.nn.Module):
            self._visit_module(path, value)
        elif isinstance(value, types.SimpleNamespace) or not _is_opaque(type(value)):
            self._visit_object(path, value)

    def _visit_module(self, path: Path, module: torch.nn.Module) -> None:
        self.modules.append((path, module))
        for _, table in torch_internals.attribute_tables(module):
            self._seen[id(table)] = table
            self._hold(Holder(path, table, "attribute"))
        self._visit_class(type(module))

    def _visit_object(self, path: Path, value: Any) -> None:
        with contextlib.suppress(AttributeError):  # a lazy object must not be woken
            self._hold(Holder(path, object.__getattribute__(value, "__dict__"), "attribute"))
        self._visit_class(type(value))

    def _visit_class(self, cls: type) -> None:
        if id(cls) not in self._seen:
            self._seen[id(cls)] = cls
            self._queue += [((), method) for method in _methods(cls) if _is_users(method)]

    def _visit_function(self, function: types.FunctionType) -> None:
        """Of a library's function, only what it wraps, and the modules that it names."""
        code = function.__code__
        names = _names_in(code)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = [Holder((), cell, "attribute", [name]) for name, cell in cells]
        scope = Holder((), function.__globals__, "attribute", sorted(names))
        if not _is_users(function):
            for holder in (*closure, scope):
                kinds = (torch.nn.Module,) if holder is scope else _CALLABLES
                found = holder.contents().items()
                self._queue += [(holder.path_to(k), x) for k, x in found if isinstance(x, kinds)]
            return
        self._queue.append(((("attribute", "defaults"),), function.__defaults__))
        for holder in (*closure, scope):
            self._hold(holder)
        for name, value in scope.contents().items():
            is_python_module = type(value) is types.ModuleType
            if is_python_module and not _is_installed_module(value):
                self._hold(Holder(scope.path_to(name), vars(value), "attribute", scope.names))
            elif isinstance(value, type):
                self._visit_class(value)


def _is_installed_module(module: types.ModuleType) -> bool:
    file = str(vars(module).get("__file__"))
    return module.__name__.partition(".")[0] in _OPAQUE_PACKAGES or file.startswith(_INSTALLED)


def mentions(cls: type, name: str) -> bool:
    """Whether a module's `forward`, or a function that it calls by name, uses an attribute."""
    methods = collections.defaultdict(list)
    for method in _methods(cls):
        methods[method.__name__].append(method)
    waiting = list(methods["forward"])
    seen = set(waiting)
    while waiting:
        function = waiting.pop()
        names = _names_in(function.__code__)
        if name in names and not _is_opaque(function):
            return True
        named: list[Any] = [method for each in names for method in methods[each]]
        named += [function.__globals__.get(each) for each in names]
        named = [x for x in named if isinstance(x, types.FunctionType) and not _is_opaque(x)]
        wrapped = getattr(function, "__wrapped__", None)
        for other in {*named, wrapped} - seen:
            if isinstance(other, types.FunctionType):
                seen.add(other)
                waiting.append(other)
    return False
