"""A module's ops from before fusion, for the calls that its kernels were not compiled for.

They are kept as FX's own Python source, which costs nothing to make and fits in an archive. They
hold no weight: each is looked up on the fused module at the call.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import inspect
import math
import operator
import pkgutil
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals
from fxmlir.dialects.core.locks import cached_property
from fxmlir.frontend import effects

KEY = "fxmlir_original"  # in a module's `meta`
_CONSTANTS = {id(math.inf): "math:inf", id(math.nan): "math:nan", id(type(None)): "types:NoneType"}
_unfrozen: contextvars.ContextVar[list[GraphModule]] = contextvars.ContextVar("unfrozen")


def _reference(value: Any) -> Any:
    """Its importable name if it has one, and otherwise itself."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    with contextlib.suppress(AttributeError, ImportError, ValueError):
        name = _CONSTANTS.get(id(value)) or f"{value.__module__}:{value.__qualname__}"
        return name if pkgutil.resolve_name(name) is value else value
    return value


def _module_path(node: Node) -> str:
    """Of the innermost module that was running when it was traced."""
    entries = list((node.meta.get("nn_module_stack") or {}).values())
    return str(entries[-1][0]) if entries else ""


@dataclass(frozen=True)
class Code:
    source: str
    names: dict[str, Any]  # its globals, as `_reference` gives them
    modules: dict[str, str] = dataclasses.field(default_factory=dict)  # each op's, by its path

    @classmethod
    def of(cls, module: GraphModule) -> Code:
        source = module.code
        names = inspect.unwrap(type(module).forward).__globals__
        names = {k: _reference(v) for k, v in names.items() if k != "__builtins__"}
        calls = (node for node in module.graph.nodes if node.op == "call_function")
        return cls(source, names, {node.name: _module_path(node) for node in calls})

    @cached_property
    def function(self) -> Callable[..., Any]:
        names = {k: pkgutil.resolve_name(v) if type(v) is str else v for k, v in self.names.items()}
        exec(compile(self.source, "<fxmlir.original>", "exec"), names)
        forward: Callable[..., Any] = names["forward"]
        return forward

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self.source, "names": self.names, "modules": self.modules}


@dataclass(frozen=True)
class Blank:
    """A tensor whose elements do not matter, and which a copy of the fused module may lack."""

    shape: tuple[int, ...]
    dtype: str
    device: str

    def make(self) -> torch.Tensor:
        return torch.zeros(self.shape, dtype=getattr(torch, self.dtype), device=self.device)


class _Attributes:
    """The `self` of an original graph: a module, with other values at some paths."""

    def __init__(self, module: Any, replaced: Mapping[str, Any], prefix: str = "") -> None:
        self.__state = module, replaced, prefix

    def __getattr__(self, name: str) -> Any:
        module, replaced, prefix = self.__state
        path = prefix + name
        found = replaced.get(path)
        if isinstance(found, torch.Tensor):
            return found
        if isinstance(found, Blank):
            return getattr(module, name) if hasattr(module, name) else found.make()
        if found is None and not any(other.startswith(f"{path}.") for other in replaced):
            return getattr(module, name)
        inner = _Attributes(getattr(module, name, None), replaced, f"{path}.")
        return inner if found is None else functools.partial(found.function, inner)


def _graphs(root: GraphModule) -> dict[str, GraphModule]:
    named = root.named_modules(remove_duplicate=False)
    return {path: module for path, module in named if isinstance(module, GraphModule)}


def _fingerprint(root: GraphModule) -> str:
    """Equal for two modules that compute the same by the same nodes, dead ones aside."""
    digest = hashlib.sha256()
    for module in _graphs(root).values():
        dead = set(effects.dead_nodes(module.graph))
        for node in (node for node in module.graph.nodes if node not in dead):
            digest.update(f"{node.name} {node.target} {node.args} {node.kwargs}\n".encode())
    return digest.hexdigest()


@dataclass(frozen=True)
class Original:
    graphs: dict[str, Code]  # by their paths; the outermost has the empty one
    unread: dict[str, Blank]  # the attributes that only these graphs read
    stands_for: str = ""  # the fingerprint of the module that computes the same
    # The constants that saving has given other paths: the new path, by the one that they read.
    moved: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, root: GraphModule) -> Original:
        """The one that it has, if that still stands for it, or else its own ops."""
        return find(root) or cls({path: Code.of(m) for path, m in _graphs(root).items()}, {})

    @property
    def can_be_saved(self) -> bool:
        return all(type(v) is str for code in self.graphs.values() for v in code.names.values())

    def attach(self, module: GraphModule, before: GraphModule | None = None) -> None:
        """To a module that computes the same, and that was made from `before`."""
        read = {node.target for node in module.graph.find_nodes(op="get_attr")}
        unread = dict(self.unread)
        for node in before.graph.find_nodes(op="get_attr") if before else ():
            x = None if node.target in read else operator.attrgetter(node.target)(before)
            if isinstance(x, torch.Tensor):
                dtype = str(x.dtype).removeprefix("torch.")
                unread[node.target] = Blank(tuple(x.shape), dtype, str(x.device))
        module.meta[KEY] = dataclasses.replace(self, unread=unread, stands_for=_fingerprint(module))

    def following(self, module: GraphModule, constants: Mapping[str, Any]) -> Original:
        """For an export of the module, which has numbered its `constants` anew."""
        paths = {id(x): path for path, x in constants.items()}
        moved = {}
        for node in module.graph.find_nodes(op="get_attr"):
            x = operator.attrgetter(node.target)(module)
            if id(x) in paths and constants.get(node.target) is not x:
                moved[node.target] = paths[id(x)]
        earlier = {old: moved.get(path, path) for old, path in self.moved.items()}
        return dataclasses.replace(self, moved=moved | earlier)

    def run(self, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        replaced = {**self.graphs, **self.unread}
        attributes = _Attributes(module, replaced)
        moved = {old: operator.attrgetter(new)(attributes) for old, new in self.moved.items()}
        return self.graphs[""].function(_Attributes(module, replaced | moved), *args, **kwargs)

    def run_unguarded(self, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        """Without export's guards on the sizes of the inputs."""
        nothing = Code("def forward(*args): pass", {})
        graphs = {**self.graphs, torch_internals.GUARDS: nothing}
        return dataclasses.replace(self, graphs=graphs).run(module, *args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Original:
        return self


def find(module: GraphModule) -> Original | None:
    """A module's original ops, unless its graph has been edited since."""
    found: Original | None = module.meta.get(KEY)
    return found if found and found.stands_for == _fingerprint(module) else None


@contextlib.contextmanager
def noting_unfrozen() -> Iterator[list[GraphModule]]:
    """Gives a list, to which each module that this thread freezes is added as it was before."""
    token = _unfrozen.set(found := list[GraphModule]())
    try:
        yield found
    finally:
        _unfrozen.reset(token)


def note_unfrozen(module: GraphModule) -> None:
    _unfrozen.get([]).append(module)
