"""A module for export to trace in the place of a function or a method.

Export protects and keeps only the state of the module that it is given, so the modules that a
function calls become that one's children.
"""

import functools
import inspect
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from fxmlir import torch_internals
from fxmlir.tracing.reach import Reach

Roots = dict[str, torch.nn.Module]  # the user's own modules, by their paths in the traced one


def as_module(function: Any) -> torch.nn.Module:
    """With no children."""
    module = torch.nn.Module()
    is_object = isinstance(inspect.getattr_static(type(function), "__call__"), FunctionType)
    module.forward = function.__call__ if is_object else function  # export reads its code
    if isinstance(function, FunctionType):  # export records the lines only of a `forward`
        code = function.__code__.replace(co_name="forward")
        twin = FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        module.forward = functools.update_wrapper(twin, function)
    return module


def _around_method(method: Callable[..., Any], owner: torch.nn.Module) -> torch.nn.Module:
    """It has the owner's very tables, so the weights keep their names."""
    module = as_module(method)
    torch_internals.share_tables(owner, module)
    tensors = {name: x for name, x in vars(owner).items() if isinstance(x, torch.Tensor)}
    vars(module).update(tensors, training=owner.training)
    return module


def wrap(function: Callable[..., Any], reach: Reach) -> tuple[torch.nn.Module, Roots]:
    if isinstance(function, torch.nn.Module):
        return function, {"": function}
    if isinstance(owner := getattr(function, "__self__", None), torch.nn.Module):
        return _around_method(function, owner), {"": owner}
    module = as_module(function)
    children = {id(child) for _, found in reach.modules for child in found.children()}
    roots: Roots = {}
    for path, found in reach.modules:
        if id(found) not in children:
            name = re.sub(r"\W", "_", "_".join(str(key) for _, key in path if key != "self"))
            while not name.isidentifier() or hasattr(module, name):
                name = f"module_{name}"
            module.add_module(name, found)
            roots[name] = found
    module.training = any(root.training for root in roots.values())
    return module, roots


def drop_unused(module: GraphModule, names: set[str]) -> None:
    """Takes out children that a function could reach, and did not use."""
    for node in module.graph.find_nodes(op="get_attr"):
        if str(node.target).partition(".")[0] in names:
            module.graph.erase_node(node)
    for name in names & torch_internals.children(module).keys():
        delattr(module, name)
    module.recompile()
