"""Symbolic sizes, fake tensors, and tracing with them."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fxmlir.torch_internals.dispatch import python_dispatcher


def sympy_of(size: torch.SymInt) -> Any:
    return size.node.expr


def comparison(size: torch.SymInt, relation: str, other: torch.SymInt | int) -> Any:
    """A sympy expression that is left unsimplified. `relation` is such as "eq" or "lt"."""
    import sympy

    bound = sympy_of(other) if isinstance(other, torch.SymInt) else int(other)
    return sympy.Rel(sympy_of(size), bound, relation, evaluate=False)


def as_python(expression: Any, names: Mapping[Any, str]) -> str:
    """Source for a sympy expression, given source for each symbol. `holds` can evaluate it."""
    import sympy
    from torch.utils._sympy.printers import PythonPrinter

    named = {s: sympy.Symbol(names[s], integer=True) for s in expression.free_symbols}
    return str(PythonPrinter().doprint(expression.xreplace(named)))


def holds(condition: str, args: Sequence[Any]) -> bool:
    """It imports sympy only for the rare condition that needs a function of that module's."""
    with contextlib.suppress(NameError):
        return bool(eval(condition, {"math": math, "torch": torch, "args": args}))
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    return bool(eval(condition, {**SYMPY_INTERP, "args": args}))


def symbol_facts(size: torch.SymInt, symbol: Any) -> tuple[Any, Any, Any]:
    """The lower bound, upper bound and example value of a sympy symbol; each may be unknown."""
    env: Any = size.node.shape_env
    bounds = env.var_to_range.get(symbol)
    examples = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
    return getattr(bounds, "lower", None), getattr(bounds, "upper", None), examples.get(symbol)


def example_size(size: Any) -> Any:
    """What a symbolic size was when its graph was traced. Anything else is itself."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


@contextlib.contextmanager
def without_guards(value: torch.Tensor) -> Iterator[None]:
    """Enters a fake tensor's mode, and leaves its symbols as free as they were."""
    mode: Any = cast(Any, value).fake_mode
    with mode, mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext():
        yield


def without_new_symbols(value: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """A size that depends on data, if one is made within it, is not left for a node to bind."""
    env = cast(Any, value).fake_mode.shape_env
    return env.ignore_fresh_unbacked_symbols() if env else contextlib.nullcontext()


def dynamic_int(value: int) -> Any:
    """An integer input that a `ShapesCollection` can tell from an equal one."""
    return torch.export.dynamic_shapes._IntWrapper(value)


def symbolic_mode(names: Sequence[str]) -> tuple[FakeTensorMode, dict[str, torch.SymInt]]:
    """A private fake mode, with sizes of unknown value. A guard on one of them raises."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv, constrain_range

    env = ShapeEnv() if names else None
    sizes = {}
    if env is not None:
        with env.ignore_fresh_unbacked_symbols():
            sizes = {name: env.create_unbacked_symint() for name in names}
        for size in sizes.values():
            constrain_range(size, min=2, max=None)  # as export assumes
    return FakeTensorMode(shape_env=env), sizes


def trace(
    function: Callable[..., Any], fakes: Sequence[torch.Tensor], *, is_composite: bool
) -> torch.fx.GraphModule:
    """Its ATen ops, as export records them if `is_composite`, and otherwise as AOTAutograd does.

    The fake mode must be active. It is a trace of its own, even during one of Dynamo's.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch._guards.tracing(None), python_dispatcher():
        return make_fx(function, pre_dispatch=is_composite)(*fakes)
