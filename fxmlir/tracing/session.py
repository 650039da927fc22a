"""One export, which watches what the call does to Python state and then undoes it."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from fxmlir import torch_internals
from fxmlir.frontend import metadata, strides
from fxmlir.runtime.module.updates import Places, WithUpdates
from fxmlir.tracing import state
from fxmlir.tracing.branches import Branches
from fxmlir.tracing.reach import Reach
from fxmlir.tracing.real_tensors import RealTensors
from fxmlir.tracing.state import Change, Snapshot

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Session:
    module: torch.nn.Module
    function: Callable[..., Any]  # that the module stands for
    # Changes the inputs within the trace, where they are fake.
    rearrange: Callable[[Inputs], Inputs] = lambda inputs: inputs
    # Takes the session and the outputs at the call's end. Gives what the graph returns.
    finish: Callable[["Session", Any], Any] = lambda session, outputs: outputs
    leaves: Collection[str] = ()  # the names of the changes that the graph is to make

    places: Places = field(default_factory=lambda: Places({}))  # of those
    changes: list[Change] = field(default_factory=list)  # of the last call, that no graph can keep
    real_tensors: RealTensors = field(default_factory=RealTensors)
    branches: Branches = field(default_factory=Branches)
    _depth: int = 0

    def reach(self) -> Reach:
        return Reach({(("attribute", "self"),): self.function})

    def start_call(self, inputs: Inputs) -> None:
        self._reach = self.reach()
        self._state = Snapshot(self._reach.holders)
        self._arguments = Snapshot(Reach({(): inputs}).holders)

    def end_call(self, outputs: Any) -> Any:
        """The outputs, with the changes to the arguments."""
        names = list(inspect.signature(self.module.forward).parameters)
        updates = state.as_updates(self._arguments.changes(), names)
        modules = [module for _, module in self._reach.modules]
        changes = self._state.changes()
        left = {state.as_left_value(c): c for c in changes if str(c) in self.leaves}
        self.places = Places({u: (c.holder.target, c.key) for u, c in left.items()})
        updates += [(update, change.new) for update, change in left.items()]
        if updates:
            outputs = WithUpdates(outputs, dict(updates))
        self.changes, outputs = state.write_assigned_buffers(changes, modules, outputs)
        return outputs

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        """Both hooks run while export has its fake tensors in the module."""
        thread = threading.get_ident()

        def before(module: Any, args: Any, kwargs: Any) -> Inputs | None:
            if threading.get_ident() != thread:
                return None
            self._depth += 1
            if self._depth > 1:
                return None
            inputs = self.rearrange((args, kwargs))
            self.pristine: Inputs = torch_internals.tree_map(lambda x: x, inputs)
            self.start_call(inputs)
            self.branches.is_in_model = True
            return inputs

        def after(module: Any, args: Any, outputs: Any) -> Any:
            if threading.get_ident() != thread:
                return None
            if self._depth == 1:
                self.branches.is_in_model = False
                outputs = self.finish(self, self.end_call(outputs))
            self._depth -= 1
            return outputs

        with (
            self.module.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
            self.module.register_forward_hook(after),
        ):
            yield

    def export(self, inputs: Inputs, dynamic_shapes: Any, reach: Reach) -> ExportedProgram:
        snapshot = Snapshot(reach.holders)
        try:
            with (
                self._hooked(),
                torch_internals.annotating_only_this_thread(),
                self.real_tensors.watching(),
                strides.KeepContiguous(),
                metadata.WatchMetadata(),
                self.branches.noting(),
            ):
                return torch.export.export(self.module, *inputs, dynamic_shapes=dynamic_shapes)
        finally:
            snapshot.restore()
