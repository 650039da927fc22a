"""Exported programs: their calling convention, their guards and their files."""

import contextlib
import copy
import importlib
import inspect
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree

from fxmlir.torch_internals.modules import children
from fxmlir.torch_internals.trees import leaves_by_path, tree_flatten

GUARD_FAILED = "Guard failed: "  # how the message of an exported graph's guard starts
GUARDS = "_guards_fn"  # the submodule with which an exported graph checks its inputs


def _differ_only_in_order(a: Any, b: Any) -> bool:
    """For two structures of inputs, and the keys of their dicts."""
    if a.type is not b.type or a.num_children != b.num_children:
        return False
    ours, theirs = ([spec.child(at) for at in range(spec.num_children)] for spec in (a, b))
    if a.type is dict and set(a.context) == set(b.context):
        ours = [ours[a.context.index(key)] for key in b.context]
    elif a.context != b.context:
        return False
    return all(map(_differ_only_in_order, ours, theirs))


class CallingConvention:
    """How an exported graph's flat inputs and outputs correspond to the original call's."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        info = getattr(graph._codegen, "pytree_info", None)
        count = info.in_spec.num_leaves if info else len(graph.find_nodes(op="placeholder"))
        positional = tree_flatten(((0,) * count, {}))[1]
        self._in: Any = info.in_spec if info else positional
        self._out: Any = info.out_spec if info else None
        self.is_exported = info is not None
        self.is_positional = self._in == positional

    def unflatten(self, flat: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = _pytree.tree_unflatten(flat, self._in)
        return args, kwargs

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """A dict's items are taken by their keys. Another structure is a ValueError."""
        leaves, spec = tree_flatten((args, kwargs))
        if spec == self._in:
            return leaves
        if not _differ_only_in_order(spec, self._in):  # the import brings Dynamo with it
            from torch.export import _unlift

            _unlift._check_inputs_match(args, kwargs, self._in)
        return fx_pytree.tree_flatten_spec((args, kwargs), self._in)

    def has_other_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the keys of a dict, or the keywords, come otherwise than when it was traced."""
        traced = self.unflatten(range(self._in.num_leaves))
        paths = ([path for path, _ in leaves_by_path(x)] for x in ((args, kwargs), traced))
        return bool(operator.ne(*paths))

    @property
    def result_type(self) -> Any:
        """The class of the outermost container that it returns, if any."""
        return None if self._out is None else self._out.type

    def result_builder(self) -> Callable[[Any], Any]:
        """A function from the argument of the graph's output to the original call's result."""
        if self._out is None:
            return lambda result: result
        if self._out.is_leaf():
            return operator.itemgetter(0)
        if self._out == tree_flatten((0,) * self._out.num_leaves)[1]:
            return tuple
        return lambda flat: _pytree.tree_unflatten(flat, self._out)


def load_exported(stream: Any) -> torch.export.ExportedProgram:
    """`torch.export.load`, which would log the cause of a failure and raise another."""
    from torch.export.pt2_archive._package import load_pt2

    return load_pt2(stream).exported_programs["model"]


def guards_of(exported: torch.export.ExportedProgram) -> list[str]:
    """The very list that it saves: source for conditions on its inputs, which are in a dict `L`."""
    return exported._guards_code


def input_conditions(module: torch.nn.Module, inputs: Sequence[Any]) -> list[tuple[str, bool]]:
    """Source for each thing that an exported module asks of its flat inputs, and if it holds."""
    found = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func is not torch._assert:
                return func(*args, **(kwargs or {}))
            found.append((args[1].removeprefix(GUARD_FAILED), args[0]))
            return None

    if (guards := children(module).get(GUARDS)) is not None:
        with Recorder():
            guards(*inputs)
    return found


def make_guards_thread_safe(module: torch.nn.Module) -> None:
    """Export wraps a module's guards in a patch of Dynamo's settings, which only Dynamo needs.

    In torch 2.11, a thread that enters the patch while another is inside it raises.
    """
    guards = children(module).get(GUARDS)
    bare = guards and inspect.getclosurevars(guards.forward).nonlocals.get("func")
    if guards and bare:
        patched = guards.forward
        safe = copy.copy(guards)
        safe.forward = lambda *x: (patched if torch.compiler.is_dynamo_compiling() else bare)(*x)
        children(module)[GUARDS] = safe


def annotating_only_this_thread() -> contextlib.AbstractContextManager[Any]:
    """For an export. During one, a `no_grad` block that runs in any thread annotates the trace.

    The annotations are in one global dict, so either thread could then fail with a KeyError.
    """
    importlib.import_module("torch._dynamo")  # whose import must see torch's own function
    annotate = torch.fx.traceback.annotate
    thread = threading.get_ident()

    def if_here(*args: Any, **kwargs: Any) -> Any:
        here = threading.get_ident() == thread
        return annotate(*args, **kwargs) if here else contextlib.nullcontext()

    return mock.patch.object(torch.fx.traceback, "annotate", if_here)
