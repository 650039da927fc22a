"""Does ahead of a module's first call what a call at any sizes would do once.

The module is not run, so no buffer changes, no random number is drawn and no custom op is called.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals, torch_types
from fxmlir.backends.interface import Program
from fxmlir.backends.llvm import jit
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.fx import calls, program
from fxmlir.runtime.kernel import kernels
from fxmlir.runtime.plan.runs import RunSite


@dataclass(frozen=True)
class _Call:
    code: kernels.Code
    options: Mapping[str, Any]
    device: torch.device
    sizes: Mapping[str, int]  # of the kernel's symbols

    @classmethod
    def of(cls, node: Node, kernel: kernels.Kernel) -> "_Call":
        values: Any = torch.fx.map_arg((node.args, node.kwargs), lambda n: n.meta["val"])
        args, kwargs = values
        source = kernel.signature.device_source
        device = kwargs["device"] if source is None else calls.flat(args)[source].device
        return cls(kernel.code(), dict(kwargs), device, kernel.example_sizes(node))


def _symbols(root: GraphModule) -> dict[str, int]:
    """The value that each had when the graph was traced, unless it depends on data."""
    sizes: list[Any] = []
    for x in torch_internals.tree_leaves([node.meta.get("val") for node in root.graph.nodes]):
        sizes += [*x.shape, *x.stride()] if torch_types.is_ordinary(x) else [x]
    found = {}
    for size in (size for size in sizes if isinstance(size, torch.SymInt)):
        for symbol in torch_internals.sympy_of(size).free_symbols:
            if (example := torch_internals.symbol_facts(size, symbol)[2]) is not None:
                found[str(symbol)] = int(example)
    return found


@dataclass(frozen=True)
class Examples:
    """The sizes and devices that a module was traced with, without its fake tensors."""

    calls: Sequence[_Call]  # the first of each kernel on each device
    symbols: Mapping[str, int]

    @classmethod
    def of(cls, root: GraphModule) -> "Examples":
        graphs = [module.graph for module in root.modules() if isinstance(module, GraphModule)]
        firsts: dict[Any, _Call] = {}
        for node in (node for graph in graphs for node in graph.nodes):
            if (kernel := kernels.behind(node.target)) is not None:
                call = _Call.of(node, kernel)
                firsts.setdefault((kernel, call.device, repr(call.options)), call)
        return cls(list(firsts.values()), _symbols(root))

    def expect(self) -> None:
        """For a plan from another process, which relies on each kernel's schedule at its sizes."""
        for call in self.calls:
            if call.sizes not in call.code.expected:
                call.code.expected.append(call.sizes)

    def require_overwrites(self, runs: Sequence[RunSite], target: Target) -> None:
        """For a plan from another machine: that the kernels work in place where it has them do."""
        for run in runs:
            for call in (call for call in run.assembly.kernels if call.overwrites):
                variants = kernels.named(call.kernel).code().variants(target)
                require(variants.can_overwrite(call.overwrites), "it was planned for another CPU")


def warm(examples: Examples, runs: Sequence[RunSite]) -> None:
    started: list[Program] = []
    with jit.on_other_cores():
        for call in examples.calls:
            device = torch.empty(0, device=call.device).device  # with its index
            if device.type != "meta":
                target = call.code.site(None, **call.options).target_for(device)
                started += call.code.variants(target).for_every_size(call.sizes)
    for each in started:
        each.wait(for_any_sizes=True)
    for run in runs:
        integers = tuple(program.typical(size, examples.symbols) for size in run.assembly.integers)
        run.warm(integers)
