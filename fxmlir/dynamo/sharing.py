"""Calls whose inputs share memory in a way that the examples did not.

    def step(a, b):
        a.mul_(2)
        return a + b

AOTAutograd traces this as `2 * a + b`, unless its examples overlap, and Dynamo does not guard that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxmlir import torch_internals, torch_types
from fxmlir.frontend import overlap


def _overlaps(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int, int]]:
    """For each that overlaps another: its position, its storage's first, and the bytes between."""
    if len(set(map(torch.Tensor.untyped_storage, tensors))) == len(tensors):
        return []
    storages = list(map(torch_internals.storage_id, tensors))
    starts = [int(x.storage_offset()) * x.element_size() for x in tensors]
    spans = [
        overlap.span(x, (storage << 64) + start)
        for x, storage, start in zip(tensors, storages, starts, strict=True)
    ]
    firsts: dict[int, int] = {}
    found = []
    for at in sorted(overlap.overlapping(spans, range(len(spans)))):
        first = firsts.setdefault(storages[at], at)
        found.append((at, first, starts[at] - starts[first]))
    return found


def guarded(
    function: Callable[..., Any], graph: GraphModule, examples: Sequence[Any]
) -> Callable[..., Any]:
    """For a function that writes to an input. Any other call runs Dynamo's graph as it is."""
    positions = [at for at, x in enumerate(examples) if torch_types.is_ordinary(x)]
    traced = _overlaps([examples[at] for at in positions])

    def call(*args: Any) -> Any:
        is_as_traced = _overlaps([args[at] for at in positions]) == traced
        return function(*args) if is_as_traced else graph(*args)

    return call
