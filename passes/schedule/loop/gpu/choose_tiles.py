"""Chooses how much of a nest one program of a GPU's grid takes on.

For a nest that reduces, the rules look at the reduced extents and never at the number of rows:
the tile fixes the order of additions, and a row's bits must not depend on its neighbours.
"""

import math
from collections.abc import Sequence

from fxmlir.dialects import kernel
from fxmlir.dialects.core import expr
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import F32
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.tiles import Dim, Tile
from fxmlir.dialects.kernel.views import Style
from fxmlir.passes.schedule import functions
from fxmlir.passes.schedule.example_sizes import ExampleSizes

_IN_REGISTERS = 64 << 10  # bytes of a row
_LOOPED_BLOCK = 1 << 10
_LONG_BLOCK = 1 << 12  # of a loop over a row that is longer than this
_SECTOR = 32  # bytes: the least that memory moves
_ENOUGH_PROGRAMS = 128  # about one for each multiprocessor


def _power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))


def _vector(nest: NestAnalysis, target: Target) -> int:
    """The elements in the widest access to the narrowest type that moves in bulk."""
    most = max((len(nest.axes[op]) for op in nest.accesses), default=0)
    bulk = (kernel.dtype_moved(op) for op in nest.accesses if len(nest.axes[op]) == most)
    return target.vector_bits // 8 // min((dtype.bytes for dtype in bulk), default=4)


def _flattened(nest: NestAnalysis, name: str, axes: Sequence[str], block: int) -> Dim:
    return Dim(name, tuple(axes), nest.volume(axes), block)


def _flat(nest: NestAnalysis, vector: int) -> Tile:
    block = 128 * max(vector, 8)
    total = nest.sizes.upper(nest.volume(nest.parallel))
    while total is not None and block > 128 and total < block * _ENOUGH_PROGRAMS:
        block //= 2
    return Tile((_flattened(nest, "x", nest.parallel, block),), (), 4, vector)


def _tiled(nest: NestAnalysis, vector: int) -> Tile:
    *outer, y, x = nest.parallel
    grid = _flattened(nest, "y", [*outer, y], 64), _flattened(nest, "x", [x], 64)
    return Tile(grid, (), 8, vector)


def _domains(nest: NestAnalysis) -> set[tuple[str, ...]]:
    return {nest.domain(op) for op in (*nest.writes, *nest.reductions)}


def _inner_dims(nest: NestAnalysis, whole: int, looped: int) -> tuple[Dim, ...]:
    """Holds the inner axes whole if they fit in `whole` elements, and else `looped` at a time."""
    blocks = {a: _power_of_two(nest.ranges.upper(nest.extents[a]) or 1 << 40) for a in nest.inner}
    sizes = dict(blocks)
    for domain in sorted(_domains(nest)):
        room = whole if math.prod(sizes[axis] for axis in domain) <= whole else looped
        for axis in reversed(domain):
            blocks[axis] = min(blocks[axis], room)
            room //= blocks[axis]
    return tuple(Dim(a, (a,), nest.extents[a], blocks[a], blocks[a] < sizes[a]) for a in nest.inner)


def _volume(nest: NestAnalysis, inner: Sequence[Dim]) -> int:
    return max(math.prod(d.block for d in inner if d.name in axes) for axes in _domains(nest))


def _has_long_dynamic_rows(nest: NestAnalysis) -> bool:
    length = nest.volume(nest.inner)
    if nest.table or nest.is_chunked(length) or nest.sizes.nonnegative(_LONG_BLOCK - length):
        return False
    return not ExampleSizes.of(nest.function).is_at_most(length, _LONG_BLOCK)


def row_dims(nest: NestAnalysis) -> tuple[Dim, ...]:
    """The inner dimensions of the tile of a nest in rows."""
    static = all(
        isinstance(nest.extents[a], int) or nest.is_chunked(nest.extents[a]) for a in nest.inner
    )
    if not static:
        block = _LONG_BLOCK if _has_long_dynamic_rows(nest) else _LOOPED_BLOCK
        return _inner_dims(nest, block, block)
    held = (kernel.dtype_moved(op).bytes for op in (*nest.reductions, *nest.scans))
    return _inner_dims(nest, _IN_REGISTERS // max([F32.bytes, *held]), _LONG_BLOCK)


def _rows_in_a_sector(nest: NestAnalysis) -> int:
    """Of an access that is transposed: one that runs on from each row's element to the next's."""
    found = [1]
    for op in nest.accesses if nest.parallel else ():
        is_whole = nest.axes[op].issuperset(nest.inner)
        if is_whole and expr.stride_of(kernel.offset(op), nest.parallel[-1]) == 1:
            found.append(_SECTOR // kernel.dtype_moved(op).bytes)
    return max(found)


def _most_elements(nest: NestAnalysis, inner: Sequence[Dim]) -> int:
    """That a program of the most warps holds with no spill. A loop has accumulators too."""
    loads = [op for op in nest.named("kernel.load") if nest.axes[op].issuperset(nest.axis_names)]
    is_light = len(loads) < 2 and not nest.scans and not any(dim.looped for dim in inner)
    widest = max((kernel.dtype_moved(op).bytes for op in nest.reductions), default=F32.bytes)
    return _IN_REGISTERS * (2 if is_light else 1) // max(widest, F32.bytes)


def _rows(nest: NestAnalysis, vector: int) -> Tile:
    """No sum's order depends on how many rows a program takes."""
    inner = row_dims(nest)
    row = _volume(nest, inner)
    across = min(_rows_in_a_sector(nest), _most_elements(nest, inner) // row)
    rows = _flattened(nest, "x", nest.parallel, max(1024 // row, across, 1))
    return Tile((rows,), inner, _clamp(rows.block * row // 512, 4, 16), vector)


def _columns(nest: NestAnalysis, vector: int) -> Tile:
    inner = _inner_dims(nest, 128, 128)
    block = _clamp(4096 // _volume(nest, inner), 32, 256)
    return Tile((_flattened(nest, "x", nest.parallel, block),), inner, 8, vector)


def _sequential(nest: NestAnalysis, vector: int) -> Tile:
    """A step is one point of the inner axes, and an owner is a program of its own."""
    has_owners = bool(nest.named("kernel.guard"))
    lanes = nest.parallel[1:] if has_owners else nest.parallel
    block = min(_power_of_two(nest.sizes.upper(nest.volume(lanes)) or 1 << 40), 128 * vector)
    grid = [_flattened(nest, "y", nest.parallel[:1], 1)] if has_owners else []
    inner = tuple(Dim(axis, (axis,), nest.extents[axis], 1, looped=True) for axis in nest.inner)
    return Tile((*grid, _flattened(nest, "x", lanes, block)), inner, 4, vector)


_BY_STYLE = {Style.FLAT: _flat, Style.TILED: _tiled, Style.ROWS: _rows, Style.COLUMNS: _columns}


def _choose(nest: NestAnalysis, target: Target) -> Tile:
    style = nest.style if nest.inner or nest.style is Style.TILED else Style.FLAT
    rule = _sequential if nest.is_sequential else _BY_STYLE[style]
    return rule(nest, _vector(nest, target))


def run(module: ir.Operation) -> None:
    for function in functions.in_kernel_form(module, "gpu"):
        target = functions.target_of(function)
        for nest in functions.open_nests(function):
            nest.tile = _choose(nest, target)
