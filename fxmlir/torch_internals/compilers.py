"""The private names of AOTAutograd, and those by which benchmarks run Inductor."""

import contextlib
import functools
import re
from collections.abc import Callable, Container, Sequence
from typing import Any, cast

import torch

from fxmlir.torch_internals import FakeTensorMode, OpOverload, without_dispatch_modes


def output_code_class() -> Any:
    """The base of what a compiler must give AOTAutograd for that to be stored."""
    from torch._inductor.output_code import OutputCode

    return OutputCode


def is_ahead_of_time() -> bool:
    """Whether the back end was called by `aot_compile`."""
    from torch._functorch import config

    return bool(config.bundled_autograd_cache and config.bypass_autograd_cache_key)


def through_aot_autograd(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    compiled: Callable[..., Any],
    cls: type,
    decompositions: dict[OpOverload, Any],
    *,
    before_partition: Callable[[torch.fx.GraphModule, Sequence[int]], None],
    after_partition: Callable[[torch.fx.GraphModule, torch.fx.GraphModule, int], None],
) -> Callable[..., Any]:
    """Makes a `compiled(graph, inputs, kind=...)` of each traced graph. `cls` is its class.

    The backward one is made at once too: torch stores a lazy one only for Inductor.

    AOTAutograd's cache is off, since its key is not complete. It misses a Python float that a trace
    baked in, how inputs overlap, attention's back end, and the body of an opaque function or of a
    custom op's backward.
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
        return SerializableAOTDispatchCompiler(cls, functools.partial(compile_as, kind))

    def partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        before_partition(joint, kwargs.get("static_lifetime_input_indices") or ())
        forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
        after_partition(forward, backward, kwargs["num_fwd_outputs"])
        return forward, backward

    backend = aot_autograd(
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        inference_compiler=compiler("inference"),
        decompositions=decompositions,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    is_stored = is_ahead_of_time()
    changes = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
    if not is_stored:
        changes |= {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    with cast(Any, config).patch(changes):
        function = backend(graph, inputs)
    return BundledAOTAutogradSerializableCallable(function) if is_stored else function


def has_memory_budget(joint: torch.fx.GraphModule) -> bool:
    """Whether a user has told the partitioner how much of the activations to keep."""
    from torch._functorch import config

    is_marked = any("memory_budget" in node.meta for node in joint.graph.nodes)
    return is_marked or config.activation_memory_budget != 1


def graph_to_bytes(graph: torch.fx.GraphModule, meta_keys: Container[str]) -> bytes:
    """With these entries of each node's `meta`."""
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


def input_names(graph: torch.fx.GraphModule) -> list[str]:
    """For a graph of Dynamo's. A weight's is its path in the module by which Dynamo reached it."""
    names = []
    for node in graph.graph.find_nodes(op="placeholder"):
        source = getattr(getattr(node, "_dynamo_source", None), "name", node.name)
        steps = re.findall(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", source)
        names.append(".".join(steps) or source)
    return names


def dynamo_positions(graph: torch.fx.GraphModule) -> list[int | None]:
    """For each input of AOTAutograd's graph, the input of Dynamo's that it is or lies inside."""
    from torch._functorch._aot_autograd import descriptors

    positions = []
    for node in graph.graph.find_nodes(op="placeholder"):
        origin = node.meta.get("desc")
        while isinstance(origin, descriptors.SubclassGetAttrAOTInput):
            origin = origin.base
        positions.append(origin.idx if isinstance(origin, descriptors.PlainAOTInput) else None)
    return positions


def writes_inputs() -> bool:
    """While AOTAutograd compiles a graph: whether the function changes any of its inputs."""
    facts: Any = torch._guards.TracingContext.get().fw_metadata
    return any(info.mutates_data for info in facts.input_info)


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
