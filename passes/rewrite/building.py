"""What the rewrites share: making native ops, and telling whether a read may be moved later."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Expr, Size
from fxmlir.dialects.core.locks import cached_property
from fxmlir.dialects.core.types import SymInt, Tensor
from fxmlir.dialects.fx import native, views
from fxmlir.dialects.fx.views import Kind
from fxmlir.passes import effects
from fxmlir.passes.aliasing import Aliasing
from fxmlir.passes.canonicalize import erase_dead

IS_VIEW: dict[str, Any] = {native.ALIASES: [0]}
ATTENTION = "aten.scaled_dot_product_attention.default"
# Ops that keep the row-major order of the elements, provided that they keep their number.
RESHAPES = views.packets(Kind.IDENTITY, Kind.RESHAPE, Kind.EXPAND, Kind.SLICE) | {"clone"}


def packet(op: ir.Operation) -> str | None:
    """`add` for `aten.add.Tensor`."""
    return str(op.name.split(".")[1]) if op.name.startswith("aten.") else None


def tensors(*values: ir.Value) -> list[Tensor] | None:
    """The types of values, if all are tensors."""
    found = [type_ for type_ in map(types.type_of, values) if isinstance(type_, Tensor)]
    return found if len(found) == len(values) else None


def is_contiguous(type_: Tensor) -> bool:
    return [stride for _, stride in type_.runs] in ([], [1])


def is_reshape(op: ir.Operation) -> bool:
    both = tensors(op.operands[0], op.result) if packet(op) in RESHAPES else None
    return both is not None and (both[0].numel, both[0].dtype) == (both[1].numel, both[1].dtype)


def has_one_user(value: ir.Value) -> bool:
    first, *others = [*ops.users(value)] or [None]
    return first is not None and all(other == first for other in others)


def size_arguments(
    shape: Sequence[Size], *first: ir.Value
) -> tuple[list[ir.Value], list[int | OperandRef]]:
    """An op's operands, of which the first are given, and its argument for a shape."""
    operands, sizes = list(first), list[int | OperandRef]()
    for size in shape:
        sizes.append(OperandRef(len(operands)) if isinstance(size, Expr) else size)
        if isinstance(size, Expr):
            with ir.Location.unknown():
                operands.append(ops.create("fx.size", [types.to_ir(SymInt(size))]).result)
    return operands, sizes


class Writes:
    """The writes of a graph, as it was before any rewrite."""

    def __init__(self, function: ir.Operation) -> None:
        self.aliasing = Aliasing(function)
        found = ((op, self.aliasing.writes(op)) for op in ops.children(function))
        self._writers = [(op, storages) for op, storages in found if storages]

    def change(self, value: ir.Value, after: ir.Operation, before: ir.Operation) -> bool:
        """Whether a tensor may hold other elements at one op than it did at an earlier one."""
        storage = self.aliasing.storage(value)
        return any(
            storage in storages and after.is_before_in_block(op) and op.is_before_in_block(before)
            for op, storages in self._writers
        )


