"""A run's `init`: copies of its frozen weights, laid out as oneDNN wants them on this machine."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxmlir import torch_internals
from fxmlir.backends.executor import symbols
from fxmlir.backends.executor.arguments import Packed
from fxmlir.runtime.weights.frozen import Watch


def _delete(handles: Mapping[Packed, int]) -> None:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)
    for handle in handles.values():
        prototype(symbols.address("aoti_torch_delete_tensor_object"))(handle)


class PackedWeights:
    """`wanted` names each weight by its position among the run's operands."""

    def __init__(self, wanted: Sequence[Packed], operands: Sequence[Any]) -> None:
        self._positions = [recipe.weight.position for recipe in wanted]
        self.handles: dict[Packed, int] = {}
        weakref.finalize(self, _delete, self.handles).atexit = False
        for recipe, position in zip(wanted, self._positions, strict=True):
            pack = getattr(torch.ops.mkldnn, recipe.function)
            with torch.no_grad(), torch_internals.without_autocast():
                copy = pack(operands[position].detach().contiguous(), *recipe.options)
            symbols.new_handle(copy, ctypes.addressof(handle := ctypes.c_uint64()))
            self.handles[recipe] = handle.value
        self._watch = Watch({str(n): operands[at] for n, at in enumerate(self._positions)})

    def are_of(self, operands: Sequence[Any]) -> bool:
        return self._watch.holds([operands[at] for at in self._positions])
