"""A copy of a model without its weights, which has its attributes and can be traced again."""

import functools
import inspect
import logging
from typing import Any

import torch
from torch.fx import GraphModule
from torch.nn import Module

from fxmlir import torch_internals
from fxmlir.dialects.core.context import ir_context
from fxmlir.frontend import copies
from fxmlir.runtime.module import standing_in
from fxmlir.runtime.module.keywords import Argument, Changes, Keywords
from fxmlir.tracing.digests import Digests
from fxmlir.tracing.reach import Reach
from fxmlir.tracing.session import Inputs, Session

_log = logging.getLogger("fxmlir")


def _can_be_copied(module: Module) -> bool:
    is_python = not isinstance(module, GraphModule | torch.jit.ScriptModule)
    return is_python and not hasattr(type(module), "__del__")


def _leads_to_weights(value: Any) -> bool:
    reach = Reach({(): {"value": value}})
    held = (x for holder in reach.holders for x in holder.contents().values())
    leaves = (leaf for x in held for leaf in (x if isinstance(x, tuple) else (x,)))
    return bool(reach.modules) or any(isinstance(x, torch.nn.Parameter) for x in leaves)


class _Copier:
    def __init__(self) -> None:
        self.mode = torch_internals.FakeTensorMode(allow_non_fake_inputs=True)
        self.made: dict[int, Any] = {}
        self.is_left_out: dict[int, bool] = {}

    def tensor(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) not in self.made:
            self.made[id(x)] = torch_internals.fake_like(x, self.mode)
        return self.made[id(x)]

    def module(self, module: Module) -> Module:
        """It lacks any attribute through which it would keep the model alive."""
        if id(module) not in self.made:
            copy = self.made[id(module)] = copies.shallow_copy(module)
            tables = dict(torch_internals.attribute_tables(copy))
            for table in tables.values():
                for name, value in list(table.items()):
                    if isinstance(value, torch.Tensor):
                        table[name] = self.tensor(value)
                    elif isinstance(value, Module) and _can_be_copied(value):
                        table[name] = self.module(value)
                    elif name not in tables and self.leaves_out(value, copy):
                        del table[name]
        skeleton: Module = self.made[id(module)]
        return skeleton

    def leaves_out(self, value: Any, owner: Module) -> bool:
        is_empty = isinstance(value, dict | set) and not value
        if is_empty or isinstance(value, int | float | str | None):
            return False
        if inspect.ismethod(value) and value.__self__ is owner:
            return False
        if id(value) not in self.is_left_out:
            self.made[id(value)] = value  # so that nothing else gets its id
            self.is_left_out[id(value)] = _leads_to_weights(value)
        return self.is_left_out[id(value)]


class _Unread(torch.Tensor):
    """Stands for any tensor, in a call that must do nothing with it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise TypeError("the model reads a tensor that its example did not have")


class _Retracer:
    def __init__(self, skeleton: Module, flat_inputs: Any, dynamic_shapes: Any) -> None:
        self.skeleton = skeleton
        self.flat_inputs = flat_inputs
        self.dynamic_shapes = dynamic_shapes

    def computation(self, changes: Changes) -> tuple[Any, ...]:
        with torch_internals.outside_any_trace():
            unread = torch.empty(0).as_subclass(_Unread)

        def change(inputs: Inputs) -> Inputs:
            args, kwargs = inputs
            changed = {**kwargs, **changes}
            changed = {key: x for key, x in changed.items() if x is not Argument.ABSENT}
            return args, {k: unread if x is Argument.TENSOR else x for k, x in changed.items()}

        session = Session(self.skeleton, self.skeleton, change)
        inputs = torch_internals.tree_unflatten(*self.flat_inputs)
        exported = session.export(inputs, self.dynamic_shapes, session.reach())
        found = Digests(exported)
        branches = session.branches.as_source(exported)
        return found.by_path(found.outputs), exported.call_spec.out_spec, found.effects, branches

    @functools.cached_property
    def of_example(self) -> tuple[Any, ...]:
        return self.computation({})

    def changes_nothing(self, changes: Changes) -> bool:
        try:
            with ir_context(), torch.inference_mode(False), torch.no_grad():
                return self.computation(changes) == self.of_example
        except Exception as error:
            _log.debug("the model cannot be traced with %s: %r", changes, error)
            return False


def of(module: Any, inputs: Inputs, dynamic_shapes: Any) -> standing_in.Model | None:
    """None for a function, and for a module that is not plain Python."""
    if not isinstance(module, Module) or not _can_be_copied(module):
        return None
    copier = _Copier()
    with torch_internals.outside_any_trace():
        skeleton = copier.module(module)
        leaves, structure = torch_internals.tree_flatten(inputs)
        flat_inputs = list(map(copier.tensor, leaves)), structure
    retracer = _Retracer(skeleton, flat_inputs, dynamic_shapes)
    args, kwargs = inputs
    signature = inspect.signature(module.forward)
    return standing_in.Model(skeleton, Keywords(signature, args, kwargs, retracer.changes_nothing))
