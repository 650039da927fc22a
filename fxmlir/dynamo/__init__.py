"""`torch.compile(backend="fxmlir")`: a pipeline on each graph that AOTAutograd makes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fxmlir import pipeline
from fxmlir.dynamo import replays, saved_layouts, saving, sharing
from fxmlir.dynamo.caching import TracedGraph
from fxmlir.dynamo.compiler import Compiler
from fxmlir.dynamo.cross_entropy import matching
from fxmlir.freezing import folding
from fxmlir.frontend import flex_attention, statistics, strides, upsampling
from fxmlir.options import unknown
from fxmlir.torch_internals import compilers

_MAX_AUTOTUNE = {"autotune": True, "products": "fused"}
MODES: Mapping[str, Mapping[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {**_MAX_AUTOTUNE, "cuda_graphs": True},
    "max-autotune-no-cudagraphs": _MAX_AUTOTUNE,
}


def _compiler_for(mode: str, options: Mapping[str, Any]) -> Compiler:
    if mode not in MODES:
        raise ValueError(unknown("mode", mode, MODES))
    options = {**MODES[mode], **options}
    source = options.pop("pipeline", None)
    changes = options.pop("transforms", None) or {}
    if source is None:
        changes = {"reinplace_scatters": {"enabled": True}, **changes}
    steps = pipeline.for_options(options, changes, source)
    return Compiler(steps, pipeline.fusion_options(steps, options))


def backend(
    graph_module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    compiler = _compiler_for(mode or "default", options or {})
    strides.before_tracing(graph_module)
    upsampling.before_tracing(graph_module)
    if compiler.options.settings.products == "fused":
        flex_attention.before_tracing(graph_module)
        matching.before_tracing(graph_module)
    writes = []
    names = compilers.input_names(graph_module)
    unfrozen = {at for at, x in enumerate(names) if folding.matches(x, compiler.options.unfrozen)}

    def compile_traced(graph: GraphModule, inputs: Sequence[Any], *, kind: str) -> TracedGraph:
        writes.append(compilers.writes_inputs())
        replays.settle(graph)
        weights = None
        if kind == "inference":
            positions = compilers.dynamo_positions(graph)
            weights = [at for at in compilers.static_inputs() if positions[at] not in unfrozen]
        return TracedGraph(graph, weights, compiler, kind=kind)

    function = compilers.through_aot_autograd(
        graph_module,
        example_inputs,
        compile_traced,
        TracedGraph,
        statistics.DECOMPOSITIONS,
        before_partition=functools.partial(saving.choose, settings=compiler.options.settings),
        after_partition=functools.partial(saved_layouts.choose, settings=compiler.options.settings),
    )
    if any(writes) and not compilers.is_ahead_of_time():
        return sharing.guarded(function, graph_module, example_inputs)
    return function
