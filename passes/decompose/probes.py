"""Asks PyTorch how one ATen op behaves, by calling it on stand-ins of its operands.

The types in a graph come from one trace on fake tensors. They do not say what the op does at sizes
0 and 1, whether its real kernel takes these dtypes, or how autocast converts its arguments.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core import errors, expr, types
from fxmlir.dialects.core.attributes import OperandRef
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import DType
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.expr import Expr, Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import SymInt, Tensor
from fxmlir.dialects.fx import native, program
from fxmlir.dialects.fx.assumptions import MORE
from fxmlir.passes.decompose.rules import find_op
from fxmlir.torch_internals import OpOverload, tree_leaves

_MOST_COMBINED = 3  # symbols of one op whose small values are tried in every combination
_MOST_ELEMENTS = 1 << 20  # of a real call at the true sizes


@dataclass(frozen=True)
class Call:
    """An op's arguments, with types for its tensors. Calls compare by their text."""

    op: OpOverload
    text: str
    args: tuple[Any, ...] = field(compare=False)
    kwargs: dict[str, Any] = field(compare=False)
    result: types.Type = field(compare=False)
    examples: Mapping[str, int] = field(compare=False)  # for every symbol that it has

    @classmethod
    def of(cls, op: ir.Operation, settings: program.Settings) -> Call:
        operands, result = list(map(types.type_of, op.operands)), types.type_of(op.result)

        def typed(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(typed, value))
            found = operands[value.position] if isinstance(value, OperandRef) else value
            return found.value if isinstance(found, SymInt) else found

        named = native.arguments(op)
        args, kwargs = typed(native.leading(op, named)), {k: typed(v) for k, v in named.items()}
        names = sorted(types.symbols_in((*operands, result)))
        examples = {name: settings.typical(expr.symbol(name)) for name in names}
        text = repr((args, kwargs, result, examples, settings.default_dtype))
        target = find_op(native.torch_name(op.name), functional=False)
        require(not torch_internals.touches_files(target), "reads or writes a file")
        return cls(target, text, args, kwargs, result, examples)

    @property
    def operands(self) -> list[Tensor]:
        leaves = native.leaves((*self.args, *self.kwargs.values()))
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    @property
    def sizes(self) -> list[str]:
        """The symbols in its arguments, strides aside."""
        leaves = native.leaves((*self.args, *self.kwargs.values()))
        numbers = [leaf for leaf in leaves if isinstance(leaf, Expr)]
        return sorted(expr.symbols_of([*numbers, *(n for x in self.operands for n in x.shape)]))

    def with_dtypes(self, dtypes: Sequence[DType]) -> Call:
        """With these for its `operands`, as after autocast."""
        given = iter(dtypes)

        def cast(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(cast, value))
            return replace(value, dtype=next(given)) if isinstance(value, Tensor) else value

        args = cast(self.args)
        kwargs = {key: cast(value) for key, value in self.kwargs.items()}
        return replace(self, text=f"{self.text} as {dtypes}", args=args, kwargs=kwargs)

    def run(self, tensors: list[torch.Tensor], sizes: Mapping[str, int], device: str) -> Any:
        """With these tensors for its `operands`."""
        given = iter(tensors)

        def decode(value: Any) -> Any:
            match value:
                case tuple():
                    return list(map(decode, value))
                case Tensor():
                    return next(given)
                case Expr():
                    return expr.evaluate(value, sizes)
                case {"device": _}:
                    return torch.device(device)
            return torch_types.decode_constant(value)

        args, kwargs = decode(self.args), {key: decode(x) for key, x in self.kwargs.items()}
        if not tensors and "device" in (a.name for a in torch_internals.schema(self.op).arguments):
            kwargs["device"] = torch.device(device)
        return self.op(*args, **kwargs)

    def empties(self, sizes: Mapping[str, int], device: str) -> list[torch.Tensor]:
        """As in torch, a size of 0 counts as 1 in strides."""
        steps = {name: size or 1 for name, size in sizes.items()}
        made = []
        for type_ in self.operands:
            strides = tuple(expr.evaluate(stride, steps) for stride in type_.strides)
            made.append(torch_types.empty(replace(type_, layout=strides), sizes, device))
        return made


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    with torch_internals.without_dispatch_modes(), torch_internals.without_autocast():  # noqa: SIM117
        with warnings.catch_warnings(action="ignore"):
            yield


# Sizes 0 and 1


def _agrees(call: Call, sizes: Mapping[str, int], shares: bool | None, device: str) -> bool:
    """Whether it gives the shapes of its type and, unless that is None, shares storage or not."""
    try:
        tensors = call.empties(sizes, device)
        found = [x for x in tree_leaves(call.run(tensors, sizes, device)) if torch.is_tensor(x)]
        declared = types.tensors_in(call.result)
        shapes = [tuple(expr.evaluate(n, sizes) for n in type_.shape) for type_ in declared]
    except Exception:  # the op's own error, or a size that divides by 0
        return False
    if [tuple(x.shape) for x in found] != shapes:
        return False
    if shares is None or not found[0].numel():
        return True
    return shares == (
        torch_internals.storage_id(found[0]) == torch_internals.storage_id(tensors[0])
    )


def is_consistent(call: Call) -> bool:
    """Whether eager takes these arguments, and gives the shapes of the op's type."""
    with _undisturbed():
        return _agrees(call, call.examples, None, "meta") and not refusal(call)


