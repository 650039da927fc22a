"""The registry of decomposition rules, and what they share: type promotion and dimensions.

A rule takes the `Site` and then the op's arguments in the order of its schema. Tensors arrive as
`Value`s, symbolic integers as expressions, and lists as tuples.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core import dtypes, types
from fxmlir.dialects.core.dtypes import BOOL, F32, F64, I64, DType
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.core.types import Shape, Tensor
from fxmlir.dialects.fx import program, values
from fxmlir.dialects.fx.values import Operand, Value
from fxmlir.passes.decompose import narrowing
from fxmlir.torch_internals import OpOverload

Rule = Callable[..., Any]
F = TypeVar("F", bound=Rule)
RULES: dict[str, Rule] = {}


@dataclass(frozen=True)
class Site:
    """The op that is being decomposed."""

    result: types.Type
    device: str  # `cpu`, `cuda`, or `meta` if it could be either
    settings: program.Settings
    host_scalars: tuple[Value, ...] = ()  # its 0-dim operands on the CPU, if it runs elsewhere
    traced: bool = False  # whether it is a step inside another op
    is_in_attention: bool = False  # whether it is a product of attention that is written out
    used_items: frozenset[int] = frozenset()  # of a result that is a tuple
    serials: Iterator[int] = field(default_factory=itertools.count)  # to tell new tensors apart
    # For a rule to add to: an argument that the op updates besides, and its new value.
    updates: list[tuple[Value, Value]] = field(default_factory=list)

    @property
    def ranges(self) -> Ranges:
        return self.settings.ranges

    @property
    def outputs(self) -> list[Tensor]:
        return types.tensors_in(self.result)

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape

    @property
    def dtype(self) -> DType:
        return self.outputs[0].dtype

    def is_host_scalar(self, x: Operand) -> bool:
        """Whether a GPU's eager kernel gets an operand by value, as it does a Python number."""
        return not isinstance(x, Value) or any(x is scalar for scalar in self.host_scalars)

    def per_device(self, on_cpu: Callable[[], Value], on_gpu: Callable[[], Value]) -> Value:
        if self.device != "meta":
            return on_cpu() if self.device == "cpu" else on_gpu()
        a, b = on_cpu(), on_gpu()
        return values.emit("fx.per_device", a.type, a, b)

    def promote(self, *operands: Operand, to_float: bool = False) -> DType:
        """`torch.result_type`: 0-dim tensors, then numbers, count only by a higher category."""
        default = self.dtype if self.dtype.is_float else dtypes.named(self.settings.default_dtype)
        tiers: list[list[DType]] = [[], [], []]
        for x in operands:
            if isinstance(x, Value):
                tiers[0 if x.rank else 1].append(x.dtype)
            else:
                tiers[2].append(
                    BOOL if isinstance(x, bool) else default if isinstance(x, float) else I64
                )
        found = [functools.reduce(dtypes.promote, tier) for tier in tiers if tier]
        dtype = max(found, key=lambda candidate: candidate.category)
        return default if to_float and not dtype.is_float else dtype


def rule(*names: str) -> Callable[[F], F]:
    """Registers for ATen packets (`add`), overloads (`max.dim`) or prims (`prims.add`)."""

    def register(function: F) -> F:
        for name in names:
            RULES[name if name.startswith("prims.") else f"aten.{name}"] = function
        return function

    return register


def find_rule(op: OpOverload) -> Rule | None:
    return RULES.get(str(op)) or RULES.get(str(op.overloadpacket))


def _argument_types(op: OpOverload) -> list[str]:
    return [str(argument.type) for argument in torch_internals.schema(op).arguments]


@functools.cache
def _find_op(name: str, functional: bool) -> OpOverload | None:
    namespace, packet, overload = [*name.split("."), "", ""][:3]
    library = getattr(torch.ops, namespace)
    op: OpOverload | None = getattr(getattr(library, packet, None), overload, None)
    if op is None or not functional or find_rule(op):
        return op
    if torch.Tag.inplace_view in op.tags:
        return None
    plain = f"__{packet[3:]}" if packet.startswith("__i") else packet.removesuffix("_")
    twins = getattr(library, plain, None) if plain != packet else None
    candidates = [getattr(twins, o) for o in twins.overloads()] if twins else []
    return next((c for c in candidates if _argument_types(c) == _argument_types(op)), None)


