"""The Python side of `cuda.c`: its log, and the jobs that it runs as a stream's work."""

import ctypes
import itertools
import os
import traceback
from ctypes import CFUNCTYPE, c_char_p, c_long, c_size_t, c_void_p

import torch

cuda = ctypes.CDLL(None)
IS_PRESENT = hasattr(cuda, "stand_in_run")

faults = []
_jobs = {}
_numbers = itertools.count(1)
_callbacks = []


def take_log():
    """The calls since this was last asked. The faults among them are added to `faults`."""
    lines = cuda.stand_in_take_log().decode().splitlines() if IS_PRESENT else []
    faults.extend(line for line in lines if line.startswith("fault"))
    return lines


def set_callback(name, prototype, function):
    """An exception cannot cross C, so it becomes a fault in the log."""

    def logging_failures(*args):
        try:
            return function(*args)
        except Exception as error:
            traceback.print_exc()
            cuda.stand_in_note(b"fault: %s", repr(error).encode())
            return 0

    _callbacks.append(prototype(logging_failures))
    c_void_p.in_dll(cuda, name).value = ctypes.cast(_callbacks[-1], c_void_p).value


def new_job(function, stream):
    """The number by which C runs a function: once, or at each replay if it is captured."""
    status = ctypes.c_int()
    cuda.cudaStreamIsCapturing(c_void_p(stream), ctypes.byref(status))
    number = next(_numbers)
    _jobs[number] = function, bool(status.value)
    return number


def _run(number):
    function, is_captured = _jobs[number]
    if not is_captured:
        del _jobs[number]
    function()


def enqueue(function, device):
    stream = torch.cuda.current_stream(device).cuda_stream
    cuda.stand_in_enqueue(c_void_p(stream), c_long(new_job(function, stream)))


def bytes_after(address):
    """Up to the end of its allocation."""
    if not (size := cuda.stand_in_bytes_after(c_void_p(address))):
        raise MemoryError("a kernel uses memory that has been freed")
    return size


def device_of(address):
    """Its index, or -1 for the host."""
    return cuda.stand_in_device_of(c_void_p(address))


if IS_PRESENT:
    cuda.stand_in_take_log.restype = c_char_p
    cuda.stand_in_bytes_after.restype = c_size_t
    capability = int(os.environ.get("STAND_IN_ARCH", "sm_90").removeprefix("sm_"))
    ctypes.c_int.in_dll(cuda, "stand_in_capability").value = capability
    set_callback("stand_in_run", CFUNCTYPE(None, c_long), _run)
