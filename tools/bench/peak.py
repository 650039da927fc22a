"""The most float32 multiply-adds that this CPU can do: a loop of nothing else, through our JIT."""

import ctypes
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from fxmlir import machine
from fxmlir.backends.llvm import jit
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context

_CHAINS = 12  # enough to hide the latency, and few enough for 16 registers
_STEPS = 1 << 23
_TRIES = 9


def _source(lanes: int) -> str:
    """It reads its first values from memory and leaves its last there, so nothing can be folded."""
    vector = f"vector<{lanes}xf32>"
    chains = range(_CHAINS)
    types = ", ".join(vector for _ in chains)
    starts = ", ".join(f"%a{i} = %first{i}" for i in chains)
    lines = ["func.func @peak(%memory: !llvm.ptr) -> i32 {"]
    for i in range(_CHAINS + 1):
        lines.append(
            f"%at{i} = llvm.getelementptr %memory[{i}] : (!llvm.ptr) -> !llvm.ptr, {vector}"
        )
        lines.append(f"%first{i} = llvm.load %at{i} {{alignment = 4}} : !llvm.ptr -> {vector}")
    lines += [
        "%zero = arith.constant 0 : i32",
        "%one = arith.constant 1 : i32",
        f"%steps = arith.constant {_STEPS} : i32",
        f"%last:{_CHAINS} = scf.for %i = %zero to %steps step %one",
        f"iter_args({starts}) -> ({types}) : i32 {{",
        *(f"%b{i} = vector.fma %first{_CHAINS}, %first{_CHAINS}, %a{i} : {vector}" for i in chains),
        f"scf.yield {', '.join(f'%b{i}' for i in chains)} : {types}",
        "}",
        *(f"llvm.store %last#{i}, %at{i} {{alignment = 4}} : {vector}, !llvm.ptr" for i in chains),
        "return %zero : i32",
        "}",
    ]
    return "\n".join(lines)


@functools.cache
def operations_a_second() -> float:
    """With all of torch's threads. A multiply-add counts as two."""
    lanes = machine.vector_bits() // 32
    threads = torch.get_num_threads()
    with ir_context():
        module = ir.Module.parse(_source(lanes))
        with ir.InsertionPoint(module.body), ir.Location.unknown():
            jit.export(ops.children(module.operation)[0])
        jit.lower(module)
        code = jit.start(module, {}).result()
    memories = [ctypes.create_string_buffer(4 * lanes * (_CHAINS + 1)) for _ in range(threads)]
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_TRIES):
            start = time.perf_counter()
            list(pool.map(code.entry, memories))
            seconds.append(time.perf_counter() - start)
    return 2 * lanes * _CHAINS * _STEPS * threads / min(seconds)
