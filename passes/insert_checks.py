"""Turns what a graph's types assume, its `fx.breaks_when`, into ops that check each call.

For `x.squeeze()` of a `tensor<?x4xf32>` whose size is `n`, the types hold unless `n` is 1. So

    %n = "fx.size"()
    "custom.fxmlir_checks.sizes.default"(%n) {cases = "[[[1], <message>]]", of_inputs = true}

goes as early as `n` is known. Export makes a node of each check, and `plan` a step.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from fxmlir import torch_internals
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import assumptions, native, program, solving
from fxmlir.dialects.fx.assumptions import Case
from fxmlir.frontend import checks


def run(module: ir.Operation) -> None:
    examples = program.Settings.read(module).examples
    for function in program.graphs(module):
        if cases := assumptions.read(function):
            _Inserter(function, examples).insert(cases)
            assumptions.write(function, [])


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(types.type_of(value), types.Tensor)


def _size(size: Size) -> ir.Value:
    return ops.create("fx.size", [types.to_ir(types.SymInt(size))]).result


class _Inserter:
    def __init__(self, function: ir.Operation, examples: dict[str, int]) -> None:
        self.function = function
        self.examples = examples
        self.inputs = list(filter(_is_tensor, ops.body(function).arguments))
        self.bindings = solving.of_graph(function)
        taken = set(map(native.node_of, ops.children(function)))
        names = (f"fused_check_{number}" for number in itertools.count())
        self.new_names = (name for name in names if name not in taken)

    def insert(self, cases: Sequence[Case]) -> None:
        weights = self.hoist_weights() if any(case.written for case in cases) else []
        body = ops.children(self.function)
        position_after = {op: at + 1 for at, op in enumerate(body)}
        guards = [op for op in body if attributes.get(op, "py.target") == torch_internals.GUARDS]
        first = max(map(position_after.__getitem__, [*weights, *guards]), default=0)
        by_position: dict[int, list[Case]] = {}
        for case in cases:
            if unknown := sorted(case.sizes.keys() - self.bindings.keys()):
                raise CompileError(f"nothing gives the size {unknown[0]}, which must be checked")
            sources = (ops.producer(self.bindings[name].holder) for name in case.sizes)
            ready = [position_after[op] for op in sources if op is not None]
            by_position.setdefault(max([first, *ready]), []).append(case)
        for position, found in by_position.items():
            with ir.InsertionPoint(body[position]), ir.Location.unknown():
                if on_sizes := [case for case in found if case.sizes]:
                    self.check_sizes(on_sizes)
                for case in found:
                    if case.written:
                        self.check_disjoint(case, weights)
                for case in found:
                    if case.other_strides:
                        self.check_strides(case)

    def hoist_weights(self) -> list[ir.Operation]:
        """Moves each look-up of a tensor to the start, so that a check there can use it."""
        body = ops.children(self.function)
        lookups = [op for op in body if op.name in (native.PARAMETER, native.ATTRIBUTE)]
        weights = [op for op in lookups if _is_tensor(op.result)]
        first_other = next(itertools.filterfalse(set(weights).__contains__, body))
        for op in weights:
            op.move_before(first_other)
        return weights

    def add(self, check: str, operands: Sequence[ir.Value], **arguments: Any) -> None:
        name = next(self.new_names)
        attrs = {**arguments, native.EFFECT: native.ORDERED, native.NODE: name}
        with ir.Location.name(name):
            ops.create(
                f"custom.fxmlir_checks.{check}.default", [types.to_ir(None)], operands, attrs
            )

    def message(self, case: Case) -> str:
        when = checks.describe(case, self.bindings)
        return f"'{case.node}' was traced for other inputs than these, in which {when}"

    def check_sizes(self, cases: Sequence[Case]) -> None:
        names = sorted({name for case in cases for name in case.sizes})
        listed = [(list(map(case.sizes.get, names)), self.message(case)) for case in cases]
        self.add(
            "sizes",
            [_size(expr.symbol(name)) for name in names],
            sizes=list(map(OperandRef, range(len(names)))),
            cases=json.dumps(listed),
            of_inputs=all(ops.producer(self.bindings[name].holder) is None for name in names),
        )

    def check_strides(self, case: Case) -> None:
        """Of each input. A symbol that only a stride gives is held to its example."""
        held = {n: self.examples[n] for n, binding in self.bindings.items() if binding.is_stride}
        for x in self.inputs:
            operands = [x]
            strides: list[int | OperandRef] = []
            for stride in types.tensor_of(x).strides:
                wanted = expr.substitute(stride, held)
                if isinstance(wanted, int):
                    strides.append(wanted)
                else:
                    strides.append(OperandRef(len(operands)))
                    operands.append(_size(wanted))
            if strides:
                self.add("strides", operands, strides=strides, message=self.message(case))

    def check_disjoint(self, case: Case, weights: Sequence[ir.Operation]) -> None:
        by_path = {attributes.get(op, "py.target"): op.result for op in weights}
        paths = {
            attributes.get(op, "py.target") for op in weights if native.node_of(op) in case.written
        }
        written = [x for x in self.inputs if native.name_of(x) in case.written]
        written += [x for path, x in by_path.items() if path in paths]
        is_written = set(written).__contains__
        read = list(itertools.filterfalse(is_written, [*self.inputs, *by_path.values()]))
        refs = list(map(OperandRef, range(len(written) + len(read))))
        self.add(
            "apart",
            [*written, *read],
            written=refs[: len(written)],
            read=refs[len(written) :],
            message=self.message(case),
        )
