"""Pickles a loaded module with its plan, for a process of the very same `cache.build()`.

| what plain pickle cannot take | is written as |
|---|---|
| a weight | its path |
| a graph | its nodes, without their `meta` |
| an op | its name and its schema |
| a kernel | its text and its signature |
| a closure, as each step of a plan is | its code, and the values that it holds |

Anything that would bring Dynamo or sympy into the reading process is refused.
"""

import builtins
import importlib
import io
import marshal
import operator
import pickle
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxmlir import torch_internals
from fxmlir.runtime.kernel import kernels
from fxmlir.torch_internals import HigherOrderOperator, OpOverload

_HEAVY = ("sympy", "torch._dynamo", "torch._export", "torch.fx.experimental.symbolic_shapes")


def _described(op: OpOverload) -> tuple[Any, ...]:
    """What a plan takes for granted of it. ATen's ops go with the version of torch."""
    devices = () if op.namespace == "aten" else ("cpu", "cuda")
    return str(torch_internals.schema(op)), *(torch_internals.runs_in_cpp(op, d) for d in devices)


def _op(name: str, description: tuple[Any, ...]) -> Any:
    op = operator.attrgetter(name)(torch.ops)
    if _described(op) != description:
        raise pickle.UnpicklingError(f"{name} is defined otherwise in this process")
    return op


def _higher_order_op(module: str, name: str) -> Any:
    importlib.import_module(module)
    return getattr(torch.ops.higher_order, name)


def _node(graph: Graph, op: str, target: Any, args: Any, kwargs: Any, name: str) -> Node:
    node = graph.create_node(op, target, args, kwargs, name)
    node.name = name
    return node


def _in_file(code: types.CodeType, name: str) -> types.CodeType:
    """Where fxmlir is installed is each machine's own business."""
    inner = (_in_file(x, name) if isinstance(x, types.CodeType) else x for x in code.co_consts)
    return code.replace(co_filename=name, co_consts=tuple(inner))


def _blank_function(code: bytes, home: str | dict[str, Any], cells: int) -> Any:
    if isinstance(home, str):
        names = vars(importlib.import_module(home))
    else:
        names = {**home, "__builtins__": vars(builtins)}
    closure = tuple(types.CellType() for _ in range(cells))
    placed = _in_file(marshal.loads(code), names.get("__file__", "<string>"))
    return types.FunctionType(placed, names, closure=closure)


def _fill_function(function: Any, state: Any) -> None:
    function.__defaults__, function.__kwdefaults__, values = state
    for cell, value in zip(function.__closure__ or (), values, strict=True):
        cell.cell_contents = value


def _reduce_function(function: types.FunctionType) -> Any:
    names = function.__globals__
    module = sys.modules.get(names.get("__name__", ""))
    is_in_module = module is not None and vars(module) is names
    if is_in_module and "<" not in function.__qualname__:
        return NotImplemented
    code = function.__code__
    home = names["__name__"] if is_in_module else {n: names[n] for n in code.co_names if n in names}
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    state = function.__defaults__, function.__kwdefaults__, values
    arguments = marshal.dumps(_in_file(code, "")), home, len(values)
    return _blank_function, arguments, state, None, None, _fill_function


def _reduce_op(op: OpOverload) -> Any:
    if (kernel := kernels.behind(op)) is not None:
        return getattr, (kernel, "op")
    return _op, (str(op), _described(op))


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, held: Mapping[Any, Any], nodes: list[Node]) -> None:
        super().__init__(stream)
        self._paths = {id(value): path for path, value in held.items()}
        ops = (node.target for node in nodes if isinstance(node.target, OpOverload))
        self._direct = {id(torch_internals.direct(op)): op for op in ops}

    def persistent_id(self, value: Any) -> Any:
        return self._paths.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        match value:
            case torch.Tensor() | torch.SymInt():
                raise pickle.PicklingError(f"a {type(value).__name__} is none of the weights")
            case Node():
                return _node, (
                    value.graph,
                    value.op,
                    value.target,
                    value.args,
                    value.kwargs,
                    value.name,
                )
            case Graph() | GraphModule():
                return torch_internals.reduce_without_nodes(value)
            case kernels.Kernel():
                return kernels.restore, (value.signature, value.text, value.label)
            case kernels.Code():
                return kernels.Kernel.code, (value.kernel,)
            case OpOverload():
                return _reduce_op(value)
            case HigherOrderOperator():
                return _higher_order_op, (type(value).__module__, value.name())
            case types.ModuleType():
                return importlib.import_module, (value.__name__,)
        if id(value) in self._direct:
            return torch_internals.direct, (self._direct[id(value)],)
        if (reduced := torch_internals.reduce_exported_part(value)) is not None:
            return reduced
        if isinstance(value, type) and value.__module__.startswith(_HEAVY):
            raise pickle.PicklingError(f"it holds a {value.__module__}.{value.__name__}")
        return _reduce_function(value) if type(value) is types.FunctionType else NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, held: Mapping[Any, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._held = held

    def persistent_load(self, path: Any) -> Any:
        return self._held[path]


def dumps(value: Any, nodes: list[Node], held: Mapping[Any, Any]) -> bytes:
    """`nodes` are those of all its graphs, in order. The reader is given what is `held`."""
    _Pickler(stream := io.BytesIO(), held, nodes).dump((nodes, value))
    return stream.getvalue()


def loads(data: bytes, held: Mapping[Any, Any]) -> tuple[list[Node], Any]:
    nodes, value = _Unpickler(data, held).load()
    return nodes, value
