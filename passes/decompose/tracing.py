"""Decomposes the long tail of ops by tracing PyTorch's own decompositions.

One op is traced at a time, on fake tensors of its operands' types, down to ops that have rules.
Symbolic sizes have no value during the trace, so whatever would add a guard fails instead.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.expr import Expr, Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import native
from fxmlir.dialects.fx.values import Value
from fxmlir.passes.decompose import policy
from fxmlir.passes.decompose.custom import DECOMPOSITIONS
from fxmlir.passes.decompose.rules import Site, find_op, find_rule, with_defaults
from fxmlir.passes.decompose.scatters import Scatter
from fxmlir.torch_internals import OpOverload, tree_leaves

_MAX_STEPS = 256


@dataclass(frozen=True)
class _Slot:
    """A tensor of the trace. The inputs come first, then each result in turn."""

    number: int


@dataclass(frozen=True)
class _Step:
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: types.Type


def _ways(op: OpOverload) -> list[Callable[..., Any]]:
    registered = DECOMPOSITIONS.get(str(op))
    return [registered] if registered else torch_internals.decompositions(op)


class _Recorder(torch_internals.TorchDispatchMode):
    def __init__(self, names: Mapping[str, Size]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names = names  # the graph's symbol for each of the trace's
        self.steps: list[_Step] = []
        self.tensors: list[torch.Tensor] = []
        self.slots: dict[int, _Slot] = {}
        self.fresh: set[int] = set()  # storages that one tensor of the trace holds alone

    def track(self, tensor: torch.Tensor) -> torch.Tensor:
        self.slots[id(tensor)] = _Slot(len(self.tensors))
        self.tensors.append(tensor)
        return tensor

    def size(self, size: Size) -> Size:
        require(expr.symbols(size) <= self.names.keys(), "has a size that depends on data")
        return expr.substitute(size, self.names)

    def type_of(self, value: Any) -> types.Type:
        if isinstance(value, list | tuple):
            return tuple(map(self.type_of, value))
        dtype = torch_types.dtype_from_torch(value.dtype)
        require(dtype.bits, f"goes through {dtype}")
        return Tensor(tuple(self.size(torch_types.size_from_torch(n)) for n in value.shape), dtype)

    def encode(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            require(id(value) in self.slots, "its decomposition holds a constant tensor")
            return self.slots[id(value)]
        if isinstance(value, torch.SymInt):
            return self.size(torch_types.size_from_torch(value))
        if isinstance(value, list | tuple):
            return tuple(map(self.encode, value))
        encoded = torch_types.encode_argument(value, iter(()))
        opaque = isinstance(encoded, dict) and "opaque" in encoded
        require(not opaque, f"its decomposition uses a {type(value).__name__}")
        return encoded

    def __torch_dispatch__(
        self, func: OpOverload, classes: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or str(func).startswith(("aten.sym_", "aten.is_")):
            return func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default and args[0].dim() == 0:  # torch.tensor(1.0)
            with torch_internals.without_dispatch_modes():
                number = getattr(args[0], "constant", args[0]).item()
            with self:
                return torch.scalar_tensor(number, dtype=args[0].dtype)
        if torch_internals.schema(func).is_mutable:
            return self.update(func, args, kwargs)
        if find_rule(func) is None:
            return self.expand(func, args, kwargs)
        require(len(self.steps) < _MAX_STEPS, "its decomposition is too long")
        encoded = self.encode(args), {key: self.encode(value) for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        self.steps.append(_Step(func, *encoded, self.type_of(result)))
        for tensor in map(self.track, tree_leaves(result)):
            storage = torch_internals.storage_id(tensor)
            shared = any(torch_internals.storage_id(t) == storage for t in self.tensors[:-1])
            (self.fresh.discard if shared else self.fresh.add)(storage)
        return result

    def update(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        """An in-place op on a temporary that has no views just gives it a new value."""
        target: torch.Tensor = args[0]
        alone = torch_internals.storage_id(target) in self.fresh and "out" not in kwargs
        require(alone, f"its decomposition needs {func}")
        twin = find_op(str(func), functional=True)
        twin = torch.ops.aten.copy.default if twin is torch.ops.aten.copy_.default else twin
        require(twin is not func, f"its decomposition needs {func}")
        with self:
            self.slots[id(target)] = self.slots[id(twin(*args, **kwargs).to(target.dtype))]
        return target

    def expand(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        ways = _ways(func)
        if str(func) not in DECOMPOSITIONS and (kind := policy.family(str(func))):
            raise Unsupported(f"its decomposition needs {func}, a native op ({kind})")
        if not ways or torch.Tag.nondeterministic_seeded in func.tags:
            raise Unsupported(f"there is no decomposition of {func}")
        with self:
            for decompose in ways[:-1]:
                with contextlib.suppress(Unsupported, RuntimeError):  # its steps are left dead
                    return decompose(*args, **kwargs)
            return ways[-1](*args, **kwargs)


@dataclass(frozen=True)
class _Call:
    """The arguments of an op, with types for its tensors. They compare by their text."""

    args: tuple[Any, ...] = dataclasses.field(compare=False)
    kwargs: dict[str, Any] = dataclasses.field(compare=False)
    text: str
    registered: tuple[Callable[..., Any], ...]  # a new decomposition makes it another call
    default_dtype: torch.dtype = dataclasses.field(default_factory=torch.get_default_dtype)


def _map(function: Any, value: Any) -> Any:
    return tuple(_map(function, v) for v in value) if isinstance(value, tuple) else function(value)


@functools.lru_cache(maxsize=1 << 10)
def _trace(op: OpOverload, call: _Call) -> tuple[list[_Step], Any] | str:
    """The steps and the slots of the result, or the reason that there are none."""
    leaves = native.leaves((*call.args, *call.kwargs.values()))
    sizes = [n for x in leaves for n in (x.shape if isinstance(x, Tensor) else [x])]
    names = sorted(expr.symbols_of(n for n in sizes if isinstance(n, Expr)))
    mode, symints = torch_internals.symbolic_mode(names)
    recorder = _Recorder({str(symint): expr.symbol(name) for name, symint in symints.items()})

    def decode(value: Any) -> Any:
        match value:
            case tuple():
                return [decode(item) for item in value]
            case Tensor():
                return recorder.track(torch_types.empty(value, symints, "cpu"))
            case Expr():
                return torch_types.size_to_torch(value, symints)
            case {"device": _}:
                return torch.device("cpu")
        return torch_types.decode_constant(value)

    try:
        with torch_internals.without_dispatch_modes(), torch.autocast("cpu", enabled=False), mode:
            args, kwargs = decode(call.args), {k: decode(v) for k, v in call.kwargs.items()}
            result = recorder.expand(op, args, kwargs)
        return recorder.steps, recorder.encode(result)
    except Unsupported as reason:
        return str(reason)
    except Exception as error:  # a guard that cannot be proved, or operands that do not fit
        first_line = str(error).partition("\n")[0]
        return f"its decomposition failed with {type(error).__name__}: {first_line}"


def lower(site: Site, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    require(_ways(op), f"there is no decomposition of {op}")
    slots: list[Value] = []

    def abstract(value: Any) -> Any:
        if not isinstance(value, Value):
            return value
        slots.append(value)
        return value.type

    def concrete(value: Any) -> Any:
        return slots[value.number] if isinstance(value, _Slot) else value

    typed = _map(abstract, tuple(args)), {k: _map(abstract, v) for k, v in kwargs.items()}
    recipe = _trace(op, _Call(*typed, repr(typed), tuple(DECOMPOSITIONS.values())))
    if isinstance(recipe, str):
        raise Unsupported(recipe)
    steps, result = recipe
    for step in steps:
        rule = find_rule(step.op)
        assert rule is not None
        named = {key: _map(concrete, value) for key, value in step.kwargs.items()}
        positional, named = with_defaults(step.op, _map(concrete, step.args), named)
        inner = dataclasses.replace(site, result=step.result, traced=True)
        found = rule(inner, *positional, **named)
        require(not inner.updates, f"its decomposition writes, in {step.op}")
        made = native.leaves(found.value(inner) if isinstance(found, Scatter) else found)
        made = [x.conform(out.shape) for x, out in zip(made, inner.outputs, strict=True)]
        same = [x.type for x in made] == inner.outputs
        require(same, f"the rule for {step.op} gives other types")
        slots += made
    return _map(concrete, result)
