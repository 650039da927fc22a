"""What the executor needs to check a tensor and to launch a kernel, in a plan's run or alone."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from fxmlir.backends import executor
from fxmlir.backends.executor import routines, symbols
from fxmlir.backends.executor.program import OPERANDS, TEAM, THREAD, Cell, Program
from fxmlir.backends.interface import Interface, Launch
from fxmlir.backends.llvm import workspace
from fxmlir.dialects import fx
from fxmlir.dialects.core import expr
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.types import Tensor
from fxmlir.runtime.kernel import memory
from fxmlir.torch_internals import cuda


class KernelIndexError(IndexError, RuntimeError):
    """Eager raises one or the other, depending on the op."""


def has_run(status: int) -> bool:
    """For a launch that failed. If it has not run, it has written nothing and can be retried."""
    return status != routines.STOP


def raise_error(status: int) -> NoReturn:
    """For a kernel that has run, and failed."""
    if ctypes.c_int32(status).value == workspace.OUT_OF_MEMORY:
        raise MemoryError(workspace.NO_ROOM)
    if fx.ERRORS[status - 1] == "index":
        raise KernelIndexError("index out of range in a fused embedding, index or gather")
    if fx.ERRORS[status - 1] == "domain":
        raise RuntimeError(
            "a value is out of range in a fused op: binary_cross_entropy takes elements between "
            "0 and 1, and a fill value must fit its tensor's dtype"
        )
    raise RuntimeError("ZeroDivisionError")


def describe(program: Program, type_: Tensor, reach: Size, *, is_exact: bool = False) -> Cell:
    """A type as `routines.check` and `routines.allocate` take it. `reach` is in bytes."""
    dtype = symbols.scalar_type(type_.dtype.name)
    header = (dtype, len(type_.shape), type_.dtype.bytes, reach, int(is_exact))
    return program.constants((*header, *type_.shape, *type_.strides)).address


def address_getter(*, is_written: bool) -> int:
    """Asking for a writable address clears the mark by which freezing detects writes."""
    access = "mutable" if is_written else "const"
    return symbols.address(f"torch_get_{access}_data_ptr")


def record(launch: Launch, scratch_offsets: Sequence[int] = ()) -> "ctypes.Array[ctypes.c_int64]":
    """A launch as `routines.launch` takes it. The caller must keep both alive."""
    header = (launch.function, launch.data, launch.openmp, len(scratch_offsets), len(launch.words))
    words = (*header, *scratch_offsets, *launch.words)
    return (ctypes.c_int64 * len(words))(*words)


class SingleLaunch:
    """The executor's program for one kernel: it checks each buffer, and then launches."""

    def __init__(
        self, interface: Interface, launch: Launch, sizes: Mapping[str, int], device: torch.device
    ) -> None:
        self._launch = launch
        self._record = record(launch)
        self._program = program = Program()
        count = len(interface.buffers)
        handle = program.variables()
        addresses = program.variables(count)
        reaches = [memory.bytes_of(type_, sizes) for type_ in interface.buffers]
        for at, (type_, role) in enumerate(zip(interface.buffers, interface.roles, strict=True)):
            if reaches[at] == 0:
                continue
            program.emit(executor.address("borrow"), handle.address, OPERANDS, at)
            program.emit(
                executor.address("check"),
                handle,
                (addresses + at).address,
                describe(program, type_, reaches[at]),
                symbols.device_code(torch.device("cpu") if role == "value" else device),
                address_getter(is_written=role not in ("in", "value")),
            )
            if role == "inout":
                reaches[at] = -reaches[at]
        if "inout" in interface.roles:
            listed = program.constants(reaches).address
            compare = executor.address("compare_starts")
            program.emit(executor.address("disjoint"), addresses.address, listed, count, compare)
        program.emit(executor.address("release_gil"), THREAD.address)
        kernel = ctypes.addressof(self._record)
        program.emit(executor.address("launch"), kernel, addresses.address, count, 0, TEAM.address)
        execute = executor.runner(program.frame(lambda size: expr.evaluate(size, sizes)))
        # Takes a list of all the buffers. It gives an empty tuple, or a list for `status_of`.
        self.execute = _on_gpu(execute, device) if device.type == "cuda" else execute

    def status_of(self, failure: list[Any]) -> int:
        position, status, _ = failure
        return int(status) if position == len(self._program) - 1 else routines.STOP


def _on_gpu(
    execute: Callable[[list[torch.Tensor]], Any], device: torch.device
) -> Callable[[list[torch.Tensor]], Any]:
    current_device, _ = cuda.state()

    def execute_on_gpu(buffers: list[torch.Tensor]) -> Any:
        if current_device() == device.index:
            return execute(buffers)
        with torch.cuda.device(device):
            return execute(buffers)

    return execute_on_gpu
