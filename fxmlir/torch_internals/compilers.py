"""The private names of AOTAutograd and its cache, and those by which benchmarks run Inductor."""

import contextlib
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, cast

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fxmlir.torch_internals import FakeTensorMode, OpOverload, without_dispatch_modes


def output_code_class() -> Any:
    """The base of what a compiler must give AOTAutograd for that to be cached."""
    from torch._inductor.output_code import OutputCode

    return OutputCode


def through_aot_autograd(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    compiled: Any,
    decompositions: dict[OpOverload, Any],
    *,
    before_partition: Callable[[torch.fx.GraphModule], None],
    cache_tag: str,
    may_cache: bool,
) -> Callable[..., Any]:
    """Makes a `compiled(graph, inputs, kind=...)`, an `output_code_class()`, of each traced graph.

    The backward one is made at once too: torch caches a lazy one only for Inductor.
    """
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config
    from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def compile_as(kind: str, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        # We overwrite no saved tensor, so `retain_graph=True` need not be refused.
        facts: Any = torch._guards.TracingContext.get().fw_metadata
        (facts.bw_donated_idxs or []).clear()
        return compiled(graph, inputs, kind=kind)

    def compiler(kind: str) -> Any:
        return SerializableAOTDispatchCompiler(compiled, functools.partial(compile_as, kind))

    def partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        before_partition(joint)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    backend = aot_autograd(
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        inference_compiler=compiler("inference"),
        decompositions=decompositions,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    is_ahead_of_time = config.bundled_autograd_cache and config.bypass_autograd_cache_key
    changes = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
    # Torch would guess at a key for such a tensor subclass, with a warning.
    subclasses = (x for x in inputs if is_traceable_wrapper_subclass(x))
    has_keys = all(hasattr(x, "_stable_hash_for_caching") for x in subclasses)
    if not ((may_cache and has_keys) or is_ahead_of_time):
        changes |= {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    settings: Any = torch.compiler.config
    tagged = settings.patch(cache_key_tag=settings.cache_key_tag + cache_tag)
    with cast(Any, config).patch(changes), tagged:
        function = backend(graph, inputs)
    return BundledAOTAutogradSerializableCallable(function) if is_ahead_of_time else function


def has_memory_budget(joint: torch.fx.GraphModule) -> bool:
    """Whether a user has told the partitioner how much of the activations to keep."""
    from torch._functorch import config

    is_marked = any("memory_budget" in node.meta for node in joint.graph.nodes)
    return is_marked or config.activation_memory_budget != 1


def graph_to_bytes(graph: torch.fx.GraphModule, meta_keys: Container[str]) -> bytes:
    """With these entries of each node's `meta`. A failure keeps the graph out of torch's cache."""
    from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
    from torch.fx._graph_pickler import GraphPickler, Options

    options = Options(ops_filter=None, node_metadata_key_filter=meta_keys.__contains__)
    try:
        with without_dispatch_modes():
            return GraphPickler.dumps(graph, options)
    except Exception as error:
        raise BypassAOTAutogradCache(f"the graph cannot be pickled: {error}") from error


def graph_from_bytes(data: bytes) -> tuple[torch.fx.GraphModule, Callable[[], int]]:
    """In a fake mode of its own. Also gives a function that counts the guards on its sizes."""
    from torch.fx._graph_pickler import GraphPickler
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    env = ShapeEnv()
    with without_dispatch_modes():
        graph: Any = GraphPickler.loads(data, FakeTensorMode(shape_env=env))
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            module.recompile()
    return graph, lambda: len(env.guards)


def static_inputs() -> list[int]:
    """While AOTAutograd compiles a graph: the positions of its parameters and buffers."""
    facts: Any = torch._guards.TracingContext.get().fw_metadata
    return list(facts.static_input_indices)


def takes_a_list(function: Any) -> Any:
    """Has AOTAutograd pass a list of inputs, which the function may empty to free them."""
    function._boxed_call = True
    return function


def inductor_without_guards(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Any:
    """For benchmarks: Inductor's code, called without Dynamo in front of it."""
    from torch import _inductor

    return _inductor.compile(graph, list(inputs), options)


def inductor_freezing(is_on: bool) -> contextlib.AbstractContextManager[Any]:
    """For benchmarks. Dynamo reads it too, so it cannot be one of `torch.compile`'s options."""
    from torch._inductor import config

    return cast(contextlib.AbstractContextManager[Any], config.patch(freezing=is_on))
