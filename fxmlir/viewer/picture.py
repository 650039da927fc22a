"""The boxes of the graph's picture: inputs, kernel calls, native ops that compute, and the output.

A view becomes part of the edge that runs through it, and a weight part of the box that reads it.
Each node that has no box gets a sentence that says why.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native, program, sources
from fxmlir.report import KernelCall, short_op

_WHY_REMOVED = {
    "effects": "the types answer it",
    "decompose": "it changes nothing, or nothing uses it",
    "canonicalize": "it was folded into its neighbours, or nothing uses it",
    "cse": "an earlier node computes the same",
    "fuse": "it is a constant of the kernels that use it",
}


@dataclass(frozen=True)
class Origin:
    """A node as it was imported."""

    op: str
    line: str | None  # the model's
    stack: tuple[str, ...]  # the innermost frame first


def origins(module: ir.Operation) -> dict[str, Origin]:
    return {
        node: Origin(
            native.torch_name(op.name),
            sources.model_line(op.location),
            tuple(sources.stack(op.location)),
        )
        for op in ops.children(program.graphs(module)[0])
        if (node := native.node_of(op))
    }


def type_text(value: ir.Value) -> str:
    type_ = types.type_of(value)
    if isinstance(type_, types.SymInt):
        return str(type_.value)
    return ", ".join(map(str, types.tensors_in(type_)))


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

    def __init__(
        self, function: ir.Operation, calls: Sequence[KernelCall], imported: Mapping[str, Origin]
    ) -> None:
        self.boxes: list[dict[str, Any]] = []
        self._imported, self._calls = imported, iter(calls)
        self._lines: dict[str, int] = {}
        self._values: dict[ir.Value, _Value] = {}
        self._undrawn: dict[str, dict[str, Any]] = {}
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
        for origin in filter(None, map(self._imported.get, nodes)):
            if origin.line:
                found.setdefault(origin.line, origin.stack)
        return [
            [self._lines.setdefault(frame, len(self._lines)) for frame in (line, *stack)]
            for line, stack in found.items()
        ]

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
            ops=list(map(short_op, call.ops)),
            reasons=[f"{split.node}: {split.reason}" for split in call.splits],
        )

    def _visit(self, op: ir.Operation) -> None:
        node, operands = native.node_of(op), list(op.operands)
        if op.name == "func.return":
            self._add("output", "output", operands, {})
        elif program.is_call(op):
            self._call(op)
        elif op.name in (native.PARAMETER, native.ATTRIBUTE):
            target = attributes.get(op, "py.target", node)
            self._values[op.result] = _Value(target, weights=(target,))
            why = "is an attribute of the module, which is listed with the boxes that read it"
            self._undrawn[node] = {"why": why, "weight": target}
        elif op.name == "fx.after":
            old, write = self._joined("", operands[:1]), self._joined("", operands[1:])
            name = self._values.get(operands[0], old).name
            self._values[op.result] = _Value(name, old.boxes, old.weights, old.after + write.boxes)
        elif native.is_view(op):
            self._values[op.result] = view = self._joined(node, operands)
            why = f"is a view of {self._input(operands[0])['name']}, so it moves no data"
            self._undrawn[node] = {"why": why, "box": next(iter(view.boxes), None)}
        elif native.makes_tensors(op):
            name, reason = native.torch_name(op.name), attributes.get(op, native.REASON)
            results, reasons = dict.fromkeys(op.results, node), [reason] if reason else []
            self._add(
                "native", name, operands, results, [node], ops=[short_op(name)], reasons=reasons
            )
        elif node:
            self._undrawn[node] = {"why": "makes no tensor: it is a size or a check"}

    def undrawn(self, passes: Sequence[tuple[str, str]]) -> list[dict[str, Any]]:
        """The imported nodes that are in no box. `passes` has each one's name and its IR."""
        drawn = {node for box in self.boxes for node in box["nodes"]}
        missing = [node for node in self._imported if node not in drawn]
        gone, found = set(missing) - self._undrawn.keys(), dict(self._undrawn)
        for position, (name, text) in enumerate(passes):
            if not gone:
                break
            left = gone & set(re.findall(r'loc\("([^"]*)"', text)) if name != "fuse" else set()
            why = f"was removed by the pass {name}: {_WHY_REMOVED.get(name, 'it was rewritten')}"
            found |= {node: {"why": why, "pass": position} for node in gone - left}
            gone = left
        return [
            {"node": node, "op": self._imported[node].op, "places": self._places([node])}
            | found[node]
            for node in missing
            if node in found
        ]
