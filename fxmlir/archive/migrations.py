"""Brings an older archive up to date.

What it does not say is worked out from its graph, its kernels and its report.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule

from fxmlir import options, torch_internals, torch_types
from fxmlir.archive.manifest import Manifest
from fxmlir.frontend import autocast, checks, effects, modes
from fxmlir.report import short_op
from fxmlir.runtime.module import guarded, preconditions
from fxmlir.runtime.module.preconditions import DefaultDtype, Mode, Preconditions

_READS_LAYOUT = re.compile(r"as_strided|resize|set_|is_set_to")
_LINEAR = "torch.ops.fxmlir_library.linear.default"
_CONV2D = "torch.ops.fxmlir_library.conv2d.default"
_CHANNELS_LAST = {"as_memory_format": 2}
_POSITIONAL = 1
_KEYWORD = 2

Json = dict[str, Any]


def _aten_calls(node: Json) -> list[tuple[str, Json]]:
    """The ops that a library's call stands for, with their arguments. None is the last result."""
    given = {entry["name"]: entry["arg"] for entry in node["inputs"]}
    given["input"] = given["x"]
    if node["target"] == _LINEAR:
        names = [name for name in ("input", "weight", "bias") if name in given]
        return [("linear.default", {name: given[name] for name in names})]
    names = ["input", "weight", "bias", "stride", "padding", "dilation", "groups"]
    calls = [("conv2d.default", {name: given[name] for name in names})]
    if "as_tensor" in given["residual"]:
        calls.append(("add.Tensor", {"self": None, "other": given["residual"]}))
    if activation := given["activation"].get("as_string"):
        calls.append((f"{activation}.default", {"self": None}))
    return [*calls, ("contiguous.default", {"self": None, "memory_format": _CHANNELS_LAST})]


def _aten_nodes(node: Json, tensors: Json) -> Iterator[Json]:
    """It adds the types of the new results to `tensors`."""
    calls = _aten_calls(node)
    final = node["outputs"][0]["as_tensor"]["name"]
    result = None
    for number, (op, arguments) in enumerate(calls, 1):
        inputs = [
            {
                "name": key,
                "arg": argument or result,
                "kind": _KEYWORD if key == "memory_format" else _POSITIONAL,
            }
            for key, argument in arguments.items()
        ]
        name = final if number == len(calls) else f"{final}_step{number}"
        tensors[name] = tensors[final]
        result = {"as_tensor": {"name": name}}
        named = {"name": name} if "name" in node else {}
        yield (
            node | named | {"target": f"torch.ops.aten.{op}", "inputs": inputs, "outputs": [result]}
        )


def without_library_calls(graph: str) -> str:
    """The text of a graph, with ATen ops in place of `fxmlir_library`'s `linear` and `conv2d`."""

    def visit(entry: Json) -> Json:
        if "nodes" in entry and "tensor_values" in entry:
            nodes: list[Json] = []
            for node in entry["nodes"]:
                is_ours = node["target"] in (_LINEAR, _CONV2D)
                nodes += _aten_nodes(node, entry["tensor_values"]) if is_ours else [node]
            entry["nodes"] = nodes
        return entry

    if _LINEAR not in graph and _CONV2D not in graph:
        return graph
    return json.dumps(json.loads(graph, object_hook=visit))


def _options(contents: Manifest, module: GraphModule) -> dict[str, Any]:
    """Those of its fusion, as they show in what that made."""
    report = contents.report
    kernels = "\n".join(contents.kernels)
    nodes = module.graph.nodes
    calls_library = any(entry.op.startswith("fxmlir_library.") for entry in report.native)
    has_products = '"fx.contract"' in kernels or calls_library
    found = options.Options(
        numerics="fast" if 'numerics = "fast"' in kernels else "eager",
        products="fused" if has_products else "native",
        freeze=bool(report.folded_bytes),
        bypass_ops=tuple({entry.op for entry in report.native if "bypass_ops" in entry.reason}),
        autotune=any(node.kwargs.get("autotune") for node in nodes),
        cuda_graphs=contents.cuda_graphs,
    )
    return found.portable


