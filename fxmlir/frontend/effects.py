"""What an FX node may do besides computing its result, read from its schema where that is true."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxmlir import torch_internals, torch_types
from fxmlir.dialects.core import types
from fxmlir.dialects.fx import native, views
from fxmlir.torch_internals import HigherOrderOperator, OpOverload

# Higher-order ops that call their bodies on the shapes that those were traced with.
BODY_RUNNERS = frozenset(
    {
        *("cond", "while_loop", "scan", "map_impl", "invoke_subgraph"),
        *("wrap_with_set_grad_enabled", "wrap_with_autocast"),
    }
)
_FLEX_ATTENTIONS = ("flex_attention", "flex_attention_backward")  # whose bodies may not write
# These may give views of their arguments, although their schemas do not say so.
_UNDECLARED_VIEWS = frozenset(
    {
        *("_unsafe_view", "unsafe_split", "unsafe_chunk", "unsafe_split_with_sizes", "lift"),
        *("atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid", "data"),
        *("cartesian_prod", "conj_physical", "histogramdd", "to_dense"),
    }
)
_DROPOUTS = frozenset({"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"})
# When training, these update their running statistics, although their schemas do not say so.
_NORMS_WITH_STATE = frozenset(
    {
        *("batch_norm", "native_batch_norm", "_batch_norm_impl_index", "instance_norm"),
        *("cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats"),
    }
)
_WAIT = "_c10d_functional.wait_tensor"
_ARITHMETIC = (operator.add.__module__, math.__name__)


def name_of(op: OpOverload) -> str:
    return str(op.overloadpacket).removeprefix("aten.")


def is_call_of(target: Any, *names: str) -> bool:
    """Whether a node's target is a higher-order op with one of these names."""
    return isinstance(target, HigherOrderOperator) and target.name() in names


def _nodes(argument: Any) -> list[Node]:
    found: list[Node] = []
    torch.fx.map_arg(argument, lambda node: found.append(node))
    return found


def operands(node: Node) -> list[Node]:
    """The nodes among its arguments, in order, with repeats."""
    return _nodes((node.args, node.kwargs))


def named_arguments(node: Node) -> dict[str, Any]:
    if isinstance(node.target, OpOverload):
        names = [argument.name for argument in torch_internals.schema(node.target).arguments]
    else:
        names = []
    names += [f"arg{i}" for i in range(len(names), len(node.args))]
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


@functools.cache
def _annotations(op: OpOverload) -> tuple[list[str], list[str], bool]:
    """The names of the arguments that it writes and that it aliases, and whether it returns."""
    schema = torch_internals.schema(op)
    annotated = [a for a in schema.arguments if a.alias_info is not None]
    writes = [a.name for a in annotated if a.alias_info.is_write]
    shares = any(r.alias_info is not None for r in schema.returns)
    aliases = [a.name for a in annotated if shares or not a.alias_info.is_write]
    return writes, aliases, bool(schema.returns)


def count_writes(node: Node) -> int:
    """How many tensors an op writes, as far as its name and its schema say."""
    if not isinstance(node.target, OpOverload):
        return 0
    written, named = _annotations(node.target)[0], named_arguments(node)
    if name_of(node.target) in _NORMS_WITH_STATE and named.get("training", True):
        written = ["running_mean", "running_var"]
    return len(_nodes([named.get(argument) for argument in written]))


def _shares_storage(a: Any, b: Any) -> bool:
    both = torch_types.is_ordinary(a) and torch_types.is_ordinary(b)
    return both and torch_internals.storage_id(a) == torch_internals.storage_id(b)


def _must_copy(source: types.Type, result: types.Type) -> bool:
    if not (isinstance(source, types.Tensor) and isinstance(result, types.Tensor)):
        return False
    if (source.dtype, source.device) != (result.dtype, result.device):
        return True
    return source.runs != result.runs and source.numel == result.numel != 0


def _has_no_dropout(name: str, named: Mapping[str, Any]) -> bool:
    return "scaled_dot_product" in name and not named.get("dropout_p")


def draws(node: Node) -> bool:
    """Whether it may advance a random generator."""
    if not isinstance(node.target, OpOverload):
        return False
    named = named_arguments(node)
    is_off = named.get("train") is False or _has_no_dropout(name_of(node.target), named)
    return torch.Tag.nondeterministic_seeded in node.target.tags and not is_off


