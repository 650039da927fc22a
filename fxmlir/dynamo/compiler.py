"""From one of AOTAutograd's graphs to the function that runs it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import GraphModule

from fxmlir import driver, torch_internals
from fxmlir.freezing.refreezing import Boxed, Edit, FrozenGraph
from fxmlir.options import Options
from fxmlir.pipeline import Pipeline, run_and_plan
from fxmlir.runtime.module.compiled import boxed


@dataclass(frozen=True)
class Compiler:
    steps: Pipeline
    options: Options  # of its fusion

    def _build(self, graph: GraphModule, edit: Edit = lambda x: x) -> tuple[GraphModule, Boxed]:
        with torch_internals.without_autocast():  # the graph has its casts
            fused, plan = run_and_plan(self.steps, graph, strict=self.options.strict, edit=edit)
        return fused, boxed(fused, plan)

    def compile(self, graph: GraphModule, weights: Sequence[int] | None) -> Boxed:
        """`weights` are positions among the inputs, or None for a graph that trains them."""
        graph.meta[driver.FROM_DYNAMO] = True
        if self.options.freeze and weights is not None:
            return FrozenGraph(graph, weights, self._build)
        _, run = self._build(graph)
        return run
