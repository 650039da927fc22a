"""Gives values to torch's own CUDA ops, whose kernels compute nothing under the stand-in.

Each op still runs its real host code, which chooses its strides, calls cuBLAS, draws from the
generator and synchronises. Two jobs on the current stream surround that. The first runs the op on
the CPU, on the same memory, and the second stores its results. A job knows addresses and holds no
tensor, so a graph that captures it behaves as a real one does.
"""

import contextlib
import ctypes
import functools
import math
import threading
import warnings
from ctypes import c_double, c_int, c_void_p
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from fxmlir import torch_internals
from fxmlir.backends.executor import symbols
from fxmlir.diagnosis.cuda_eager import CudaArithmetic
from stand_in import library

# These only allocate, describe or copy memory, which the stand-in really does.
_NO_ARITHMETIC = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "_reshape_alias"),
    *("_local_scalar_dense", "_fused_sdp_choice", "_efficientzerotensor", "_assert_async"),
}
_library = torch.library.Library("aten", "IMPL")
_thread = threading.local()


@dataclass(frozen=True)
class _Memory:
    """Where a CUDA tensor lies."""

    address: int
    size: int
    dtype: torch.dtype
    layout: tuple

    def on_host(self):
        if self.size and self.address:
            library.bytes_after(self.address)
        storage = torch._C._construct_storage_from_data_pointer(
            self.address, torch.device("cpu"), self.size
        )
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.layout)


def _described(x):
    if isinstance(x, torch.Tensor) and x.is_cuda:
        storage = x.untyped_storage()
        layout = x.storage_offset(), x.shape, x.stride()
        return _Memory(storage.data_ptr(), storage.nbytes(), x.dtype, layout)
    if isinstance(x, torch.device):
        return torch.device("cpu")
    return None if isinstance(x, torch.Generator) else x


def _on_host(tree):
    return tree_map(lambda x: x.on_host() if isinstance(x, _Memory) else x, tree)


