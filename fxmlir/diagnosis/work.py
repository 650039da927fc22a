"""What one kernel call or native op must do at given sizes: its bytes, and its products."""

import contextlib
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.utils.flop_counter import FlopCounterMode

from fxmlir import torch_types
from fxmlir.diagnosis.costs import Costs
from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import program, traits
from fxmlir.passes.decompose import policy
from fxmlir.runtime.kernel.kernels import Kernel

_PRODUCTS = ("matrix product", "convolution", "attention")


@dataclass(frozen=True)
class Product:
    operations: int  # a multiply-add counts as two
    dtype: torch.dtype  # of its operands
    right_elements: int
    shapes: str


@dataclass(frozen=True)
class Work:
    bytes: int  # read and written; an estimate
    weight_bytes: int  # those of them that are read from parameters and buffers
    products: tuple[Product, ...]
    shapes: str  # of its largest product, or else of its largest operand and result

    @property
    def has_quantised_weights(self) -> bool:
        """Whether they have fewer than 12 bits for each element that is multiplied."""
        elements = sum(product.right_elements for product in self.products)
        return 0 < 8 * self.weight_bytes < 12 * elements


def is_product(name: str) -> bool:
    """Of an op. Convolutions and attention count."""
    return policy.family(name) in _PRODUCTS


def _example(value: ir.Value, symbols: Mapping[str, int]) -> Any:
    type_ = types.type_of(value)
    sizes = dict.fromkeys(types.symbols_in(type_), program.UNKNOWN_SIZE) | dict(symbols)
    if isinstance(type_, Tensor):
        return torch_types.empty(type_, sizes, "meta")
    return program.typical(type_.value, sizes) if isinstance(type_, types.SymInt) else None


def _shape(type_: Tensor, symbols: Mapping[str, int]) -> list[int]:
    return [program.typical(size, symbols) for size in type_.shape]


def _text(type_: Tensor, shape: Sequence[int]) -> str:
    return f"{type_.dtype.name}[{','.join(map(str, shape))}]"


def _largest(values: Sequence[ir.Value], symbols: Mapping[str, int]) -> str:
    found = types.tensors_in(tuple(map(types.type_of, values)))
    largest = max(found, key=lambda type_: program.typical(type_.numel, symbols), default=None)
    return "" if largest is None else _text(largest, _shape(largest, symbols))


def _products_in(kernel: ir.Operation, symbols: Mapping[str, int]) -> Iterator[Product]:
    for op in ops.children(kernel)[:-1]:
        if traits.of(op.name).is_product:
            left = types.tensor_of(op.operands[0])
            batch, rows, depth = _shape(left, symbols)
            columns = _shape(types.tensor_of(op.result), symbols)[-1]
            first = _text(left, [rows, depth] if batch == 1 else [batch, rows, depth])
            dtype = torch_types.dtype_to_torch(left.dtype)
            count = 2 * batch * rows * depth * columns
            yield Product(count, dtype, batch * depth * columns, f"{first} @ [{depth},{columns}]")


def _native_product(node: Node, op: ir.Operation, symbols: Mapping[str, int]) -> Iterator[Product]:
    """As torch counts it. Under autocast, the dtype that it multiplies in is its result's."""
    examples = [_example(value, symbols) for value in op.operands]
    tensors = [x for x in examples if isinstance(x, torch.Tensor)]
    if not is_product(op.name) or len(tensors) < 2:
        return
    result = _example(op.result, symbols)
    factors = tensors[1:3] if ".add" in op.name or "baddbmm" in op.name else tensors[:2]
    is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
    dtype = result.dtype if is_float else factors[0].dtype
    given = (x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in examples)
    target: Any = node.target
    with FlopCounterMode(display=False) as counter, contextlib.suppress(Exception):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda _: next(given))
        target(*args, **kwargs)
    if count := counter.get_total_flops():
        first, second = (",".join(map(str, x.shape)) for x in factors)
        name = torch_types.dtype_from_torch(dtype).name
        yield Product(count, dtype, factors[1].numel(), f"{name}[{first}] by [{second}]")


def _work(
    op: ir.Operation,
    moved: int,
    weight_bytes: int,
    products: Sequence[Product],
    symbols: Mapping[str, int],
    weights: Container[ir.Value],
) -> Work:
    activations = [value for value in op.operands if value not in weights]
    ends = _largest(activations, symbols), _largest(list(op.results), symbols)
    largest = max(products, key=lambda product: product.operations, default=None)
    shapes = largest.shapes if largest else " -> ".join(dict.fromkeys(filter(None, ends)))
    return Work(moved, weight_bytes, tuple(products), shapes)


def of_call(
    kernel: Kernel, call: ir.Operation, symbols: Mapping[str, int], weights: Container[ir.Value]
) -> Work:
    args = [_example(value, symbols) for value in call.operands]
    own = torch_types.symbol_values(kernel.signature.bindings, args)
    parsed = ir.Module.parse(kernel.text)
    function = program.kernels(parsed.operation)[0]
    stored, reads = Costs(own).accesses(function, {})
    held = sum(count for count, x in zip(reads, call.operands, strict=False) if x in weights)
    products = list(_products_in(function, own))
    return _work(call, stored + round(sum(reads)), math.floor(held), products, symbols, weights)


def of_native(
    node: Node, op: ir.Operation, symbols: Mapping[str, int], weights: Container[ir.Value]
) -> Work:
    stored, reads = Costs(symbols).accesses_of_op(op)
    held = sum(count for value, count in reads.items() if value in weights)
    products = list(_native_product(node, op, symbols))
    return _work(op, stored + sum(reads.values()), held, products, symbols, weights)
