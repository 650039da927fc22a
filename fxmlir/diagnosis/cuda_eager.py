"""Eager's CUDA arithmetic on CPU tensors: the reference for `target="simulate"`.

Few exact ops round differently on the two devices. Each is written here as its CUDA kernel computes
it, out of CPU ops in float32 or float64. A *host scalar* is a Python number, or a 0-dim tensor that
is on the CPU while the other operands are on a GPU: CUDA kernels take it by value, and many of them
at full precision. Any other tensor is first converted to the op's dtype.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxmlir import torch_internals
from fxmlir.frontend import effects


@dataclass(frozen=True)
class _Op:
    """One call of an op on floats."""

    dtype: torch.dtype
    host_scalars: tuple[Tensor, ...]

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def is_host_scalar(self, x: Any) -> bool:
        return not isinstance(x, Tensor) or any(x is scalar for scalar in self.host_scalars)

    def rounded(self, x: Any) -> Tensor:
        return _tensor(x).to(self.dtype).to(self.wide)

    def operand(self, x: Any) -> Tensor:
        return _tensor(x).to(self.wide) if self.is_host_scalar(x) else self.rounded(x)


def _tensor(x: Any) -> Tensor:
    return torch.as_tensor(x, dtype=torch.float64 if isinstance(x, float) else None)


def _add(op: _Op, a: Any, b: Any, alpha: float = 1) -> Tensor:
    return torch.add(op.operand(a), op.operand(b), alpha=alpha)


def _floor_divide(op: _Op, a: Any, b: Any) -> Tensor:
    x, y, by_scalar = op.rounded(a), op.operand(b), op.is_host_scalar(b)
    rest = x.double().fmod(y.double()).to(op.wide)  # the CPU's fails where `x / y` overflows
    quotient = (x - rest) * (1 / y) if by_scalar else op.rounded(op.rounded(x - rest) / y)
    lowered = quotient - 1 if by_scalar else op.rounded(quotient - 1)
    quotient = lowered.where((rest != 0) & ((rest < 0) != (y < 0)), quotient)
    floor = op.rounded(quotient.floor())
    floor = (floor + 1).where(quotient - floor > 0.5, floor)
    return floor.where(quotient != 0, quotient.copysign(x / y)).where(y != 0, x / y)


def _divide(op: _Op, a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return _floor_divide(op, a, b)
    x = op.rounded(a)
    if not op.is_host_scalar(b):
        quotient = op.rounded(x / op.rounded(b))
    else:
        quotient = x * (1 / (op.operand(b) if rounding_mode else _tensor(b).double())).to(op.wide)
    return quotient.trunc() if rounding_mode else quotient


def _round(op: _Op, x: Tensor, decimals: int = 0) -> Tensor:
    x, scale = op.rounded(x), op.rounded(10.0 ** abs(decimals))
    if decimals < 0:
        return op.rounded(x / scale).round() * scale
    return op.rounded(x * scale).round() / scale


def _power(op: _Op, x: Any, exponent: Any) -> Tensor | None:
    if isinstance(exponent, Tensor) or exponent not in (3, -2):
        return None
    square = op.rounded(op.rounded(x).square())
    return square * op.rounded(x) if exponent == 3 else 1 / square


def _add_product(op: _Op, x: Tensor, a: Tensor, b: Tensor, value: float = 1) -> Tensor:
    x, a, b = op.rounded(x), op.rounded(a), op.operand(b)
    return x.addcmul(a, b) if value == 1 else x.add(a * b, alpha=value)


def _add_quotient(op: _Op, x: Tensor, a: Tensor, b: Tensor, value: float = 1) -> Tensor:
    return op.rounded(x).add(op.rounded(a) / op.rounded(b), alpha=value)


def _logit(op: _Op, x: Tensor, eps: float | None = None) -> Tensor:
    return op.rounded(x).logit(eps)


def _batch_norm_in_float32(op: Any, *args: Any) -> Any:
    """In training, where the CPU rounds its statistics to the parameters' type."""
    wide = [x.float() if isinstance(x, Tensor) else x for x in args]
    result, *statistics = op(*wide)
    for running, updated in zip(args[3:5], wide[3:5], strict=True):
        if running is not None:
            running.copy_(updated)
    return result.to(args[0].dtype), *statistics


# Each gives an op's result before its last rounding, or None where the CPU's is the same.
_KERNELS: dict[str, Callable[..., Tensor | None]] = {
    "add": _add,
    "sub": lambda op, a, b, alpha=1: _add(op, a, b, -alpha),
    "rsub": lambda op, a, b, alpha=1: _add(op, b, a, -alpha),
    "mul": lambda op, a, b: op.operand(a) * op.operand(b),
    "div": _divide,
    "floor_divide": _floor_divide,
    "round": _round,
    "pow": _power,
    "logit": _logit,
    "addcmul": _add_product,
    "addcdiv": _add_quotient,
}


class CudaArithmetic(torch_internals.TorchDispatchMode):
    """Under this mode, ops on CPU tensors give the values that they would on a GPU."""

    supports_higher_order_operators = True  # whose bodies keep the CPU's arithmetic

    def __init__(self, host_scalars: Iterable[Tensor] = ()) -> None:
        """`host_scalars` are the 0-dim tensors that would have stayed on the CPU."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.host_scalars = tuple(host_scalars)

    def __torch_dispatch__(
        self, func: Any, classes: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = effects.name_of(func) if isinstance(func, torch_internals.OpOverload) else ""
        kernel = _KERNELS.get(name.removesuffix("_"))
        if name == "native_batch_norm" and args[5] and args[0].element_size() == 2:
            return _batch_norm_in_float32(func, *args)
        if kernel is None or "out" in kwargs:
            return func(*args, **kwargs)
        in_place = name.endswith("_")
        before = [x.clone() if in_place and x is args[0] else x for x in args]
        result = func(*args, **kwargs)  # for its errors, its dtype and its strides
        if result.is_floating_point():
            dtype = torch.result_type(*args[:2]) if in_place and args[1:] else result.dtype
            values = kernel(_Op(dtype, self.host_scalars), *before, **kwargs)
            if values is not None:
                result.copy_(values.to(dtype))
        return result
