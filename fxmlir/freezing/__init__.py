"""Computes new weights from a module's own, and notices when one of those changes afterwards.

| file | job |
|---|---|
| `folding` | evaluates the nodes that the pass `fold-constants` marks, and stores them as buffers |
| `sharing` | keeps one copy of a new weight for all the graphs of a model |
| `codes` | stores a quantised weight's codes in less memory |
| `watches` | makes a call fail if a weight has changed since it was folded |
| `writes` | detects a write to one tensor |
| `refreezing` | under `torch.compile`, compiles again instead of failing |

The passes in `passes/rewrite/` decide what is computed ahead of time. They see only types, so
whatever needs the weights' values happens here, on the FX graph.
"""

from collections.abc import Container, Iterable, Sequence

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals, torch_types
from fxmlir.freezing import codes, folding, watches
from fxmlir.frontend import graphs
from fxmlir.report import Report


def _storages(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    """The bytes of each."""
    plain = filter(torch_types.is_ordinary, tensors)
    return {torch_internals.storage_id(x): x.untyped_storage().nbytes() for x in plain}


def drop(root: GraphModule, weights: Iterable[torch.Tensor]) -> None:
    """Under each of their names."""
    gone = set(map(id, weights))
    for module in root.modules():
        for _, table in torch_internals.attribute_tables(module):
            for name in [name for name, value in table.items() if id(value) in gone]:
                del table[name]


def _unread_parameters(root: GraphModule, unfrozen: Sequence[str]) -> list[torch.Tensor]:
    """Such as an encoder's, in a step of its decoder. Another module may hold them packed."""
    nodes = (node for node in root.graph.nodes if node.op in ("get_attr", "call_module"))
    read = tuple(f"{node.target}." for node in nodes)
    named = list(root.named_parameters(remove_duplicate=False))
    kept = {id(x) for path, x in named if f"{path}.".startswith(read)}
    kept |= {id(x) for path, x in named if folding.matches(path, unfrozen)}
    return [x for _, x in named if id(x) not in kept]


def _is_packed(node: Node) -> bool:
    ours = torch.ops.fxmlir_library
    unpackers = ours.unpack_panels.default, ours.unpack_int4.default
    return any(user.target in unpackers for user in node.users)


def freeze(
    root: GraphModule, marked: Container[str], unfrozen: Sequence[str]
) -> tuple[GraphModule, Report]:
    """A copy in which the marked nodes are weights, without the weights that it no longer reads.

    `unfrozen` has patterns for those that may change. The report has only the bytes of the weights
    that were added and dropped.
    """
    result: GraphModule = graphs.duplicate(root)
    before = {path: value for node, path, value in folding.weights(result) if node.users}
    nodes = [node for node in result.graph.nodes if node.name in marked]
    needed = graphs.ancestors(nodes)
    sources = {path: value for node, path, value in folding.weights(result) if node in needed}
    folding.as_buffers(result, nodes, persistent=True)
    result = graphs.clean(result)
    folded = [value for _, _, value in folding.weights(result)]
    codes.compact(result, set(folding.unfrozen(result, unfrozen)))
    result = graphs.clean(result)
    result.recompile()
    after = {id(value): value for _, _, value in folding.weights(result)}
    dropped = {path: value for path, value in before.items() if id(value) not in after}
    drop(result, (value for value in (*dropped.values(), *folded) if id(value) not in after))
    drop(result, _unread_parameters(result, unfrozen))
    watches.add(result, sources | dropped, "freeze=True")
    old = _storages(before.values())
    new = _storages(after.values())
    return result, Report(
        folded_bytes=sum(new[key] for key in new.keys() - old.keys()),
        dropped_bytes=sum(old[key] for key in old.keys() - new.keys()),
        packed_bytes=sum(x.nbytes for node, _, x in folding.weights(result) if _is_packed(node)),
    )
