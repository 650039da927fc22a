"""Chooses which values a forward graph saves, and which its backward graph computes again.

The joint graph is decomposed, to learn which nodes a kernel can compute and what they cost there.
The choice is then a minimum cut, in the unit of `fuse`'s cost model: the time to move a byte.

| a value that is | costs |
|---|---|
| saved | a read, its memory, and a write unless the forward graph stores it anyway |
| computed again | its arithmetic, and a write and a read if a native op needs it |

AOTAutograd's partitioner is told the outcome as activation checkpointing would tell it.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Container, Iterable

import networkx
import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from fxmlir import torch_internals
from fxmlir.dialects.core import ops, types
from fxmlir.dialects.fx import native, program, traits
from fxmlir.dialects.fx.program import Settings
from fxmlir.dynamo import checkpointing, log_softmaxes, previews
from fxmlir.frontend import draws, effects
from fxmlir.passes.decompose import policy
from fxmlir.passes.fuse import cost
from fxmlir.torch_internals import compilers

# What holding a byte until the backward pass counts as. Over 1, a norm or an activation is computed
# again for the weight's gradient that reads it.
_MEMORY = 1.5
_AGAIN = CheckpointPolicy.MUST_RECOMPUTE
_ATEN = torch.ops.aten


@dataclasses.dataclass
class _Costs:
    """By the names of nodes."""

    in_memory: set[str]  # native ops, and those that reduce or scatter: none is computed again
    additions: Counter[str]

    @classmethod
    def of(cls, joint: GraphModule, settings: Settings) -> "_Costs":
        found = cls(set(), Counter())
        with_native_products = dataclasses.replace(settings, products="native")
        with previews.decomposed(joint, with_native_products) as (body, imported):
            for op in body:
                name = ops.node_name(op.location) or ""
                if native.REASON in op.attributes or op.name == "fx.scatter":
                    found.in_memory.add(name)
                elif traits.is_primitive(op.name):
                    row = traits.of(op.name)
                    count = imported.typical(types.tensor_of(op.result).numel)
                    found.additions[name] += row.cost * count
                    if row.folds:
                        found.in_memory.add(name)
        return found

    def is_native(self, node: Node) -> bool:
        return node.name in self.in_memory and not self.additions[node.name]


def _bytes(node: Node) -> float:
    x = node.meta.get("val")
    if not isinstance(x, torch.Tensor):
        return 0 if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) else math.inf
    sizes = (torch_internals.example_size(size) for size in x.shape)
    return math.prod(program.UNKNOWN_SIZE if n is None else n for n in sizes) * x.element_size()


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is _ATEN._unsafe_view.default


def _readers(node: Node) -> Iterable[Node]:
    for user in node.users:
        yield from _readers(user) if _is_view(user) else [user]


def _repeats(node: Node) -> bool:
    """Whether it is a copy of a broadcast, such as of repeated KV heads."""
    x = node.all_input_nodes[0].meta.get("val") if node.target is _ATEN.clone.default else None
    return isinstance(x, torch.Tensor) and 0 in (s for s in x.stride() if isinstance(s, int))


def _casts_of_weights(joint: GraphModule, weights: Iterable[int]) -> set[Node]:
    """As autocast makes them. Saved, they would be a second model. Made again, they stay cached."""
    inputs = joint.graph.find_nodes(op="placeholder")
    readers = (reader for at in weights for reader in _readers(inputs[at]))
    return {reader for reader in readers if reader.target is _ATEN._to_copy.default}


def _is_tagged_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def _outlasting(forward: list[Node], costs: _Costs) -> set[Node]:
    """Those that the forward graph reads after a later native op, as it does a residual."""
    counts = itertools.accumulate(costs.is_native(node) for node in forward)
    natives_so_far = dict(zip(forward, counts, strict=True))
    return {
        node
        for node, count in natives_so_far.items()
        if any(natives_so_far.get(user, 0) > count for user in node.users)
    }


def _choices(
    node: Node, costs: _Costs, backward: set[Node], outlasting: set[Node]
) -> tuple[float, float]:
    """What it costs to compute a node again, and to save it."""
    size = _bytes(node)
    is_held = node.op != "call_function"
    natives = [reader for reader in _readers(node) if costs.is_native(reader)]
    is_item = any(_bytes(n) == math.inf and n.name in costs.in_memory for n in node.all_input_nodes)
    if is_held or node.name in costs.in_memory:
        return math.inf, size * (1 + _MEMORY * (not is_held))
    outlasts = node in outlasting
    is_made = is_item or outlasts or not backward.issuperset(natives)
    # Residuals are computed first to last and read last to first, so all would be stored again.
    is_residual = outlasts and not outlasting.isdisjoint(_readers(node))
    is_needed = not _is_view(node) and (is_residual or not backward.isdisjoint(natives))
    again = cost.of_additions(costs.additions[node.name]) + (2 * size if is_needed else 0)
    return again, math.inf if _is_view(node) or _repeats(node) else size * (2 + _MEMORY - is_made)


def _network(
    joint: GraphModule, costs: _Costs, backward: set[Node], never_saved: set[Node]
) -> networkx.DiGraph:
    """A node is computed in the backward graph if its `in` is on that side of the cut.

    It is saved if only its `out` is.
    """
    network = networkx.DiGraph()
    nodes = [n for n in joint.graph.nodes if n.op != "output"]
    network.add_nodes_from(["forward", "backward"])
    written = (node.all_input_nodes[0] for node in nodes if effects.count_writes(node))
    stale = {reader for node in written for reader in _readers(node)}

    def add(a: object, b: object, capacity: float) -> None:
        network.add_edge(a, b, **({} if capacity == math.inf else {"capacity": int(capacity)}))

    forward = [node for node in nodes if node not in backward]
    outlasting = _outlasting([x for x in forward if not _is_tagged_backward(x)], costs)
    for node in forward:
        again, saved = _choices(node, costs, backward, outlasting)
        add("forward", (node, "in"), math.inf if node in stale else again)
        is_made_again = node in never_saved and node not in stale and again < math.inf
        add((node, "in"), (node, "out"), math.inf if is_made_again else saved)
        for user in (user for user in node.users if user.op != "output"):
            add((node, "out"), "backward" if user in backward else (user, "in"), math.inf)
    return network


def _mark(nodes: list[Node], costs: _Costs, backward: set[Node], later: Container[object]) -> None:
    """The partitioner keeps its own choice for each native op, and for views of those."""
    needed = set[Node]()
    again = set(backward)
    for node in reversed(nodes):
        if node not in backward and any(u in again and u.op != "output" for u in node.users):
            needed.add(node)
            if (node, "in") in later:
                again.add(node)
    for node in (node for node in nodes if node in needed and node.op == "call_function"):
        follows = any(n.meta.get("recompute") is _AGAIN for n in node.all_input_nodes)
        if costs.additions[node.name] or _repeats(node) or (follows and node in again):
            node.meta["recompute"] = _AGAIN if node in again else CheckpointPolicy.MUST_SAVE
            node.meta["ac_graph_id"] = 0


def _is_forward_draw(node: Node, settings: Settings) -> bool:
    is_bypassed = policy.is_bypassed(str(node.target), settings)
    return not _is_tagged_backward(node) and not is_bypassed


def choose(joint: GraphModule, weights: Iterable[int], settings: Settings) -> None:
    """Marks the nodes of a joint graph, unless its user has made that choice for some.

    `weights` are positions among its inputs. Under fast numerics, a dropout's mask first becomes a
    value like any other.
    """
    if settings.numerics == "fast":
        draws.rewrite(joint.graph, functools.partial(_is_forward_draw, settings=settings))
    checkpointing.save_draws(joint.graph)
    log_softmaxes.split(joint.graph, settings)
    nodes = list(joint.graph.nodes)
    if any("recompute" in node.meta for node in nodes) or compilers.has_memory_budget(joint):
        return
    backward = {n for n in nodes if n.op == "placeholder" and str(n.target).startswith("tangents")}
    for node in nodes:
        if not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    costs = _Costs.of(joint, settings)
    network = _network(joint, costs, backward, _casts_of_weights(joint, weights))
    with contextlib.suppress(networkx.NetworkXUnbounded):  # only the partitioner can save an object
        _mark(nodes, costs, backward, networkx.minimum_cut(network, "forward", "backward")[1][1])
