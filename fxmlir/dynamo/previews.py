"""Shows how a graph would decompose, for the choices that come before it is compiled."""

import contextlib
import dataclasses
from collections.abc import Iterator

from torch.fx import GraphModule

from fxmlir import torch_internals
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.fx import program
from fxmlir.dialects.fx.program import Settings
from fxmlir.frontend import importer
from fxmlir.passes import manager


@contextlib.contextmanager
def decomposed(
    graph: GraphModule, settings: Settings
) -> Iterator[tuple[list[ir.Operation], Settings]]:
    """Its ops, and the settings with its symbols. An op with no rule is no error here."""
    lenient = dataclasses.replace(settings, implicit_fallbacks=True)
    with ir_context(), torch_internals.without_dispatch_modes():
        imported = importer.import_graph(graph, lenient)
        module = imported.operation
        manager.run(module, ["effects", "decompose"], verify=False)
        yield ops.children(program.graphs(module)[0]), Settings.read(module)
