"""A fused module's boundary: what happens to a call that is not like the one it was traced with.

| the call has | and gets |
|---|---|
| an input of another kind, dtype or rank, or another constant | an error that names the input |
| sizes or strides that a node of `frontend/checks.py` stops | the original ops |
| another autocast state, if that changes any op | the original ops, and a warning |

Once the graph has been edited, the original ops no longer stand for it: all three are errors.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule
from torch.fx.graph import PythonCode

from fxmlir import torch_internals
from fxmlir.dialects.locks import cached_property
from fxmlir.frontend import autocast
from fxmlir.frontend.checks import BrokenAssumption
from fxmlir.runtime import frozen, inputs, original
from fxmlir.runtime.original import Original
from fxmlir.runtime.signature import ArgumentError

AUTOCAST = "fxmlir_autocast"  # in a module's `meta`: the state that it was traced under
Matcher = Callable[..., bool]
RECOVERABLE = (BrokenAssumption, ArgumentError)
_EDITED = "its graph was edited after fusion, so the ops from before cannot run in its place"


class Boundary:
    """For one graph of one module. It reads `meta` late, since a deep copy sets that last."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.convention = torch_internals.CallingConvention(module.graph)
        self.inputs = inputs.Inputs(module.graph)
        self.passed: Matcher = lambda *values: False  # inputs like the last checked
        self.expects_autocast = True  # until it is known not to
        self._harmless: dict[str, bool] = {}  # by the description of an autocast state

    @cached_property
    def original(self) -> Original | None:
        return original.find(self.module)

    def check(self, values: Sequence[Any]) -> None:
        """An edit may have changed what the graph takes, without changing its `meta["val"]`."""
        error = self.inputs.mismatch(values) if self.convention.is_exported else None
        if error is not None and (self.original or original.KEY not in self.module.meta):
            raise error

    def check_and_remember(self, guards: Callable[..., None] | None, *values: Any) -> Matcher:
        self.check(values)
        if guards is not None:
            guards(*values)
        self.passed = passed = inputs.matcher(values)
        return passed

    def is_fine_with_autocast(self) -> bool:
        """As far as that is known without a call's arguments."""
        traced, state = self.module.meta.get(AUTOCAST), autocast.current()
        self.expects_autocast = bool(traced)
        return traced in (None, state) or self._harmless.get(autocast.describe(state), False)

    def _runs_alike(self, states: Sequence[autocast.State], args: Any, kwargs: Any) -> bool:
        """Whether the original ops dispatch the same in each state, on fake tensors."""
        traces = []
        try:
            ops = self.module.meta[original.KEY]
            for state in states:
                with torch_internals.dry_run(state) as steps:
                    ops.run(self.module, *args, **kwargs)
                traces.append(steps)
        except Exception:
            return False
        return traces[0] == traces[1]

    def needs_original_for_autocast(self, args: Any, kwargs: Any) -> bool:
        if self.is_fine_with_autocast():
            return False
        states = self.module.meta[AUTOCAST], autocast.current()
        traced, now = map(autocast.describe, states)
        problem = f"this module was compiled with {traced}, and is called with {now}"
        if now not in self._harmless:
            self._harmless[now] = self._runs_alike(states, args, kwargs)
            if not self._harmless[now] and self.original:
                warnings.warn(f"{problem}, so its ops run unfused", stacklevel=2)
        if not self._harmless[now] and not self.original:
            raise RuntimeError(f"{problem}; {_EDITED}")
        return not self._harmless[now]

    def recover(self, error: Exception, args: Any, kwargs: Any) -> Any:
        """From one of `RECOVERABLE`."""
        if isinstance(error, ArgumentError):
            is_flat = not (self.convention.is_exported or kwargs)
            values = args if is_flat else self.flatten(args, kwargs)
            named = len(values) == len(self.inputs.names) and self.inputs.blame(values, error)
            raise (named or error) from None
        if self.original is None:
            raise RuntimeError(f"{error}; {_EDITED}") from None
        return self.original.run(self.module, *args, **kwargs)

    def flatten(self, args: Any, kwargs: Any) -> Sequence[Any]:
        """Nothing, for a call that does not have the structure of the traced one."""
        if self.convention.is_positional and not kwargs and len(args) == len(self.inputs.names):
            return args  # type: ignore[no-any-return]
        try:
            return self.convention.flatten(args, kwargs)
        except ValueError:
            return ()

    def around(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def forward(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return plain(module, *args, **kwargs)
            frozen.check(module)
            if self.convention.is_exported and (values := self.flatten(args, kwargs)):
                self.check(values)
            if self.needs_original_for_autocast(args, kwargs):
                assert self.original is not None
                return self.original.run(module, *args, **kwargs)
            try:
                return plain(module, *args, **kwargs)
            except RECOVERABLE as error:
                return self.recover(error, args, kwargs)

        return forward


class GuardedModule(GraphModule):
    def recompile(self) -> PythonCode:
        code = super().recompile()
        self.install(Boundary(self))
        return code

    def install(self, boundary: Boundary) -> None:
        cls: Any = type(self)  # FX gives each instance a class of its own
        cls.forward = boundary.around(cls.forward)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a module from fxmlir cannot be pickled; write it with fxmlir.save(module, file), "
            "and read it with fxmlir.load(file)"
        )


@functools.cache
def _guarded(base: type) -> type:
    if issubclass(base, GuardedModule) or base is GraphModule:
        return base if issubclass(base, GuardedModule) else GuardedModule
    return type(base.__name__, (GuardedModule, base), {})


def class_for(module: GraphModule) -> type:
    """The module's own class, with a boundary."""
    return _guarded(type(module).__mro__[1])  # the first is the instance's own
