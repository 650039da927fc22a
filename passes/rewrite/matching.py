"""Linear layers and convolutions, in whichever of ATen's ops they are written."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fxmlir import torch_internals
from fxmlir.dialects.core import attributes, dtypes, ops, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import native, program
from fxmlir.passes.decompose import policy
from fxmlir.passes.decompose.rules import find_op, with_defaults
from fxmlir.passes.rewrite import building
from fxmlir.passes.rewrite.building import Rewriter


def arguments(op: ir.Operation) -> dict[str, Any]:
    """Each of an ATen op's by its name, with defaults, and with its operands as values."""
    target, named = find_op(op.name, functional=False), native.arguments(op)
    args, kwargs = with_defaults(target, native.leading(op, named), named)
    names = (argument.name for argument in torch_internals.schema(target).arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    return {
        k: op.operands[x.position] if isinstance(x, OperandRef) else x for k, x in given.items()
    }


def is_autocast(op: ir.Operation, settings: program.Settings) -> bool:
    """Whether autocast converts the float32 operands of a product to the dtype of its result."""
    result = types.type_of(op.result)
    if not isinstance(result, Tensor) or not op.name.startswith("aten."):
        return False
    kind = (result.device or settings.device).partition(":")[0]
    is_lowered = kind in settings.autocast and dtypes.named(settings.autocast[kind]) is result.dtype
    return is_lowered and torch_internals.has_autocast_rule(
        find_op(op.name, functional=False), kind
    )


def _is_usual(op: ir.Operation, settings: program.Settings) -> bool:
    """Whether it computes with floats of one type on one device, and may be changed."""
    found = building.tensors(*op.operands, op.result)
    if found is None or policy.is_bypassed(op.name, settings):
        return False
    result = found[-1]
    allowed = {result.dtype, dtypes.F32} if is_autocast(op, settings) else {result.dtype}
    is_float = result.dtype.is_float and not result.dtype.is_quantised
    return is_float and all(
        type_.dtype in allowed and type_.device == result.device and type_.numel != 0
        for type_ in found
    )


def _untransposed(value: ir.Value) -> ir.Value | None:
    op = ops.producer(value)
    if op is None or building.packet(op) not in ("t", "transpose", "permute", "numpy_T", "mT"):
        return None
    source, result = types.tensor_of(op.operands[0]), types.tensor_of(value)
    is_swapped = (source.shape[::-1], source.strides[::-1]) == (result.shape, result.strides)
    return op.operands[0] if is_swapped else None


@dataclass(frozen=True)
class Linear:
    op: ir.Operation
    x: ir.Value
    weight: ir.Value
    bias: ir.Value | None
    is_transposed: bool  # whether `weight` is [in, out], and not [out, in]

    @classmethod
    def match(cls, op: ir.Operation, settings: program.Settings) -> Linear | None:
        name = building.packet(op) if op.name.endswith(".default") else None
        if name not in ("linear", "mm", "matmul", "addmm") or not _is_usual(op, settings):
            return None
        operands = list(op.operands)
        x, weight, *bias = operands[1:] + operands[:1] if name == "addmm" else operands
        result, matrix = types.tensor_of(op.result), types.tensor_of(weight)
        fits = len(matrix.shape) == 2 and len(result.shape) >= 2 and building.is_contiguous(result)
        fits &= all(attributes.get(op, factor, 1) == 1 for factor in ("alpha", "beta"))
        if not fits or any(types.tensor_of(b).shape != result.shape[-1:] for b in bias):
            return None
        plain = weight if name == "linear" else _untransposed(weight)
        return cls(op, x, plain or weight, bias[0] if bias else None, plain is None)

    @property
    def parameters(self) -> list[ir.Value]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def rows_of_weight(self, rewriter: Rewriter) -> ir.Value:
        return rewriter.transpose(self.weight, "weight") if self.is_transposed else self.weight


@dataclass(frozen=True)
class Convolution:
    op: ir.Operation
    x: ir.Value
    weight: ir.Value
    bias: ir.Value | None
    options: dict[str, Any]  # stride, padding, dilation and groups

    @classmethod
    def match(cls, op: ir.Operation, settings: program.Settings) -> Convolution | None:
        names = ("conv1d", "conv2d", "conv3d", "convolution")
        is_known = building.packet(op) in names and op.name.endswith((".default", ".padding"))
        if not is_known or not _is_usual(op, settings):
            return None
        given, rank = arguments(op), len(types.tensor_of(op.operands[1]).shape)
        if given.get("transposed") or len(types.tensor_of(op.result).shape) != rank:
            return None
        options = {"groups": given["groups"]}
        for key in ("stride", "padding", "dilation"):
            steps = given[key] if isinstance(given[key], tuple) else (given[key],)
            options[key] = steps * (rank - 2) if len(steps) == 1 else steps
        if isinstance(given["padding"], str):
            options["padding"] = given["padding"]
        return cls(op, given["input"], given["weight"], given["bias"], options)

    @property
    def name(self) -> str:
        """That of the ATen op that takes its `options`."""
        overload = "padding" if isinstance(self.options["padding"], str) else "default"
        return f"conv{len(self.options['stride'])}d.{overload}"

    @property
    def parameters(self) -> list[ir.Value]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]
