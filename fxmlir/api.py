"""`fuse` and `compile`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxmlir import options as option_parsing
from fxmlir import pipeline as pipelines
from fxmlir import torch_internals
from fxmlir.dialects.context import ir_context
from fxmlir.driver import Compilation
from fxmlir.frontend import strides
from fxmlir.pipeline import transforms as own_transforms
from fxmlir.report import TransformInfo
from fxmlir.runtime.module import lean


def fuse(
    graph_module: GraphModule | ExportedProgram, **options: Any
) -> tuple[GraphModule, TransformInfo]:
    """Replaces pointwise ops, reductions and data movement with calls of fused kernels.

    It trusts each node's `meta["val"]`, and neither runs the graph nor propagates shapes through
    it. The result shares the parameters of `graph_module`, which is left unchanged.
    """
    parsed = option_parsing.parse(options)
    if isinstance(graph_module, ExportedProgram):
        graph_module = graph_module.module()
    if not isinstance(graph_module, GraphModule):
        raise TypeError(
            f"fuse takes a torch.fx.GraphModule or an ExportedProgram, not a "
            f"{type(graph_module).__name__}. For a module, call fxmlir.compile(module, args)."
        )
    with Compilation() as compilation:
        return own_transforms.fuse(compilation, graph_module, "", parsed)


def compile(
    module: Callable[..., Any] | ExportedProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    pipeline: pipelines.Source | None = None,
    transforms: Mapping[str, Mapping[str, Any]] | None = None,
    **options: Any,
) -> GraphModule:
    """Exports a module, or a function, on example inputs and runs a pipeline on it.

    An `ExportedProgram` is taken as it is, and needs no inputs.

    The result is called like `module`, shares its parameters, and launches its kernels directly.
    `pipeline` is a `Pipeline` or its file, in place of the default one. `transforms` changes keys
    of its transforms, or adds others to it.
    """
    steps = pipelines.for_options(options, transforms, pipeline)
    with ir_context():  # for its lock: export keeps its modes and patches in globals
        if not isinstance(module, ExportedProgram):
            module = _export(module, args, kwargs, dynamic_shapes)
        elif dynamic_shapes is not None:
            raise TypeError(
                "an ExportedProgram has its sizes already; give dynamic_shapes to its export"
            )
        return lean(steps.run(module)[0], strict=pipelines.fusion_options(steps, options).strict)


def _export(module: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    if not callable(module):
        raise TypeError(
            "compile takes a module, a function or an ExportedProgram, "
            f"not a {type(module).__name__}"
        )
    if args is None and not kwargs:
        raise TypeError("compile needs example inputs; write fxmlir.compile(module, (x,))")
    if not isinstance(args, tuple | list | None):
        raise TypeError(
            f"args must be a tuple, not a {type(args).__name__}; write (x,) for one input"
        )
    wrapped = module if isinstance(module, torch.nn.Module) else as_module(module)
    inputs = tuple(args or ()), dict(kwargs or {})
    if isinstance(dynamic_shapes, Mapping | Sequence):  # the other forms know the very tensors
        inputs = torch_internals.without_bases(inputs)
    with torch_internals.annotating_only_this_thread(), strides.KeepContiguous():
        return torch.export.export(wrapped, *inputs, dynamic_shapes=dynamic_shapes)


def as_module(function: Any) -> torch.nn.Module:
    module = torch.nn.Module()
    module.forward = function
    if isinstance(function, FunctionType):  # export records the lines only of a `forward`
        code = function.__code__.replace(co_name="forward")
        twin = FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        module.forward = functools.update_wrapper(twin, function)
    return module
