"""The types of values in a graph.

A tensor is a builtin tensor whose encoding holds only what is not the default: `sizes` for its
`?` dimensions, `strides` if not contiguous, and `device` if not the module's. A symbolic integer
is `!fx.int<"2*s0">`, several results are a `tuple`, and anything else is `!fx.object`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fxmlir.dialects.core import attributes, expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import cached
from fxmlir.dialects.core.dtypes import DType
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.locks import cached_property

Shape: TypeAlias = tuple[Size, ...]
MAX_RANK = 64  # as in torch's own kernels


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of memory a tensor reaches over."""
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else reach + 1


def contiguous_strides(shape: Sequence[Size]) -> Shape:
    strides: list[Size] = []
    step: Size = 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def format_shape(shape: Sequence[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    dtype: DType
    layout: Shape | None = None  # the strides, unless they are contiguous
    device: str | None = None  # unless it is the module's

    def __str__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"

    def is_host_scalar_on(self, device: str | None) -> bool:
        """Whether an op on that device takes it by value: it is 0-dim, and stays on the CPU."""
        return self.shape == () and self.device == "cpu" != device

    @cached_property
    def strides(self) -> Shape:
        return contiguous_strides(self.shape) if self.layout is None else self.layout

    @cached_property
    def numel(self) -> Size:
        return expr.product(self.shape)

    @property
    def symbols(self) -> frozenset[str]:
        return expr.symbols_of((*self.shape, *self.strides))

    @property
    def runs(self) -> list[tuple[Size, Size]]:
        """Its row-major walk through memory, as the fewest (count, stride) loops."""
        runs: list[tuple[Size, Size]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 1:
                continue
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
        return runs

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill a block of memory, each once, in whatever order."""
        pending, step = self.runs, expr.product(())
        while found := next((run for run in pending if run[1] == step), None):
            pending.remove(found)
            step *= found[0]
        return not pending or self.numel == 0


@dataclass(frozen=True)
class SymInt:
    value: Size


Type: TypeAlias = "Tensor | SymInt | tuple[Type, ...] | None"


def strided(
    shape: Sequence[Size], dtype: DType, strides: Sequence[Size], device: str | None = None
) -> Tensor:
    def larger(a: Size, b: Size) -> Size:
        """Torch has `max(size, 1)` in strides, but those of an empty tensor mean nothing."""
        size = b if a == 1 else a
        empties = any(expr.exact_quotient(n, size) is not None for n in shape)
        return size if 1 in (a, b) and empties else expr.maximum(a, b)

    combine = {**expr.COMBINE, "max": larger}
    strides = [s if isinstance(s, int) else expr.substitute(s, {}, combine) for s in strides]
    layout = None if tuple(strides) == contiguous_strides(shape) else tuple(strides)
    return Tensor(tuple(shape), dtype, layout, device)


@cached
def to_ir(type_: Type) -> ir.Type:
    match type_:
        case Tensor(shape, dtype, layout, device):
            sizes = [size for size in shape if not isinstance(size, int)]
            extra = {"sizes": sizes or None, "strides": layout, "device": device}
            extra = {key: value for key, value in extra.items() if value is not None}
            dynamic = ir.ShapedType.get_dynamic_size()
            return ir.RankedTensorType.get(
                [size if isinstance(size, int) else dynamic for size in shape],
                attributes.parse_type(dtype.mlir),
                attributes.encode(extra) if extra else None,
            )
        case SymInt(value):
            return ir.DynamicType.get("fx.int", [attributes.encode(str(value))])
        case tuple():
            return ir.TupleType.get_tuple([to_ir(item) for item in type_])
    return attributes.parse_type("!fx.object")


@cached
def from_ir(type_: ir.Type) -> Type:
    if isinstance(type_, ir.RankedTensorType):
        return _tensor_from_ir(type_)
    if isinstance(type_, ir.TupleType):
        return tuple(from_ir(type_.get_type(i)) for i in range(type_.num_types))
    if isinstance(type_, ir.DynamicType) and type_.type_name == "fx.int":
        return SymInt(expr.parse(ir.StringAttr(type_.params[0]).value))
    return None


def _tensor_from_ir(type_: ir.RankedTensorType) -> Tensor:
    if type_.rank > MAX_RANK:
        raise ValueError(f"a tensor may have at most {MAX_RANK} dimensions")
    extra = {} if type_.encoding is None else attributes.decode(type_.encoding)
    if not isinstance(extra, dict) or len(extra.get("sizes", ())) != sum(
        size < 0 for size in type_.shape
    ):
        raise ValueError(f"{type_} needs an entry in `sizes` for each `?`")
    sizes = map(expr.parse, extra.get("sizes", ()))
    shape = tuple(next(sizes) if size < 0 else size for size in type_.shape)
    layout = tuple(map(expr.parse, extra["strides"])) if "strides" in extra else None
    if layout is not None and len(layout) != len(shape):
        raise ValueError(f"{type_} needs one stride for each dimension")
    return Tensor(shape, attributes.dtype_of(type_.element_type), layout, extra.get("device"))


def type_of(value: ir.Value) -> Type:
    return from_ir(value.type)


def tensor_of(value: ir.Value) -> Tensor:
    type_ = from_ir(value.type)
    if not isinstance(type_, Tensor):
        raise Unsupported(f"needs a tensor, not {value.type}")
    return type_


def symbols_in(type_: Type) -> frozenset[str]:
    if isinstance(type_, tuple):
        return frozenset().union(*map(symbols_in, type_))
    if isinstance(type_, SymInt):
        return expr.symbols(type_.value)
    return frozenset() if type_ is None else type_.symbols


def rename_symbols(type_: ir.Type, names: Mapping[str, str]) -> ir.Type:
    """A tensor's or an integer's type, with other names for its symbols."""
    return _rename_symbols(type_, tuple(names.items())) if names else type_


@cached
def _rename_symbols(type_: ir.Type, pairs: tuple[tuple[str, str], ...]) -> ir.Type:
    names = dict(pairs)
    match from_ir(type_):
        case Tensor(shape, dtype, layout, device):
            shape = tuple(expr.rename(size, names) for size in shape)
            layout = layout and tuple(expr.rename(stride, names) for stride in layout)
            return to_ir(Tensor(shape, dtype, layout, device))
        case SymInt(value):
            return to_ir(SymInt(expr.rename(value, names)))
    return type_


def tensors_in(type_: Type) -> list[Tensor]:
    if isinstance(type_, tuple):
        return [tensor for item in type_ for tensor in tensors_in(item)]
    return [type_] if isinstance(type_, Tensor) else []