class Rewriter:
    """Makes native ops in one graph. As a context, it leaves the graph as `effects` would."""

    def __init__(self, function: ir.Operation, pass_name: str) -> None:
        self._function, self._pass_name = function, pass_name
        self._origin = ""  # the imported node on whose behalf ops are being made
        self._has_changed = False

    def __enter__(self) -> "Rewriter":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._has_changed and error_type is None:
            erase_dead(self._function)
            effects.update(self._function)

    @cached_property
    def _names(self) -> set[str]:
        inputs = map(native.name_of, ops.body(self._function).arguments)
        return {*inputs, *map(native.node_of, ops.children(self._function))}

    @contextlib.contextmanager
    def in_place_of(self, op: ir.Operation) -> Iterator[None]:
        self._origin = _origin(op)
        with ir.InsertionPoint(op), op.location:
            yield

    def make(
        self,
        name: str,
        role: str,
        result: types.Type,
        operands: Sequence[ir.Value],
        /,
        **attrs: Any,
    ) -> ir.Value:
        """An ATen op, named after its origin and its role, as in `add_rows`."""
        return self.call(f"aten.{name}", role, result, operands, **attrs)

    def call(
        self,
        name: str,
        role: str,
        result: types.Type,
        operands: Sequence[ir.Value],
        /,
        **attrs: Any,
    ) -> ir.Value:
        """Likewise, any native op. Values among `attrs` are operands too, in their order."""
        operands = list(operands)
        for key in [key for key, value in attrs.items() if isinstance(value, ir.Value)]:
            operands.append(attrs[key])
            attrs[key] = OperandRef(len(operands) - 1)
        stem = "_".join(filter(None, (self._origin, role)))
        stem = stem if stem[:1].isalpha() else f"v{stem}"  # or export would rename it
        numbered = (f"{stem}_{n}" if n else stem for n in itertools.count())
        node = next(node for node in numbered if node not in self._names)
        self._names.add(node)
        attrs |= {native.NODE: node, native.MADE_FOR: self._origin}
        with ir.Location.name(node, ir.Location.current):
            return ops.create(name, [types.to_ir(result)], operands, attrs).result

    def copy(self, x: ir.Value, type_: Tensor, role: str) -> ir.Value:
        """Into a new, contiguous tensor."""
        layout = {"torch": "contiguous_format"}
        return self.make("clone.default", role, type_, [x], memory_format=layout)

    def hoist(self, constant: ir.Value, user: ir.Operation) -> None:
        """Moves the ops that compute a constant, so that they come before an op."""
        if (op := ops.producer(constant)) is not None and user.is_before_in_block(op):
            for operand in op.operands:
                self.hoist(operand, user)
            op.move_before(user)

    def contiguous(self, x: ir.Value, role: str) -> ir.Value:
        if is_contiguous(type_ := types.tensor_of(x)):
            return x
        return self.copy(x, Tensor(type_.shape, type_.dtype, device=type_.device), role)

    def reshape(self, x: ir.Value, shape: Sequence[Size], role: str) -> ir.Value:
        """`x` as a contiguous tensor of another shape, copied only if it must be."""
        x, type_ = self.contiguous(x, role), types.tensor_of(x)
        if type_.shape == tuple(shape):
            return x
        operands, sizes = size_arguments(shape, x)
        result = Tensor(tuple(shape), type_.dtype, device=type_.device)
        return self.make("reshape.default", role, result, operands, shape=sizes, **IS_VIEW)

    def transpose(self, x: ir.Value, role: str) -> ir.Value:
        """`x` with its last two dimensions swapped."""
        type_ = types.tensor_of(x)
        shape, strides = ((*of[:-2], of[-1], of[-2]) for of in (type_.shape, type_.strides))
        result = types.strided(shape, type_.dtype, strides, type_.device)
        return self.make("transpose.int", role, result, [x], dim0=-2, dim1=-1, **IS_VIEW)

    def permute(self, x: ir.Value, dims: Sequence[int], role: str) -> ir.Value:
        type_ = types.tensor_of(x)
        shape = [type_.shape[dim] for dim in dims]
        strides = [type_.strides[dim] for dim in dims]
        result = types.strided(shape, type_.dtype, strides, type_.device)
        return self.make("permute.default", role, result, [x], dims=list(dims), **IS_VIEW)

    def record(self, op: ir.Operation) -> None:
        """Counts a match: this op, new or changed, now computes the elements of its origin."""
        attributes.put(op, native.MADE_FOR, _origin(op))
        earlier = attributes.get(op, native.REWRITES, ())
        attributes.put(op, native.REWRITES, (*earlier, self._pass_name))
        self._has_changed = True

    def record_change(self, op: ir.Operation) -> None:
        """Like `record`, but an op that only helps a match to its result counts as none."""
        self._has_changed = True
        if native.MADE_FOR not in op.attributes or native.REWRITES in op.attributes:
            self.record(op)

    def replace(self, op: ir.Operation, elements: ir.Value) -> None:
        """Replaces an op with a new one's result in the old shape, which takes its identity."""
        self.record(elements.owner.operation)
        shape = types.tensor_of(op.result).shape
        is_same = types.tensor_of(elements).shape == shape
        value = elements if is_same else self.reshape(elements, shape, "result")
        value.set_type(op.result.type)  # it can differ in the stride of a dimension of size 1
        attributes.put(value.owner.operation, native.NODE, native.node_of(op))
        value.owner.operation.location = op.location
        op.result.replace_all_uses_with(value)
        op.erase()


def _origin(op: ir.Operation) -> str:
    return attributes.get(op, native.MADE_FOR) or native.node_of(op)
