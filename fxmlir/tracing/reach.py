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
import random
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from fxmlir import torch_internals
from fxmlir.tracing import holders
from fxmlir.tracing.holders import Holder, Path

_OPAQUE_PACKAGES = frozenset({*sys.stdlib_module_names, "torch", "fxmlir"}) - {"__main__"}
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_PLAIN = (type(None), bool, int, float, complex, str, bytes, type, torch.Tensor)
_HIDDEN_STATE = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
_LARGEST_ARRAY = 1 << 20  # bytes; a larger one is taken to be data
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial, torch.nn.Module)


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
        self.has_hidden_state = False  # such as an iterator's, which cannot be read or restored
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
        elif isinstance(value, dict):
            self._hold(holders.Dict(path, value))
        elif isinstance(value, list | set | collections.deque):
            self._hold(holders.Items(path, value))
        elif type(value) is np.ndarray:
            if value.nbytes <= _LARGEST_ARRAY and not value.dtype.hasobject:
                self._hold(holders.Array(path, value))
        elif isinstance(value, _HIDDEN_STATE):
            self.has_hidden_state = True
        elif isinstance(value, torch.nn.Module):
            self._visit_module(path, value)
        elif isinstance(value, types.SimpleNamespace) or not _is_opaque(type(value)):
            self._visit_object(path, value)

    def _visit_module(self, path: Path, module: torch.nn.Module) -> None:
        self.modules.append((path, module))
        for _, table in torch_internals.attribute_tables(module):
            self._seen[id(table)] = table
            self._hold(holders.Attributes(path, table))
        self._visit_class(type(module))

    def _visit_object(self, path: Path, value: Any) -> None:
        with contextlib.suppress(AttributeError):  # a lazy object must not be woken
            self._hold(holders.Attributes(path, object.__getattribute__(value, "__dict__")))
        members = (item for base in type(value).__mro__[:-1] for item in vars(base).items())
        if slots := [name for name, x in members if isinstance(x, types.MemberDescriptorType)]:
            self._hold(holders.Fields(path, value, slots))
        self._visit_class(type(value))

    def _visit_class(self, cls: type) -> None:
        if id(cls) not in self._seen:
            self._seen[id(cls)] = cls
            self._queue += [((), method) for method in _methods(cls) if _is_users(method)]
            source = sys.modules.get(cls.__module__)
            if source is not None and not _is_installed_module(source):
                members = vars(cls).items()
                names = [k for k, x in members if k[:2] != "__" and not hasattr(x, "__get__")]
                self._hold(holders.Fields((("attribute", cls.__name__),), cls, names))

    def _visit_function(self, function: types.FunctionType) -> None:
        """Of a library's function, only what it wraps, and the modules that it names."""
        code = function.__code__
        names = _names_in(code)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = [holders.Cell((), cell, name) for name, cell in cells]
        scope = holders.Globals((), function.__globals__, sorted(names))
        if not _is_users(function):
            for holder in (*closure, scope):
                kinds = (torch.nn.Module,) if holder is scope else _CALLABLES
                found = holder.contents().items()
                self._queue += [(holder.path_to(k), x) for k, x in found if isinstance(x, kinds)]
            return
        self._queue.append(((("attribute", "defaults"),), function.__defaults__))
        for holder in (*closure, scope):
            self._hold(holder)
        named = (item for holder in (*closure, scope) for item in holder.contents().items())
        for name, value in named:
            is_python_module = type(value) is types.ModuleType
            if is_python_module and not _is_installed_module(value):
                self._hold(holders.Globals(scope.path_to(name), vars(value), scope.names))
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