def find_op(name: str, *, functional: bool) -> OpOverload:
    """The op of this name or, for one that works in place, its twin that does not."""
    op = _find_op(name, functional)
    if op is None:
        raise Unsupported("has no out-of-place form" if functional else "is not a known op")
    return op


@functools.cache
def _positional(op: OpOverload) -> list[tuple[str, Any]]:
    arguments = [a for a in torch_internals.schema(op).arguments if not a.kwarg_only]
    defaults = [a.default_value if a.has_default_value() else None for a in arguments]
    return [
        (a.name, tuple(d) if isinstance(d, list) else d)
        for a, d in zip(arguments, defaults, strict=True)
    ]


def with_defaults(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Every positional argument in its place, and the keyword-only ones that were given."""
    rest = dict(kwargs)
    filled = [rest.pop(name, default) for name, default in _positional(op)[len(args) :]]
    return (*args, *filled), rest


def shape_of(*operands: Operand | None) -> Shape:
    return values.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Value)))


def as_type(x: Operand, dtype: DType, shape: Shape = ()) -> Value:
    if isinstance(x, Value):
        return narrowing.value_for(x, dtype).to(dtype)
    return values.full(shape, narrowing.number_for(x, dtype), dtype)


def as_fill_value(x: Operand, dtype: DType) -> Operand:
    """Eager takes a tensor's one element as a number, and raises if `dtype` cannot hold that."""
    if not isinstance(x, Value) or BOOL in (x.dtype, dtype):
        return x
    (least, most), (own_least, own_most) = _limits(dtype), _limits(x.dtype)
    if least <= own_least and own_most <= most:
        return x
    if least == 0 and not x.dtype.is_float:  # a negative integer wraps
        least = -most
    wide = x.to(F64 if x.dtype.is_float else I64)
    fits = (wide >= least) & (wide <= most)
    if dtype.is_float and x.dtype.is_float:
        fits = fits | ~(abs(wide) < math.inf)
    return values.checked(x, fits, "domain")


def _limits(dtype: DType) -> tuple[float, float]:
    info = (torch.finfo if dtype.is_float else torch.iinfo)(torch_types.dtype_to_torch(dtype))
    return info.min, info.max


def computable(x: Operand, dtype: DType, shape: Shape = ()) -> Value:
    """An operand as eager computes on it: converted to the op's type, then widened."""
    if isinstance(x, int | float) and dtype.is_float and dtype.bits == 16:
        return values.full(shape, values.rounded(narrowing.number_for(x, dtype), dtype), F32)
    return as_type(x, dtype, shape).widen()


def pointwise(*names: str, to_float: bool = False) -> Callable[[F], F]:
    """Registers a function of widened values as a rule.

    Its positional-only parameters are the operands, which are promoted together. The rest are
    passed as they come. Its result is rounded to the promoted type, unless it is a bool.
    """

    def register(function: F) -> F:
        parameters = inspect.signature(function).parameters.values()
        arity = sum(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters)

        @functools.wraps(function)
        def lower(site: Site, *args: Any, **kwargs: Any) -> Value:
            dtype = site.promote(*args[:arity], to_float=to_float)
            shape = shape_of(*args[:arity])
            operands = [computable(x, dtype, shape) for x in args[:arity]]
            result: Value = function(*operands, *args[arity:], **kwargs)
            return result if result.dtype is BOOL else result.round_to(dtype)

        rule(*names)(lower)
        return function

    return register


def wrap_dim(dim: int, rank: int) -> int:
    rank = max(rank, 1)
    require(-rank <= dim < rank, f"has no dimension {dim}")
    return dim % rank


def wrap_dims(dims: Sequence[int] | int | None, rank: int) -> list[int]:
    """The dimensions to reduce. None and () mean all."""
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({wrap_dim(dim, rank) for dim in dims}) if rank else []


def at_least_1d(x: Value) -> Value:
    return x if x.rank else x.reshape((1,))
