"""The parts of an exported program as its archive holds them, and of its module as pickles."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.utils import _pytree

script_object_to_bytes: Callable[[Any], bytes] = torch._C._pickle_save
script_object_from_bytes: Callable[[bytes], Any] = torch._C._pickle_load_obj
# A graph module's attributes that `recompile` sets, or that export adds and we do without.
_NOT_KEPT = ("_code", "_lineno_map", "_in_spec", "_out_spec", "train", "eval", "range_constraints")


def serialize(exported: torch.export.ExportedProgram) -> tuple[bytes, bytes]:
    """Its graph, and its example inputs."""
    from torch._export.serde import serialize

    known = inspect.signature(serialize.serialize).parameters
    flags = {
        name: False for name in ("serialize_state_dict", "serialize_constants") if name in known
    }
    artifact = serialize.serialize(exported, **flags)  # type: ignore[arg-type]
    return artifact.exported_program, artifact.example_inputs


def deserialize(
    graph: bytes, example_inputs: bytes, weights: dict[str, Any], constants: dict[str, Any]
) -> torch.export.ExportedProgram:
    from torch._export.serde import schema, serialize

    program = serialize._bytes_to_dataclass(schema.ExportedProgram, graph)
    reader = serialize.ExportedProgramDeserializer()
    return reader.deserialize(program, dict(weights), dict(constants), example_inputs)


def serialize_tensor_type(tensor: torch.Tensor) -> Any:
    """As JSON."""
    from torch._export.serde import serialize

    return serialize._dataclass_to_dict(serialize.serialize_tensor_meta(tensor))


def dtypes_by_code() -> dict[int, torch.dtype]:
    """As that has them."""
    from torch._export.serde import serialize

    return {int(code): dtype for code, dtype in serialize._SERIALIZE_TO_TORCH_DTYPE.items()}


def _empty_graph(codegen: Any) -> Graph:
    graph = Graph()
    graph.set_codegen(codegen)
    return graph


def _blank_module() -> GraphModule:
    module: GraphModule = GraphModule.__new__(GraphModule)
    return module


def _set_attributes(module: GraphModule, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)


def reduce_without_nodes(value: Graph | GraphModule) -> Any:
    """For pickle. A graph comes back empty, and a module with no hooks and yet to be compiled."""
    if isinstance(value, Graph):
        return _empty_graph, (value._codegen,)
    attributes = {name: x for name, x in vars(value).items() if name not in _NOT_KEPT}
    hooks = [name for name in attributes if name.startswith("_forward_") and "hooks" in name]
    attributes |= {name: type(attributes[name])() for name in hooks}
    return _blank_module, (), attributes, None, None, _set_attributes


class _Guards(torch.nn.Module):
    """Export's module of guards, which needs no import of Dynamo."""

    _is_impure = True

    def __init__(self, check: Callable[..., None]) -> None:
        super().__init__()
        self.check = check

    def forward(self, *inputs: Any) -> None:
        self.check(*inputs)


def reduce_exported_part(value: Any) -> Any:
    """For pickle, if it is the structure of a module's inputs or results, or its guards."""
    if isinstance(value, _pytree.TreeSpec):
        return _pytree.treespec_loads, (_pytree.treespec_dumps(value),)
    if type(value).__name__ == "GuardsFn":
        return _Guards, (inspect.getclosurevars(value.forward).nonlocals["func"],)
    return None
