"""`register_pattern`: a user's rewrite, as two functions in plain PyTorch.

Take `search = lambda x, eps: x * (x.square().mean(-1, True) + eps).rsqrt()`.

1. Its trace on the example inputs finds *candidates*: the same ops, whatever their sizes, numbers
   and casts. Each proposes a node for `x` and a number for `eps`.
2. `search` is traced again on the types of those nodes and with that number, and this trace must be
   in the graph exactly. So a match never relies on what the example happened to be.
3. `replacement`, traced in the same way, takes its place.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.frontend import autocast, inference
from fxmlir.pipeline import registry
from fxmlir.pipeline.patterns import matching, splicing, tracing
from fxmlir.pipeline.patterns.tracing import Trace, Tracer
from fxmlir.pipeline.transforms import UsersConfig
from fxmlir.report import TransformInfo

_log = logging.getLogger("fxmlir")
_NUMBERS = (bool, int, float)


def _replace(
    name: str, root: GraphModule, candidate: matching.Candidate, trace: Trace, config: UsersConfig
) -> bool:
    for match in matching.exactly(trace, root.graph, candidate):
        try:
            splicing.replace(root, match, trace, name, config.settings if config.verify else None)
        except Unsupported as reason:
            _log.debug("%s is not applied at '%s': %s", name, match.results[-1].name, reason)
        else:
            return True
    return False


def _apply(
    name: str,
    tracer: Tracer,
    examples: Sequence[Trace],
    root: GraphModule,
    config: UsersConfig,
) -> tuple[GraphModule, TransformInfo]:
    state, count = autocast.of_graph(root), 0
    root = inference.with_values(root, state)
    traces: dict[Any, Trace | Unsupported] = {}  # layers that are alike share one

    def is_replaced(example: Trace, anchor: Node, candidate: matching.Candidate) -> bool:
        signature = tracing.signature(candidate)
        if (key := (example.is_composite, repr(signature))) not in traces:
            try:
                traces[key] = tracer.trace(signature, state, is_composite=example.is_composite)
            except Unsupported as reason:
                traces[key] = reason
        if isinstance(trace := traces[key], Unsupported):
            _log.debug("%s is not applied at '%s': %s", name, anchor.name, trace)
            return False
        return _replace(name, root, candidate, trace, config)

    with ir_context(), torch_internals.without_dispatch_modes():
        # Listed first, so that a replacement is not searched in its turn.
        anchors = [(each, node) for each in examples for node in matching.anchors(each, root.graph)]
        for example, anchor in anchors:
            if not torch_internals.is_erased(anchor):
                found = matching.candidates(example, anchor)
                count += any(is_replaced(example, anchor, candidate) for candidate in found)
    return root, TransformInfo(num_matches=count, is_clean=not count, has_valid_shapes=True)


def register_pattern(
    search: Callable[..., Any],
    replacement: Callable[..., Any],
    example_inputs: Sequence[Any],
    *,
    name: str | None = None,
) -> str:
    """Registers a transform that puts `replacement` wherever a graph computes `search`.

    Both take `example_inputs`, which are tensors and numbers, and return a tensor or a tuple of
    them. Returns the transform's name, which is `search`'s unless one is given.
    """
    if not (callable(search) and callable(replacement)):
        raise TypeError("search and replacement must be functions")
    if not isinstance(example_inputs, tuple | list) or not all(
        isinstance(x, (torch.Tensor, *_NUMBERS)) for x in example_inputs
    ):
        raise TypeError("example_inputs must be a tuple of tensors and numbers")
    if name is None:
        name = str(getattr(search, "__name__", ""))
        if not name.isidentifier():
            raise TypeError('this search has no name for a pipeline to list; give name="..."')
    registry.check_name(name)
    tracer, signature = Tracer(search, replacement), tracing.signature(example_inputs)
    try:
        with ir_context(), torch_internals.without_dispatch_modes():
            examples = [tracer.trace(signature, {}, is_composite=form) for form in (True, False)]
        matching.check_can_match(examples[0])
    except Unsupported as reason:
        raise ValueError(f"the pattern {name!r}: {reason}") from reason.__cause__
    function = functools.partial(_apply, name, tracer, examples)
    registry.TRANSFORMS[name] = registry.Transform(function, UsersConfig, takes_options=True)
    return name
