"""The most multiply-adds that this CPU can do: a loop of nothing else, through our JIT."""

import ctypes
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from fxmlir import machine
from fxmlir.backends.llvm import control, jit
from fxmlir.backends.llvm.blocks import multiplies as instructions
from fxmlir.backends.llvm.lanes import constant
from fxmlir.dialects.core import multiplies, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.core.dtypes import F32, I32, I64
from fxmlir.dialects.core.multiplies import Multiply

_CHAINS = 12  # enough to hide the latency, and few enough for 16 registers
_STEPS = 1 << 17  # a fraction of a millisecond, which other processes seldom interrupt
_TRIES = 150
_EMPTY = """
func.func @peak(%memory: !llvm.ptr) -> i32 {
  %zero = arith.constant 0 : i32
  return %zero : i32
}"""


def _emit_loop(function: ir.Operation, multiply: Multiply, lanes: int) -> None:
    """Its sums come from memory and end there, and each is its own operand, so nothing folds."""
    dtype = multiply.accumulator
    takes_words = multiply.depth > 1
    memory = ops.body(function).arguments[0]
    *places, last = (control.element(memory, dtype, at * lanes) for at in range(_CHAINS + 1))
    factor = control.load(last, I32 if takes_words else dtype, lanes)
    registers = [control.allocate(function, dtype, 1, lanes) for _ in places]
    for register, place in zip(registers, places, strict=True):
        control.store(register, control.load(place, dtype, lanes))
    with control.loop(constant(0, I64), constant(_STEPS, I64)):
        for register in registers:
            total = control.load(register, dtype, lanes)
            operand = total.bits() if takes_words and dtype is F32 else total
            control.store(register, instructions.BY_NAME[multiply.name](total, operand, factor))
    for register, place in zip(registers, places, strict=True):
        control.store(place, control.load(register, dtype, lanes))


@functools.cache
def _measure(multiply: Multiply, threads: int) -> float:
    lanes = machine.vector_bits() // multiply.accumulator.bits
    with ir_context():
        module = ir.Module.parse(_EMPTY)
        function = ops.children(module.operation)[0]
        with ir.InsertionPoint(ops.children(function)[-1]), ir.Location.unknown():
            _emit_loop(function, multiply, lanes)
        with ir.InsertionPoint(module.body), ir.Location.unknown():
            jit.export(function)
        jit.lower(module)
        code = jit.start(module, {}).result()
    operations = 2 * multiply.depth * lanes * _CHAINS * _STEPS

    def speed_of_thread(_: int) -> float:
        """Not its very best, which could be from a moment when it had a shared core to itself."""
        memory = ctypes.create_string_buffer(machine.vector_bits() // 8 * (_CHAINS + 1))
        seconds = []
        for _ in range(_TRIES):
            start = time.perf_counter()
            code.entry(memory)
            seconds.append(time.perf_counter() - start)
        return operations / sorted(seconds)[_TRIES // 4]

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(speed_of_thread, range(threads)))


def operations_a_second(instruction: str = "fma-f32") -> float:
    """With all of torch's threads. A multiply-add counts as two."""
    return _measure(multiplies.BY_NAME[instruction], torch.get_num_threads())
