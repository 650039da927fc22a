"""What fusion left: in torch's profile of a call, and in the reports of `torch.compile`."""

import contextlib
import logging
from collections import Counter

import torch

from fxmlir.passes.decompose.policy import NATIVE_OPS, family

# These move no data. Ops nested in a matmul, an attention or the like belong to that kernel.
_FREE = (
    "empty",
    "new_empty",
    "resize_",
    "set_",
    "_assert",
    "item",
    "_local_scalar",
    "result_type",
    "_unsafe_view",
    "lift_fresh",
    "detach_",
    "sym_",
)
_NOT_OURS = NATIVE_OPS.keys() - {"allocation"}


def _works(event):
    """Whether an event is an ATen op that, itself or through others, computes or copies."""
    name = event.name.removeprefix("aten::")
    if name == event.name or family(f"aten.{name}") in _NOT_OURS or name.startswith(_FREE):
        return False
    packet = getattr(torch.ops.aten, name)
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    if any(op.is_view for op in overloads) or name in ("dropout", "type_as"):
        return any(map(_works, event.cpu_children))
    return True


def fusible_ops(function, *inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*inputs)
    return Counter(e.name for e in profile.events() if e.cpu_parent is None and _works(e))


@contextlib.contextmanager
def reports():
    found, logger, handler = [], logging.getLogger("fxmlir"), logging.Handler()
    handler.addFilter(lambda record: hasattr(record, "report"))
    handler.emit = lambda record: found.append(record.report)
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield found
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
