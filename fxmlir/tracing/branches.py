"""Notes the conditions on dynamic sizes by which a model's own Python chooses what to do.

Export's guards mix those with what an op's fake implementation asks, such as whether an image is
1 pixel wide. Only the model's own change which ops a graph has.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from fxmlir import torch_internals
from fxmlir.tracing import signatures

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Branches(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_in_model = False  # its `forward` is running, and no op is
        self._outcomes: dict[Any, bool] = {}  # by the sympy expression
        self._thread = threading.get_ident()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        was_in_model = self.is_in_model
        self.is_in_model = False
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.is_in_model = was_in_model

    def _is_noting(self) -> bool:
        return self.is_in_model and threading.get_ident() == self._thread

    def _noted_decision(self) -> Callable[[Any], bool]:
        decide = torch.SymBool.__bool__

        def noted(condition: Any) -> bool:
            outcome = bool(decide(condition))
            if self._is_noting():
                self._outcomes[torch_internals.sympy_of(condition)] = outcome
            return outcome

        return noted

    def _noted_comparison(self, method: str) -> Callable[[Any, Any], Any]:
        """Sizes are positive to sympy, so `size == 0` is false before anything decides on it."""
        compare = getattr(torch.SymInt, f"__{method}__")

        def noted(size: torch.SymInt, other: Any) -> Any:
            result = compare(size, other)
            if self._is_noting() and isinstance(other, int | torch.SymInt):
                outcome = result if isinstance(result, bool) else torch_internals.sympy_of(result)
                if outcome in (True, False):
                    self._outcomes[torch_internals.comparison(size, method, other)] = bool(outcome)
            return result

        return noted

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Other threads see the patches too, and they do nothing there."""
        comparisons: Any = {f"__{name}__": self._noted_comparison(name) for name in _COMPARISONS}
        with (
            mock.patch.object(torch.SymBool, "__bool__", self._noted_decision()),
            mock.patch.multiple(torch.SymInt, **comparisons),
            self,
        ):
            yield

    def as_source(self, exported: ExportedProgram) -> tuple[tuple[str, ...], bool]:
        """What must hold of the flat inputs, `args`, and whether those can express all of it."""
        names = {}
        for at, node in enumerate(signatures.user_inputs(exported)):
            value = node.meta.get("val")
            sizes = {f"args[{at}]": value}
            if isinstance(value, torch.Tensor):
                sizes = {f"args[{at}].shape[{dim}]": n for dim, n in enumerate(value.shape)}
            for name, size in sizes.items():
                if isinstance(size, torch.SymInt):
                    names[torch_internals.sympy_of(size)] = name
        known = [c for c in self._outcomes if c.free_symbols <= names.keys()]
        found = (
            f"({torch_internals.as_python(condition, names)}) == {self._outcomes[condition]}"
            for condition in known
            if condition.free_symbols
        )
        return tuple(dict.fromkeys(found)), len(known) == len(self._outcomes)
