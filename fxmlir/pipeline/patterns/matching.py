"""Finds a traced `search` in a graph: loosely, for candidates, and then exactly."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core import types
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.frontend import effects
from fxmlir.pipeline.patterns.tracing import Trace, inputs_of, results_of
from fxmlir.torch_internals import OpOverload

Candidate = Sequence[Any]  # a node or a number for each input of a pattern
# The graph's node for each of the pattern's. A loose match also notes what it passed over.
Bound = Mapping[Any, Any]

_CASTS = ("to", "_to_copy", "type_as")
_COMMUTATIVE = (torch.ops.aten.add.Tensor, torch.ops.aten.mul.Tensor)


def _is_cast(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and effects.name_of(node.target) in _CASTS


def does_nothing(node: Node) -> bool:
    """Whether it is a cast that returns its operand, as export leaves many."""
    if not _is_cast(node) or node.target is torch.ops.aten._to_copy.default:
        return False
    named = effects.named_arguments(node)
    old, new = (torch_types.type_of(n.meta.get("val"), "") for n in (named["self"], node))
    return old is not None and old == new and not (named.get("copy") or named.get("memory_format"))


def source(node: Node) -> Node:
    """The node whose very tensor it is."""
    return source(node.all_input_nodes[0]) if does_nothing(node) else node


def _through_casts(node: Node) -> list[Node]:
    """It, and each node that it is a cast of."""
    return [node, *_through_casts(node.all_input_nodes[0])] if _is_cast(node) else [node]


def _is_size(x: Any) -> bool:
    return isinstance(x, Node) and isinstance(x.meta.get("val"), int | torch.SymInt)


def _has_tensors(x: Any) -> bool:
    leaves = torch_internals.tree_leaves(x)
    return any(isinstance(leaf, Node) and not _is_size(leaf) for leaf in leaves)


def _arguments(node: Node) -> list[Any]:
    """In the order of its schema, with the defaults."""
    if not isinstance(node.target, OpOverload):
        return [*node.args]
    named = effects.named_arguments(node)
    return [
        named.get(a.name, a.default_value) for a in torch_internals.schema(node.target).arguments
    ]


def _orders(node: Node) -> list[list[Any]]:
    """The orders of its arguments that give the same result, bit for bit."""
    args = _arguments(node)
    swaps = node.target in _COMMUTATIVE and args[2:] in ([], [1]) and _has_tensors(args[1])
    return [args, [args[1], args[0], *args[2:]]] if swaps else [args]


class _Exact:
    """Each method yields every way to extend `bound`, so that a choice can be taken back."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def root(self, node: Node) -> Node:
        return source(node)

    def input(self, wanted: Node, given: Node, bound: Bound) -> Iterator[Bound]:
        return iter(())  # all are bound from the start

    def constant(self, wanted: Any, given: Any, bound: Bound) -> Iterator[Bound]:
        if isinstance(wanted, list | tuple) and isinstance(given, list | tuple):
            yield from self.each(wanted, given, bound)
        elif _is_size(wanted) and _is_size(given):
            size = torch_types.size_from_torch(given.meta["val"])
            if types.symbols_in(types.SymInt(size)) <= self.trace.symbols.keys():
                ours = wanted.meta["val"], torch_types.size_to_torch(size, self.trace.symbols)
                yield from [bound] * (len(set(map(torch_types.size_from_torch, ours))) == 1)
        elif not isinstance(wanted, Node) and repr(wanted) == repr(given):  # 1 is not 1.0
            yield bound

    def each(self, wanted: Sequence[Any], given: Sequence[Any], bound: Bound) -> Iterator[Bound]:
        if not wanted or len(wanted) != len(given):
            yield from [bound] * (len(wanted) == len(given))
            return
        for more in self.argument(wanted[0], given[0], bound):
            yield from self.each(wanted[1:], given[1:], more)

    def argument(self, wanted: Any, given: Any, bound: Bound) -> Iterator[Bound]:
        if not (_has_tensors(wanted) or _has_tensors(given)):
            yield from self.constant(wanted, given, bound)
        elif isinstance(wanted, list | tuple) and isinstance(given, list | tuple):
            yield from self.each(wanted, given, bound)
        elif isinstance(wanted, Node) and isinstance(given, Node):
            yield from self.node(self.root(wanted), given, bound)

    def node(self, wanted: Node, given: Node, bound: Bound) -> Iterator[Bound]:
        found = self.root(given)
        if wanted in bound:
            yield from [bound] * (bound[wanted] is found)
        elif wanted.op == "placeholder":
            yield from self.input(wanted, given, {**bound, wanted: found})
        elif (wanted.op, wanted.target) == (found.op, found.target):
            for args in _orders(found):
                yield from self.each(_arguments(wanted), args, {**bound, wanted: found})

    def results(self) -> list[Node]:
        """The last first, since the others are often on the way to it."""
        return sorted(map(self.root, results_of(self.trace.search)), reverse=True)

    def anywhere(self, wanted: Sequence[Node], graph: Graph, bound: Bound) -> Iterator[Bound]:
        if not (left := [node for node in wanted if node not in bound]):
            yield bound
            return
        for given in graph.find_nodes(op=left[0].op, target=left[0].target):
            for more in self.node(left[0], given, bound):
                yield from self.anywhere(left[1:], graph, more)


