"""A fused module's boundary: what happens to a call that is not like the one it was traced with.

| the call has | and gets |
|---|---|
| an input of another kind, dtype or rank, or another constant | an error that names the input |
| sizes or strides that a node from `insert-checks` stops | the original ops |
| a size of 1 inside the network, which only an op's own guard refuses | the original ops |
| a size of 0 or 1 for which the model's own Python gives another answer | an error |
| another autocast state, if that changes any op | the original ops, and a warning |
| another mode or default dtype, if that matters, or a folded weight that has changed | an error |

Once the graph has been edited, the original ops no longer stand for it, and each is an error.
"""

import functools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule
from torch.fx.graph import PythonCode

from fxmlir import torch_internals
from fxmlir.dialects.core.locks import cached_property
from fxmlir.freezing import watches
from fxmlir.frontend import autocast
from fxmlir.frontend.checks import BrokenAssumption
from fxmlir.runtime.kernel.signature import ArgumentError
from fxmlir.runtime.module import inputs, original, preconditions, source, standing_in, updates
from fxmlir.runtime.module.original import Original

AUTOCAST = "fxmlir_autocast"  # in a module's `meta`: the state that it was traced under
Matcher = Callable[..., bool]
_NO_ORIGINAL = (
    "its graph was edited after fusion or saved in format 1, so the ops from before fusion cannot "
    "run in its place"
)
_IS_NOT_ONE = re.compile(r"!= 1(?![\d.])|(?<![\d.])1 != ")


class FailedGuard(Exception):
    """One of export's. `Boundary.recover` decides what becomes of the call."""


RECOVERABLE = (BrokenAssumption, ArgumentError, FailedGuard)


