"""The graph after one step, as its nodes and what each of them reads.

A node is a native op, or the primitives that have its name in their locations. An op that only
fetches a value, such as `fx.read` or `fx.after`, belongs to no node.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native, program, sources, traits


@dataclass(frozen=True)
class Origin:
    """A node while it is a native op."""

    op: str
    line: str | None  # the model's
    stack: tuple[str, ...]  # the innermost frame first
    item: int | None  # its position among the results of its operand, if that has several
    is_identity: bool  # whether it is a view that has all of its operand, in the same layout
    is_folded: bool  # whether it is marked to be computed before the first call


@dataclass
class Node:
    reads: dict[str, None] = field(default_factory=dict)  # other nodes and inputs, in order
    origin: Origin | None = None
    is_needed: bool = False  # by a result or an effect of the graph
    is_constant: bool = True
    twin: str | None = None  # an earlier node with an op that is the same as this one's last
    equals_twin: bool = False  # whether that op gives the twin's result, and not a step towards it


Snapshot = dict[str, Node]  # in the order of the graph
OUTPUT = "the output"  # the key of what the graph returns, which is no node's name


def _origin(op: ir.Operation) -> Origin:
    source = types.type_of(op.operands[0]) if op.operands else None
    index = attributes.get(op, "arg1") if op.name == native.GETITEM else None
    keeps_type = isinstance(source, types.Tensor) and source == types.type_of(op.result)
    return Origin(
        native.torch_name(op.name),
        sources.model_line(op.location),
        tuple(sources.stack(op.location)),
        item=index if isinstance(source, tuple) and isinstance(index, int) else None,
        is_identity=keeps_type and native.is_view(op) and "as_strided" not in op.name,
        is_folded=native.CONSTANT in op.attributes,
    )


def _needed(body: list[ir.Operation]) -> set[ir.Operation]:
    found: set[ir.Operation] = set()
    values: set[ir.Value] = set()
    for op in reversed(body):
        if not traits.is_removable(op) or not values.isdisjoint(op.results):
            found.add(op)
            values.update(op.operands)
    return found


def _first_equals(body: list[ir.Operation]) -> dict[ir.Value, ir.Value]:
    """For the result of each primitive, the first that is computed in the same way."""
    firsts: dict[ir.Value, ir.Value] = {}
    known: dict[Hashable, ir.Value] = {}
    for op in body:
        if op.name.startswith("fx.") and traits.is_removable(op):
            operands = tuple(firsts.get(value, value) for value in op.operands)
            key = op.name, operands, op.result.type, tuple(op.attributes.items())
            firsts[op.result] = known.setdefault(key, op.result)
    return firsts


def _node_of(op: ir.Operation) -> str:
    if op.name == "func.return":
        return OUTPUT
    return "" if op.name in ("fx.read", "fx.after") else native.node_of(op)


def take(module: ir.Operation) -> Snapshot:
    """Of a module from before `fuse`."""
    function = program.graphs(module)[0]
    body = ops.children(function)
    needed = _needed(body)
    firsts = _first_equals(body)
    owners = {value: [native.name_of(value)] for value in ops.body(function).arguments}
    nodes: Snapshot = {}
    results: dict[str, list[ir.Value]] = {}  # each node's latest value, and its copy in memory
    for op in body:
        name = _node_of(op)
        operands = op.operands[:1] if op.name == "fx.after" else op.operands
        reads = [owner for value in operands for owner in owners[value]]
        owners.update(dict.fromkeys(op.results, [name] if name else reads))
        if not name:
            continue
        node = nodes.setdefault(name, Node())
        node.reads.update(dict.fromkeys(other for other in reads if other != name))
        node.is_needed |= op in needed
        node.is_constant &= op.name == "fx.constant"
        if native.is_native(op.name):
            node.origin = _origin(op)
        elif op.results and op.result in firsts:
            first = firsts[op.result]
            node.twin = next((other for other in owners[first] if other != name), None)
            node.equals_twin = first in results.get(node.twin or "", ())
            results[name] = [op.result, *(op.operands if op.name == "fx.materialize" else ())]
    return nodes
