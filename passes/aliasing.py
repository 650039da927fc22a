"""Analysis: which values of a graph may share storage, and which storage is ever written."""

import functools
from collections.abc import Hashable

from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import assumptions, native, tables

# Storage that the caller can reach. A call may pass one tensor twice, so it all counts as one,
# unless the graph takes its inputs to be apart.
OUTSIDE = "outside"
_WITH_STORAGE = frozenset(("fx.after", tables.FOR_EACH, *fx.WRITES))  # besides native ops


def unversioned(tensor: ir.Value) -> ir.Value:
    while (after := ops.producer(tensor, "fx.after")) is not None:
        tensor = after.operands[0]
    return tensor


def _has_new_items(results: ir.Value) -> bool:
    """Whether they are an ATen op's new tensors, as `topk`'s are, and are used only one by one."""
    source = ops.producer(results)
    if source is None or not source.name.startswith("aten.") or native.ALIASES in source.attributes:
        return False
    return native.is_pure(source) and all(
        user.name == native.GETITEM and isinstance(types.type_of(user.result), Tensor)
        for user in ops.users(results)
    )


def _is_plain(op: ir.Operation) -> bool:
    """Whether a native op only makes a new result, as most do."""
    present = op.attributes
    return not (native.ALIASES in present or native.WRITES in present or native.EFFECT in present)


class Aliasing:
    def __init__(self, function: ir.Operation) -> None:
        self._parents: dict[ir.Value, ir.Value] = {}
        outside = list(ops.body(function).arguments)
        parameters: list[ir.Value] = []
        writes: list[ir.Value] = []
        held: dict[str, ir.Value] = {}  # by its path in the module
        items: dict[Hashable, ir.Value] = {}  # of new results; those of two dtypes are apart
        has_new_items = functools.cache(_has_new_items)
        is_apart = self._is_apart = assumptions.takes_inputs_apart(function)
        self._unknown: set[ir.Value] = set()  # the results of ops that may do anything
        for op in ops.children(function):
            name = op.name
            if not (native.is_native(name) or name in _WITH_STORAGE):
                continue
            if name.startswith("aten.") and _is_plain(op):
                continue
            sources = native.aliased(op)
            if name == native.GETITEM and sources and has_new_items(sources[0]):
                key = sources[0], types.tensor_of(op.result).dtype
                sources = [items.setdefault(key, op.result)]
            for source in sources:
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
        if value not in self._parents:
            return value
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
