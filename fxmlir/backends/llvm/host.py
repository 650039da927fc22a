"""The functions of this process and its torch build that CPU kernels can be linked to."""

import ctypes
import functools
import itertools
import platform
from pathlib import Path

import torch


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    """In the dynamic linker's order: the process, with any LD_PRELOAD, and then torch's own."""
    found = (Path(torch.__path__[0]) / "lib").glob("libtorch_cpu.*")
    return [ctypes.CDLL(None), *(ctypes.CDLL(str(path)) for path in found)]


def address(symbol: str) -> int | None:
    """Of the function that torch itself calls by this name, such as one of its OpenMP runtime."""
    functions = (getattr(library, symbol, None) for library in _libraries())
    return next((ctypes.cast(f, ctypes.c_void_p).value for f in functions if f is not None), None)


@functools.cache
def _model_and_features() -> tuple[str, ...]:
    found = [platform.machine(), repr(sorted(torch.cpu.get_capabilities().items()))]
    if Path("/proc/cpuinfo").exists():
        with open("/proc/cpuinfo") as lines:
            first = itertools.takewhile(str.strip, lines)
            found += [x for x in first if x.startswith(("vendor", "cpu family", "model", "flags"))]
    return tuple(found)


OPENMP = ("GOMP_parallel_start", "GOMP_parallel_end", "omp_get_thread_num", "omp_get_num_threads")


def has_openmp() -> bool:
    return all(map(address, OPENMP))


@functools.cache
def _openmp_table() -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * len(OPENMP))(*map(address, OPENMP))


def openmp_table() -> int:
    """The address of an array with those of the functions in `OPENMP`."""
    return ctypes.addressof(_openmp_table())


def identity() -> tuple[object, ...]:
    """What decides a CPU kernel's code besides its `Target`. LLVM compiles for the very model."""
    return _model_and_features()


@functools.cache
def sleef(function: str, bits: int, vector_bits: int) -> tuple[str, int] | None:
    """The name and the lane count of the SLEEF function that eager itself uses, if it is there."""
    count = vector_bits // bits
    stem = f"Sleef_{function}{'f' if bits == 32 else 'd'}{count}"
    names = (stem + accuracy for accuracy in ("_u10", "_u15", ""))
    return next(((name, count) for name in names if address(name)), None)
