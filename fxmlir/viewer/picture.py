"""The boxes of the graph's picture: inputs, kernel calls, native ops that compute, and the output.

A view becomes part of the edge that runs through it, and a weight part of the box that reads it.
Each node that has no box gets a sentence that says why.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native, program, sources
from fxmlir.report import KernelCall, Report
from fxmlir.viewer.fates import Fate, History
from fxmlir.viewer.snapshots import OUTPUT, Origin


def type_text(value: ir.Value) -> str:
    type_ = types.type_of(value)
    if isinstance(type_, types.SymInt):
        return str(type_.value)
    return ", ".join(map(str, types.tensors_in(type_)))


def _paired(
    first: Sequence[str], later: Sequence[str], origins: Mapping[str, Origin]
) -> dict[str, str]:
    """The nodes that have the same place in two calls of a kernel.

    The calls may have different ops, as where a later layer shares a mask that the first one made.
    Then those are paired that run the same op on the same line, from the last one back, since what
    is shared comes first.
    """
    if [origins[node].op for node in first] == [origins[node].op for node in later]:
        return dict(zip(first, later, strict=True))
    alike: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, nodes in enumerate((first, later)):
        for node in nodes:
            alike[origins[node].op, origins[node].line][side].append(node)
    groups = (zip(a[::-1], b[::-1], strict=False) for a, b in alike.values())
    return dict(itertools.chain.from_iterable(groups))


@dataclass(frozen=True)
class _Value:
    name: str
    boxes: tuple[int, ...] = ()  # that its elements come from
    weights: tuple[str, ...] = ()  # likewise
    after: tuple[int, ...] = ()  # boxes that write to its storage before it is read


class Picture:
    """Boxes are in the order in which they run, and refer to each other by position.

    A place is a list of positions in `lines`: the model's line, and then its whole stack.
    """

    def __init__(self, function: ir.Operation, report: Report, history: History) -> None:
        self.boxes: list[dict[str, Any]] = []
        self._history = history
        self._calls = iter(report.calls)
        self._reasons = {entry.node: entry.reason for entry in report.native}
        self._first_calls: dict[str, Sequence[str]] = {}  # the nodes of each kernel's
        self._lines: dict[str, int] = {}
        self._values: dict[ir.Value, _Value] = {}
        self._kept: dict[str, Fate] = {}  # the nodes that have an op, and no box
        self._box_near: dict[str, int] = {}  # of those, and of the nodes in a box
        for argument in ops.body(function).arguments:
            if types.tensors_in(types.type_of(argument)):
                name = ops.node_name(argument.location) or "input"
                self._add("input", name, [], {argument: name}, nodes=[name])
        for op in ops.children(function):
            self._visit(op)

    @property
    def lines(self) -> list[dict[str, str]]:
        return [{"at": sources.short(line), "code": sources.code(line)} for line in self._lines]

    def _places(self, nodes: Iterable[str]) -> list[list[int]]:
        found: dict[str, tuple[str, ...]] = {}
        for origin in filter(None, map(self._history.origins.get, nodes)):
            if origin.line:
                found.setdefault(origin.line, origin.stack)
        return [list(map(self._position, (line, *stack))) for line, stack in found.items()]

    def _position(self, line: str) -> int:
        return self._lines.setdefault(line, len(self._lines))

    def _counterparts(self, kernel: str, nodes: Sequence[str]) -> dict[str, dict[str, Any]]:
        """This call's node and line for the nodes of the first call, which the listings cite."""
        origins = self._history.origins
        first = self._first_calls.setdefault(kernel, nodes)
        found = {}
        for cited, node in _paired(first, nodes, origins).items():
            line = origins[node].line
            found[cited] = {"node": node, "line": self._position(line) if line else None}
        return found

    def _joined(self, name: str, operands: Iterable[ir.Value]) -> _Value:
        known = list(filter(None, map(self._values.get, operands)))
        return _Value(
            name,
            tuple({box: None for value in known for box in value.boxes}),
            tuple({weight: None for value in known for weight in value.weights}),
            tuple({box: None for value in known for box in value.after}),
        )

    def _input(self, operand: ir.Value) -> dict[str, Any]:
        value = self._values.get(operand, _Value("size"))
        return {
            "name": value.name,
            "type": type_text(operand),
            "box": next(iter(value.boxes), None),
        }

    def _add(
        self,
        kind: str,
        name: str,
        operands: Sequence[ir.Value],
        results: Mapping[ir.Value, str],
        nodes: Sequence[str] = (),
        **more: Any,
    ) -> None:
        read = self._joined(name, operands)
        for near in (*nodes, *read.weights):
            self._box_near.setdefault(near, len(self.boxes))
        self.boxes.append(
            {
                "kind": kind,
                "name": name,
                "from": read.boxes,
                "after": [box for box in read.after if box not in read.boxes],
                "weights": read.weights,
                "inputs": list(map(self._input, operands)),
                "results": [
                    {"name": own, "type": text}
                    for value, own in results.items()
                    if (text := type_text(value))
                ],
                "nodes": nodes,
                "places": self._places(nodes),
                "ops": [],
                "reasons": [],
                **more,
            }
        )
        self._values |= {
            value: _Value(own, (len(self.boxes) - 1,)) for value, own in results.items()
        }

    def _call(self, op: ir.Operation) -> None:
        call = next(self._calls, None) or KernelCall(attributes.get(op, "callee"), (), ())
        stored = attributes.get(op, program.RESULTS, ())
        held = attributes.get(op, program.HOLDS, [""] * len(stored))
        names = iter([a or b for a, b in zip(stored, held, strict=True)])
        results = {
            value: (next(names, "") if type_text(value) else "") or "a partial result"
            for value in op.results
        }
        self._add(
            "kernel",
            call.label,
            list(op.operands),
            results,
            call.nodes,
            kernel=call.kernel,
            ops=list(call.ops),
            counterparts=self._counterparts(call.kernel, attributes.get(op, program.REPLACES, ())),
            reasons=[f"{split.node}: {split.reason}" for split in call.splits],
        )

    def _visit(self, op: ir.Operation) -> None:
        node, operands = native.node_of(op), list(op.operands)
        if op.name == "func.return":
            self._box_near[OUTPUT] = len(self.boxes)
            self._add("output", "output", operands, {})
        elif program.is_call(op):
            self._call(op)
        elif op.name in (native.PARAMETER, native.ATTRIBUTE):
            target = attributes.get(op, "py.target", node)
            self._values[op.result] = _Value(target, weights=(target,))
            why = f"is {target} of the module, which is listed with the boxes that read it"
            self._kept[node] = Fate(why, target)
        elif op.name == "fx.after":
            old, write = self._joined("", operands[:1]), self._joined("", operands[1:])
            name = self._values.get(operands[0], old).name
            self._values[op.result] = _Value(name, old.boxes, old.weights, old.after + write.boxes)
        elif native.is_view(op):
            self._values[op.result] = self._joined(node, operands)
            source = self._input(operands[0])
            self._kept[node] = Fate(
                f"is a view of {source['name']}, so it moves no data", source["name"]
            )
            if source["box"] is not None:
                self._box_near.setdefault(node, source["box"])
        elif native.makes_tensors(op) or node in self._reasons:
            name = native.torch_name(op.name)
            reason = self._reasons.get(node) or attributes.get(op, native.REASON)
            results = dict.fromkeys(op.results, node)
            reasons = [reason] if reason else []
            self._add("native", name, operands, results, [node], ops=[name], reasons=reasons)
        elif node:
            self._kept[node] = Fate("neither returns nor writes a tensor")

    def _nearest_box(self, node: str, fates: Mapping[str, Fate]) -> int | None:
        """Where one sentence after another leads."""
        seen = set()
        while node in fates and node not in self._box_near and node not in seen:
            seen.add(node)
            node = fates[node].near or ""
        return self._box_near.get(node)

    def undrawn(self) -> list[dict[str, Any]]:
        """The nodes that are in no box."""
        history = self._history
        drawn = {node for box in self.boxes for node in box["nodes"]}
        missing = (node for node in history.origins if node not in drawn)
        fates = {node: history.fate(node, self._kept.get(node)) for node in missing}
        return [
            {
                "node": node,
                "op": history.first_ops[node],
                "places": self._places([node]),
                "why": fate.why,
                "box": self._nearest_box(node, fates),
                "pass": None if node in self._kept else history.removed_at(node),
            }
            for node, fate in fates.items()
        ]
