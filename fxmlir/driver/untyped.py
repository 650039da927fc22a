"""Reports the nodes whose types are unknown. No pass can tell that they compute anything."""

import dataclasses

from fxmlir.dialects.core import ops
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.fx import native, sources
from fxmlir.driver.fusion import Fusion
from fxmlir.frontend import inference
from fxmlir.passes.decompose import policy
from fxmlir.report import NativeOp, Report

_REASON = (
    'has no meta["val"], so its shape is unknown: run FakeTensorProp on the graph first, or '
    'compile with transforms={"mlir_elementwise_fusion": {"requires_shape_prop": True}}'
)


def with_untyped_nodes(report: Report, fusion: Fusion) -> Report:
    """Raises for one under `implicit_fallbacks=False`, unless its op is in `bypass_ops`."""
    if not (names := {node.name for node in inference.untyped(fusion.graph.source)}):
        return report
    entries = {entry.node: entry for entry in report.native}
    for op in ops.children(fusion.function):
        is_untyped = native.is_native(op.name) and (node := native.node_of(op)) in names
        if not is_untyped or op.name == native.GETITEM:
            continue
        name = native.torch_name(op.name)
        source = sources.model_line(op.location)
        if not (fusion.settings.implicit_fallbacks or policy.is_bypassed(name, fusion.settings)):
            problem = f"{name} (node {node}) would run unfused: it {_REASON}"
            raise CompileError(problem, where=source, note="implicit_fallbacks=False forbids that")
        entries[node] = NativeOp(node, name, _REASON, source)
    return dataclasses.replace(report, native=tuple(entries.values()))
