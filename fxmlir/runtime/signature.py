"""A kernel's arguments and results, as its IR declares them, and checking a call against them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxmlir.backends.interface import Interface, span
from fxmlir.dialects import expr, ops, program, types
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.types import SymInt, Tensor
from fxmlir.frontend import metadata


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: tuple[Tensor, ...]
    written: frozenset[int]
    sizes: tuple[str, ...]  # the symbols that no input has as a size; they follow the inputs
    outputs: tuple[Tensor, ...]

    @classmethod
    def read(cls, function: ir.Operation) -> Signature:
        arguments, body = list(ops.body(function).arguments), ops.children(function)
        declared = [types.type_of(argument) for argument in arguments]
        return cls(
            program.name_of(function),
            tuple(types.tensors_in(tuple(declared))),
            frozenset(arguments.index(op.operands[0]) for op in body if op.name == "fx.write"),
            tuple(str(type_.value) for type_ in declared if isinstance(type_, SymInt)),
            tuple(types.tensors_in(tuple(map(types.type_of, body[-1].operands)))),
        )

    @property
    def schema(self) -> str:
        tensors = [
            f"Tensor(w{i}!) arg{i}" if i in self.written else f"Tensor arg{i}"
            for i in range(len(self.inputs))
        ]
        options = ["*", 'str target="auto"', "bool autotune=False"]
        options += [] if self.inputs else ["Device? device=None"]
        parameters = [*tensors, *(f"SymInt {name}" for name in self.sizes), *options]
        results = (
            "Tensor" if len(self.outputs) == 1 else f"({', '.join(['Tensor'] * len(self.outputs))})"
        )
        return f"{self.name}({', '.join(parameters)}) -> {results}"

    def pack(self, results: Sequence[torch.Tensor]) -> Any:
        """Results as the op returns them."""
        return results[0] if len(results) == 1 else tuple(results) or None

    def mismatch(self, position: int, problem: str) -> RuntimeError:
        return RuntimeError(f"fxmlir.{self.name}: argument {position} {problem}")

    def symbols(self, args: Sequence[Any]) -> dict[str, Any]:
        """The value of each symbol in a call, whose tensors may be fake."""
        found = dict(zip(self.sizes, args[len(self.inputs) :], strict=True))
        for position, (type_, tensor) in enumerate(zip(self.inputs, args, strict=False)):
            pairs = list(zip(type_.shape, tensor.shape, strict=False))
            fixed = all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))
            dtype = metadata.dtype_from_torch(tensor.dtype)
            if tensor.dim() != len(type_.shape) or dtype is not type_.dtype or not fixed:
                actual = f"{dtype}{types.format_shape(tensor.shape)}"
                raise self.mismatch(
                    position, f"is {actual}, but the kernel was compiled for {type_}"
                )
            if tensor.device != args[0].device:
                raise self.mismatch(
                    position, f"is on {tensor.device}, but argument 0 is on {args[0].device}"
                )
            for size, actual_size in pairs:
                if (atom := expr.as_atom(size)) and atom.kind == "symbol":
                    found.setdefault(str(atom), actual_size)
        return found

    def check(self, tensors: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> None:
        """Raises unless a kernel that trusts their shapes and strides stays within the tensors."""
        for position, (type_, tensor) in enumerate(zip(self.inputs, tensors, strict=True)):
            shape = concrete(type_.shape, sizes)
            if tuple(tensor.shape) != shape:
                problem = (
                    f"has shape {list(tensor.shape)}, but the other arguments imply {list(shape)}"
                )
                raise self.mismatch(position, f"{problem} for {type_}")
            if not metadata.is_ordinary(tensor):
                raise self.mismatch(
                    position,
                    f"is not a plain dense tensor ({type(tensor).__name__}, {tensor.layout})",
                )
            reach = span(shape, tensor.stride())
            needed = (int(tensor.storage_offset()) + reach) * tensor.element_size()
            if reach and tensor.untyped_storage().nbytes() < needed:
                raise self.mismatch(position, "has had its storage freed or shrunk")

    def check_sizes(self, interface: Interface, sizes: Mapping[str, int]) -> None:
        for name, facts in interface.symbols.items():
            if not facts.get("min", sizes[name]) <= sizes[name] <= facts.get("max", sizes[name]):
                raise RuntimeError(
                    f"fxmlir.{self.name}: the size {name} is {sizes[name]}, but the graph "
                    f"was exported for {facts.get('min', '')}..{facts.get('max', '')}"
                )
        for options in interface.requires:
            if all(expr.evaluate(option, sizes) < 0 for option in options):
                raise RuntimeError(
                    f"fxmlir.{self.name}: a view does not fit, since it needs "
                    f"{options[0]} >= 0 and the sizes are {dict(sizes)}"
                )


def concrete(shape: types.Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(expr.evaluate(size, sizes) for size in shape)
