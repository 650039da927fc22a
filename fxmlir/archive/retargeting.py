"""Fits a loaded module to the kind of device that it has been moved to.

Its graph holds choices for the old device: which products are kernels, and the strides that native
ops give. Attention on a CPU, for one, lays its result out otherwise than on a GPU. So the ops from
before fusion are traced on the new device, and fused again.

An archive may lack those ops, or a custom op among them may not be defined here. Its kernels are
then kept, and each native result is copied to the strides that the graph expects.
"""

import dataclasses
import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxmlir import api, options, torch_internals, torch_types
from fxmlir.archive import exporting
from fxmlir.dialects.core import errors
from fxmlir.dialects.core.context import ir_context
from fxmlir.frontend import effects
from fxmlir.report import REPORT
from fxmlir.runtime.module import guarded, original, preconditions
from fxmlir.torch_internals import OpOverload

_ATEN = torch.ops.aten
_log = logging.getLogger("fxmlir")


def _is_a_view(x: torch.Tensor, shape: Sequence[Any]) -> bool:
    """At the example's sizes."""
    sizes, strides, wanted = (
        list(map(torch_internals.example_size, of)) for of in (x.shape, x.stride(), shape)
    )
    if None in (*sizes, *strides, *wanted):
        return True
    with torch_internals.without_dispatch_modes(), torch_internals.without_function_modes():
        example = torch.empty_strided(sizes, strides, device="meta")
        return torch_internals.storage_id(example.reshape(wanted)) == torch_internals.storage_id(
            example
        )


class _CopyingWhereNoViewFits(torch.overrides.TorchFunctionMode):
    """Export leaves out a `contiguous` before a `view` if it did nothing on the old device."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is _ATEN.view.default and not _is_a_view(*args):
            func = _ATEN.reshape.default
        return func(*args, **(kwargs or {}))


def _fused_again(module: GraphModule, ops: original.Original) -> GraphModule:
    with ir_context(), torch_internals.autocast_as(module.meta.get(guarded.AUTOCAST, {})):
        with _CopyingWhereNoViewFits():
            exported = exporting.export(module, instead=ops.run)
        result = api.compile(exported, **module.meta[options.KEY])
    result.meta[preconditions.KEY] = preconditions.of(module)
    result.training = module.training
    old = module.meta[REPORT]
    result.meta[REPORT] = dataclasses.replace(
        result.meta[REPORT], folded_bytes=old.folded_bytes, dropped_bytes=old.dropped_bytes
    )
    return result


def _result_here(node: Node) -> Any:
    """What an op that makes new tensors gives on the new device, given operands as recorded."""
    target: Any = node.target
    values = torch_internals.tree_leaves(node.meta.get("val"))
    is_aten = isinstance(target, OpOverload) and target.namespace == "aten"
    if not is_aten or target.is_view or effects.count_writes(node):
        return None
    if not any(map(torch_types.is_ordinary, values[:1])) or "unbacked_bindings" in node.meta:
        return None
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    with torch_internals.without_guards(values[0]), torch_internals.python_dispatcher():
        return target(*args, **kwargs)


def _restore_strides(node: Node, value: Any) -> None:
    """Has the node's users read a copy with the recorded strides, if `value` has others."""
    recorded = node.meta["val"]
    if torch_types.type_of(value, "") == torch_types.type_of(recorded, ""):
        return
    strides = list(map(torch_internals.example_size, recorded.stride()))
    order = sorted(range(recorded.dim()), key=lambda dim: -strides[dim])
    steps: list[tuple[Any, tuple[Any, ...]]] = [
        (_ATEN.permute.default, (order,)),
        (_ATEN.contiguous.default, ()),
        (_ATEN.permute.default, ([order.index(dim) for dim in range(len(order))],)),
    ]
    users = list(node.users)
    node.meta["val"] = value
    last = node
    for op, args in steps:
        with node.graph.inserting_after(last), torch_internals.without_guards(value):
            value = op(value, *args)
            last = node.graph.call_function(op, (last, *args))
            last.meta["val"] = value
    for user in users:
        user.replace_input_with(node, last)


def _with_recorded_strides(module: GraphModule) -> GraphModule:
    ops = original.find(module)
    for part in [part for part in module.modules() if isinstance(part, GraphModule)]:
        for node in list(part.graph.nodes):
            result = _result_here(node)
            if isinstance(result, torch.Tensor):
                _restore_strides(node, result)
            elif result is not None:
                node.meta["val"] = result
                for item in [user for user in node.users if user.target is operator.getitem]:
                    _restore_strides(item, result[item.args[1]])
        part.recompile()
    if ops is not None:
        ops.attach(module)
    return module


def for_its_device(module: GraphModule) -> GraphModule:
    if (ops := original.find(module)) is not None:
        try:
            return _fused_again(module, ops)
        except Exception as error:
            problem = errors.describe(error)
            _log.warning("the archive cannot be fused again, so it keeps its kernels: %s", problem)
    with ir_context():
        return _with_recorded_strides(module)
