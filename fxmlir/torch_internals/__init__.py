"""Every private name of torch that fxmlir uses, so that a new release breaks one package.

Those of AOTAutograd and Inductor are in `compilers`, and those of CUDA in `cuda`.
"""

import contextlib
import copy
import ctypes
import functools
import inspect
import operator
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast
from unittest import mock

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.export import _unlift
from torch.fx import _pytree as fx_pytree
from torch.nn.modules import module as _module
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

tree_map, tree_leaves, tree_flatten = _pytree.tree_map, _pytree.tree_leaves, _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
is_copy_on_write: Callable[[torch.Tensor], bool] = cast(Any, torch._C)._is_cow_tensor
without_dispatch_modes = _disable_current_modes
without_function_modes = torch._C.DisableTorchFunction
is_profiling = torch._C._autograd._profiler_enabled
below_autograd = torch._C._AutoDispatchBelowAutograd
python_dispatcher = enable_python_dispatcher  # which C++ kernels need for symbolic sizes
is_transforming = torch._C._are_functorch_transforms_active
without_autocast = torch._C._DisableAutocast
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
GUARD_FAILED = "Guard failed: "  # how the message of an exported graph's guard starts
GUARDS = "_guards_fn"  # the submodule with which an exported graph checks its inputs

_guards: Any = torch._C._dynamo.guards
# Faster than the public functions by skipping the dispatcher.
empty_strided_cpu: Callable[..., torch.Tensor] = _guards._empty_strided_cpu
empty_strided_cuda: Callable[..., torch.Tensor] = _guards._empty_strided_cuda
# Of a tensor, sizes, strides and an offset: a view that autograd does not know of.
reinterpret: Callable[..., torch.Tensor] = _guards._reinterpret_tensor
# In libtorch_python: makes the Python object for a C++ tensor, whose address it takes.
WRAP_TENSOR = "_Z16THPVariable_WrapRKN2at10TensorBaseE"


