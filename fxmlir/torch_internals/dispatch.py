"""Ops, their kernels, and the modes and autocast state under which they run."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fxmlir.torch_internals.trees import tree_leaves, tree_map

without_dispatch_modes = _disable_current_modes
without_function_modes = torch._C.DisableTorchFunction
is_profiling = torch._C._autograd._profiler_enabled
IS_PROFILING = "_ZN5torch8profiler4impl15profilerEnabledEv"  # the same, in libtorch_cpu
below_autograd = torch._C._AutoDispatchBelowAutograd
python_dispatcher = enable_python_dispatcher  # which C++ kernels need for symbolic sizes
is_transforming = torch._C._are_functorch_transforms_active
without_autocast = torch._C._DisableAutocast
is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def has_tangents() -> bool:
    """Whether forward-mode autograd is on. Nothing that a guard checks shows a tensor's tangent."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_tracing() -> bool:
    """Whether Dynamo or export is tracing the caller. `is_compiling` is true in every thread."""
    if torch.compiler.is_dynamo_compiling():
        return True
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return torch.compiler.is_compiling() and fake_mode is not None


@contextlib.contextmanager
def outside_any_trace() -> Iterator[None]:
    """For work on real tensors that no mode of this thread may see."""
    pre_dispatch = torch._C.DispatchKeySet(torch._C.DispatchKey.PreDispatch)
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_function_modes())
        stack.enter_context(torch._C._ExcludeDispatchKeyGuard(pre_dispatch))
        stack.enter_context(torch._C._DisableTorchDispatch())
        yield


def is_watched() -> bool:
    """Whether a tracer or forward-mode autograd needs to see every op."""
    if torch.compiler.is_compiling() and is_tracing():
        return True
    return torch.autograd.forward_ad._current_level >= 0


def schema(op: OpOverload) -> Any:
    return op._schema


def is_dispatched(op: OpOverload) -> bool:
    return bool(torch._C._dispatch_has_kernel(op.name()))


def runs_in_cpp(op: OpOverload, device: str) -> bool:
    """Whether the kernel that the dispatcher picks for this type of device is there, in C++."""
    if not is_dispatched(op):
        return False
    keys = [device.upper()]
    keys += ["CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd"]
    keys += ["CompositeImplicitAutograd"]
    key = next((key for key in keys if has_kernel(op.name(), key)), None)
    prefix = op.name().replace("::", "/")
    in_python = {f"{prefix}/{key}", f"{prefix}/"} & torch.library._impls
    return key is not None and not in_python


def touches_files(op: OpOverload) -> bool:
    """Whether it takes a string that names a file, as `aten.from_file` and `aten.save` do."""
    strings = (a.name for a in op._schema.arguments if re.search(r"\b(str|Any)\b", str(a.type)))
    is_path = re.compile(r"file|path|folder|fname|dir(s|ectory|name)?(_|$)", re.IGNORECASE).search
    return op.namespace == "debugprims" or any(map(is_path, strings))


def default_overload(op: Any) -> Any:
    """The overload that a packet, or a function under `torch.library.custom_op`, stands for."""
    if isinstance(op, OpOverloadPacket):
        return getattr(op, "default", op)
    return getattr(op, "_opoverload", op)


def direct(op: Any) -> Any:
    """The callable under an op's Python wrapper."""
    return op._op if type(op) is OpOverload else op


def is_composite(op: OpOverload) -> bool:
    """Whether eager runs it as other ops."""
    return bool(op._can_decompose())


def decompositions(op: OpOverload) -> list[Callable[..., Any]]:
    """The ways to run it as other ops. Eager's own comes first, since it has eager's roundings."""
    own = [op.decompose] if is_composite(op) else []
    return own + ([decomposition_table[op]] if op in decomposition_table else [])


def is_intercepted() -> bool:
    """Whether a mode or a functorch transform is watching ops."""
    watching = torch._C._len_torch_dispatch_stack() or is_transforming()
    return bool(watching) or torch._C._get_tracing_state() is not None


def nn_function(name: str, *default: Any) -> Any:
    """What `torch.nn.functional` calls for an op."""
    return getattr(torch._C._nn, name, *default)


def has_kernel(qualified_name: str, dispatch_key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(qualified_name, dispatch_key))


def register_fake(library: torch.library.Library, name: str, fake: Callable[..., Any]) -> None:
    """`torch.library.register_fake`, less its search of every module's file for the caller's."""
    entry = torch._library.simple_registry.singleton.find(f"{library.ns}::{name}")
    entry.fake_impl.register(fake, "fxmlir", lib=library, allow_override=True)


def defining_file(name: str) -> str | None:
    """The Python file that makes an op such as `mylib.norm.default` known, if one does."""
    namespace, op, overload = name.split(".")
    qualified = f"{namespace}::{op}" + ("" if overload == "default" else f".{overload}")
    custom = torch._library.custom_ops.OPDEFS.get(qualified)
    if code := custom and getattr(inspect.unwrap(custom._init_fn), "__code__", None):
        return str(code.co_filename)
    # An op from C++ is loaded by the package that registers its fake kernel.
    fake = torch._library.simple_registry.singleton.find(qualified).fake_impl.kernel
    places = re.findall(r"debug: registered at (.*)", torch._C._dispatch_dump(qualified))
    files = (place.rpartition(":")[0] for place in [*places, fake.source if fake else ""])
    return next((file for file in files if file.endswith((".py", ">"))), None)


def has_autocast_rule(op: OpOverload, device: str) -> bool:
    return has_kernel(op.name(), f"Autocast{device.upper()}")


@contextlib.contextmanager
def autocast_as(state: Mapping[str, str]) -> Iterator[None]:
    """Exactly this state. `torch.autocast` would refuse one for a device that is not there."""
    devices = ("cpu", "cuda")
    before = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices]
    was_caching = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)  # or it would keep a weight's fake conversion
        for device, _, usual in before:
            torch.set_autocast_enabled(device, device in state)
            torch.set_autocast_dtype(device, getattr(torch, state.get(device, ""), usual))
        yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)
        for device, enabled, dtype in before:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


@dataclass(frozen=True)
class Step:
    """One op, as the dispatcher sent it to a back end."""

    op: Any
    dtypes: list[torch.dtype]  # of its operands and then of its results
    first: Any = field(compare=False)  # argument


@contextlib.contextmanager
def dry_run(autocast: Mapping[str, str]) -> Iterator[list[Step]]:
    """Lists the ops that run within it, and runs them on fake tensors in place of any real ones."""
    steps: list[Step] = []
    mode = FakeTensorMode()

    def fake(x: Any) -> Any:
        is_real = isinstance(x, torch.Tensor) and getattr(x, "fake_mode", None) is not mode
        return mode.from_tensor(x) if is_real else x

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*tree_map(fake, args), **tree_map(fake, kwargs or {}))
            tensors = filter(torch.is_tensor, tree_leaves((args, kwargs, result)))
            if func.namespace != "prim":  # queries, such as for a device
                steps.append(Step(func, [x.dtype for x in tensors], args[0] if args else None))
            return result

    with without_dispatch_modes(), autocast_as(autocast), mode, Recorder():  # type: ignore[no-untyped-call]
        yield steps
