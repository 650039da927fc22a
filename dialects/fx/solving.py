"""Where the value of each size symbol can be read off.

Given `%x: tensor<(2*n + 1) x f32>`, the symbol `n` is bound to dimension 0 of `%x`, and its value
is `(x.shape[0] - 1) // 2`. `torch_types.symbol_value` computes that, as a number or as FX nodes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from fxmlir.dialects.core import expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.fx import native

Holder = TypeVar("Holder")  # what stands for a value: an `ir.Value`, a node or a position


@dataclass(frozen=True)
class Binding(Generic[Holder]):
    """`size` is the holder's own value, or its size or stride along `dim`."""

    holder: Holder
    dim: int | None
    size: Size
    is_stride: bool = False


def _candidates(holder: Holder, type_: types.Type, with_strides: bool) -> Iterator[Binding[Holder]]:
    if isinstance(type_, types.SymInt) and not isinstance(type_.value, int):
        yield Binding(holder, None, type_.value)
    elif isinstance(type_, types.Tensor) and type_.symbols:
        yield from (Binding(holder, dim, size) for dim, size in enumerate(type_.shape))
        for dim, stride in enumerate(type_.strides if with_strides else ()):
            # A caller may pass any strides, so there is no solving one for a symbol.
            if _is_symbol(stride):
                yield Binding(holder, dim, stride, is_stride=True)


def _is_symbol(size: Size) -> bool:
    atom = expr.as_atom(size)
    return atom is not None and atom.kind == "symbol"


class Bindings(dict[str, Binding[Holder]]):
    """By symbol. The size of each has no other symbols than those before it."""

    def learn(self, holder: Holder, type_: types.Type) -> list[str]:
        """Binds, and returns, the new symbols that an op's result gives."""
        return self._bind(_candidates(holder, type_, with_strides=False))

    def learn_inputs(self, inputs: Iterable[tuple[Holder, types.Type]]) -> list[str]:
        """Likewise for values that come together. One that is a slice may give a stride, too."""
        found = [each for pair in inputs for each in _candidates(*pair, with_strides=True)]
        return self._bind(sorted(found, key=lambda c: (c.is_stride, not _is_symbol(c.size))))

    def _bind(self, candidates: Iterable[Binding[Holder]]) -> list[str]:
        new = []
        for candidate in candidates:
            unknown = list(expr.symbols(candidate.size) - self.keys())
            step = expr.stride_of(candidate.size, unknown[0]) if len(unknown) == 1 else None
            if isinstance(step, int) and step > 0:
                self[unknown[0]] = candidate
                new += unknown
        return new


def of_graph(function: ir.Operation) -> Bindings[ir.Value]:
    """Symbols come from a graph's arguments, and from native ops whose sizes depend on data."""
    found = Bindings[ir.Value]()
    found.learn_inputs((value, types.type_of(value)) for value in ops.body(function).arguments)
    for op in ops.children(function):
        if native.is_native(op.name):
            found.learn(op.result, types.type_of(op.result))
    return found
