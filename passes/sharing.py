"""Analysis: the ops of which it matters whether they give a view or a copy.

`reshape` and `contiguous` choose by the strides that they meet. Mostly nothing can tell, but here
the result depends on it, since `y` is read after a write to `z`:

    z = y.reshape(-1)
    z.add_(1)
    return y * 3

Such an op divides the values that may share one storage into two sides: those that come from its
result, and the rest. It matters if one side is written and the other is seen later, or if the
caller gets to see both.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native

_NEVER, _END = -1, 1 << 62
_BY_STRIDES = ("reshape", "reshape_as", "flatten", "ravel", "contiguous")


def _chooses(op: ir.Operation) -> bool:
    name = op.name.split(".")[1] if op.name.startswith("aten.") else ""
    if name != "to" or attributes.get(op, "copy"):
        return name in _BY_STRIDES
    source, result = types.type_of(op.operands[0]), types.type_of(op.result)
    keeps = attributes.get(op, "memory_format") in (None, {"torch": "preserve_format"})
    both = isinstance(source, types.Tensor) and isinstance(result, types.Tensor)
    return both and not keeps and source.dtype is result.dtype  # type: ignore[union-attr]


@dataclass(frozen=True)
class _Side:
    """Some values that surely share storage, with positions in the graph."""

    last_seen: int = _NEVER  # `_END` if the caller sees one
    writes: tuple[int, ...] = ()

    def __add__(self, other: "_Side") -> "_Side":
        return _Side(max(self.last_seen, other.last_seen), self.writes + other.writes)

    def is_written_before(self, other: "_Side", start: int) -> bool:
        """Whether the other side could show a write to this one, from `start` on."""
        return any(start < write <= other.last_seen for write in self.writes)


def _caller(value: ir.Value) -> Hashable:
    """The same key for those of the caller's tensors that could be one and the same."""
    return tuple(tensor.dtype for tensor in types.tensors_in(types.type_of(value)))


def sensitive_ops(function: ir.Operation) -> list[ir.Operation]:
    body = ops.children(function)
    if not any(map(_chooses, body)):
        return []
    storage: dict[ir.Value, Hashable] = {a: _caller(a) for a in ops.body(function).arguments}
    sides: dict[Hashable, _Side] = defaultdict(_Side, dict.fromkeys(storage.values(), _Side(_END)))
    choices: list[tuple[int, ir.Operation, Hashable]] = []  # each result is a storage of its own
    for at, op in enumerate(body):
        written = native.written(op)
        for value in op.operands:
            seen = _END if op.name == "func.return" else at
            sides[storage[value]] += _Side(seen, (at,) * (value in written))
        for result in op.results:
            storage[result] = result
            if _chooses(op):
                choices.append((at, op, storage[op.operands[0]]))
            elif op.name in (native.PARAMETER, native.ATTRIBUTE):
                sides[result] = _Side(_END)
            elif aliased := native.aliased(op):
                storage[result] = storage[aliased[0]]

    first: dict[Hashable, Hashable] = {}  # for each storage, the one that it may be a view of
    for _, op, source in choices:
        first[op.result] = first.get(source, source)
    members = defaultdict(list)
    for _, op, source in choices:
        members[first[op.result]].append((op.result, source))
    found = []
    for at, op, _ in choices:
        root = first[op.result]
        derived, ours, rest = {op.result}, _Side(), sides[root]
        for result, source in members[root]:
            if result in derived or source in derived:
                derived.add(result)
                ours += sides[result]
            else:
                rest += sides[result]
        both_seen = ours.last_seen == rest.last_seen == _END
        if both_seen or ours.is_written_before(rest, at) or rest.is_written_before(ours, at):
            found.append(op)
    return found