@contextlib.contextmanager
def _plainly():
    with (
        torch.inference_mode(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
    ):
        yield


def _weights(query, key, bias, is_causal, scale):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query.float() @ key.float().mT * (scale or 1 / math.sqrt(query.shape[-1]))
    if is_causal:
        scores += torch.full(scores.shape[-2:], -math.inf).triu(1)
    return (scores if bias is None else scores + bias).softmax(-1).nan_to_num()


def _attention(query, key, value, bias, _, dropout=0, is_causal=False, *, scale=None):
    assert not dropout
    value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    return _weights(query, key, bias, is_causal, scale) @ value.float()


def _flash_attention(query, key, value, dropout=0, is_causal=False, _=False, *, scale=None):
    return _attention(query, key, value, None, False, dropout, is_causal, scale=scale)


def _attention_backward(grad, query, key, value, bias, out, *rest, scale=None):
    is_causal = len(rest) > 5 and rest[5]
    weights = _weights(query, key, bias, is_causal, scale)
    scores = weights * (grad @ value.mT - (grad * out).sum(-1, keepdim=True))
    scores *= scale or 1 / math.sqrt(query.shape[-1])
    return scores @ key, scores.mT @ query, weights.mT @ grad


def _depthwise_convolution(x, weight, _, bias, stride, padding, dilation):
    return torch.conv2d(x, weight, bias, stride, padding, dilation, x.shape[1])


# For ops that the CPU lacks. Each gives the first of the op's results.
_REFERENCES = {
    "_scaled_dot_product_efficient_attention": _attention,
    "_scaled_dot_product_efficient_attention_backward": _attention_backward,
    "_scaled_dot_product_flash_attention": _flash_attention,
    "_conv_depthwise2d": _depthwise_convolution,
}


def _written(op, args, kwargs):
    """Batch norm's schema does not say that it updates its statistics."""
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
    names = [a.name for a in op._schema.arguments if a.is_write or a.name.startswith("running_")]
    values = tree_leaves([(named | kwargs).get(name) for name in names])
    return [x for x in values if isinstance(x, torch.Tensor)]


def _is_number_for_tensor(parameter, x):
    """Python sees the 2 of `x * 2` as a number, though the op takes only a tensor."""
    return str(parameter.type) == "Tensor" and isinstance(x, int | float | complex)


def _compute(op, arguments, host_scalars):
    """Its results, after what it writes. The device's memory stays as it is."""
    args, kwargs = _on_host(arguments)
    copies = {id(x): x.clone() for x in _written(op, args, kwargs)}
    args, kwargs = tree_map(lambda x: copies.get(id(x), x), (args, kwargs))
    has_numbers = any(map(_is_number_for_tensor, op._schema.arguments, args))
    function = _REFERENCES.get(op._opname, op.overloadpacket if has_numbers else op)
    with CudaArithmetic(host_scalars):
        results = function(*args, **kwargs)
    return tree_leaves([_written(op, args, kwargs), results])


def _with_values(op, host_code, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    device = next((x.device for x in leaves if isinstance(x, torch.Tensor) and x.is_cuda), None)
    host_scalars = [x for x in leaves if isinstance(x, torch.Tensor) and x.is_cpu]
    arguments = tree_map(_described, (args, kwargs))
    is_nested = getattr(_thread, "is_in_op", False)
    outcome = []

    def compute():
        try:
            with _plainly():
                outcome[:] = _compute(op, arguments, host_scalars)
        except Exception as error:
            outcome[:] = [error]

    def store():
        if outcome and isinstance(outcome[0], Exception):
            if is_nested:  # its operands may come from a kernel that computed nothing
                return
            raise outcome[0]
        with _plainly():
            for target, value in zip(_on_host(targets), outcome, strict=False):
                are_tensors = torch.is_tensor(target) and torch.is_tensor(value)
                if are_tensors and target.numel() == value.numel():
                    target.copy_(value.reshape(target.shape))

    library.enqueue(compute, device)
    _thread.is_in_op = True
    try:
        results = host_code()
    finally:
        _thread.is_in_op = is_nested
    targets = tree_map(_described, tree_leaves([_written(op, args, kwargs), results]))
    library.enqueue(store, device)
    return results


def _with_sizes_from_data(op, args, kwargs):
    """The real host code would read a count that no kernel has computed."""
    device = args[0].device
    torch.cuda.current_stream(device).synchronize()
    with _plainly():
        host_args, host_kwargs = _on_host(tree_map(_described, (args, kwargs)))
        results = op(*host_args, **host_kwargs)
    return tree_map(lambda x: x.to(device) if torch.is_tensor(x) else x, results)


def _with_numbers_as_tensors(op, args):
    tensor = next((x for x in args if torch.is_tensor(x)), None)
    for parameter, x in zip(op._schema.arguments, args, strict=False):
        if _is_number_for_tensor(parameter, x):
            yield torch.ones((), dtype=torch.result_type(tensor, x), device="cpu")
        else:
            yield x


def _kernel_for(op):
    real = torch.library.get_kernel(op, "CUDA")
    needs_data = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags)

    def kernel(keys, *args, **kwargs):
        if needs_data and op._opname != "index":
            return _with_sizes_from_data(op, args, kwargs)
        given = _with_numbers_as_tensors(op, args)
        return _with_values(op, lambda: real.call_boxed(keys, *given, **kwargs), args, kwargs)

    return kernel


def _replace_c_product(name, tensors, numbers):
    """Plans call these functions of torch's C interface, which skip the dispatcher."""
    symbol = f"aoti_torch_cuda_{name}_out"
    prototype = ctypes.CFUNCTYPE(c_int, *[c_void_p] * tensors, *[c_double] * len(numbers))
    real = prototype((symbol, symbols._library("libtorch_cuda")))
    wrap = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p)(
        symbols.address(torch_internals.WRAP_TENSOR)
    )

    def product(*given):
        out, *args = map(wrap, given[:tensors])
        kwargs = {"out": out, **dict(zip(numbers, given[tensors:], strict=True))}
        op = getattr(torch.ops.aten, name).out
        return _with_values(op, functools.partial(real, *given), args, kwargs)

    setattr(ctypes.pythonapi, symbol, prototype(product))


def install():
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    with warnings.catch_warnings(action="ignore"):
        for qualified in [*names, "aten::copy_"]:
            namespace, _, name = qualified.partition("::")
            packet, _, overload = name.partition(".")
            if namespace != "aten" or packet in _NO_ARITHMETIC:
                continue
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not op.is_view:
                _library.impl(op, _kernel_for(op), "CUDA", with_keyset=True, allow_override=True)
    _replace_c_product("mm", 3, ())
    _replace_c_product("bmm", 3, ())
    _replace_c_product("addmm", 4, ("beta", "alpha"))
