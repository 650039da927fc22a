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
from torch.export.graph_signature import InputKind

from fxmlir import torch_internals


class Branches(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_in_model = False  # its `forward` is running, and no op is
        self._outcomes: dict[Any, bool] = {}  # by the sympy expression

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        was_in_model = self.is_in_model
        self.is_in_model = False
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.is_in_model = was_in_model

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Other threads see the patch too, and it does nothing there."""
        decide = torch.SymBool.__bool__
        thread = threading.get_ident()

        def noted(condition: Any) -> bool:
            outcome = bool(decide(condition))
            if self.is_in_model and threading.get_ident() == thread:
                self._outcomes[torch_internals.sympy_of(condition)] = outcome
            return outcome

        with mock.patch.object(torch.SymBool, "__bool__", noted), self:
            yield

    def as_source(self, exported: ExportedProgram) -> tuple[str, ...] | None:
        """What must hold of the flat inputs, `args`. None, if those do not give a symbol."""
        nodes = exported.graph.find_nodes(op="placeholder")
        specs = exported.graph_signature.input_specs
        inputs = [n for n, s in zip(nodes, specs, strict=True) if s.kind is InputKind.USER_INPUT]
        names = {}
        for at, node in enumerate(inputs):
            value = node.meta.get("val")
            sizes = {f"args[{at}]": value}
            if isinstance(value, torch.Tensor):
                sizes = {f"args[{at}].shape[{dim}]": n for dim, n in enumerate(value.shape)}
            for name, size in sizes.items():
                if isinstance(size, torch.SymInt):
                    names[torch_internals.sympy_of(size)] = name
        found = []
        for condition, outcome in self._outcomes.items():
            if not condition.free_symbols <= names.keys():
                return None
            if condition.free_symbols:
                found.append(f"({torch_internals.as_python(condition, names)}) == {outcome}")
        return tuple(found)