@functools.lru_cache(maxsize=1 << 12)
def breaking_sizes(call: Call, names: tuple[str, ...], shares: bool | None) -> list[dict[str, int]]:
    """The values of those symbols, among 0, 1 and `MORE`, at which the op's type does not hold."""
    # Some meta functions fail on an empty tensor that the op takes. A real one then costs little.
    is_empty = all(x.numel == 0 for x in (*call.operands, *types.tensors_in(call.result)))
    device = "cpu" if is_empty and torch.Tag.nondeterministic_seeded not in call.op.tags else "meta"

    def breaks(small: Mapping[str, int]) -> bool:
        sizes = {**call.examples, **{name: n for name, n in small.items() if n != MORE}}
        # Meta tensors let some errors pass, such as that for a maximum of nothing.
        return not _agrees(call, sizes, shares, device) or bool(
            refusal(replace(call, examples=sizes))
        )

    singles = [{name: n} for name in names for n in (0, 1)]
    with _undisturbed():
        if breaks({}):  # it cannot be run on meta tensors
            return []
        if len(names) > _MOST_COMBINED:
            found = list(filter(breaks, singles))
            # Ones that matter only together, as to whether a tensor is contiguous, each count.
            is_explained = shares is None and any(1 in case.values() for case in found)
            ones = dict.fromkeys(names, 1)
            if not is_explained and breaks(ones):
                found += [{name: 1} for name in names]
            return found
        values = list(itertools.product((0, 1, MORE), repeat=len(names)))[:-1]
        points = [dict(zip(names, point, strict=True)) for point in values]
        broken = list(filter(breaks, points))
    # A value that breaks it whatever the others are is a case by itself.
    alone = [
        single
        for single in singles
        if all(point in broken for point in points if single.items() <= point.items())
    ]
    return alone + broken


# Dtypes and scalars that eager refuses


def _shrunk(call: Call, most: int) -> Call:
    """With no size above `most`, so that a real call costs nothing."""

    def small(size: Size) -> int:
        return min(expr.evaluate(size, call.examples), most)

    def shrink(value: Any, is_shape: bool) -> Any:
        if isinstance(value, tuple):
            return tuple(shrink(item, is_shape) for item in value)
        if isinstance(value, Tensor):
            return Tensor(tuple(map(small, value.shape)), value.dtype)
        if isinstance(value, Expr):
            return small(value)
        return min(value, most) if is_shape and isinstance(value, int | float) else value

    declared = torch_internals.schema(call.op).arguments
    is_range = call.op.overloadpacket is torch.ops.aten.arange
    shapes = {
        a.name for a in declared if "SymInt" in str(a.real_type) or "List[int]" in str(a.type)
    }
    shapes -= {"dim", "dims"}
    shapes |= {"start", "end"} if is_range else set()
    args = tuple(shrink(x, a.name in shapes) for x, a in zip(call.args, declared, strict=False))
    kwargs = {key: shrink(x, key in shapes) for key, x in call.kwargs.items()}
    return Call(call.op, repr((args, kwargs, torch.get_default_dtype())), args, kwargs, None, {})


@functools.lru_cache(maxsize=1 << 12)
def _error(call: Call, fill: int, device: str) -> str | None:
    try:
        with _undisturbed():
            call.run([x.fill_(fill) for x in call.empties({}, device)], {}, device)
    except Exception as error:
        return errors.describe(error)
    return None


def _trusts_its_operands(op: OpOverload) -> bool:
    """Whether it may not check its sizes and indices, so that stand-ins can crash the process."""
    is_backward = "_backward" in op.name() and torch.Tag.pointwise not in op.tags
    return is_backward or any(a.name == "unsafe" for a in torch_internals.schema(op).arguments)


def refusal(call: Call) -> str | None:
    """The error that eager raises on the CPU for these dtypes and scalars, if it raises one.

    It must not depend on the elements, nor come of shrinking the sizes. The true sizes tell, where
    they cost little. Otherwise meta tensors would show it too, or it would read differently.
    """
    if torch.Tag.nondeterministic_seeded in call.op.tags:  # a real call would advance the generator
        return None
    if _trusts_its_operands(call.op):
        return None
    small = _shrunk(call, 2)
    if (error := _error(small, 1, "cpu")) is None:
        return None
    tensors = (*call.operands, *types.tensors_in(call.result))
    if sum(expr.evaluate(x.numel, call.examples) for x in tensors) <= _MOST_ELEMENTS:
        whole = _shrunk(call, sys.maxsize)
        error = _error(whole, 1, "cpu")
        return error if error and error == _error(whole, 0, "cpu") else None
    is_steady = not _error(small, 0, "meta") and error == _error(_shrunk(call, 3), 0, "cpu")
    return error if is_steady else None


# Autocast


@functools.lru_cache(maxsize=1 << 10)
def autocast_dtypes(call: Call, device: str, lower: str) -> list[DType] | None:
    """The dtype in which it gets each tensor under autocast. None if autocast works inside it."""

    def steps(state: dict[str, str]) -> tuple[list[torch.Tensor], list[torch_internals.Step]]:
        with torch_internals.dry_run(state) as found:
            tensors = call.empties(call.examples, device)
            found.clear()
            call.run(tensors, call.examples, device)
        return tensors, found

    try:
        tensors, cast = steps({device: lower})
    except Exception as error:
        raise Unsupported(f"fails under autocast: {errors.describe(error)}") from None
    dtypes = [type_.dtype for type_ in call.operands]
    if not torch_internals.has_autocast_rule(call.op, device):
        return dtypes if cast == steps({})[1] else None
    for step in itertools.takewhile(lambda step: step.op is torch.ops.aten._to_copy.default, cast):
        for i, tensor in enumerate(tensors):
            if step.first is tensor:
                dtypes[i] = torch_types.dtype_from_torch(step.dtypes[-1])
    return dtypes
