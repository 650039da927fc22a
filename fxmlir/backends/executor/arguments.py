"""An op's arguments as torch's C dispatcher takes them: a word for each one in its schema."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from fxmlir import torch_internals
from fxmlir.backends.executor import scalars, symbols
from fxmlir.dialects.core import types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import DType
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import native

_KINDS_OF_OPERAND = {
    "TensorType": types.Tensor,
    "IntType": types.SymInt,
    "SymIntType": types.SymInt,
}
_COLLECTIVES = ("c10d", "symm_mem", "_dtensor")  # parts of the names of their namespaces
_ENUMS = {"LayoutType": "layout", "MemoryFormatType": "memory_format", "ScalarTypeType": "dtype"}


@dataclass(frozen=True)
class Present:
    """An optional argument that is not None."""

    value: Argument


Argument: TypeAlias = "int | str | OperandRef | Present | tuple[Argument, ...]"


@dataclass(frozen=True)
class Call:
    name: str  # as `aten::add`
    overload: str
    arguments: tuple[Argument, ...]
    returns: int | None  # how many tensors, or None for one list of them


def bits_of(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _word(kind: str, value: Any) -> Argument | None:
    match kind, value:
        case ("BoolType", bool()) | ("IntType" | "SymIntType", int()):
            return int(value)
        case "FloatType", int() | float():
            return bits_of(value)
        case "StringType", str():
            return value
        case "ScalarTypeType", DType():
            return symbols.code("dtype", value.name)
        case "LayoutType" | "MemoryFormatType", {"torch": name}:
            return symbols.code(_ENUMS[kind], name)
        case "DeviceObjType", {"device": name}:
            return symbols.device_code(torch.device(name))
    return None


def _convert(name: str, type_: Any, value: Any, operands: Sequence[types.Type]) -> Argument:
    kind = type_.kind()
    if kind == "OptionalType":
        inner = type_.getElementType()
        return 0 if value is None else Present(_convert(name, inner, value, operands))
    if kind == "ListType" and isinstance(value, tuple | list):
        return tuple(_convert(name, type_.getElementType(), item, operands) for item in value)
    require(kind != "NumberType", f"torch's C interface cannot pass '{name}', which is a Scalar")
    if isinstance(value, OperandRef):
        if isinstance(operands[value.position], _KINDS_OF_OPERAND.get(kind, ())):
            return value
    elif (word := _word(kind, value)) is not None:
        return word
    raise Unsupported(f"torch's C interface cannot pass what it has for '{name}'")


def _op(name: str) -> Any:
    op: Any = torch.ops
    for part in native.torch_name(name).split("."):
        op = getattr(op, part, None)
    require(isinstance(op, torch_internals.OpOverload), "this process has no such op")
    return op


def check_custom_op(name: str, device: str) -> None:
    """Raises `Unsupported` unless a run on this type of device may call it."""
    op = _op(name)
    require(not any(part in op.namespace for part in _COLLECTIVES), "it involves other processes")
    is_cpp = torch_internals.runs_in_cpp(
        op, "cpu" if device == "meta" else device.partition(":")[0]
    )
    require(is_cpp, "it is a custom op, which may be written in Python")
    is_unsafe = device != "cpu" and torch.Tag.cudagraph_unsafe in op.tags
    require(not is_unsafe, "no CUDA graph may capture it")


def _schema(name: str) -> Any:
    op = _op(name)
    schema = torch_internals.schema(op)
    is_known = torch_internals.is_dispatched(op)
    require(is_known, "it is an op of TorchScript's, which the dispatcher does not know")
    # They may move a tensor's elements or reshape it, after its address and layout were checked.
    changes_layout = torch.Tag.inplace_view in op.tags or any(a.is_out for a in schema.arguments)
    require(not changes_layout, "it may resize or restride its operand")
    return schema


def _returns(schema: Any) -> int | None:
    kinds = [str(result.type) for result in schema.returns]
    if kinds == ["List[Tensor]"]:
        return None
    require(set(kinds) <= {"Tensor"}, "it gives something other than tensors")
    return len(kinds)


def call_of(name: str, op: ir.Operation, operands: Sequence[types.Type]) -> Call | scalars.Call:
    """For a native op or its step. Raises `Unsupported`, with the reason, if it needs Python."""
    schema = _schema(name)
    named = native.arguments(op)
    names = [argument.name for argument in schema.arguments]
    given = dict(zip(names, native.leading(op, named), strict=False)) | named
    require(given.keys() <= set(names), "its arguments do not fit its schema")
    is_complete = all(a.name in given or a.has_default_value() for a in schema.arguments)
    require(is_complete, "its arguments do not fit its schema")
    values = {a.name: given.get(a.name, a.default_value) for a in schema.arguments}
    if scalars.has_function(name):
        kinds = {argument.name: argument.real_type.kind() for argument in schema.arguments}
        return scalars.call_of(name, kinds, values, operands)
    words = []
    for argument in schema.arguments:
        is_given = argument.name in given
        value = values[argument.name]
        type_ = argument.real_type
        if argument.N and type(value) is int:  # as `padding=1` stands for `[1, 1]`
            value = (value,) * argument.N
        is_code = not is_given and type(value) is int and _bare(type_).kind() in _ENUMS
        type_ = argument.type if is_code else type_  # a default dtype is a number already
        words.append(_convert(argument.name, type_, value, operands))
    return Call(schema.name, schema.overload_name, tuple(words), _returns(schema))


def _bare(type_: Any) -> Any:
    return type_.getElementType() if type_.kind() == "OptionalType" else type_
