"""A kernel's arguments and results, as its IR declares them, and checking a call against them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxmlir import torch_types
from fxmlir.backends.interface import Interface
from fxmlir.dialects.core import expr, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.locks import cached_property
from fxmlir.dialects.core.types import SymInt, Tensor
from fxmlir.dialects.fx import calls, program, tables
from fxmlir.dialects.fx.solving import Bindings


class ArgumentError(RuntimeError):
    """A kernel cannot take a value. A module's boundary may trace that back to an input."""

    value: Any
    problem: str


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: tuple[Tensor, ...]
    written: frozenset[int]
    sizes: tuple[str, ...]  # the symbols that no input has as a size; they follow the inputs
    outputs: tuple[Tensor, ...]
    host_scalars: frozenset[int]  # 0-dim inputs that stay on the CPU when the rest are elsewhere
    bindings: Bindings[int] = field(compare=False)

    @classmethod
    def read(cls, function: ir.Operation) -> Signature:
        whole = tables.call_type(function)
        declared = list(map(types.from_ir, whole.inputs))
        inputs = types.tensors_in(tuple(declared))
        device = program.device_of(function)
        bindings = Bindings[int]()
        bindings.learn_inputs(enumerate(declared))
        return cls(
            program.name_of(function),
            tuple(inputs),
            frozenset(program.written_by(function)),
            tuple(str(type_.value) for type_ in declared if isinstance(type_, SymInt)),
            tuple(types.tensors_in(tuple(map(types.from_ir, whole.results)))),
            frozenset(i for i, type_ in enumerate(inputs) if type_.is_host_scalar_on(device)),
            bindings,
        )

    @property
    def device_source(self) -> int | None:
        """The input whose device the kernel runs on. With none, a call names the device."""
        return next((i for i in range(len(self.inputs)) if i not in self.host_scalars), None)

    @cached_property
    def takes_lists(self) -> bool:
        return calls.takes_lists(len(self.inputs))

    def grouped(self, args: Sequence[Any]) -> Sequence[Any]:
        """Its function's arguments, as its op takes them."""
        counts = len(self.inputs), len(self.written)
        return calls.in_lists(args, *counts) if self.takes_lists else args

    def flat(self, args: Sequence[Any]) -> Sequence[Any]:
        """The reverse."""
        return calls.flat(args) if self.takes_lists else args

    @property
    def schema(self) -> str:
        tensors = [
            f"Tensor(w{i}!) arg{i}" if i in self.written else f"Tensor arg{i}"
            for i in range(len(self.inputs))
        ]
        options = ["*", 'str target="auto"', "bool autotune=False", "str? arch=None"]
        if self.device_source is None:
            options.append("Device? device=None")
        lists = ["Tensor[] read", "Tensor(w!)[] written", "SymInt[] sizes"]
        given = lists if self.takes_lists else [*tensors, *(f"SymInt {n}" for n in self.sizes)]
        parameters = [*given, *options]
        results = (
            "Tensor" if len(self.outputs) == 1 else f"({', '.join(['Tensor'] * len(self.outputs))})"
        )
        return f"{self.name}({', '.join(parameters)}) -> {results}"

    def pack(self, results: Sequence[torch.Tensor]) -> Any:
        """Results as the op returns them."""
        return results[0] if len(results) == 1 else tuple(results) or None

    def mismatch(self, position: int, value: Any, problem: str) -> ArgumentError:
        error = ArgumentError(f"fxmlir.{self.name}: argument {position} {problem}")
        error.value = value
        error.problem = problem
        return error

    def symbols(self, args: Sequence[Any]) -> dict[str, Any]:
        """The value of each symbol in a call, whose tensors may be fake."""
        for position, (type_, tensor) in enumerate(zip(self.inputs, args, strict=False)):
            pairs = list(zip(type_.shape, tensor.shape, strict=False))
            fixed = all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))
            dtype = torch_types.dtype_from_torch(tensor.dtype)
            if tensor.dim() != len(type_.shape) or dtype is not type_.dtype or not fixed:
                actual = f"{dtype}{types.format_shape(tensor.shape)}"
                raise self.mismatch(
                    position, tensor, f"is {actual}, but the kernel was compiled for {type_}"
                )
            self._check_device(position, args)
        return torch_types.symbol_values(self.bindings, args)

    def _check_device(self, position: int, args: Sequence[Any]) -> None:
        tensor = args[position]
        source = self.device_source
        device = tensor.device
        if source is None or position in self.host_scalars:
            if device.type not in ("cpu", "meta"):
                raise self.mismatch(
                    position, tensor, f"is on {device}, but was on the CPU when compiled"
                )
        elif device != args[source].device:
            problem = f"is on {device}, but argument {source} is on {args[source].device}"
            raise self.mismatch(position, tensor, problem)

    def check(self, tensors: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> None:
        """Raises unless a kernel that trusts their shapes and strides stays within the tensors."""
        for position, (type_, tensor) in enumerate(zip(self.inputs, tensors, strict=True)):
            shape = concrete(type_.shape, sizes)
            if tuple(tensor.shape) != shape:
                problem = (
                    f"has shape {list(tensor.shape)}, but the other arguments imply {list(shape)}"
                )
                raise self.mismatch(position, tensor, f"{problem} for {type_}")
            if not torch_types.is_ordinary(tensor):
                raise self.mismatch(
                    position,
                    tensor,
                    f"is not a plain dense tensor ({type(tensor).__name__}, {tensor.layout})",
                )

    def check_storage(self, position: int, tensor: torch.Tensor, span: int) -> None:
        """`span` is how many bytes the tensor reaches over."""
        needed = tensor.storage_offset() * tensor.element_size() + span
        if span and tensor.untyped_storage().nbytes() < needed:
            raise self.mismatch(position, tensor, "has had its storage freed or shrunk")

    def _describe(self, symbol: str) -> str:
        """Where a symbol comes from, since its name is the kernel's own and not the graph's."""
        for position, type_ in enumerate(self.inputs):
            if (size := expr.symbol(symbol)) in type_.shape:
                return f"dimension {type_.shape.index(size)} of argument {position}"
        return f"the size {symbol}"

    def check_sizes(self, interface: Interface, sizes: Mapping[str, int]) -> None:
        for name, facts in interface.symbols.items():
            if not facts.get("min", sizes[name]) <= sizes[name] <= facts.get("max", sizes[name]):
                raise RuntimeError(
                    f"fxmlir.{self.name}: {self._describe(name)} is {sizes[name]}, but the graph "
                    f"was exported for {facts.get('min', '')}..{facts.get('max', '')}"
                )
        for options in interface.requires:
            if all(expr.evaluate(option, sizes) < 0 for option in options):
                raise RuntimeError(
                    f"fxmlir.{self.name}: a view does not fit, since it needs "
                    f"{options[0]} >= 0 and the sizes are {dict(sizes)}"
                )


def call_options(target: str, arch: str | None, *, autotune: bool = False) -> dict[str, Any]:
    """The keyword arguments of a kernel's op. A real GPU is asked for its own `arch`."""
    given = {"target": target, "autotune": autotune, "arch": arch if target == "simulate" else None}
    return {key: value for key, value in given.items() if value not in ("auto", False, None)}


def concrete(shape: types.Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(expr.evaluate(size, sizes) for size in shape)


def has_strides_of(tensor: torch.Tensor, type_: Tensor, sizes: Mapping[str, int]) -> bool:
    if tensor.numel() == 0:
        # A load that does not vary along an expanded dimension is made outside the loop over it,
        # and so even if that dimension is the empty one.
        return 0 not in type_.strides
    strides = zip(tensor.shape, tensor.stride(), concrete(type_.strides, sizes), strict=True)
    return all(size == 1 or have == want for size, have, want in strides)