def _values(module: GraphModule) -> list[torch.Tensor]:
    values = torch_internals.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    return [x for x in values if isinstance(x, torch.Tensor)]


def _preconditions(contents: Manifest, module: GraphModule) -> Preconditions:
    """The default dtype is taken to have been float32, or one that the graph has."""
    floats = {str(x.dtype).removeprefix("torch.") for x in _values(module) if x.is_floating_point()}
    default_dtype = DefaultDtype(tuple(sorted({"float32", *floats})), "its graph")
    ops = [op for call in contents.report.calls for op in call.ops]
    minding = next((op for op in ops if re.search("dropout|batch_norm", op)), None)
    found = modes.of_graph(module)
    if contents.report.training_nodes:
        found = True, f"its node '{contents.report.training_nodes[0]}'"
    elif found is None and minding is not None:
        found = False, minding
    return Preconditions(found and Mode(*found), default_dtype)


def _op_names(contents: Manifest, module: GraphModule) -> set[str]:
    """Of the ATen ops that it calls, and of those that its kernels replaced."""
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    native = {str(n.target) for g in graphs for n in g.nodes if n.op == "call_function"}
    fused = {op for call in contents.report.calls for op in call.ops}
    return {short_op(op) for op in native | fused if op.startswith("aten.")}


def _add_checks(contents: Manifest, module: GraphModule) -> None:
    """Format 1 has no ops from before fusion, so a call that its kernels may get wrong raises.

    Fusion dropped each `squeeze` and `reshape` that did nothing to the example, and left no trace
    of it. So any graph may depend on a size not being 1 and, if it writes, on its inputs' strides.
    """
    names = _op_names(contents, module)
    inputs = module.graph.find_nodes(op="placeholder")
    tensors = [node for node in inputs if torch_types.is_ordinary(node.meta.get("val"))]
    writes = any(map(effects.count_writes, module.graph.nodes))
    checks.insert_on_inputs(tensors, strides=writes or any(map(_READS_LAYOUT.match, names)))
    packets = (getattr(torch.ops.aten, name, None) for name in names)
    overloads = [getattr(p, each) for p in packets if callable(p) for each in p.overloads()]
    overloads = list(filter(torch_internals.is_dispatched, overloads))
    devices = {x.device.type for x in _values(module)} & {"cpu", "cuda"}
    is_cast = any(torch_internals.has_autocast_rule(op, d) for op in overloads for d in devices)
    if is_cast or any(entry.op.partition(".")[0] != "aten" for entry in contents.report.native):
        with torch_internals.autocast_as({}):
            module.meta[guarded.AUTOCAST] = autocast.of_graph(module)


def _loses_a_copy(kernel: str) -> bool:
    """Whether it writes, and has a copy of an argument that it neither reads nor returns."""
    reads = set(re.findall(r'(%\w+) = "fx\.read"', kernel))
    copies = re.findall(r'(%\w+) = "fx\.materialize"\((%\w+)\)', kernel)
    uses = Counter(re.findall(r"%\w+", kernel))
    writes = '"fx.write"' in kernel or '"fx.scatter"' in kernel
    return writes and any(source in reads and uses[copy] == 1 for copy, source in copies)


def has_wrong_kernel(contents: Manifest) -> bool:
    """Format 2 could read an argument that it had overwritten, in the place of its copy."""
    return contents.format == 2 and any(map(_loses_a_copy, contents.kernels))


def complete(module: GraphModule, contents: Manifest) -> None:
    """Gives a loaded module all that its manifest says, or would say in today's format."""
    module.meta[options.KEY] = contents.options
    if contents.options is None:
        module.meta[options.KEY] = _options(contents, module)
    module.meta[preconditions.KEY] = contents.preconditions or _preconditions(contents, module)
    if contents.autocast is not None:
        module.meta[guarded.AUTOCAST] = contents.autocast
    if contents.format == 1:
        _add_checks(contents, module)
