"""From one of AOTAutograd's graphs to the function that runs it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import GraphModule

from fxmlir import driver, torch_internals
from fxmlir.dialects.core.context import ir_context
from fxmlir.freezing.refreezing import Boxed, FrozenGraph
from fxmlir.options import Options
from fxmlir.pipeline import Pipeline
from fxmlir.runtime.module.compiled import boxed


@dataclass(frozen=True)
class Compiler:
    steps: Pipeline
    options: Options  # of its fusion

    def transform(self, graph: GraphModule) -> GraphModule:
        with torch_internals.without_autocast(), ir_context():  # the graph has its casts
            fused: GraphModule = self.steps.run(graph)[0]
        return fused

    def plan(self, fused: GraphModule) -> Boxed:
        with torch_internals.without_autocast():
            return boxed(fused, strict=self.options.strict)

    def compile(self, graph: GraphModule, weights: Sequence[int] | None) -> Boxed:
        """`weights` are positions among the inputs, or None for a graph that trains them."""
        graph.meta[driver.FROM_DYNAMO] = True
        if self.options.freeze and weights is not None:
            return FrozenGraph(graph, weights, self.transform, self.plan)
        return self.plan(self.transform(graph))
