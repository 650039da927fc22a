"""Writes functions in which every value is a 64-bit word, be it a number or an address.

C functions are called as if they took and gave only words. On x86-64 and AArch64, that is how
narrower integers and pointers are passed too, and a function ignores extra arguments.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

from fxmlir.backends.llvm import control, lanes
from fxmlir.backends.llvm.lanes import Lanes
from fxmlir.dialects.core import ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import I64

Word: TypeAlias = Lanes | int
# As the `llvm` dialect numbers them.
_ADD = 1
_ACQUIRE = 4
_ACQUIRE_AND_RELEASE = 6


Routine = Callable[..., Word]
ROUTINES: dict[str, Routine] = {}


def routine(write: Routine) -> Routine:
    """Registers a Python function that writes one of the executor's."""
    ROUTINES[write.__name__] = write
    return write


def routine_name(name: str) -> str:
    return f"routine_{name}"


def routine_address(write: Routine) -> Lanes:
    type_ = lanes.lanes_type(I64, 0)
    signature = ir.FunctionType.get([type_] * write.__code__.co_argcount, [type_])
    return from_pointer(control.address_by_name(routine_name(write.__name__), signature))


def word(x: Word) -> Lanes:
    assert not isinstance(x, int) or x < 1 << 32, "code is cached, so it must hold no address"
    return lanes.constant(x, I64) if isinstance(x, int) else x


def _pointer(address: Word) -> ir.Value:
    return ops.create("llvm.inttoptr", [control.pointer_type()], [word(address).ir]).result


def from_pointer(pointer: ir.Value) -> Lanes:
    return lanes.make("llvm.ptrtoint", I64, 0, pointer)


def external(name: str) -> Lanes:
    """The address of a C function or variable, which is filled in when the code is loaded."""
    attrs = {"global_name": ir.FlatSymbolRefAttr.get(name)}
    address = ops.create("llvm.mlir.addressof", [control.pointer_type()], attrs=attrs)
    return from_pointer(address.result)


def declare_externals(module: ir.Module) -> list[str]:
    uses = (op for op in ops.walk(module.operation) if op.name == "llvm.mlir.addressof")
    names = sorted({op.attributes["global_name"].value for op in uses})
    for name in names:
        module.body.append(ir.Operation.parse(f"llvm.func @{name}(...) -> i64"))
    return names


class Words:
    """An array."""

    def __init__(self, address: Lanes) -> None:
        self.address = address

    @classmethod
    def on_stack(cls, count: Word) -> "Words":
        attrs = {"elem_type": ir.TypeAttr.get(lanes.lanes_type(I64, 0))}
        made = ops.create("llvm.alloca", [control.pointer_type()], [word(count).ir], attrs)
        return cls(from_pointer(made.result))

    @classmethod
    def zeros(cls, count: int) -> "Words":
        array = cls.on_stack(count)
        for index in range(count):
            array[index] = 0
        return array

    def at(self, index: Word) -> Lanes:
        return self.address + index * 8

    def __getitem__(self, index: Word) -> Lanes:
        return control.load(_pointer(self.at(index)), I64)

    def __setitem__(self, index: Word, value: Word) -> None:
        control.store(_pointer(self.at(index)), word(value))

    def acquire(self) -> Lanes:
        """Its first word, and with it all that was written before another thread changed that."""
        pointer = _pointer(self.address)
        return lanes.make("llvm.load", I64, 0, pointer, alignment=8, ordering=_ACQUIRE)

    def increment(self) -> Lanes:
        """Adds 1 to its first word, atomically. Returns what that was before."""
        operands = _pointer(self.address), word(1).ir
        how = {"bin_op": _ADD, "ordering": _ACQUIRE_AND_RELEASE}
        return lanes.make("llvm.atomicrmw", I64, 0, *operands, **how)

    def first(self, count: int) -> list[Lanes]:
        return [self[index] for index in range(count)]


def call(function: str | Lanes, *arguments: Word) -> Lanes:
    """Calls a C function, by its name or at an address."""
    address = external(function) if isinstance(function, str) else function
    return control.call_at(_pointer(address), *(word(argument).ir for argument in arguments))


def status_of(function: str | Lanes, *arguments: Word) -> Lanes:
    """Likewise for one that gives a 32-bit status."""
    return call(function, *arguments) & 0xFFFF_FFFF


def copy(target: Lanes, source: Lanes, count: Word) -> None:
    call("memcpy", target, source, count * 8)


def differs(a: Lanes, b: Word) -> Lanes:
    return lanes.apply("ne", a, b)


def when(x: Lanes) -> contextlib.AbstractContextManager[object]:
    return control.only_if(differs(x, 0))


def unless(x: Lanes) -> contextlib.AbstractContextManager[object]:
    return control.only_if(lanes.apply("eq", x, 0))


def choose(condition: Lanes, a: Word, b: Word) -> Lanes:
    return lanes.where(condition, word(a), word(b))


@contextlib.contextmanager
def counting_to(stop: Lanes) -> Iterator[Lanes]:
    with control.loop(word(0), stop) as index:
        yield index


@contextlib.contextmanager
def while_(condition: Callable[[], Lanes]) -> Iterator[None]:
    loop = ops.create("scf.while", regions=2)
    with ir.InsertionPoint(loop.regions[0].blocks.append()):
        ops.create("scf.condition", operands=[condition().ir])
    with ir.InsertionPoint(loop.regions[1].blocks.append()):
        yield
        ops.create("scf.yield")
