"""The least time in which this machine could do a step's work, by its bytes or by its arithmetic.

Bytes move faster where they fit a cache, so bandwidth is measured for the amount of data at hand.
A step's activations were just made, and count by their own size. Its weights were last read a whole
call ago, and count by the size of all the model's weights.
"""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fxmlir import machine
from fxmlir.diagnosis import peak
from fxmlir.diagnosis.profile import Bound
from fxmlir.diagnosis.stopwatch import Stopwatch
from fxmlir.diagnosis.work import Work
from fxmlir.dialects.core import multiplies

_SIZES = tuple(1 << bits for bits in range(20, 29, 2))  # read and written: 1 MiB to 256 MiB
_TRIES = 5
_PIECE = 8 << 20  # of a CPU's reading: so brief that other processes seldom interrupt it
_CACHE_GAIN = 1.3  # over the largest size, from which on data is taken to be in a cache
_MATRIX_SIZES = {"cpu": 1024, "cuda": 4096}
# The instructions that can multiply each dtype, the best first. Any other is widened to float32.
_INSTRUCTIONS = {
    torch.float64: ("fma-f64",),
    torch.bfloat16: ("dot-bf16", "fma-f32"),
    torch.int8: ("dot-i8", "dot-i16"),
    torch.uint8: ("dot-i8", "dot-i16"),
}


def _best_seconds(device: torch.device, call: Callable[[], object]) -> float:
    watch = Stopwatch(device)
    return min(watch.whole(call) for _ in range(_TRIES))


@dataclass(frozen=True)
class Bandwidth:
    """In bytes a second."""

    copying: float
    reading: float

    @property
    def best(self) -> float:
        return max(self.copying, self.reading)


@functools.cache
def _bandwidth(device: torch.device, size: int, threads: int) -> Bandwidth:
    data = torch.ones(size // 4, dtype=torch.float32, device=device)
    target, source = data.chunk(2)
    copy = functools.partial(target.copy_, source)
    copying = size / _best_seconds(device, copy)
    pieces = data.split(_PIECE // 4) if device.type == "cpu" else (data,)
    watch = Stopwatch(device)
    seconds = [watch.whole(piece.sum) for _ in range(_TRIES) for piece in pieces]
    return Bandwidth(copying, pieces[0].nbytes / statistics.median(seconds))


def bandwidth(device: torch.device, size: int = _SIZES[-1]) -> Bandwidth:
    """For data of this many bytes, which by default fit no cache."""
    measured = max((each for each in _SIZES if each <= size), default=_SIZES[0])
    return _bandwidth(device, measured, torch.get_num_threads())


@functools.cache
def _of_large_product(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    size = _MATRIX_SIZES.get(device.type, _MATRIX_SIZES["cpu"])
    is_integer = not dtype.is_floating_point
    matrix = torch.ones(size, size, dtype=torch.int8 if is_integer else dtype, device=device)
    product = torch.ops.aten._int_mm if is_integer else torch.mm
    with torch.autocast(device.type, enabled=False):
        return 2 * size**3 / _best_seconds(device, lambda: product(matrix, matrix.T))


def operations_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """That of a loop of multiply-adds or, where there is a matrix unit, of PyTorch's product."""
    threads = torch.get_num_threads()
    if device.type != "cpu":
        is_8_bit = dtype.is_floating_point and dtype.itemsize == 1
        return _of_large_product(device, torch.bfloat16 if is_8_bit else dtype, threads)
    available = {row.name for row in multiplies.available(machine.features())}
    instruction = next(x for x in _INSTRUCTIONS.get(dtype, ("fma-f32",)) if x in available)
    found = peak.operations_a_second(instruction)
    if multiplies.MATRIX_UNIT in machine.features() and dtype in (torch.bfloat16, torch.int8):
        return max(found, _of_large_product(device, dtype, threads))
    return found


def least_seconds(work: Work, device: torch.device, all_weights: int) -> tuple[float, Bound]:
    """With what sets that time. `all_weights` is the bytes of those that a whole call reads."""
    activations = work.bytes - work.weight_bytes
    parts = (activations, activations), (work.weight_bytes, all_weights)
    seconds: dict[Bound, float] = {"memory": 0.0, "cache": 0.0}
    for count, among in parts:
        speed = bandwidth(device, among).best
        is_cached = speed > _CACHE_GAIN * bandwidth(device).best
        seconds["cache" if is_cached else "memory"] += count / speed
    moving = sum(seconds.values())
    multiplying = sum(
        product.operations / operations_per_second(device, product.dtype)
        for product in work.products
    )
    if multiplying > moving:
        return multiplying, "arithmetic"
    return moving, max(seconds, key=seconds.__getitem__)
