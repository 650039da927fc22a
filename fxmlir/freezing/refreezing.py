"""`freeze=True` under `torch.compile`, where weights are inputs of the graph.

One graph serves every instance of a module's class, so it is compiled at its first call with each
set of weights. Those that are folded then belong to that variant, and the rest stay
inputs. A change is followed by compiling again, and a weight that keeps changing is left unfrozen.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from fxmlir.freezing import watches
from fxmlir.freezing.watches import Watch
from fxmlir.frontend import graphs

Boxed = Callable[[list[Any]], Any]
Edit = Callable[[GraphModule], GraphModule]

_PREFIX = "frozen_input_"
_MOST_CHANGES = 2


@dataclass(frozen=True)
class _Variant:
    positions: Sequence[int]  # of the inputs that it depends on
    watch: Watch
    run: Boxed

    def fits(self, args: Sequence[Any]) -> bool:
        return self.watch.holds([args[at] for at in self.positions])


def _with_weights(graph: GraphModule, weights: dict[int, torch.Tensor]) -> GraphModule:
    result: GraphModule = graphs.duplicate(graph)
    inputs = result.graph.find_nodes(op="placeholder")
    for position, weight in weights.items():
        result.register_buffer(name := f"{_PREFIX}{position}", weight)
        with result.graph.inserting_after(inputs[-1]):
            inputs[position].replace_all_uses_with(result.graph.get_attr(name), propagate_meta=True)
    result.recompile()
    return result


def _with_inputs_again(module: GraphModule) -> GraphModule:
    """Undoes `_with_weights` for the weights that were not folded."""
    fused: GraphModule = graphs.duplicate(module)
    inputs = fused.graph.find_nodes(op="placeholder")
    for node in fused.graph.find_nodes(op="get_attr"):
        if (name := str(node.target)).startswith(_PREFIX):
            node.replace_all_uses_with(inputs[int(name.removeprefix(_PREFIX))])
            fused.graph.erase_node(node)
    for name, _ in list(fused.named_buffers(recurse=False, remove_duplicate=False)):
        if name.startswith(_PREFIX):
            delattr(fused, name)
    fused.recompile()
    return fused


def _folded_inputs(fused: GraphModule) -> list[int]:
    names = {name for watch in watches.of(fused) for name in watch.names}
    return sorted(int(name.removeprefix(_PREFIX)) for name in names if name.startswith(_PREFIX))


class FrozenGraph:
    def __init__(
        self,
        graph: GraphModule,
        weights: Sequence[int],
        build: Callable[[GraphModule, Edit], tuple[GraphModule, Boxed]],
    ) -> None:
        """`build` fuses a graph and edits the result. It gives that, and its function."""
        self.graph = graph
        self.build = build
        values = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        self.weights = [
            at
            for at in weights
            if isinstance(x := values[at], torch.Tensor) and all(type(n) is int for n in x.shape)
        ]
        self.variants: list[_Variant] = []
        self.changes = Counter[int]()  # of the input at each position
        self.lock = threading.Lock()

    def __call__(self, args: list[Any]) -> Any:
        for variant in self.variants:
            if variant.fits(args):
                return variant.run(args)
        with self.lock:
            variant = next((v for v in self.variants if v.fits(args)), None) or self.compile(args)
        return variant.run(args)

    def compile(self, args: Sequence[Any]) -> _Variant:
        stale = [{*v.watch.changed(), *v.watch.gone()} for v in self.variants]
        self.changes.update(int(name) for name in set[str]().union(*stale))
        kept = [variant for variant, names in zip(self.variants, stale, strict=True) if not names]
        weights = {at: args[at] for at in self.weights if self.changes[at] < _MOST_CHANGES}
        fused, run = self.build(_with_weights(self.graph, weights), _with_inputs_again)
        positions = _folded_inputs(fused)
        variant = _Variant(positions, Watch({str(at): args[at] for at in positions}), run)
        self.variants = [*kept, variant]
        return variant
