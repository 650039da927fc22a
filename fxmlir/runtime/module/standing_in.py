"""Lets a compiled module take the place of its model, as `model.encoder` does for `generate`.

The model itself must be free to go, with the weights that `freeze` replaced. What stays is its
*skeleton*: a copy of its modules, with fake tensors for weights. An attribute that the compiled
module or one of its children lacks, such as `config` or `conv1.stride`, is looked up there.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from fxmlir import torch_internals
from fxmlir.runtime.module.keywords import Keywords


@dataclass(frozen=True)
class Model:
    """What is kept of one."""

    skeleton: Module
    keywords: Keywords


# They lie outside of the modules, where no export, copy or search for weights finds them.
_models = weakref.WeakKeyDictionary[Module, Model]()
_skeletons = weakref.WeakKeyDictionary[Module, Module]()


def _has_weights(value: Any) -> bool:
    if isinstance(value, Module):
        return any(True for _ in (*value.parameters(), *value.buffers()))
    if isinstance(value, list | tuple):
        return any(map(_has_weights, value))
    return isinstance(value, torch_internals.FakeTensor)


def _attribute(module: Module, name: str) -> Any:
    try:
        return Module.__getattr__(module, name)
    except AttributeError:
        if name.startswith("__") or not hasattr(_skeletons.get(module), name):
            raise
    value = getattr(skeleton := _skeletons[module], name)
    if _has_weights(value):
        raise AttributeError(f"the compiled module does not hold the model's '{name}'")
    if isinstance(value, types.MethodType) and value.__self__ is skeleton:
        return types.MethodType(value.__func__, module)
    return value


class Submodule(Module):
    """It holds weights of the compiled module, and runs in eager if it has all that it needs."""

    __getattr__ = _attribute

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        skeleton = _skeletons.get(self)
        if skeleton is None or any(torch_internals.call_hooks(skeleton)):
            raise NotImplementedError("this part of a compiled module cannot be called by itself")
        return type(skeleton).forward(self, *args, **kwargs)


class SubmoduleList(Submodule):
    def __len__(self) -> int:
        return len(torch_internals.children(_skeletons.get(self, self)))

    def __iter__(self) -> Iterator[Module]:
        names = torch_internals.children(_skeletons.get(self, self))
        return (getattr(self, name) for name in names)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


def attach(module: Module, model: Model) -> None:
    """Changes a module that is new, and whose children are its own."""
    parts = dict(model.skeleton.named_modules(remove_duplicate=False))
    for path, child in module.named_modules():
        if path in parts and type(child) in (Module, Submodule, SubmoduleList):
            is_list = isinstance(parts[path], torch.nn.ModuleList | torch.nn.Sequential)
            child.__class__ = SubmoduleList if is_list else Submodule
            child.training = parts[path].training
            _skeletons[child] = parts[path]
    _skeletons[module] = model.skeleton
    _models[module] = model
    cls: Any = type(module)  # FX gives each instance a class of its own
    cls.__getattr__ = _attribute
    take_its_calls(module)


def attach_like(copy: Module, module: Module) -> None:
    if module in _models:
        attach(copy, _models[module])


def take_its_calls(module: Module) -> None:
    """Gives a new `forward` the model's signature, by which callers choose their keywords."""
    if module not in _models:
        return
    keywords = _models[module].keywords
    cls: Any = type(module)
    strict = cls.forward

    @functools.wraps(strict)
    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        positional, named = keywords.as_in_example(args, kwargs)
        return strict(self, *positional, **named)

    first = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [first, *keywords.signature.parameters.values()]
    vars(forward)["__signature__"] = keywords.signature.replace(parameters=parameters)
    cls.forward = forward
