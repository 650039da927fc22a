"""Runs a sequence of C calls without Python: kernels, torch's C interface, and a few routines.

A `Program` is threaded code: each instruction is the address of a function and of its arguments.
The machine code that follows it is compiled once in a process, and costs a few nanoseconds an
instruction. So a model's plan takes no time to compile, however deep it is, and new sizes change
only a table of numbers.
"""

import contextlib
import ctypes
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from fxmlir import cache
from fxmlir.backends.executor import routines, symbols
from fxmlir.backends.executor.words import (
    ROUTINES,
    Routine,
    Words,
    declare_externals,
    from_pointer,
    routine_name,
    word,
)
from fxmlir.backends.interface import Launch
from fxmlir.backends.llvm import control, host, jit
from fxmlir.backends.llvm.lanes import Lanes, lanes_type
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.core.dtypes import I64
from fxmlir.dialects.core.errors import Unsupported

_METH_O = 8  # a method that takes one argument
_never_freed: list[object] = []


def _function(name: str, write: Routine) -> ir.Operation:
    kinds = [parameter.annotation for parameter in inspect.signature(write).parameters.values()]
    function = ops.create_function(routine_name(name), [lanes_type(I64, 0)] * len(kinds))
    with ir.InsertionPoint(ops.body(function)):
        given = [Lanes(value, I64, 0) for value in ops.body(function).arguments]
        arguments = (Words(x) if k is Words else x for x, k in zip(given, kinds, strict=True))
        status = word(write(*arguments))
    ops.finish_function(function, [status.ir])
    return function


def _compile() -> jit.MachineCode:
    with ir_context():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            functions = [_function(name, write) for name, write in ROUTINES.items()]

            def list_addresses(table: Words) -> int:
                for index, function in enumerate(functions):
                    table[index] = from_pointer(control.address_of(function))
                return 0

            jit.export(_function("table", list_addresses))
        externals: dict[str, int | None] = {
            name: symbols.address(name) for name in declare_externals(module)
        }
        jit.lower(module)
        return jit.start(module, externals, opt_level=0).result()


def _machine_code() -> jit.MachineCode:
    key = "executor", host.identity()
    if (image := cache.get(key)) is not None:
        with contextlib.suppress(Unsupported):
            return jit.MachineCode.load(image, symbols.address)
    code = _compile()
    cache.put(key, code.image)
    return code


@functools.cache
def _routines() -> dict[str, int]:
    _never_freed.append(code := _machine_code())
    code.entry(table := ctypes.create_string_buffer(8 * len(ROUTINES)))
    return dict(zip(ROUTINES, memoryview(table).cast("B").cast("q"), strict=True))


def address(name: str) -> int:
    """Of a routine, or of a C function."""
    return _routines()[name] if name in ROUTINES else symbols.address(name)


def through_python(launch: Callable[[int], int]) -> Launch:
    """For a back end that is written in Python. `launch` takes the address of the block."""
    return Launch(address("call_python"), (), id(launch), (launch,))


@functools.cache
def _method_definition() -> int:
    """The address of a `PyMethodDef`."""
    name = ctypes.create_string_buffer(b"execute")
    fields = (ctypes.c_int64 * 4)(
        ctypes.addressof(name), address(routines.execute.__name__), _METH_O, 0
    )
    _never_freed.append((name, fields))
    return ctypes.addressof(fields)


def runner(frame: bytes) -> Callable[[list[torch.Tensor]], Any]:
    """`routines.execute` as a built-in method of a frame, which is quicker to call than ctypes."""
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_int64, ctypes.py_object, ctypes.c_int64
    )
    make_method = prototype(symbols.address("PyCFunction_NewEx"))
    method: Callable[[list[torch.Tensor]], Any] = make_method(_method_definition(), frame, 0)
    return method
