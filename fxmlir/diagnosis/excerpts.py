"""The ops that a kernel or a rewrite replaced, as a function of values that the graph still has.

The walk goes back from the results through the graph as `effects` leaves it. So it also
covers what was recomputed, merged or simplified away, and it trusts no later pass.
"""

import dataclasses
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass

from fxmlir.dialects.core import expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native, program, solving, sources
from fxmlir.dialects.fx.native import name_of
from fxmlir.passes import effects, manager
from fxmlir.passes.aliasing import Aliasing

_OF_PASSES = (*effects.MARKS, native.MADE_FOR, native.REWRITES)


@dataclass(frozen=True)
class Read:
    """A value, as it is now, or as it was just before the node `until` overwrote it."""

    value: ir.Value
    until: str | None = None


@dataclass(frozen=True)
class Excerpt:
    text: str  # a module, as import would make it
    inputs: list[Read]
    nodes: list[str]  # that it computes


def _returns_its_operand(op: ir.Operation) -> bool:
    """Whether its result is the very tensor that it was given, after a write in memory."""
    if op.name == "fx.after":
        return True
    written = native.written(op) if native.PRIVATE not in op.attributes else []
    in_place = bool(written) and written == native.aliased(op) == [op.operands[0]]
    return in_place and op.result.type == op.operands[0].type


class Original:
    """A copy of a graph of native ops, to take excerpts from."""

    def __init__(self, module: ir.Operation, position: int = 0) -> None:
        self._module = module.clone(ip=False).operation
        manager.run(self._module, ["effects"], verify=False)
        function = program.graphs(self._module)[position]
        self.settings = program.Settings.read(module)
        effects.take_inputs_apart(function, self.settings)
        self._aliasing, self._done = Aliasing(function), set[ir.Value]()
        made = [op.results[0] for op in ops.children(function) if op.results]
        values = [*ops.body(function).arguments, *made]
        self._positions = {value: at for at, value in enumerate(values)}
        self.values = {name: value for value in values if (name := name_of(value))}
        self._bindings = solving.of_graph(function)
        self._writes: list[tuple[str, set[Hashable]]] = []

    def has_run(self, name: str, *, in_place: bool = False) -> None:
        """Notes that the fused graph has come past this node, and done any write of it.

        `in_place` says that it ran over its first operand there, whatever it does here.
        """
        if name in self.values and (op := ops.producer(self.values[name])) is not None:
            self._done.add(op.result)
            first = {self._aliasing.storage(op.operands[0])} if in_place else set()
            if storages := self._aliasing.writes(op) | first:
                self._writes.append((name, storages))

    def is_in_place(self, name: str) -> bool:
        """Whether a node's value is the real tensor that it has written."""
        op = ops.producer(self.values[name]) if name in self.values else None
        return (
            op is not None
            and _returns_its_operand(op)
            and types.tensor_of(op.result).dtype.bits > 0
        )

    def _read(self, value: ir.Value, at: int) -> Read:
        """What the op at a position sees as an operand. A write that is yet to be done stays."""
        if (op := ops.producer(value)) is not None and _returns_its_operand(op):
            write = op.operands[1] if op.name == "fx.after" else value
            if write not in self._done:
                return Read(value)
        while (op := ops.producer(value)) is not None and _returns_its_operand(op):
            value = op.operands[0]
        storage = self._aliasing.storage(value)
        later = (
            name
            for name, storages in self._writes
            if storage in storages and self._positions[self.values[name]] > at
        )
        return Read(value, next(later, None))

    def excerpt(self, names: Sequence[str], available: Container[str]) -> Excerpt:
        results = [Read(self.values[name]) for name in names]
        needs: dict[Read, list[Read] | None] = {}  # None for an input
        pending = [(read, self._positions[read.value]) for read in results]
        while pending:
            read, at = pending.pop()
            if read in needs:
                continue
            op, type_ = ops.producer(read.value), types.type_of(read.value)
            if op is not None and isinstance(type_, types.SymInt):
                # It becomes `fx.size`, unless it is itself where a symbol comes from.
                needs[read] = []
                symbols = expr.symbols(type_.value) & self._bindings.keys()
                needs |= {Read(self._bindings[name].holder): None for name in symbols}
            elif op is None or name_of(read.value) in available:
                needs[read] = None
            else:
                # A view reads nothing itself: its user does.
                at = at if native.is_view(op) else self._positions[read.value]
                operands = needs[read] = [self._read(value, at) for value in op.operands]
                pending += [(operand, at) for operand in operands]
        order = sorted(needs, key=lambda read: self._positions[read.value])
        inputs = [read for read in order if needs[read] is None]
        steps = {read: found for read in order if (found := needs[read]) is not None}
        text = self._write(inputs, steps, results)
        return Excerpt(text, inputs, [name_of(read.value) for read in steps])

    def _write(self, inputs: list[Read], steps: dict[Read, list[Read]], results: list[Read]) -> str:
        def location(read: Read) -> ir.Location:
            own = read.value.location
            return (
                ir.Location.name(f"{name_of(read.value)}_before_{read.until}")
                if read.until
                else own
            )

        module = ir.Module.create()
        dataclasses.replace(self.settings, failed_nodes=(), inputs_may_be_apart=False).write(
            module.operation
        )
        with ir.InsertionPoint(module.body):
            function = ops.create_function(
                "graph", [read.value.type for read in inputs], list(map(location, inputs))
            )
        copies = dict(zip(inputs, ops.body(function).arguments, strict=True))
        with ir.InsertionPoint(ops.body(function)):
            for read, operands in steps.items():
                op, name = read.value.owner.operation, "fx.size"
                attrs = {}
                if not isinstance(types.type_of(read.value), types.SymInt):
                    name = op.name
                    attrs = {key: a for key, a in op.attributes.items() if key not in _OF_PASSES}
                with op.location:
                    made = ops.create(name, [op.result.type], [copies[r] for r in operands], attrs)
                copies[read] = made.result
        ops.finish_function(function, [copies[read] for read in results])
        return sources.listing(module.operation)
