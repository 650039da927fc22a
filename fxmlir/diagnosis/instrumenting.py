"""Turns each kernel call and each rewritten op of an exported graph into a call of a `Check`.

A kernel is held against the graph as the rewrites left it, and a rewritten op against the graph as
it was imported. The checks take only values that the graph has anyway, so the same kernels run.
"""

import dataclasses
import itertools
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch.fx import Node

from fxmlir.diagnosis import reproducers
from fxmlir.diagnosis.excerpts import Excerpt, Original, Read
from fxmlir.diagnosis.verify import Check, Claim, KernelCheck, Replay, Result, RewriteCheck
from fxmlir.dialects.core import attributes, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native, program, sources
from fxmlir.frontend.exporter import Exported
from fxmlir.report import short_op
from fxmlir.runtime.kernel import kernels


@dataclass(frozen=True)
class References:
    """What each is held against. With None, it is not checked."""

    for_rewrites: Original | None = None
    for_kernels: Original | None = None


def _notes(original: Original, excerpt: Excerpt) -> list[str]:
    lines: dict[str, list[str]] = {}
    for op in (original.values[name].owner.operation for name in excerpt.nodes if name):
        if op.name != native.GETITEM:
            place = sources.quote(sources.model_line(op.location) or "")
            lines.setdefault(place, []).append(short_op(native.torch_name(op.name)))
    found = (f"it computes {' '.join(names)}{at and f' at {at}'}" for at, names in lines.items())
    return list(map(sources.printable, found))


def _tensor_results(call: ir.Operation) -> list[ir.Value]:
    return [value for value in call.results if isinstance(types.type_of(value), types.Tensor)]


def _nodes_given(call: ir.Operation, original: Original) -> list[str]:
    """For each tensor result, the node whose value it has, or nothing."""
    stored = attributes.get(call, program.RESULTS)
    held = attributes.get(call, program.HOLDS, [""] * len(stored))

    def fits(name: str, made: types.Tensor) -> bool:
        own = types.type_of(original.values[name]) if name in original.values else None
        return isinstance(own, types.Tensor) and (own.shape, own.dtype) == (made.shape, made.dtype)

    names = zip(
        (a or b for a, b in zip(stored, held, strict=True)), _tensor_results(call), strict=True
    )
    return [name if fits(name, types.tensor_of(value)) else "" for name, value in names]


class _Instrumenter:
    def __init__(self, exported: Exported, references: References, replay: Replay | None) -> None:
        self.exported, self.references, self.replay = exported, references, replay
        # The node that has each original node's value, and the one that ran each.
        self.available = {native.name_of(x): exported.values[x] for x in exported.inputs}
        self.writers: dict[str, Node] = {}
        self.partial: dict[Node, str] = {}  # results that are no node's value, and their kernels
        self.order = {node: at for at, node in enumerate(exported.graph.nodes)}

    def holder(self, read: Read) -> Node:
        node: Node = self.available[native.name_of(read.value)]
        writer = self.writers[read.until] if read.until else None
        is_tensor = isinstance(types.type_of(read.value), types.Tensor)
        if writer is None or not is_tensor or self.order[writer] < self.order[node]:
            return node
        with node.graph.inserting_before(writer):
            copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
        copy.meta = dict(node.meta)
        return copy

    def claim(
        self, node: Node, subject: str, original: Original, wanted: list[tuple[str, int]]
    ) -> Claim:
        """About nodes, each with its position among the results. `node` gets the inputs for it."""
        excerpt = original.excerpt(list(dict(wanted)), self.available)
        results = [
            Result(name, sources.model_line(original.values[name].location), position)
            for name, position in wanted
        ]
        feeding = sorted({self.partial[n] for n in node.all_input_nodes if n in self.partial})
        notes = [f"it reads a partial result of {k}, which is checked with it" for k in feeding]
        node.args = (node.args, tuple(map(self.holder, excerpt.inputs)))
        return Claim(subject, excerpt.text, results, _notes(original, excerpt) + notes, self.replay)

    def ran(self, name: str, node: Node, *, in_place: bool = False) -> None:
        self.writers[name] = node
        for original in filter(None, (self.references.for_rewrites, self.references.for_kernels)):
            original.has_run(name, in_place=in_place)

    def call(self, call: ir.Operation, node: Node) -> Check | None:
        kernel, original = kernels.behind(node.target), self.references.for_kernels
        assert kernel is not None
        stored = attributes.get(call, program.RESULTS)
        names = stored if original is None else _nodes_given(call, original)
        writes, targets = (
            attributes.get(call, k, ()) for k in (program.WRITTEN, program.WRITTEN_TO)
        )
        positions = {name: i for i, name in enumerate(names) if name}
        for at, write in dict(zip(targets, writes, strict=True)).items():
            if original is not None and original.is_in_place(write):
                positions[write] = len(names) + at
        check = None
        if positions and original is not None:
            wanted = list(positions.items())
            check = KernelCheck(self.claim(node, kernel.signature.name, original, wanted))
        for name, is_stored, value in zip(names, stored, _tensor_results(call), strict=True):
            if not name:
                self.partial[self.exported.values[value]] = kernel.signature.name
            elif is_stored or name not in self.available:
                self.available[name] = self.exported.values[value]
        for write in dict.fromkeys(writes):
            self.ran(write, node)
        return check

    def native(self, op: ir.Operation, node: Node) -> Check | None:
        passes, original = attributes.get(op, native.REWRITES), self.references.for_rewrites
        check, writes = None, bool(native.written(op))
        # With dropout, the ops from before would make a draw of their own.
        if passes and original is not None and not attributes.get(op, "dropout_p"):
            count = len(types.tensors_in(types.type_of(op.result)))
            wanted = [(attributes.get(op, native.MADE_FOR), at) for at in range(count)]
            claim = self.claim(node, f"the rewrite {' and '.join(passes)}", original, [*wanted])
            flags = reproducers.pass_flags(["effects", *passes])
            replay = self.replay and Replay(flags, self.replay.folder)
            check = RewriteCheck(
                dataclasses.replace(claim, replay=replay), native.torch_name(op.name), writes=writes
            )
        self.available[native.node_of(op)] = node
        self.ran(native.node_of(op), node, in_place=writes and bool(passes))
        return check


def instrument(
    exported: Exported,
    references: References,
    taken: Container[str] = (),
    replay: Replay | None = None,
) -> dict[str, Check]:
    """Changes the graph. Returns the modules that it now calls, by names that are not `taken`."""
    if (any_original := references.for_kernels or references.for_rewrites) is None:
        return {}
    state, checks = _Instrumenter(exported, references, replay), {}
    paths = (path for n in itertools.count() if (path := f"verify_{n}") not in taken)
    for op, node in exported.steps:
        check = state.call(op, node) if program.is_call(op) else state.native(op, node)
        if check is not None:
            # Now, since later it would need an MLIR context of its own.
            check.reference(torch.device(any_original.settings.device))
            node.op, node.target = "call_module", next(paths)
            checks[node.target] = check
    return checks
