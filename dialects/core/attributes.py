"""Python values as MLIR attributes, and back."""

from dataclasses import dataclass
from typing import Any

from fxmlir.dialects.core import dtypes
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import cached
from fxmlir.dialects.core.dtypes import DType
from fxmlir.dialects.core.expr import Expr


@dataclass(frozen=True)
class OperandRef:
    """Stands, among a native op's arguments, for one of its operands. Prints as `1 : index`."""

    position: int


@cached
def parse_type(text: str) -> ir.Type:
    return ir.Type.parse(text)


@cached
def dtype_of(element: ir.Type) -> DType:
    if isinstance(element, ir.DynamicType) and element.type_name == "fx.dtype":
        name = ir.StringAttr(element.params[0]).value
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"{name!r:.80} is not the name of a dtype")
        return dtypes.named(name)
    return dtypes.BY_MLIR.get(str(element)) or dtypes.named(str(element))


def encode(value: Any) -> ir.Attribute:
    match value:
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(parse_type("i64"), value)
        case float():
            return ir.FloatAttr.get_f64(value)
        case str() | Expr():
            return ir.StringAttr.get(str(value))
        case list() | tuple():
            return ir.ArrayAttr.get([encode(item) for item in value])
        case dict():
            return ir.DictAttr.get({key: encode(item) for key, item in value.items()})
        case None:
            return ir.TypeAttr.get(parse_type("none"))
        case DType():
            return ir.TypeAttr.get(parse_type(value.mlir))
        case OperandRef():
            return ir.IntegerAttr.get(parse_type("index"), value.position)
    return value


@cached
def decode(attribute: ir.Attribute) -> Any:
    """The inverse of `encode`, except that expressions stay text and lists become tuples."""
    match attribute:
        case ir.IntegerAttr() if isinstance(attribute.type, ir.IndexType):
            return OperandRef(attribute.value)
        case ir.BoolAttr() | ir.IntegerAttr() | ir.FloatAttr() | ir.StringAttr():
            return attribute.value
        case ir.FlatSymbolRefAttr():
            return attribute.value
        case ir.ArrayAttr():
            return tuple(decode(item) for item in attribute)
        case ir.DictAttr():
            return {entry.name: decode(entry.attr) for entry in attribute}
        case ir.TypeAttr():
            return None if isinstance(attribute.value, ir.NoneType) else dtype_of(attribute.value)
        case ir.UnitAttr():
            return True
    return attribute


def get(op: ir.Operation, name: str, default: Any = None) -> Any:
    attributes = op.attributes
    return decode(attributes[name]) if name in attributes else default


def get_all(op: ir.Operation) -> dict[str, Any]:
    return {name: decode(attribute) for name, attribute in op.attributes.items()}


def put(op: ir.Operation, name: str, value: Any) -> None:
    op.attributes[name] = encode(value)
