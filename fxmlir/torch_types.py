"""The bridge between torch's dtypes, sizes, tensors and constants, and those of the IR."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from fxmlir import torch_internals
from fxmlir.dialects.core import dtypes, expr, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.dtypes import DType
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.fx.solving import Binding, Bindings

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

_FROM_SYMPY: dict[str, expr.Combine] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": expr.floordiv,
    "CleanDiv": expr.floordiv,
    "Mod": expr.mod,
    "PythonMod": expr.mod,
    "Min": expr.minimum,
    "Max": expr.maximum,
}
_TO_TORCH = {"//": operator.floordiv, "%": operator.mod, "min": torch.sym_min, "max": torch.sym_max}


def dtype_from_torch(dtype: torch.dtype) -> DType:
    return dtypes.named(str(dtype).removeprefix("torch."))


def dtype_to_torch(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


@functools.lru_cache(maxsize=1 << 12)
def _from_sympy(e: Any, is_stride: bool) -> Size:
    kind = type(e).__name__
    if e.is_Integer:
        return int(e)
    if e.is_Symbol and e.is_integer:
        return expr.symbol(str(e))
    args = [_from_sympy(arg, is_stride) for arg in e.args]
    if is_stride and kind in ("Min", "Max"):  # an empty tensor's strides mean nothing
        ranges = Ranges(dict.fromkeys(expr.symbols_of(args), (1, None)))
        return functools.reduce(ranges.minimum if kind == "Min" else ranges.maximum, args)
    if kind in ("Pow", "PowByNatural") and isinstance(args[1], int) and args[1] >= 0:
        return expr.product([args[0]] * args[1])
    if kind not in _FROM_SYMPY:
        raise Unsupported(f"the size {e} is not an integer expression")
    if kind.endswith(("Div", "Mod")) and e.args[1].is_negative:  # as of an `arange` that descends
        mirrored = _FROM_SYMPY[kind](-args[0], -args[1])
        return mirrored if kind.endswith("Div") else -mirrored
    return functools.reduce(_FROM_SYMPY[kind], args)


def size_from_torch(size: int | torch.SymInt, *, is_stride: bool = False) -> Size:
    if isinstance(size, torch.SymInt):
        return _from_sympy(torch_internals.sympy_of(size), is_stride)
    return size


def size_to_torch(
    size: Size, symbols: Mapping[str, Any], call: Callable[..., Any] = operator.call
) -> Any:
    """Computes a size from its symbols, applying each of Python's operators through `call`."""
    parts = []
    for monomial, coefficient in expr.terms(size):
        factors = [
            symbols[atom]
            if atom.kind == "symbol"
            else call(_TO_TORCH[atom.kind], *(size_to_torch(a, symbols, call) for a in atom.args))
            for atom in monomial
        ]
        factors += [coefficient] if coefficient != 1 or not factors else []
        parts.append(functools.reduce(functools.partial(call, operator.mul), factors))
    return functools.reduce(functools.partial(call, operator.add), parts) if parts else 0


def read_size(binding: Binding[Any], holder: Any) -> Any:
    """The size that a binding names, of a real or a fake value."""
    if binding.dim is None:
        return holder
    return (holder.stride() if binding.is_stride else holder.shape)[binding.dim]


def symbol_value(
    name: str,
    binding: Binding[Any],
    size: Any,
    known: Mapping[str, Any],
    call: Callable[..., Any] = operator.call,
) -> Any:
    """Computes a symbol from the size that binds it, as `size_to_torch` computes a size."""
    step, rest = expr.factor_out(binding.size, name)
    if rest != 0:
        size = call(operator.sub, size, size_to_torch(rest, known, call))
    return size if step == 1 else call(operator.floordiv, size, step)


def symbol_values(bindings: Bindings[int], values: Sequence[Any]) -> dict[str, Any]:
    """Every symbol, given the values whose positions are the holders."""
    found: dict[str, Any] = {}
    for name, binding in bindings.items():
        found[name] = symbol_value(name, binding, read_size(binding, values[binding.holder]), found)
    return found


def is_ordinary(value: Any) -> bool:
    """Whether it is a tensor that is fully described by its type and its data."""
    return (
        (type(value) in PLAIN_TENSORS or isinstance(value, torch_internals.FakeTensor))
        and value.layout == torch.strided
        and not (value.is_nested or value.is_conj() or value.is_neg())
        and not torch_internals.is_wrapped(value)
    )


def type_of(value: Any, default_device: str) -> types.Type:
    """None stands for anything that the IR does not describe."""
    try:
        if isinstance(value, list | tuple):
            return tuple(type_of(item, default_device) for item in value)
        if isinstance(value, torch.SymInt) or type(value) is int:
            return types.SymInt(size_from_torch(value))
        if not is_ordinary(value) or value.dim() > types.MAX_RANK:
            return None
        device = str(value.device)
        return types.strided(
            [size_from_torch(size) for size in value.shape],
            dtype_from_torch(value.dtype),
            [size_from_torch(stride, is_stride=True) for stride in value.stride()],
            None if device == default_device else device,
        )
    except Unsupported:
        return None


def empty(type_: types.Tensor, symbols: Mapping[str, Any], device: Any) -> torch.Tensor:
    return torch.empty_strided(
        [size_to_torch(size, symbols) for size in type_.shape],
        [size_to_torch(stride, symbols) for stride in type_.strides],
        dtype=dtype_to_torch(type_.dtype),
        device=device,
    )


def encode_argument(value: Any, positions: Iterator[int]) -> Any:
    """An argument as `attributes.encode` takes it. Each node in it takes the next position."""
    match value:
        case Node():
            return OperandRef(next(positions))
        case list() | tuple():
            return tuple(encode_argument(item, positions) for item in value)
        case None | bool() | float() | str():
            return value
        case int() if -(2**63) <= value < 2**63:
            return value
        case torch.dtype():
            return dtype_from_torch(value)
        case torch.device():
            return {"device": str(value)}
        case torch.layout() | torch.memory_format():
            return {"torch": str(value).removeprefix("torch.")}
    torch.fx.map_arg(value, lambda _: next(positions))
    return {"opaque": type(value).__name__}


def decode_constant(value: Any) -> Any:
    """The inverse of `encode_argument`, for what is neither a node nor a list."""
    match value:
        case DType():
            return dtype_to_torch(value)
        case {"device": name}:
            return torch.device(name)
        case {"torch": name}:
            return getattr(torch, name)
    return value
