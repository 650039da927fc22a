"""The ops with a `Scalar` argument for which torch's C interface has a function of their own.

Its dispatcher cannot pass a `Scalar`. These functions take each one as a double.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fxmlir.dialects.core import types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.ops import require

# A function's arguments never change, though its op may get more. `{device}` is the device's type.
_FUNCTIONS = {
    "aten.add.Tensor": ("{device}_add_Tensor", "self other alpha"),
    "aten.add.Scalar": ("{device}_add_Scalar", "self other alpha"),
    "aten.sub.Tensor": ("aten_subtract_Tensor", "self other alpha"),
    "aten.mul.Scalar": ("{device}_mul_Scalar", "self other"),
    "aten.pow.Scalar": ("{device}_pow_Scalar", "self exponent"),
    "aten.pow.Tensor_Scalar": ("{device}_pow_Tensor_Scalar", "self exponent"),
    "aten.addmv.default": ("{device}_addmv", "self mat vec beta alpha"),
    "aten.addbmm.default": ("{device}_addbmm", "self batch1 batch2 beta alpha"),
    "aten.baddbmm.default": ("{device}_baddbmm_out", "self batch1 batch2 beta alpha"),
    "aten._addmm_activation.default": (
        "{device}__addmm_activation",
        "self mat1 mat2 beta alpha use_gelu",
    ),
    "aten.histc.default": ("{device}_histc", "self bins min max"),
    "aten.scatter.value": ("{device}_scatter_value_out", "self dim index value"),
    "aten.searchsorted.Scalar": (
        "{device}_searchsorted_Scalar",
        "sorted_sequence self out_int32 right side sorter",
    ),
}
_EXACT = 1 << 53  # a double holds each integer up to this


@dataclass(frozen=True)
class Call:
    function: str
    words: tuple[int | OperandRef, ...]
    doubles: tuple[float, ...]

    @property
    def takes_result(self) -> bool:
        """As its first argument. Otherwise its last is a place for the result's handle."""
        return self.function.endswith("_out")


def has_function(name: str) -> bool:
    return name in _FUNCTIONS


def is_product(name: str) -> bool:
    """Autocast narrows the operands of these, and does not see a call of their functions."""
    return "mm" in name or "mv" in name


def call_of(
    name: str, kinds: Mapping[str, str], values: Mapping[str, Any], operands: Sequence[types.Type]
) -> Call:
    """`kinds` has the type of each argument in the op's schema, and `values` its value."""
    function, names = _FUNCTIONS[name]
    require(
        list(values) == names.split(), "its function in torch's C interface has other arguments"
    )
    meets_floats = any(x.dtype.is_float for x in types.tensors_in(tuple(operands))[:1])
    words: list[int | OperandRef] = []
    doubles = []
    for key, value in values.items():
        kind = kinds[key]
        if kind == "NumberType":
            # Beside floats, it makes no difference that a whole number becomes one.
            is_whole = type(value) is int and abs(value) <= _EXACT and meets_floats
            problem = f"torch's C interface can pass '{key}', which is a Scalar, only as a float"
            require(is_whole or type(value) is float, problem)
            doubles.append(float(value))
        elif isinstance(value, OperandRef) and kind != "OptionalType":
            is_tensor = isinstance(operands[value.position], types.Tensor)
            require(is_tensor == (kind == "TensorType"), _cannot_pass(key))
            words.append(value)
        else:
            is_word = kind in ("IntType", "BoolType") and isinstance(value, int)
            require(is_word or (kind == "OptionalType" and value is None), _cannot_pass(key))
            words.append(int(value or 0))
    return Call(f"aoti_torch_{function}", tuple(words), tuple(doubles))


def _cannot_pass(argument: str) -> str:
    return f"torch's C interface cannot pass what it has for '{argument}'"
