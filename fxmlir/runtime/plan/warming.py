"""Does ahead of a module's first call what a call at any sizes would do once.

The module is not run, so no buffer changes, no random number is drawn and no custom op is called.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import torch_internals, torch_types
from fxmlir.backends.interface import Program
from fxmlir.backends.llvm import jit
from fxmlir.dialects.fx import calls, program
from fxmlir.runtime.kernel import kernels
from fxmlir.runtime.plan.runs import RunSite


def _examples(root: GraphModule) -> dict[str, int]:
    """The value that each symbol had when the graph was traced, unless it depends on data."""
    sizes: list[Any] = []
    for x in torch_internals.tree_leaves([node.meta.get("val") for node in root.graph.nodes]):
        sizes += [*x.shape, *x.stride()] if torch_types.is_ordinary(x) else [x]
    found = {}
    for size in (size for size in sizes if isinstance(size, torch.SymInt)):
        for symbol in torch_internals.sympy_of(size).free_symbols:
            if (example := torch_internals.symbol_facts(size, symbol)[2]) is not None:
                found[str(symbol)] = int(example)
    return found


def _programs(node: Node, kernel: kernels.Kernel) -> Iterator[Program]:
    """For all sizes within its ranges. Often one program serves them all."""
    values: Any = torch.fx.map_arg((node.args, node.kwargs), lambda n: n.meta["val"])
    args, kwargs = values
    source = kernel.signature.device_source
    named = kwargs["device"] if source is None else calls.flat(args)[source].device
    device = torch.empty(0, device=named).device  # with its index
    if device.type != "meta":
        target = kernel.direct_site(**kwargs).target_for(device)
        yield from kernel.code().variants(target).for_every_size(kernel.example_sizes(node))


def warm(root: GraphModule, runs: Sequence[RunSite]) -> None:
    graphs = [module.graph for module in root.modules() if isinstance(module, GraphModule)]
    called = [(node, kernels.behind(node.target)) for graph in graphs for node in graph.nodes]
    with jit.on_other_cores():
        started = [each for node, kernel in called if kernel for each in _programs(node, kernel)]
    for each in started:
        each.wait(for_any_sizes=True)
    examples = _examples(root)
    for run in runs:
        integers = tuple(program.typical(size, examples) for size in run.assembly.integers)
        run.warm(integers)
