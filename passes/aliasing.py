"""Analysis: which values of a graph may share storage, and which storage is ever written."""

from collections.abc import Hashable

from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import assumptions, native

# Storage that the caller can reach. A call may pass one tensor twice, so it all counts as one,
# unless the graph takes its inputs to be apart.
OUTSIDE = "outside"


def unversioned(tensor: ir.Value) -> ir.Value:
    while (after := ops.producer(tensor, "fx.after")) is not None:
        tensor = after.operands[0]
    return tensor


class Aliasing:
    def __init__(self, function: ir.Operation) -> None:
        self._parents: dict[ir.Value, ir.Value] = {}
        outside = list(ops.body(function).arguments)
        parameters: list[ir.Value] = []
        writes: list[ir.Value] = []
        held: dict[str, ir.Value] = {}  # by its path in the module
        is_apart = self._is_apart = assumptions.takes_inputs_apart(function)
        self._unknown: set[ir.Value] = set()  # the results of ops that may do anything
        for op in ops.children(function):
            name = op.name
            if not (native.is_native(name) or name in ("fx.after", *fx.WRITES)):
                continue
            for source in native.aliased(op):
                if (root := self.root(op.result)) != self.root(source):
                    self._parents[root] = self.root(source)
            writes += native.written(op)
            effect = attributes.get(op, native.EFFECT)
            if effect == native.UNKNOWN:
                self._unknown.add(op.result)
            # A body or a Python callable may return what its module holds.
            if name in (native.ATTRIBUTE, native.PARAMETER) and is_apart:
                first = held.setdefault(attributes.get(op, "py.target"), op.result)
                self._parents.update({op.result: first} if first != op.result else {})
            if name == native.ATTRIBUTE or (effect and name.startswith("py.")):
                outside.append(op.result)
            elif name == native.PARAMETER:
                parameters.append(op.result)
        self._parameters = set(map(self.root, parameters))
        self._outside = set(map(self.root, outside))
        if any(self.root(value) in self._parameters for value in writes):
            self._outside |= self._parameters
        self.written = set(map(self.storage, writes)) | ({OUTSIDE} if self._unknown else set())

    def root(self, value: ir.Value) -> ir.Value:
        """The same value for all that the graph itself makes share storage."""
        path = []
        while value in self._parents:
            path.append(value)
            value = self._parents[value]
        self._parents.update(dict.fromkeys(path[:-1], value))
        return value

    def storage(self, value: ir.Value) -> Hashable:
        """The same key for all that may share storage when the graph runs."""
        root = self.root(value)
        return OUTSIDE if root in self._outside and not self._is_apart else root

    def is_local(self, value: ir.Value) -> bool:
        root = self.root(value)
        return root not in self._outside and root not in self._parameters

    def writes(self, op: ir.Operation) -> set[Hashable]:
        if not self.written:
            return set()
        found = set(map(self.storage, native.written(op)))
        return found | {OUTSIDE} if self._unknown.intersection(op.results) else found
