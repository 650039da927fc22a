"""Ops that PyTorch runs, as they stand in the IR.

They are unregistered ops, `"aten.add.Tensor"(%x, %y) {alpha = 2}`, with one result each. Leading
arguments that are operands go unnamed; every other is an attribute under its name in the schema.
What an op does besides computing its result is in attributes too, so only `decompose` needs the
schema. `fx.node` is an op's identity, by which export finds its node; its location only says where
it came from.
"""

from typing import Any

from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir

NODE = "fx.node"  # a name that no other op of its graph has
WRITES = "fx.writes"  # the operands whose storage it may change
ALIASES = "fx.aliases"  # the operands whose storage its result may share
EFFECT = "fx.effect"  # one of the three below; absent on an op that can be dropped if unused
RANDOM, ORDERED, UNKNOWN = "random", "ordered", "unknown"
REASON = "fx.reason"  # why it was not decomposed
IDENTITY = "fx.identity"  # its result needs storage of its own
PRIVATE = "fx.private"  # a write whose old storage nothing looks at again
SHARING_MATTERS = "fx.sharing_matters"  # answers depend on whether it gives a view or a copy
UNRANKED = "fx.unranked"  # the rank of an operand or of its result depends on data
# AOTAutograd's wrappers of a checkpointed draw, which the backward pass makes again.
REPLAYS = ("py.run_and_save_rng_state", "py.run_with_rng_state", "py.graphsafe_run_with_rng_state")
MADE_FOR = "fx.made_for"  # a rewrite made or changed it, on behalf of this imported node
REWRITES = "fx.rewrites"  # the passes by which it gives that node's elements, in row-major order
CONSTANT = "fx.weights_only"  # its result can be computed before the first call

GETITEM = "py.getitem"
PARAMETER, ATTRIBUTE = "py.parameter", "py.attribute"
# How an exported graph takes a plain tensor out of a subclass, such as a quantised weight.
INNER_TENSOR = "custom.export.access_subclass_inner_tensor.default"
# These of torchao's are pure, and eager runs them as ATen ops.
QUANTISERS = tuple(
    f"custom.torchao.{name}_affine.default" for name in ("quantize", "dequantize", "choose_qparams")
)
GROUPED_PRODUCTS = ("aten._grouped_mm.default", "custom.transformers.grouped_mm_fallback.default")
UNPACK_INT4 = "custom.fxmlir_library.unpack_int4.default"
PACK_PANELS = "custom.fxmlir_library.pack_panels.default"
UNPACK_PANELS = "custom.fxmlir_library.unpack_panels.default"
FLEX_SCORES = "custom.fxmlir_library.flex_scores.default"
FLEX_MIX = "custom.fxmlir_library.flex_mix.default"
UNIFORM = "custom.fxmlir_library.uniform.default"

_NAMESPACES = ("aten.", "prims.", "custom.", "py.")


def is_native(name: str) -> bool:
    return name.startswith(_NAMESPACES)


def op_name(qualified: str) -> str:
    """The IR name of a torch op. A user's namespace is nested, lest it be an MLIR dialect's."""
    return qualified if qualified.startswith(("aten.", "prims.")) else f"custom.{qualified}"


def torch_name(name: str) -> str:
    return name.removeprefix("custom.")


def node_of(op: ir.Operation) -> str:
    """Its identity. An op that has none, as in IR written by hand, goes by its location."""
    return attributes.get(op, NODE) or ops.node_name(op.location) or ""


def name_of(value: ir.Value) -> str:
    """The node that it is, be it an op's result or an argument."""
    op = ops.producer(value)
    return (ops.node_name(value.location) or "") if op is None else node_of(op)


def label(op: ir.Operation) -> ir.Location:
    """The location for ops that take its place, from which reports tell what became of a node."""
    node, location = node_of(op), op.location
    return location if node == (ops.node_name(location) or "") else ir.Location.name(node, location)


def arguments(op: ir.Operation) -> dict[str, Any]:
    return {key: value for key, value in attributes.get_all(op).items() if "." not in key}


def leaves(argument: Any) -> list[Any]:
    """What an argument holds, at any depth of tuples."""
    is_leaf = not isinstance(argument, tuple)
    return [argument] if is_leaf else [leaf for item in argument for leaf in leaves(item)]


def leading(op: ir.Operation, named: dict[str, Any]) -> tuple[OperandRef, ...]:
    """The arguments that go unnamed, given the others."""
    taken = sum(isinstance(leaf, OperandRef) for leaf in leaves(tuple(named.values())))
    return tuple(map(OperandRef, range(len(op.operands) - taken)))


def written(op: ir.Operation) -> list[ir.Value]:
    if op.name in fx.WRITES:
        return [op.operands[0]]
    return [op.operands[i] for i in attributes.get(op, WRITES, ())]


def aliased(op: ir.Operation) -> list[ir.Value]:
    if op.name == "fx.after":
        return [op.operands[0]]
    return [op.operands[i] for i in attributes.get(op, ALIASES, ())]


def makes_tensors(op: ir.Operation) -> bool:
    """Whether it returns or writes one, unlike a size query or an assert."""
    results = types.tensors_in(tuple(map(types.type_of, op.results)))
    return bool(results or written(op)) or UNRANKED in op.attributes


def is_pure(op: ir.Operation) -> bool:
    return EFFECT not in op.attributes and WRITES not in op.attributes


def is_view(op: ir.Operation) -> bool:
    return ALIASES in op.attributes and is_pure(op)
