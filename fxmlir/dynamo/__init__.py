"""`torch.compile(backend="fxmlir")`: a pipeline on each graph that AOTAutograd makes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fxmlir import driver, pipeline, torch_internals
from fxmlir.dialects.context import ir_context
from fxmlir.dynamo.freezing import Boxed, FrozenGraph
from fxmlir.frontend import statistics, strides, upsampling
from fxmlir.runtime.module import boxed


def backend(
    graph_module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode is not None:
        raise ValueError(f"mode={mode!r} is Inductor's; fxmlir takes options={{...}}")
    options = dict(options or {})
    source, changes = options.pop("pipeline", None), options.pop("transforms", None) or {}
    if source is None:
        changes = {"reinplace_scatters": {"enabled": True}, **changes}
    transforms = pipeline.for_options(options, changes, source)
    parsed = pipeline.fusion_options(transforms, options)

    def transform(graph: GraphModule) -> GraphModule:
        with torch_internals.without_autocast(), ir_context():  # the graph has its casts
            fused: GraphModule = transforms.run(graph)[0]
        return fused

    def plan(fused: GraphModule) -> Boxed:
        with torch_internals.without_autocast():
            return boxed(fused, strict=parsed.strict)

    def compile_graph(graph: GraphModule, inputs: Sequence[Any], *, is_inference: bool) -> Boxed:
        upsampling.after_tracing(graph)
        graph.meta[driver.FROM_DYNAMO] = True
        if parsed.freeze and is_inference:
            return FrozenGraph(graph, transform, plan)
        return plan(transform(graph))

    strides.before_tracing(graph_module)
    upsampling.before_tracing(graph_module)
    return torch_internals.through_aot_autograd(
        graph_module, example_inputs, compile_graph, statistics.DECOMPOSITIONS
    )
