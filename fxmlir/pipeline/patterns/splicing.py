"""Puts a pattern's replacement in the place of a match, where that is safe."""

import dataclasses
import itertools
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals, torch_types
from fxmlir.diagnosis import verify
from fxmlir.dialects.core import errors
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import sources
from fxmlir.dialects.fx.program import Settings
from fxmlir.frontend import effects, importer
from fxmlir.pipeline.patterns import matching
from fxmlir.pipeline.patterns.matching import Match
from fxmlir.pipeline.patterns.tracing import Trace, inputs_of, is_assert, results_of

_PROVENANCE: tuple[str, ...] = ("stack_trace", "nn_module_stack")


def _with_idle_users(nodes: set[Node]) -> set[Node]:
    """These nodes, with the asserts, idle casts and unused items that would go with them."""
    found, pending = set(nodes), list(nodes)
    while pending:
        for user in (node := pending.pop()).users:
            is_idle = matching.does_nothing(user) and user.all_input_nodes[0] is node
            is_unused = user.target is operator.getitem and not user.users
            if user not in found and (is_idle or is_unused or is_assert(user)):
                found.add(user)
                pending.append(user)
    return found


def _place_for(match: Match, old: set[Node]) -> Node:
    """The node before which the replacement has all its inputs, and is in time for every user."""
    are_distinct = len(set(match.results)) == len(match.results) and old.isdisjoint(match.inputs)
    require(are_distinct, "one node has two roles in it")
    users = []
    for node in old:
        outside = [user for user in node.users if user not in old]
        is_kept = matching.source(node) in match.results
        require(is_kept or not outside, f"'{node.name}' is used outside it, and is not a result")
        users += outside
    place, node = min([max(match.nodes), *users]), min(match.nodes)
    require(all(x < place for x in match.inputs), "a result is needed before an input is there")
    while (node := node.next) < max(match.nodes):
        is_harmless = is_assert(node) or effects.is_removable(node)
        require(is_harmless, f"'{node.name}', between its ops, may write or have an effect")
    return place


def _values(match: Match, trace: Trace) -> dict[Node, Any]:
    """The fake value of each node of the replacement, in the graph's own symbols."""
    given = [node.meta["val"] for node in match.inputs]
    require(all(isinstance(x, torch_internals.FakeTensor) for x in given), "its types are unknown")
    values = dict(zip(inputs_of(trace.replacement), given, strict=True))
    with (
        torch_internals.without_guards(given[0]),
        torch_internals.python_dispatcher(),
        torch_internals.autocast_as(trace.autocast),
        torch.no_grad(),
    ):
        for node in (n for n in trace.replacement.graph.nodes if n.op == "call_function"):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                values[node] = node.target(*args, **kwargs)
            except Exception as error:
                raise Unsupported(f"{node.target} fails: {errors.describe(error)}") from error
    for new, old in zip(results_of(trace.replacement), match.results, strict=True):
        ours, theirs = (torch_types.type_of(x, "") for x in (values[new], old.meta.get("val")))
        require(ours == theirs, f"replacement gives {ours}, and '{old.name}' is {theirs}")
    return values


def _check_for(match: Match, trace: Trace, name: str, settings: Settings) -> verify.PatternCheck:
    """A user's op may round less often than the ops that it replaces, as fast numerics do."""
    settings = dataclasses.replace(settings, numerics="fast", autocast=dict(trace.autocast))
    excerpt = importer.import_graph(trace.search, settings)
    results = [
        verify.Result(node.name, importer.source_line(node), at)
        for at, node in enumerate(match.results)
    ]
    claim = verify.Claim(
        f"the pattern {name}", sources.listing(excerpt.operation), results, (), None
    )
    return verify.PatternCheck(claim)


def replace(
    root: GraphModule, match: Match, trace: Trace, name: str, verified: Settings | None
) -> None:
    """Changes the module, or raises `Unsupported` first. With settings, it also adds a check."""
    graph, old = root.graph, _with_idle_users(match.nodes)
    place, values = _place_for(match, old), _values(match, trace)
    origin = max(match.results).meta
    provenance = {key: origin[key] for key in _PROVENANCE if key in origin}
    copies = dict(zip(inputs_of(trace.replacement), match.inputs, strict=True))
    with graph.inserting_before(place):
        for node in (n for n in trace.replacement.graph.nodes if n.op == "call_function"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {**provenance, "val": values[node]}
        results = [copies[node] for node in results_of(trace.replacement)]
        if verified is not None:
            paths = (f"verify_pattern_{number}" for number in itertools.count())
            path = next(path for path in paths if not hasattr(root, path))
            root.add_module(path, _check_for(match, trace, name, verified))
            check = graph.call_module(path, (results, match.inputs))
            check.meta = {**provenance, "val": None, importer.ONLY_READS: True}
    new = dict(zip(match.results, results, strict=True))
    for node in sorted(old, reverse=True):
        if node.users:
            node.replace_all_uses_with(new[matching.source(node)])
        graph.erase_node(node)