class Boundary:
    """For one graph of one module. It reads `meta` late, since a deep copy sets that last."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.convention = torch_internals.CallingConvention(module.graph)
        self.inputs = inputs.Inputs(module.graph)
        self.matches_last: Matcher = lambda *values: False  # the last inputs to be checked
        self.has_preconditions = True  # until it is known not to
        self._accepted: dict[str, bool] = {}  # by the description of an autocast state

    @cached_property
    def original(self) -> Original | None:
        return original.find(self.module)

    @cached_property
    def assumed(self) -> preconditions.Preconditions:
        return preconditions.of(self.module)

    @cached_property
    def _checks(self) -> list[Callable[[GraphModule], None]]:
        """Each raises if a call could not be right, whatever its inputs."""
        module = self.module
        found: list[Callable[[GraphModule], None]] = []
        if (followed := source.of(module)) is not None and not followed.is_empty:
            found.append(followed.follow)
        found += [watch.check for watch in watches.of(module) if watch.names]
        if self.assumed.default_dtype is not None:
            found.append(self.assumed.default_dtype.check)
        if self.assumed.mode is not None and isinstance(module, HasMode):
            found.append(self.assumed.mode.check)
        self.has_preconditions = bool(found or module.meta.get(AUTOCAST))
        return found

    def check_preconditions(self) -> bool:
        """Returns whether the autocast state is known to change nothing, too."""
        for check in self._checks:
            check(self.module)
        if torch_internals.is_any_autocast_enabled() or self.module.meta.get(AUTOCAST):
            return self.accepts_autocast()
        return True

    def check(self, values: Sequence[Any]) -> None:
        """An edit may have changed what the graph takes, without changing its `meta["val"]`."""
        error = self.inputs.mismatch(values) if self.convention.is_exported else None
        if error is not None and (self.original or original.KEY not in self.module.meta):
            raise error
        for first, second in self.assumed.tied:
            if values[first] is not values[second]:
                problem = f"must be argument {first}, since both had one tensor as their example"
                raise self.inputs.error(second, f"{problem} when the program was exported")
        self._check_branches(values)

    def _check_branches(self, values: Sequence[Any]) -> None:
        for branch in self.assumed.deciding_branches:
            if not torch_internals.holds(branch, values):
                raise inputs.InputError(
                    "at these sizes the model's own Python takes a branch that was not traced; "
                    "compile it again with such inputs as the example, or use "
                    f'torch.compile(backend="fxmlir"). The trace is for {branch}'
                )

    def check_and_remember(self, guards: Callable[..., None] | None, values: Sequence[Any]) -> None:
        self.check(values)
        try:
            if guards is not None:
                guards(*values)
        except AssertionError as error:
            raise FailedGuard from error
        if not self.assumed.tied:
            self.matches_last = inputs.matcher(values)

    def accepts_autocast(self) -> bool:
        """As far as that is known without a call's arguments."""
        traced = self.module.meta.get(AUTOCAST)
        state = autocast.current()
        return traced in (None, state) or self._accepted.get(autocast.describe(state), False)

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
        if self.accepts_autocast():
            return False
        from fxmlir import options  # a loaded module starts sooner without pydantic

        states = self.module.meta[AUTOCAST], autocast.current()
        traced, now = map(autocast.describe, states)
        problem = f"this module was compiled with {traced}, and is called with {now}"
        if states[0] and self.module.meta.get(options.KEY, {}).get("freeze"):
            raise RuntimeError(f"{problem}; freeze=True has cast its weights for the former")
        if now not in self._accepted:
            self._accepted[now] = self._runs_alike(states, args, kwargs)
            if not self._accepted[now] and self.original:
                warnings.warn(f"{problem}, so its ops run unfused", stacklevel=2)
        if not self._accepted[now] and not self.original:
            raise RuntimeError(f"{problem}; {_NO_ORIGINAL}")
        return not self._accepted[now]

    def recover(self, error: Exception, args: Any, kwargs: Any) -> Any:
        """From one of `RECOVERABLE`."""
        if isinstance(error, FailedGuard):
            assert isinstance(error.__cause__, AssertionError)
            return self._after_failed_guard(error.__cause__, args, kwargs)
        if isinstance(error, ArgumentError):
            is_flat = not (self.convention.is_exported or kwargs)
            values = args if is_flat else self._flat_or_nothing(args, kwargs)
            if len(values) != len(self.inputs.names):
                raise error from None
            raise (self.inputs.blame(values, error) or error) from None
        if self.original is None:
            raise RuntimeError(f"{error}; {_NO_ORIGINAL}") from None
        return self.original.run(self.module, *args, **kwargs)

    def _after_failed_guard(self, error: AssertionError, args: Any, kwargs: Any) -> Any:
        """An op's fake implementation asks whether a size is 1, though the op takes any."""
        values = self.flatten(args, kwargs)
        if not _IS_NOT_ONE.search(str(error)):
            raise error from None
        conditions = torch_internals.input_conditions(self.module, values)
        if other := [c for c, holds in conditions if not holds and not _IS_NOT_ONE.search(c)]:
            raise AssertionError(torch_internals.GUARD_FAILED + other[0]) from None
        branches = self.assumed.branches
        is_same_graph = branches is not None and all(
            torch_internals.holds(branch, values) for branch in branches
        )
        if self.original is None or not is_same_graph:
            raise inputs.InputError(
                "at these sizes a dimension inside the model is 1, and its trace is for larger "
                f"ones; compile the model again with such inputs as the example. {error}"
            ) from None
        return self.original.run_unguarded(self.module, *args, **kwargs)

    def flatten(self, args: Any, kwargs: Any) -> Sequence[Any]:
        values = self.convention.flatten(args, kwargs)
        if self.assumed.minds_order and self.convention.has_other_order(args, kwargs):
            raise inputs.InputError(
                "the model's answer depends on the order of the keys in a dict, or of its "
                "keywords, and this call has another order than the example"
            )
        return values

    def _flat_or_nothing(self, args: Any, kwargs: Any) -> Sequence[Any]:
        """Nothing, for a call that does not have the structure of the traced one."""
        if self.convention.is_positional and not kwargs and len(args) == len(self.inputs.names):
            return args  # type: ignore[no-any-return]
        try:
            return self.flatten(args, kwargs)
        except ValueError:
            return ()

    def _traced(self, plain: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
        """Within another's trace, whose own guards cover the tensors."""
        if torch.compiler.is_dynamo_compiling():
            source.follow_under_dynamo(module)
        if self.inputs.constants and self.convention.is_positional and not kwargs:
            self.inputs.check_constants(args)
        if self.assumed.deciding_branches:
            self._check_branches(self.flatten(args, kwargs))
        return plain(module, *args, **kwargs)

    def around(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        """FX's own `forward`, with the checks before it and the recovery after it."""

        @functools.wraps(plain)
        def forward(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
            if torch_internals.is_tracing():
                return self._traced(plain, module, args, kwargs)
            self.check_preconditions()
            if self.convention.is_exported and (values := self._flat_or_nothing(args, kwargs)):
                self.check(values)
            if self.needs_original_for_autocast(args, kwargs):
                assert self.original is not None
                return self.original.run(module, *args, **kwargs)
            try:
                return plain(module, *args, **kwargs)
            except RECOVERABLE as error:
                return self.recover(error, args, kwargs)
            except AssertionError as error:
                if not str(error).startswith(torch_internals.GUARD_FAILED):
                    raise
                return self._after_failed_guard(error, args, kwargs)

        return forward


class HasMode:
    """A module whose `training` is the user's to set. That of an exported one means nothing."""


class GuardedModule(GraphModule):
    def recompile(self) -> PythonCode:
        code = super().recompile()
        boundary = Boundary(self)
        self.install(boundary)
        if boundary.convention.result_type is updates.WithUpdates:
            cls: Any = type(self)
            cls.forward = updates.applied_by(cls.forward)
            cls.__call__ = torch.nn.Module.__call__
        standing_in.take_its_calls(self)
        return code

    def install(self, boundary: Boundary) -> None:
        cls: Any = type(self)  # FX gives each instance a class of its own
        cls.forward = boundary.around(cls.forward)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        source.follow(self)
        return super().state_dict(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        source.follow(self)
        copy = super().__deepcopy__(memo)
        torch_internals.copy_persistence(self, copy)
        standing_in.attach_like(copy, self)
        return copy

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a module from fxmlir cannot be pickled; write it with fxmlir.save(module, file), "
            "and read it with fxmlir.load(file)"
        )


def bring_up_to_date(module: GraphModule) -> None:
    """Gives it its model's latest weights. Raises if one that was folded has changed."""
    source.follow(module)
    for watch in watches.of(module):
        watch.check(module)


@functools.cache
def _guarded(base: type) -> type:
    if issubclass(base, GuardedModule):
        return base
    if base is GraphModule:
        return GuardedModule
    return type(base.__name__, (GuardedModule, base), {})


def class_for(module: GraphModule) -> type:
    """The module's own class, with a boundary."""
    return _guarded(type(module).__mro__[1])  # the first is the instance's own
