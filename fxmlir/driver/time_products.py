"""Under `autotune`, times each GPU kernel that has a product against PyTorch's product.

The nodes that the kernel stands for are cut out of the graph, and fused once more with
`products="native"`. So `silu(norm(x) @ w)` as one kernel meets a kernel for the norm, cuBLAS, and
a kernel for the activation. Both run on zeros, at the example's sizes. The driver then fuses the
graph again, and leaves the products that lost to PyTorch.
"""

import dataclasses
import functools
from collections.abc import Callable, Container
from typing import Any

import torch
from torch.fx import GraphModule

from fxmlir import torch_types
from fxmlir.diagnosis import examples
from fxmlir.diagnosis.excerpts import Excerpt, Original
from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import describe
from fxmlir.dialects.fx import native, program
from fxmlir.frontend import exporter
from fxmlir.passes import manager
from fxmlir.passes.decompose import policy
from fxmlir.report import ProductTiming
from fxmlir.runtime.kernel import kernels

_FAMILIES = ("matrix product", "attention")


def _zeros(type_: types.Type, sizes: dict[str, int], device: str) -> Any:
    if isinstance(type_, tuple):
        return tuple(_zeros(item, sizes, device) for item in type_)
    if not isinstance(type_, types.Tensor):
        return None if type_ is None else expr.evaluate(type_.value, sizes)
    tensor = torch_types.empty(type_, sizes, type_.device or device)
    tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1]).zero_()
    return tensor


def _fused(text: str, products: str) -> GraphModule:
    parsed = ir.Module.parse(text)
    module = parsed.operation
    dataclasses.replace(program.Settings.read(module), products=products).write(module)
    manager.run(module, manager.GRAPH_PIPELINE, verify=False)
    held = {program.name_of(f): kernels.register(f).code() for f in program.kernels(module)}
    (function,) = program.graphs(module)

    def resolve(call: ir.Operation) -> tuple[Any, dict[str, Any]]:
        return held[attributes.get(call, "callee")].kernel.op, {}

    runnable = GraphModule(
        torch.nn.Module(), exporter.export_graph(function, resolve=resolve).graph
    )
    runnable.meta[kernels.CODE] = tuple(held.values())
    return runnable


class ProductTimer:
    """It is made of a graph of native ops, and `run` is given that graph once it is fused."""

    def __init__(self, module: ir.Operation) -> None:
        self.original = Original(module)
        self.settings = self.original.settings
        self.timings: list[ProductTiming] = []
        self.slower_nodes: dict[str, str] = {}  # each with the reason for a product to stay native

    def run(self, module: ir.Operation) -> None:
        sizes = program.kernel_examples(module)
        for op in ops.children(program.graphs(module)[0]):
            nodes = attributes.get(op, program.REPLACES, [native.node_of(op)])
            if program.is_call(op):
                self.time(op, nodes, sizes[attributes.get(op, "callee")])
            for node in nodes:
                self.original.has_run(node)

    def op_of(self, node: str) -> ir.Operation | None:
        value = self.original.values.get(node)
        return None if value is None else ops.producer(value)

    def time(self, call: ir.Operation, nodes: list[str], sizes: dict[str, int]) -> None:
        from fxmlir.backends.triton import autotuning

        own = {node: op for node in nodes if (op := self.op_of(node)) is not None}
        multiplies = attributes.get(call, program.MULTIPLIES, ())
        products = tuple(
            node for node, op in own.items() if node in multiplies and op.name.startswith("aten.")
        )
        # A kernel may also take in a view from inside the node of another kernel's product.
        own = {node: op for node, op in own.items() if node in products or not _is_product(op)}
        device = torch.device(attributes.get(call, program.DEVICE, self.settings.device))
        if not products or device.type != "cuda":
            return
        name = attributes.get(call, "callee")
        try:
            times = autotuning.seconds_of(name, sizes, device, lambda: self.routes(own))
        except Exception as error:
            if self.settings.strict and not isinstance(error, torch.OutOfMemoryError):
                raise
            reason = f"matrix product: ours could not be timed ({describe(error)})"
            self.slower_nodes |= dict.fromkeys(products, reason)
            return
        timing = ProductTiming(products, *times)
        self.timings.append(timing)
        if not timing.is_ours:
            self.slower_nodes |= dict.fromkeys(products, f"matrix product: {timing}")

    def excerpt(self, own: dict[str, ir.Operation]) -> Excerpt:
        results = [node for node, op in own.items() if _is_result(op, own)]
        return self.original.excerpt(results, self.original.values.keys() - own.keys())

    def checked_nodes(self, own: dict[str, ir.Operation]) -> set[str | None]:
        """Those that can fail, as with an index out of range."""
        parsed = ir.Module.parse(self.excerpt(own).text)
        manager.run(parsed.operation, ["effects", "decompose", "canonicalize"], verify=False)
        checks = (op for op in ops.walk(parsed.operation) if op.name == "fx.check")
        return {ops.node_name(op.location) for op in checks}

    def routes(self, own: dict[str, ir.Operation]) -> list[Callable[[], object]]:
        """Calls of these nodes with our products, and with PyTorch's."""
        # Zeros might fail a check, which would end the process's use of the GPU.
        checked = self.checked_nodes(own)
        timed = {node: op for node, op in own.items() if node not in checked}
        excerpt = self.excerpt(timed)
        declared = [types.type_of(read.value) for read in excerpt.inputs]
        sizes = examples.example_sizes(self.settings, declared)
        inputs = [_zeros(type_, sizes, self.settings.device) for type_ in declared]
        return [functools.partial(_fused(excerpt.text, x), *inputs) for x in ("fused", "native")]


def _is_product(op: ir.Operation) -> bool:
    return policy.family(op.name) in _FAMILIES


def _is_result(op: ir.Operation, nodes: Container[str]) -> bool:
    users = ops.users(op.result)
    return bool(native.written(op)) or any(native.node_of(user) not in nodes for user in users)