@functools.cache
def handle_offset() -> int:
    """Where the C++ tensor lies in a Python one. Torch's C interface takes that address."""
    with without_dispatch_modes():
        tensor = torch.empty(0, device="meta")
    words = (ctypes.c_uint64 * (torch._C.TensorBase.__basicsize__ // 8)).from_address(id(tensor))
    return 8 * list(words).index(tensor._cdata)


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


def leaves_by_path(tree: Any) -> list[tuple[str, Any]]:
    """A class that was registered without keys, as diffusers' outputs are, gives positions."""

    def lacks_keys(x: Any) -> bool:
        node = _pytree.SUPPORTED_NODES.get(type(x))
        return node is not None and node.flatten_with_keys_fn is None

    found = []
    for path, leaf in _pytree.tree_leaves_with_path(tree, is_leaf=lacks_keys):
        name = _pytree.keystr(path)
        if lacks_keys(leaf):
            children = list(_pytree.SUPPORTED_NODES[type(leaf)].flatten_fn(leaf)[0])
            found += [(name + rest, x) for rest, x in leaves_by_path(children)]
        else:
            found.append((name, leaf))
    return found


def register_pytree(
    cls: type, name: str, flatten: Callable[[Any], Any], unflatten: Callable[..., Any]
) -> None:
    """Its context must be a string. `name` stands for it in archives."""

    def with_keys(value: Any) -> Any:
        children, context = flatten(value)
        return [(_pytree.SequenceKey(at), child) for at, child in enumerate(children)], context

    _pytree.register_pytree_node(
        cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys
    )


def watched_source(constant: Callable[[Any], str]) -> str:
    """Source for whether a tracer, the profiler or forward-mode autograd needs to see every op."""
    is_traced = f"{constant(torch.compiler.is_compiling)}() and {constant(is_tracing)}()"
    tests = [is_traced, f"{constant(is_profiling)}()"]
    return " or ".join([*tests, f"{constant(torch.autograd.forward_ad)}._current_level >= 0"])


def schema(op: OpOverload) -> Any:
    return op._schema


def is_dispatched(op: OpOverload) -> bool:
    return bool(torch._C._dispatch_has_kernel(op.name()))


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


def matcher(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A fast test that tensors are like these in all but data, under the same dispatch modes."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return matcher_for(tensors, sizes, strides)


def matcher_for(
    tensors: Sequence[torch.Tensor],
    sizes: Sequence[Sequence[int | None]],
    strides: Sequence[Sequence[int | None]],
) -> Callable[..., bool]:
    """The same test, but for these lists of sizes and strides, in which None stands for any."""
    if not tensors:
        return lambda: not is_intercepted()
    # Torch's test fails for a tensor that it is given twice, so repeats get a test of their own.
    lasts = sorted({id(tensor): at for at, tensor in enumerate(tensors)}.values())
    if len(lasts) == len(tensors):
        guards = _guards.TensorGuards(
            *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        )
        return cast(Callable[..., bool], guards.check)
    repeats = sorted(set(range(len(tensors))).difference(lasts))
    tests = [
        matcher_for([tensors[i] for i in at], [sizes[i] for i in at], [strides[i] for i in at])
        for at in (lasts, *([repeat] for repeat in repeats))
    ]
    return lambda *given: (
        tests[0](*map(given.__getitem__, lasts))
        and all(map(operator.call, tests[1:], map(given.__getitem__, repeats)))
    )


def is_intercepted() -> bool:
    """Whether a mode or a functorch transform is watching ops."""
    watching = torch._C._len_torch_dispatch_stack() or is_transforming()
    return bool(watching) or torch._C._get_tracing_state() is not None


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the dispatcher would hand it to a kernel as it is."""
    lazy = tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor()
    exact = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return exact and not lazy and not torch._is_functional_tensor(tensor)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def mark_copy_on_write(tensor: torch.Tensor) -> bool:
    """Copies nothing, now or later. Returns False for memory that torch did not allocate."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def stamp(tensor: torch.Tensor) -> tuple[int, int]:
    """Differs after a visible change. A write to `.data` or to an inference tensor is unseen."""
    return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr()


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def storage_users(storage: torch.UntypedStorage) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


def sympy_of(size: torch.SymInt) -> Any:
    return size.node.expr


def as_python(expression: Any, names: Mapping[Any, str]) -> str:
    """Source for a sympy expression, given source for each symbol. `holds` can evaluate it."""
    import sympy
    from torch.utils._sympy.printers import PythonPrinter

    named = {s: sympy.Symbol(names[s], **s.assumptions0) for s in expression.free_symbols}
    return str(PythonPrinter().doprint(expression.xreplace(named)))


def holds(condition: str, args: Sequence[Any]) -> bool:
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


def elementwise_result(operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """A meta tensor that is laid out as a pointwise op's result is."""
    with without_dispatch_modes():
        broadcast = torch.broadcast_tensors(*operands)
        strides = torch._prims_common.compute_elementwise_output_strides(*broadcast)
        return torch.empty_strided(broadcast[0].shape, strides, device="meta")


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


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def share_codegen(source: torch.fx.Graph, target: torch.fx.Graph) -> None:
    """Gives `target` the calling convention of `source`."""
    target.set_codegen(source._codegen)


def keep_calls_of(module: torch.nn.Module) -> None:
    """Stops FX from dropping a call of it whose result is unused."""
    vars(module)["_is_impure"] = True


def children(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def share_tables(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Gives `target` the very dicts that hold the children and weights of `source`."""
    for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(target)[name] = vars(source)[name]


def attribute_tables(module: torch.nn.Module) -> Iterator[tuple[str, dict[str, Any]]]:
    """The dicts in which a module looks an attribute up, by the name of each."""
    for name in ("_modules", "_parameters", "_buffers", "__dict__"):
        yield name, getattr(module, name)


def drop_call_hooks(module: torch.nn.Module) -> None:
    for name, hooks in vars(module).items():
        if name.startswith(("_forward_hooks", "_forward_pre_hooks")):
            hooks.clear()


def call_hooks(module: torch.nn.Module) -> list[Any]:
    """The tables of hooks that `Module.__call__` consults. If all are empty, it just forwards."""
    own = [module._forward_hooks, module._forward_pre_hooks]
    own += [module._backward_hooks, module._backward_pre_hooks]
    return [*own, _module._global_forward_hooks, _module._global_forward_pre_hooks]


class CallingConvention:
    """How an exported graph's flat inputs and outputs correspond to the original call's."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        info = getattr(graph._codegen, "pytree_info", None)
        count = info.in_spec.num_leaves if info else len(graph.find_nodes(op="placeholder"))
        positional = tree_flatten(((0,) * count, {}))[1]
        self._in: Any = info.in_spec if info else positional
        self._out: Any = info.out_spec if info else None
        self.is_exported = info is not None
        self.is_positional = self._in == positional

    def unflatten(self, flat: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = _pytree.tree_unflatten(flat, self._in)
        return args, kwargs

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """A dict's items are taken by their keys. Another structure is a ValueError."""
        leaves, spec = tree_flatten((args, kwargs))
        if spec == self._in:
            return leaves
        _unlift._check_inputs_match(args, kwargs, self._in)
        return fx_pytree.tree_flatten_spec((args, kwargs), self._in)

    def has_other_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the keys of a dict, or the keywords, come otherwise than when it was traced."""
        traced = self.unflatten(range(self._in.num_leaves))
        paths = ([path for path, _ in leaves_by_path(x)] for x in ((args, kwargs), traced))
        return bool(operator.ne(*paths))

    @property
    def result_type(self) -> Any:
        """The class of the outermost container that it returns, if any."""
        return None if self._out is None else self._out.type

    def result_source(self, flat: Sequence[str], constant: Callable[[Any], str]) -> str:
        """Source that gives the original result, from source for each of the flat ones."""
        if self._out is not None and self._out.is_leaf():
            return flat[0]
        items = f"({''.join(f'{item}, ' for item in flat)})"
        if self._out is None or self._out == tree_flatten((0,) * self._out.num_leaves)[1]:
            return items
        return f"{constant(_pytree.tree_unflatten)}({items}, {constant(self._out)})"


def nn_function(name: str, *default: Any) -> Any:
    """What `torch.nn.functional` calls for an op."""
    return getattr(torch._C._nn, name, *default)


def is_wrapped(x: torch.Tensor) -> bool:
    """Whether it is one of `vmap` or `grad`, which has no storage."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(x))


def load_exported(stream: Any) -> torch.export.ExportedProgram:
    """`torch.export.load`, which would log the cause of a failure and raise another."""
    from torch.export.pt2_archive._package import load_pt2

    return load_pt2(stream).exported_programs["model"]


def guards_of(exported: torch.export.ExportedProgram) -> list[str]:
    """The very list that it saves: source for conditions on its inputs, which are in a dict `L`."""
    return exported._guards_code


def input_conditions(module: torch.nn.Module, inputs: Sequence[Any]) -> list[tuple[str, bool]]:
    """Source for each thing that an exported module asks of its flat inputs, and if it holds."""
    found = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func is not torch._assert:
                return func(*args, **(kwargs or {}))
            found.append((args[1].removeprefix(GUARD_FAILED), args[0]))
            return None

    if (guards := children(module).get(GUARDS)) is not None:
        with Recorder():
            guards(*inputs)
    return found


def has_kernel(qualified_name: str, dispatch_key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(qualified_name, dispatch_key))


def register_fake(library: torch.library.Library, name: str, fake: Callable[..., Any]) -> None:
    """`torch.library.register_fake`, less its search of every module's file for the caller's."""
    entry = torch._library.simple_registry.singleton.find(f"{library.ns}::{name}")
    entry.fake_impl.register(fake, "fxmlir", lib=library, allow_override=True)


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


def make_guards_thread_safe(module: torch.nn.Module) -> None:
    """Export wraps a module's guards in a patch of Dynamo's settings, which only Dynamo needs.

    In torch 2.11, a thread that enters the patch while another is inside it raises.
    """
    guards = children(module).get(GUARDS)
    bare = guards and inspect.getclosurevars(guards.forward).nonlocals.get("func")
    if guards and bare:
        patched, safe = guards.forward, copy.copy(guards)
        safe.forward = lambda *x: (patched if torch.compiler.is_dynamo_compiling() else bare)(*x)
        children(module)[GUARDS] = safe


def annotating_only_this_thread() -> contextlib.AbstractContextManager[Any]:
    """For an export. During one, a `no_grad` block that runs in any thread annotates the trace.

    The annotations are in one global dict, so either thread could then fail with a KeyError.
    """
    annotate, thread = torch.fx.traceback.annotate, threading.get_ident()

    def if_here(*args: Any, **kwargs: Any) -> Any:
        here = threading.get_ident() == thread
        return annotate(*args, **kwargs) if here else contextlib.nullcontext()

    return mock.patch.object(torch.fx.traceback, "annotate", if_here)
