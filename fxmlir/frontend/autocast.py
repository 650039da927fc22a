"""The autocast state that a graph was traced under. Export keeps only the blocks inside it."""

import torch
from torch.fx import GraphModule, Node

from fxmlir.frontend import effects
from fxmlir.torch_internals import OpOverload

State = dict[str, str]  # for each kind of device on which it is on, the name of its dtype

_DEVICES = ("cpu", "cuda")
# On every device, autocast gives these its dtype.
_LOWERED = ("linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "conv3d")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def current() -> State:
    enabled = filter(torch.is_autocast_enabled, _DEVICES)
    return {device: _name(torch.get_autocast_dtype(device)) for device in enabled}


def describe(state: State) -> str:
    return " and ".join(f"{dtype} autocast on {d}" for d, dtype in state.items()) or "no autocast"


def of_graph(root: GraphModule) -> State:
    """What its products of float32 operands show and, where it has none, the current state."""
    values = [x for n in root.graph.nodes if isinstance(x := n.meta.get("val"), torch.Tensor)]
    devices = {value.device.type for value in values}
    state = {device: dtype for device, dtype in current().items() if device in devices}
    for node in root.graph.nodes:
        if isinstance(node.target, OpOverload) and effects.name_of(node.target) in _LOWERED:
            result, *operands = (n.meta.get("val") for n in (node, *node.all_input_nodes))
            in_float32 = any(getattr(x, "dtype", None) is torch.float32 for x in operands)
            if in_float32 and isinstance(result, torch.Tensor) and result.device.type in _DEVICES:
                state.pop(result.device.type, None)
                if result.dtype in (torch.float16, torch.bfloat16):
                    state[result.device.type] = _name(result.dtype)
    return state


def inside(node: Node, state: State) -> State:
    """The state in which a node runs its bodies."""
    if not effects.is_call_of(node.target, "wrap_with_autocast"):
        return state
    device, dtype, enabled = node.args[:3]
    assert isinstance(device, str)
    rest = {other: name for other, name in state.items() if other != device}
    usual = state.get(device) or _name(torch.get_autocast_dtype(device))
    chosen = _name(dtype) if isinstance(dtype, torch.dtype) else usual
    return rest | {device: chosen} if enabled else rest