def _of_op(
    node: Node, op: OpOverload, named: Mapping[str, Any], type_of: Mapping[Node, types.Type]
) -> tuple[list[Node], list[Node], str | None]:
    name, inputs = name_of(op), node.all_input_nodes
    written, aliased, returns = _annotations(op)
    writes = _nodes([named.get(argument) for argument in written])
    aliases = _nodes([named.get(argument) for argument in aliased])
    effect = None
    is_dropout = name.removesuffix("_") in _DROPOUTS
    if is_dropout and (named.get("train") is False or named.get("p") == 0):
        writes, aliases = [], inputs[:1]
    elif name == "detach_":  # it changes no element
        writes = []
    elif name == "set_":  # from here on it shares its source's storage
        aliases = inputs
    elif name == _WAIT:  # it returns its argument, whose elements are there only afterwards
        writes, aliases, effect = inputs, inputs, native.ORDERED
    elif torch.Tag.nondeterministic_seeded in op.tags and not _has_no_dropout(name, named):
        effect = native.RANDOM
    elif native.op_name(str(op)) == native.INNER_TENSOR:
        aliases = inputs
    elif native.op_name(str(op)) in native.QUANTISERS or op.namespace == "fxmlir_library":
        pass
    elif op.namespace not in ("aten", "prims") or not returns:
        effect = native.ORDERED
    elif name in views.VIEW_OR_COPY and inputs:
        source, result = type_of[inputs[0]], type_of[node]
        sums = name == "sum_to_size" and source != result
        aliases = [] if sums or named.get("copy") or _must_copy(source, result) else inputs[:1]
    elif name in _UNDECLARED_VIEWS or (name == "einsum" and len(operands(node)) == 1):
        aliases = inputs
    elif name in _NORMS_WITH_STATE and named.get("training", named.get("use_input_stats", True)):
        writes = _nodes([named.get("running_mean"), named.get("running_var")])
    elif not aliases and torch_internals.is_composite(op):
        value = node.meta.get("val")
        aliases = [n for n in inputs if _shares_storage(n.meta.get("val"), value)]
    return writes, aliases, effect


def _mutates(module: Any) -> bool:
    """Whether a body may write to a tensor."""
    return not isinstance(module, GraphModule) or any(
        node.op in ("call_method", "call_module")
        or (isinstance(node.target, OpOverload) and bool(_annotations(node.target)[0]))
        or (isinstance(node.target, OpOverload) and name_of(node.target) in _NORMS_WITH_STATE)
        for graph_module in module.modules()
        if isinstance(graph_module, GraphModule)
        for node in graph_module.graph.nodes
    )


def bodies(node: Node, root: GraphModule) -> dict[str, GraphModule]:
    """The graphs that a node runs as they were traced, by their paths in the root."""
    if node.op == "call_module":
        paths = [str(node.target)]
    elif is_call_of(node.target, *BODY_RUNNERS):
        paths = [str(n.target) for n in node.all_input_nodes if n.op == "get_attr"]
    else:
        return {}
    found = {path: operator.attrgetter(path)(root) for path in paths}
    return {path: body for path, body in found.items() if isinstance(body, GraphModule)}


def may_write(node: Node, root: GraphModule) -> bool:
    """For a node of an exported program."""
    if isinstance(node.target, HigherOrderOperator) and node.target.name() not in _FLEX_ATTENTIONS:
        graphs = bodies(node, root)
        return not graphs or any(map(_mutates, graphs.values()))
    return count_writes(node) > 0


def _of_callable(
    node: Node, root: GraphModule, type_of: Mapping[Node, types.Type]
) -> tuple[list[Node], list[Node], str | None]:
    inputs, target = node.all_input_nodes, node.target
    scalars = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
    on_scalars = all(isinstance(n.meta.get("val"), scalars) for n in inputs)
    if target is operator.getitem:
        return [], inputs[:1], None
    is_guard = (node.op, target) == ("call_module", torch_internals.GUARDS)
    if is_guard or is_call_of(target, *_FLEX_ATTENTIONS):
        return [], [], native.ORDERED
    if on_scalars and isinstance(node.meta.get("val"), scalars):
        known = getattr(target, "__module__", "") in _ARITHMETIC
        known = known or getattr(target, "__name__", "").startswith("sym_")
        return [], [], None if known else native.ORDERED
    tensors = [n for n in inputs if not isinstance(type_of[n], types.SymInt)]
    graphs = bodies(node, root) if node.op == "call_function" else {}
    if graphs and not any(map(_mutates, graphs.values())):
        return [], tensors, native.ORDERED
    return tensors, tensors, native.UNKNOWN


def is_removable(node: Node) -> bool:
    """Whether it can go if its result is unused. A custom op is taken at its schema's word."""
    if not isinstance(node.target, OpOverload):
        if node.op != "call_function" or isinstance(node.target, HigherOrderOperator):
            return node.op == "get_attr"
        sizes = torch.SymInt | torch.SymBool | torch.SymFloat
        return node.target is operator.getitem or isinstance(node.meta.get("val"), sizes)
    writes, _, returns = _annotations(node.target)
    stateful = name_of(node.target) in _NORMS_WITH_STATE or "c10d" in node.target.namespace
    return returns and not (writes or stateful or node.is_impure())


def dead_nodes(graph: Graph) -> list[Node]:
    """Users first."""
    dead: dict[Node, None] = {}
    for node in reversed(graph.nodes):
        if all(user in dead for user in node.users) and is_removable(node):
            dead[node] = None
    return list(dead)


def describe(
    node: Node, named: Mapping[str, Any], root: GraphModule, type_of: Mapping[Node, types.Type]
) -> dict[str, Any]:
    """The effect attributes of `native` for a call."""
    if isinstance(node.target, OpOverload):
        writes, aliases, effect = _of_op(node, node.target, named, type_of)
    else:
        writes, aliases, effect = _of_callable(node, root, type_of)
    aliases = [n for n in aliases if not isinstance(type_of[n], types.SymInt)]

    def positions(nodes: Sequence[Node]) -> list[int]:
        order = operands(node) if nodes else []
        return sorted({order.index(n) for n in nodes})

    found = {native.WRITES: positions(writes), native.ALIASES: positions(aliases)}
    return {key: value for key, value in {**found, native.EFFECT: effect}.items() if value}
