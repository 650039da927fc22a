"""The module that `compile` returns: an FX graph like any other, whose `forward` runs its plan.

That `forward` checks only inputs that are unlike the last. While torch is tracing, FX's own
`forward` runs instead. Each `recompile` plans the graph again, so it follows edits.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.fx import GraphModule

from fxmlir import torch_internals
from fxmlir.frontend import copies, modes
from fxmlir.report import REPORT, Report
from fxmlir.runtime.module import preconditions
from fxmlir.runtime.module.guarded import RECOVERABLE, Boundary, GuardedModule, HasMode
from fxmlir.runtime.plan.binding import Binding
from fxmlir.runtime.plan.planning import Plan, SoleRun, plan_of
from fxmlir.runtime.plan.runs import RunSite
from fxmlir.torch_internals import is_any_autocast_enabled, is_watched

Function = Callable[..., Any]

_STRICT = "fxmlir_strict"  # in a module's `meta`: its plan is verified, and must not fail
_FIRST_PLAN = "_fxmlir_first_plan"  # an attribute, until the module's first `recompile` takes it
_log = logging.getLogger("fxmlir")


def _add_to_report(module: GraphModule, plan: Plan) -> None:
    meta = getattr(module, "meta", {})  # a deep copy sets it last
    if REPORT in meta:
        meta[REPORT] = dataclasses.replace(meta[REPORT], host_steps=plan.host_steps)


def _log_report(module: GraphModule) -> None:
    if (report := module.meta.get(REPORT)) is not None:
        _log.debug("%s", report, extra={"report": report})


@dataclasses.dataclass(frozen=True, slots=True)
class _LastCall:
    """Of a plan that is one run. Inputs of the same types need only its native call again."""

    matches: Callable[..., bool]
    run: SoleRun
    binding: Binding
    sizes: list[Any]  # what the registers between the inputs and the results held

    @classmethod
    def after(
        cls, run: SoleRun, matches: Callable[..., bool], args: Sequence[Any], registers: list[Any]
    ) -> Self | None:
        if not matches(*args):
            return None
        integers = tuple(run.read_integers(registers))
        binding = run.site.binding_for(integers, run.pick_tensors([*args]))
        return cls(matches, run, binding, registers[run.sizes]) if binding else None


def _methods(
    owner: GraphModule, plan: Plan, boundary: Boundary, plain: Function
) -> tuple[Function, Function]:
    """`forward`, and a `__call__` that skips `Module.__call__` while that has nothing to do."""
    table = plan.table
    convention = boundary.convention
    positional_count = len(boundary.inputs.names) if convention.is_positional else None
    build_result = convention.result_builder()
    hooks = torch_internals.call_hooks(owner)
    attributes = vars(owner)
    sole = plan.sole_run
    last: _LastCall | None = None

    def run(module: GraphModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal last
        may_differ = boundary.has_preconditions or is_any_autocast_enabled()
        if may_differ and not boundary.check_preconditions():
            return plain(module, *args, **kwargs)
        is_flat = len(args) == positional_count and not kwargs
        inputs = args if is_flat else boundary.flatten(args, kwargs)
        try:
            if not boundary.matches_last(*inputs):
                guards = getattr(module, torch_internals.GUARDS) if plan.omits_guards else None
                boundary.check_and_remember(guards, inputs)
            registers = [module, *inputs, *table.blank]
            result = build_result(table.run(registers))
        except RECOVERABLE as error:
            return boundary.recover(error, args, kwargs)
        if sole and is_flat and not may_differ:
            last = _LastCall.after(sole, boundary.matches_last, args, registers)
        return result

    @functools.wraps(plain)
    def forward(module: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
        if is_watched():
            return plain(module, *args, **kwargs)
        return run(module, args, kwargs)

    def call(module: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
        if is_watched() or any(hooks) or "forward" in attributes:
            return torch.nn.Module.__call__(module, *args, **kwargs)
        if kwargs or len(args) != positional_count:
            return module.forward(*args, **kwargs)
        known = last
        if not known or not known.matches(*args) or is_any_autocast_enabled():
            return run(module, args, kwargs)
        results = known.binding.execute(tensors := known.run.pick_tensors([*args]))
        if type(results) is not tuple:  # the native call has stopped
            try:
                results = tuple(known.run.site.take_over(known.binding, tensors, *results))
            except RECOVERABLE as error:
                return boundary.recover(error, args, {})
        if not known.run.gives_result:
            results = table.read_result([module, *args, *known.sizes, *results])
        return build_result(results)

    return forward, call


class CompiledModule(GuardedModule, HasMode):
    native_runs: Sequence[RunSite]

    def install(self, boundary: Boundary) -> None:
        super().install(boundary)
        if _FIRST_PLAN in vars(self):
            plan = vars(self).pop(_FIRST_PLAN)
        else:
            plan = plan_of(self, strict=getattr(self, "meta", {}).get(_STRICT, False))
        cls: Any = type(self)
        cls.native_runs = plan.runs if plan else ()
        if plan is not None:
            cls.forward, cls.__call__ = _methods(self, plan, boundary, cls.forward)
            _add_to_report(self, plan)

    def train(self, mode: bool = True) -> Self:
        """Sets only the flag. If the model would compute something else, a call then raises."""
        fused = self.meta.get(REPORT, Report()).training_nodes
        if not mode and (nodes := fused or modes.training_nodes(self)):
            raise RuntimeError(
                f"this module was compiled in training mode, and eval() cannot change its node "
                f"'{nodes[0]}'; call eval() on the model, and then compile it"
            )
        for module in self.modules():
            module.training = mode
        return self


def with_plan(
    module: GraphModule, plan: Plan | None, *, strict: bool, is_training: bool = False
) -> GraphModule:
    """An exported module as a `CompiledModule`, without the hooks that export gave it.

    It starts in the mode that it needs and, if it needs neither, as `is_training` says.
    """
    result: GraphModule = copies.shallow_copy(module, CompiledModule)
    for name in ("train", "eval"):  # export's own, which raise
        vars(result).pop(name, None)
    result.meta[_STRICT] = strict
    result.meta.setdefault(REPORT, Report())
    if (mode := preconditions.of(module).mode) is not None:
        is_training = mode.is_training
    result.training = is_training
    vars(result)[_FIRST_PLAN] = plan
    result.graph = module.graph  # which recompiles it
    torch_internals.drop_call_hooks(result)  # its own `forward` checks the inputs
    torch_internals.make_guards_thread_safe(result)
    _log_report(result)
    return result


def planned(module: GraphModule, *, strict: bool = True) -> GraphModule:
    """Likewise for a module that has no plan yet."""
    return with_plan(module, plan_of(module, strict=strict), strict=strict)


def boxed(module: GraphModule, plan: Plan | None) -> Callable[[list[Any]], Any]:
    """A graph of AOTAutograd's, as that likes to call one: it empties the list of its inputs."""
    if plan is not None:
        _add_to_report(module, plan)
    _log_report(module)

    def run(args: list[Any]) -> Any:
        if is_any_autocast_enabled():  # the graph has its casts, whatever the state is by now
            with torch_internals.without_autocast():
                return run(args)
        if plan is None or is_watched():
            return module.forward(*args)
        registers = [module, *args, *plan.table.blank]
        args.clear()
        return plan.table.run(registers)

    return run