class _Loose(_Exact):
    def root(self, node: Node) -> Node:
        return _through_casts(node)[-1]

    def input(self, wanted: Node, given: Node, bound: Bound) -> Iterator[Bound]:
        yield {**bound, ("casts", wanted): list(dict.fromkeys(map(source, _through_casts(given))))}

    def constant(self, wanted: Any, given: Any, bound: Bound) -> Iterator[Bound]:
        """Any matches any. One that stands where an example's number does is a guess at that."""
        guesses = dict(bound)
        for old, new in zip(*map(torch_internals.tree_leaves, (wanted, given)), strict=False):
            for at, example in enumerate(self.trace.signature):
                if isinstance(new, int | float) and repr(old) == repr(example):
                    guesses["numbers", at] = [*guesses.get(("numbers", at), ()), new]
        yield guesses

    def choices(self, bound: Bound) -> list[list[Any]]:
        """For each input."""
        tensors = iter(inputs_of(self.trace.search))
        keys = [
            ("casts", next(tensors)) if isinstance(x, types.Tensor) else ("numbers", at)
            for at, x in enumerate(self.trace.signature)
        ]
        return [list({repr(x): x for x in bound.get(key, ())}.values()) for key in keys]


def check_can_match(example: Trace) -> None:
    """A pattern must at least find each of its inputs in its own trace."""
    loose, graph = _Loose(example), example.search.graph
    require(all(n.op != "placeholder" for n in loose.results()), "search does nothing but cast")
    for bound in loose.anywhere(loose.results(), graph, {}):
        if missing := [at for at, found in enumerate(loose.choices(bound)) if not found]:
            raise Unsupported(f"no op of search takes the input at position {missing[0]} as it is")
        return


def anchors(example: Trace, graph: Graph) -> list[Node]:
    """The nodes that could be the pattern's last op."""
    last = _Loose(example).results()[0]
    return list(graph.find_nodes(op=last.op, target=last.target))


def candidates(example: Trace, anchor: Node) -> Iterator[Candidate]:
    loose = _Loose(example)
    last, *others = loose.results()
    for begun in loose.node(last, anchor, {}):
        for bound in loose.anywhere(others, anchor.graph, begun):
            yield from itertools.product(*loose.choices(bound))


@dataclass(frozen=True)
class Match:
    """Nodes of the graph."""

    inputs: list[Node]
    nodes: set[Node]  # that `search` computes
    results: list[Node]


def exactly(trace: Trace, graph: Graph, candidate: Candidate) -> Iterator[Match]:
    exact, inputs = _Exact(trace), [x for x in candidate if isinstance(x, Node)]
    given = dict(zip(inputs_of(trace.search), inputs, strict=True))
    for bound in exact.anywhere(exact.results(), graph, given):
        nodes = {node for wanted, node in bound.items() if wanted not in given}
        yield Match(inputs, nodes, [bound[source(n)] for n in results_of(trace.search)])
