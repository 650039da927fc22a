"""`fuse` and `compile`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxmlir import options as option_parsing
from fxmlir import pipeline as pipelines
from fxmlir import tracing
from fxmlir.dialects.core.context import ir_context
from fxmlir.driver import Compilation
from fxmlir.pipeline import transforms as own_transforms
from fxmlir.report import TransformInfo
from fxmlir.runtime.module import preconditions, source, standing_in, updates
from fxmlir.runtime.module.compiled import with_plan
from fxmlir.tracing.wrapping import as_module as as_module


def fuse(
    graph_module: GraphModule | ExportedProgram, **options: Any
) -> tuple[GraphModule, TransformInfo]:
    """Replaces pointwise ops, reductions and data movement with calls of fused kernels.

    It trusts each node's `meta["val"]`, and neither runs the graph nor propagates shapes through
    it. The result shares the parameters of `graph_module`, which is left unchanged.
    """
    parsed = option_parsing.parse(options)
    if isinstance(graph_module, ExportedProgram):
        graph_module = preconditions.module_of(graph_module)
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

    The result is called like `module`, shares its parameters and attributes, and can replace it.
    `pipeline` is a `Pipeline` or its file, in place of the default one. `transforms` changes keys
    of its transforms, or adds others to it.
    """
    steps = pipelines.for_options(options, transforms, pipeline)
    strict = pipelines.fusion_options(steps, options).strict
    with ir_context():  # for its lock: export keeps its modes and patches in globals
        if isinstance(module, ExportedProgram):
            if dynamic_shapes is not None:
                raise TypeError(
                    "an ExportedProgram has its sizes already; give dynamic_shapes to its export"
                )
            return with_plan(*pipelines.run_and_plan(steps, module, strict=strict), strict=strict)
        traced = tracing.trace(module, _checked_inputs(module, args, kwargs), dynamic_shapes)
        fused, plan = pipelines.run_and_plan(steps, traced.program, strict=strict)
        default_dtype = preconditions.of(fused).default_dtype
        fused.meta[preconditions.KEY] = replace(traced.preconditions, default_dtype=default_dtype)
        fused.meta[updates.PLACES] = traced.places
        result = with_plan(fused, plan, strict=strict, is_training=traced.is_training)
    if traced.roots or traced.held_elsewhere:
        followed = source.Source(result, traced.roots, traced.used, traced.held_elsewhere)
        result.meta[source.KEY] = followed
    if traced.model is not None:
        standing_in.attach(result, traced.model)
    return result


def _checked_inputs(module: Any, args: Any, kwargs: Any) -> tracing.Inputs:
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
    return tuple(args or ()), dict(kwargs or {})
