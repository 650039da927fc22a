"""A fused module as an `ExportedProgram` that accepts the same inputs, which torch can write."""

import ast
import copy
import functools
import inspect
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule, Node

from fxmlir import freezing, torch_internals
from fxmlir.frontend import copies, effects
from fxmlir.runtime.kernel import kernels
from fxmlir.torch_internals import HigherOrderOperator, OpOverload

_LAYOUT = re.compile(r"\.(stride|storage_offset)\(\)")
_LAYOUT_OR_SIZE = re.compile(r"\.(size|stride|storage_offset)\(\)")


def _twin(module: Any, made: dict[int, Any]) -> Any:
    """A tree of new modules around the same tensors.

    Export puts fake tensors in the place of a module's own for as long as it traces.
    """
    if module is not None and id(module) not in made:
        children = {name: _twin(m, made) for name, m in torch_internals.children(module).items()}
        if isinstance(module, GraphModule):
            made[id(module)] = copies.with_graph(module, copy.deepcopy(module.graph), children)
        else:
            made[id(module)] = copies.shallow_copy(module)
            torch_internals.children(made[id(module)]).update(children)
    return made.get(id(module))


def _with_forward(module: GraphModule, function: Callable[..., Any]) -> Any:
    """A plain module with the same attributes. Export would trace a graph module's graph."""

    @functools.wraps(type(module).forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return copies.shallow_copy(module, type("Original", (torch.nn.Module,), {"forward": forward}))


def _example(value: Any, shapes: ShapesCollection, device: torch.device | None) -> Any:
    """An input like the one that a graph was traced with, with its symbolic sizes left free."""
    if isinstance(value, torch.SymInt):
        wrapped = torch_internals.dynamic_int(torch_internals.example_size(value))
        shapes[wrapped] = Dim.AUTO
        return wrapped
    if not isinstance(value, torch.Tensor):
        return value
    sizes, strides = (
        list(map(torch_internals.example_size, of)) for of in (value.shape, value.stride())
    )
    where = device if device and value.is_meta else value.device
    tensor = torch.empty_strided(sizes, strides, dtype=value.dtype, device=where)
    symbolic = [dim for dim, size in enumerate(value.shape) if isinstance(size, torch.SymInt)]
    shapes[tensor] = dict.fromkeys(symbolic, Dim.AUTO)
    return tensor


def _as_guard(condition: str, parameters: Container[str]) -> str:
    """`L['x'].stride()[0] != 3`, which is how a program holds `x.stride()[0] != 3`."""

    class Qualify(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Name:
            return ast.Name(f"L[{node.id!r}]") if node.id in parameters else node

    return ast.unparse(Qualify().visit(ast.parse(condition, mode="eval")))


def _may_branch(node: Node) -> bool:
    """Whether it calls Python that has not been traced yet, as one that a user added may."""
    is_op = isinstance(node.target, OpOverload | HigherOrderOperator) or effects.is_removable(node)
    return node.op.startswith("call") and not is_op and node.target != torch_internals.GUARDS


def _keep_guards_of(module: GraphModule, inputs: Sequence[Any], exported: ExportedProgram) -> None:
    """Makes the program ask of sizes and strides what the module asks, and no more.

    Tracing guards on whether each tensor is contiguous or empty, although no op depends on it.
    """
    graphs = (m.graph for m in module.modules() if isinstance(m, GraphModule))
    may_branch = any(_may_branch(node) for graph in graphs for node in graph.nodes)
    is_replaced = (_LAYOUT if may_branch else _LAYOUT_OR_SIZE).search
    parameters = inspect.signature(module.forward).parameters
    conditions = (text for text, _ in torch_internals.input_conditions(module, inputs))
    own = filter(is_replaced, conditions)
    guards = torch_internals.guards_of(exported)
    guards[:] = [guard for guard in guards if not is_replaced(guard)]
    guards.extend(_as_guard(condition, parameters) for condition in dict.fromkeys(own))
    if not may_branch:
        _keep_ranges_of(list(module.graph.find_nodes(op="placeholder")), exported)


def _keep_ranges_of(inputs: Sequence[Node], exported: ExportedProgram) -> None:
    """Tracing raises the least size of an input, so that no size computed from it is 1."""
    new_inputs = exported.graph.find_nodes(op="placeholder")[-len(inputs) :]
    for old, new in zip(inputs, new_inputs, strict=False):
        shapes = (getattr(node.meta.get("val"), "shape", ()) for node in (old, new))
        for before, after in zip(*shapes, strict=True):
            if isinstance(before, torch.SymInt) and isinstance(after, torch.SymInt):
                least = torch_internals.symbol_facts(before, torch_internals.sympy_of(before))[0]
                ranges = exported.range_constraints
                traced = ranges.get(symbol := torch_internals.sympy_of(after))
                if least is not None and traced is not None and traced.lower > max(least, 2):
                    ranges[symbol] = type(traced)(max(least, 2), traced.upper)


def _give_blocks_a_result(exported: ExportedProgram) -> None:
    """A `no_grad` or autocast block may only write. Torch can read None back, but not `()`."""
    graphs = (m.graph for m in exported.graph_module.modules() if isinstance(m, GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        is_block = isinstance(node.target, HigherOrderOperator)
        if is_block and isinstance(result := node.meta.get("val"), tuple | list) and not result:
            node.meta["val"] = None


def export(
    module: GraphModule,
    instead: Callable[..., Any] | None = None,
    without: Sequence[torch.Tensor] = (),
) -> ExportedProgram:
    """The input guards are traced with the rest, so the ranges of sizes carry over.

    `instead` is traced in the place of the module's `forward`, and takes the same arguments.
    `without` has weights to leave out, which its graph does not read.
    """
    module = _twin(module, {})
    freezing.drop(module, without)
    shapes = ShapesCollection()
    module.meta.pop(kernels.CODE, None)  # torch keeps its latest export, `meta` included
    torch_internals.make_guards_thread_safe(module)  # so that it shares no patch with the original
    device = next((weight.device for weight in module.state_dict().values()), None)
    inputs = module.graph.find_nodes(op="placeholder")
    flat = [_example(node.meta.get("val"), shapes, device) for node in inputs]
    convention = torch_internals.CallingConvention(module.graph)
    traced = module if instead is None else _with_forward(module, instead)
    with torch_internals.annotating_only_this_thread():
        exported = torch.export.export(traced, *convention.unflatten(flat), dynamic_shapes=shapes)
    numbers = (torch_internals.example_size(node.meta.get("val")) for node in inputs)
    flat = [x if torch.is_tensor(x) else number for x, number in zip(flat, numbers, strict=True)]
    _keep_guards_of(module, flat, exported)
    _give_blocks_a_result(exported)
    # Only their structure is needed, so their memory stays out of the file.
    kept = [x.new_zeros(()).expand(x.shape) if torch.is_tensor(x) else x for x in flat]
    exported.example_inputs = convention.unflatten(kept)
    return exported
