"""Chooses this machine's library for an op of `fxmlir_library`, and says how to call it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fxmlir import library_ops, machine
from fxmlir.backends.executor.arguments import Argument, Call, Packed, Present
from fxmlir.dialects import plan
from fxmlir.dialects.core import attributes, expr, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import F32
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import native, products, program

# MKL packs a weight in each call, and then runs a little faster. It takes so many rows to gain.
_ROWS_FOR_MKL = 256
# Past this depth oneDNN's error is twice MKL's, which is worth more than its last 5 to 10%.
_DEEP, _DEEP_ROWS_FOR_MKL = 1024, 96


def why_not_onednn(op: ir.Operation, settings: program.Settings) -> str | None:
    result = types.tensor_of(op.result)
    if not machine.may_use_onednn():
        return "oneDNN is missing, or torch.backends.mkldnn.enabled is off"
    if op.name == native.LIBRARY_CONV2D:
        if _arguments(op).get("activation") not in (None, *library_ops.ACTIVATIONS):
            return "its activation is not known"
        has_type = result.dtype is F32 or products.BFLOAT16_DOT in settings.features
        return None if has_type else f"oneDNN cannot convolve {result.dtype} on this machine"
    return "oneDNN would keep its code for each new size" if result.symbols else None


def prefers_onednn(op: ir.Operation, settings: program.Settings, is_held: bool) -> bool:
    """For a linear layer. `is_held` says that the weight can be packed once."""
    result = types.tensor_of(op.result)
    rows = settings.typical(expr.product(result.shape[:-1]))
    is_deep = settings.typical(types.tensor_of(op.operands[0]).shape[-1]) > _DEEP
    has_few_rows = rows < (_DEEP_ROWS_FOR_MKL if is_deep else _ROWS_FOR_MKL)
    is_faster = products.FAST_ONEDNN in settings.features or (is_held and has_few_rows)
    return is_faster and result.dtype is F32


def _arguments(op: ir.Operation) -> dict[str, Any]:
    named = native.arguments(op)
    leading = zip(("x", "weight", "bias", "residual"), native.leading(op, named), strict=False)
    return dict(leading) | named


def check_bias(op: ir.Operation, operands: Sequence[types.Type]) -> None:
    """Raises unless it is one contiguous row, which oneDNN takes it for without looking."""
    if (given := _arguments(op).get("bias")) is not None:
        bias = operands[given.position]
        is_row = isinstance(bias, Tensor) and (bias.shape == (1,) or bias.strides == (1,))
        require(is_row, "its bias is not one contiguous row")


def input_type(step: ir.Operation) -> Tensor:
    """Of the first operand of a `plan.library`, as oneDNN is to be given it.

    An image with one channel, or one pixel, lies alike in both layouts. oneDNN's result then has
    channels last only if the strides of those dimensions say so.
    """
    type_ = types.tensor_of(step.operands[0])
    if plan.callee(step) != native.LIBRARY_CONV2D or len(type_.shape) != 4:
        return type_
    _, channels, height, width = type_.shape
    exact = replace(type_, layout=(height * width * channels, 1, width * channels, channels))
    return exact if exact.runs == type_.runs else type_


def activation_after(step: ir.Operation) -> str | None:
    """The op that is then to run on oneDNN's result, in place, where no post-op will do."""
    activation = _arguments(step).get("activation")
    if activation is None or library_ops.ACTIVATIONS[activation] is not None:
        return None
    return f"aten::{activation}_"


def onednn_call(step: ir.Operation) -> Call:
    """For a `plan.library` whose callee is one of those ops."""
    given = _arguments(step)
    x, weight = given["x"], given["weight"]

    def optional(value: OperandRef | str | None) -> Argument:
        return 0 if value is None else Present(value)

    def packed(name: str, *options: Any) -> Argument:
        return Packed(weight, name, options) if attributes.get(step, plan.PACKS) else weight

    bias, no_scalars = optional(given.get("bias")), ((), 0)
    if plan.callee(step) == native.LIBRARY_LINEAR:
        rows = expr.product(types.tensor_of(step.result).shape[:-1])
        matrix = packed("_reorder_linear_weight", program.typical(rows, {}))
        return Call("mkldnn::_linear_pointwise", "", (x, matrix, bias, "none", *no_scalars), 1)
    options = tuple(given[key] for key in ("padding", "stride", "dilation", "groups"))
    shape = tuple(program.typical(n, {}) for n in types.tensor_of(step.operands[0]).shape)
    convolution = packed("_reorder_convolution_weight", *options, shape), bias, *options
    activation = library_ops.ACTIVATIONS.get(given["activation"])
    name = "mkldnn::_convolution_pointwise"
    if given["residual"] is None:
        return Call(name, "", (x, *convolution, activation or "none", *no_scalars), 1)
    post_ops = "add", 0, optional(activation), *no_scalars
    return Call(name, "binary", (x, given["residual"], *convolution, *post_ops), 1)
