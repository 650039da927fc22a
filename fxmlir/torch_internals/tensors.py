"""Real tensors: their storages, quick ways to make them, and quick tests of their types."""

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from fxmlir.torch_internals.dispatch import is_intercepted, without_dispatch_modes

is_copy_on_write: Callable[[torch.Tensor], bool] = cast(Any, torch._C)._is_cow_tensor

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


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the dispatcher would hand it to a kernel as it is."""
    lazy = tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor()
    exact = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return exact and not lazy and not torch._is_functional_tensor(tensor)


def fake_like(x: torch.Tensor, mode: FakeTensorMode) -> torch.Tensor:
    """With no tie to `x`, and a plain tensor whatever that is. It is quicker than `from_tensor`."""
    if x.is_nested or torch.nn.parameter.is_lazy(x):
        meta = torch.empty(0, dtype=x.dtype, device="meta")
    elif x.layout is torch.strided and not x.is_quantized:
        meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    else:
        meta = torch.empty(x.shape, device="meta")
    fake: Any = FakeTensor(mode, meta, x.device)
    fake._is_param = isinstance(x, torch.nn.Parameter)
    return cast(torch.Tensor, fake)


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


def elementwise_result(operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """A meta tensor that is laid out as a pointwise op's result is."""
    with without_dispatch_modes():
        broadcast = torch.broadcast_tensors(*operands)
        strides = torch._prims_common.compute_elementwise_output_strides(*broadcast)
        return torch.empty_strided(broadcast[0].shape, strides, device="meta")


def is_wrapped(x: torch.Tensor) -> bool:
    """Whether it is one of `vmap` or `grad`, which has no storage."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(x))
