"""Watches the tensors that export leaves real: those that are no input, parameter or buffer.

Export records each op on one, but it also really runs `count += 1`, and takes `count.item()` for a
constant.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxmlir import torch_internals
from fxmlir.tracing.state import DroppedState

_WRITES = re.compile(r"[a-z]\w*[a-z0-9]_(\.\w+)?|__i(?!n|ter)[a-z]+__|__setitem__")
_READS = frozenset({"item", "tolist", "__bool__", "__int__", "__index__", "__float__"})
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _is_real(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter)


class RealTensors(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._written: dict[int, torch.Tensor] = {}
        self._read: dict[int, torch.Tensor] = {}  # as Python numbers
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def may_hide_state(self) -> bool:
        """Whether a number in the graph may come from a tensor that the call writes."""
        return bool(self._written and self._read)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if args and _is_real(args[0]) and _WRITES.fullmatch(name):
            self._note_write(*args)
        result = func(*args, **(kwargs or {}))
        if name in _READS and not isinstance(result, _SYMBOLS):
            self._read[id(args[0])] = args[0]
        return result

    def _note_write(self, x: torch.Tensor, *operands: Any) -> None:
        if torch_internals.is_wrapped(x):  # by `vmap`, around a tensor that is traced
            return
        self._written[id(x)] = x
        is_traced = any(isinstance(operand, torch_internals.FakeTensor) for operand in operands)
        if not is_traced and id(x) not in self._saved:
            with torch_internals.outside_any_trace():
                self._saved[id(x)] = x, x.detach().clone()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Undoes the writes at its end."""
        try:
            with self:
                yield
        finally:
            for x, before in reversed(self._saved.values()):
                with torch.inference_mode(x.is_inference()), torch.no_grad():
                    x.copy_(before)
        if self._read.keys() & self._written.keys():
            raise DroppedState("the call reads a Python number from a tensor that it writes")
