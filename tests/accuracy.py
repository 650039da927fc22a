"""Holds products against float64, on this machine's CPU or as if on another."""

import contextlib
import inspect
from dataclasses import replace
from unittest import mock

import torch
from harness import build, device_of, duplicate
from torch.utils._pytree import tree_leaves, tree_map_only

from fxmlir import machine
from fxmlir.backends.llvm import control, processor
from fxmlir.backends.llvm.blocks import multiplies as instructions
from fxmlir.backends.llvm.lanes import Lanes, fma, make, shuffle
from fxmlir.dialects.core import multiplies
from fxmlir.dialects.core.dtypes import F32, I8, I32
from fxmlir.dialects.core.target import CPU

HERE = machine.actual(CPU, torch.device("cpu"))
MACHINES = {
    "here": HERE,
    "128 bits": replace(HERE, vector_bits=128, threads=3, cache_bytes=256 << 10, features=()),
    "256 bits": replace(HERE, vector_bits=256, threads=2, cache_bytes=512 << 10, features=()),
    "512 bits": replace(HERE, vector_bits=512, threads=16, cache_bytes=1 << 20, features=()),
    "dot instructions": replace(
        HERE, vector_bits=512, features=(multiplies.BFLOAT16_DOT, multiplies.INT8_DOT)
    ),
}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def codes(*shape, dtype=torch.int8, low=None, high=None):
    info = torch.iinfo(dtype)
    low, high = info.min if low is None else low, high or info.max
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(1), dtype=dtype)


def in_float64(inputs):
    return tree_map_only(
        torch.Tensor,
        lambda x: x.double() if x.element_size() > 1 and x.is_floating_point() else x,
        inputs,
    )


def assert_as_accurate(fast, function, inputs, target="cpu"):
    """No further from float64 than twice eager, or than a rounding of the result."""
    results = fast(*duplicate(inputs, device_of(target))), function(*duplicate(inputs))
    truths = function(*in_float64(duplicate(inputs)))
    for got, want, truth in zip(*map(tree_leaves, (*results, truths)), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        ours, eagers = ((x.cpu().double() - truth).norm() for x in (got, want))
        rounding = torch.finfo(want.dtype).eps * truth.norm() if want.is_floating_point() else 0
        assert ours <= max(2 * eagers, 2 * rounding), (ours, eagers)


def check(function, *inputs, target="cpu", kernels=1, **options):
    traceable = function if inspect.isfunction(function) else lambda *x: function(*x)
    fast = build(traceable, inputs, target, kernels=kernels, products="fused", **options)
    assert_as_accurate(fast, function, inputs, target)
    return fast


def as_dpbf16ps(name, result, total, a, b):
    """What Intel's manual says of the instruction, but for subnormal operands."""
    assert name == "llvm.x86.avx512bf16.dpbf16ps.512"
    assert list(map(str, (result, a.type, b.type))) == ["vector<16xf32>", *["vector<32xbf16>"] * 2]
    a, b = (make("vector.bitcast", I32, 16, x) for x in (a, b))
    total = fma((a & 0xFFFF0000).as_float(), (b & 0xFFFF0000).as_float(), Lanes(total, F32, 16))
    return fma((a << 16).as_float(), (b << 16).as_float(), total).ir


def as_vpdpbusd(name, result, total, unsigned, signed):
    """Likewise."""
    assert name == "llvm.x86.avx512.vpdpbusd.512"
    terms = Lanes(unsigned, I8, 64).convert("extui", I32) * Lanes(signed, I8, 64).convert(
        "extsi", I32
    )
    parts = (shuffle(terms, terms, range(start, 64, 4)) for start in range(4))
    return sum(parts, Lanes(total, I32, 16)).ir


def emulated(name, *operands):
    return (as_dpbf16ps if "bf16" in name else as_vpdpbusd)(name, *operands)


@contextlib.contextmanager
def on_machine(name):
    """Kernels get that machine's schedule. LLVM splits vectors that are too wide for this one.

    It gives a mock of the dot instructions, which are emulated.
    """
    dot = mock.Mock(side_effect=emulated)
    that = MACHINES[name]
    has_avx512 = HERE.vector_bits == that.vector_bits == 512
    with (
        mock.patch.object(machine, "actual", lambda *_: that),
        mock.patch.object(instructions, "control", mock.Mock(wraps=control, intrinsic=dot)),
        mock.patch.object(processor, "has_avx512", lambda: has_avx512),
        mock.patch.object(processor, "vector_bits", lambda: HERE.vector_bits),
    ):
        yield dot
