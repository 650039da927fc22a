"""The tables and hooks inside a module, and the insides of an FX graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules import module as _module


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def share_codegen(source: torch.fx.Graph, target: torch.fx.Graph) -> None:
    """Gives `target` the calling convention of `source`."""
    target.set_codegen(source._codegen)


def keep_calls_of(module: torch.nn.Module) -> None:
    """Stops FX from dropping a call of it whose result is unused."""
    vars(module)["_is_impure"] = True


def children(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def share_tables(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Gives `target` the very dicts that hold the children and weights of `source`."""
    for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(target)[name] = vars(source)[name]


def attribute_tables(module: torch.nn.Module) -> Iterator[tuple[str, dict[str, Any]]]:
    """The dicts in which a module looks an attribute up, by the name of each."""
    for name in ("_modules", "_parameters", "_buffers", "__dict__"):
        yield name, getattr(module, name)


def drop_call_hooks(module: torch.nn.Module) -> None:
    for name, hooks in vars(module).items():
        if name.startswith(("_forward_hooks", "_forward_pre_hooks")):
            hooks.clear()


def call_hooks(module: torch.nn.Module) -> list[Any]:
    """The tables of hooks that `Module.__call__` consults. If all are empty, it just forwards."""
    own = [module._forward_hooks, module._forward_pre_hooks]
    own += [module._backward_hooks, module._backward_pre_hooks]
    return [*own, _module._global_forward_hooks, _module._global_forward_pre_hooks]


def copy_persistence(source: torch.nn.Module, copy: torch.nn.Module) -> None:
    """Of its buffers. A deep copy of a `GraphModule` on torch 2.11 makes them all persistent."""
    originals = dict(source.named_modules(remove_duplicate=False))
    for path, module in copy.named_modules():
        if path in originals:
            transient = originals[path]._non_persistent_buffers_set
            module._non_persistent_buffers_set |= transient & module._buffers.keys()
