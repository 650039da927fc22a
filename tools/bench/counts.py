"""What a GPU kernel would cost, counted in its schedule and its machine code for sm_90.

It needs no GPU, and it is an estimate: each instruction before the last exit counts once for each
thread, a loop as often as its tile repeats, and a call of a slow path not at all.
"""

import dataclasses
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import fxmlir
from fxmlir import torch_internals, torch_types
from fxmlir.backends import disassembly
from fxmlir.backends.triton.programs import GpuProgram
from fxmlir.dialects import kernel
from fxmlir.dialects.core import expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.target import CUDA
from fxmlir.dialects.fx import calls
from fxmlir.dialects.fx.program import typical
from fxmlir.dialects.kernel import analysis, blocks
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.blocks import Grid
from fxmlir.dialects.kernel.tiles import WARP
from fxmlir.report import REPORT
from fxmlir.runtime.kernel import kernels
from fxmlir.tools.bench import cliffs, gpu_cases
from fxmlir.tools.bench.kernels import PATTERNS
from fxmlir.tools.bench.results import Counts
from fxmlir.tools.steps import Skip

_OPTIONS: dict[str, Any] = {"target": "simulate", "arch": CUDA.arch}
_SECTOR = 32  # bytes
_ACCESSES = ("kernel.load", "kernel.store")
_COUNTED = {"in": 1, "value": 1, "out": 1, "inout": 2, "scratch": 0}  # passes over each buffer
_SAMPLE = 64  # points along each dimension of a tile
_LINE = re.compile(r"^(\.L\w+):|^\s+/\*\w+\*/\s+(.*?) ?;", re.MULTILINE)
_LOAD = re.compile(r"\bLDG(?:STS)?(\.[.\w]+) ")  # to registers, or straight to shared memory
_LOAD_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


def _is_slow_path(instructions: Sequence[tuple[str, int]]) -> bool:
    """Of those that a branch skips: whether they only lead up to calls, as those of a division."""
    texts = " ".join(text for text, _ in instructions)
    return "CALL" in texts and not re.search(r"LDG|STG|EXIT", texts)


def _executed(sass: str, trips: int) -> list[tuple[str, int]]:
    """Each instruction, and how often a thread runs it."""
    labels, skips, found = dict[str, int](), dict[str, int](), list[tuple[str, int]]()
    for label, text in _LINE.findall(sass):
        if label:
            if label in skips and _is_slow_path(skipped := found[skips[label] :]):
                found[skips[label] :] = [(each, 0) for each, _ in skipped]
            labels[label] = len(found)
            continue
        found.append((text, 1))
        target = text.rpartition("`(")[2].rstrip(")") if "BRA" in text else ""
        if (start := labels.get(target)) is None:
            skips |= {target: len(found)} if text.startswith("@") else {}
        elif any("LDG" in each for each, _ in found[start:]):
            found[start:] = [(each, trips * bool(n)) for each, n in found[start:]]
    return found[: max(at for at, (text, _) in enumerate(found) if "EXIT" in text) + 1]


def _load_bytes(instruction: str) -> int:
    suffixes = _LOAD.findall(instruction)[0].split(".")
    return next((_LOAD_BYTES[suffix] for suffix in suffixes if suffix in _LOAD_BYTES), 4)


def _first_tile(nest: NestAnalysis, sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    known = {**dict.fromkeys(nest.extents, 0), **sizes}
    extents = {axis: expr.evaluate(n, known) for axis, n in nest.extents.items()}
    choices = []
    for dim in (*nest.tile.grid, *nest.tile.inner):
        points = itertools.product(*(range(min(extents[axis], _SAMPLE)) for axis in dim.axes))
        choices.append(list(itertools.islice(points, min(dim.block, _SAMPLE))))
    for point in itertools.product(*choices):
        yield {**sizes, **dict(zip(nest.extents, itertools.chain(*point), strict=True))}


def _sectors_of_grid(grid: Grid, sizes: Mapping[str, int]) -> float:
    """As `_sectors`, over all the accesses of its first step, since a weight's scales are few."""
    touched = wanted = 0
    for op in grid.body:
        if op.name in _ACCESSES and not kernel.index_operands(op):
            at = kernel.offset(op)
            size = kernel.dtype_moved(op).bytes
            axes = [axis for axis in grid.block_axes.values() if axis.name in expr.symbols(at)]
            first = dict.fromkeys(expr.symbols(at), 0) | dict(sizes)
            names = [axis.name for axis in axes]
            points = itertools.product(*(range(min(axis.size, _SAMPLE)) for axis in axes))
            places = (first | dict(zip(names, point, strict=True)) for point in points)
            starts = {expr.evaluate(at, place) * size for place in places}
            touched += len({start // _SECTOR for start in starts}) * _SECTOR
            wanted += max(len(starts) * size, _SECTOR)
    return touched / wanted


def _steps(parent: ir.Operation, sizes: Mapping[str, int]) -> int:
    """Of the longest of its loops, with those inside that."""
    loops = (blocks.For(op) for op in ops.children(parent) if op.name == blocks.FOR)
    return max((typical(x.extent, sizes) * _steps(x.op, sizes) for x in loops), default=1)


def _sectors(nest: NestAnalysis | Grid, sizes: Mapping[str, int]) -> float:
    """The bytes in the sectors that a nest's tile touches, over those that it wants, at worst."""
    if isinstance(nest, Grid):
        return _sectors_of_grid(nest, sizes)

    def waste(op: ir.Operation) -> float:
        size, at = kernel.dtype_moved(op).bytes, kernel.offset(op)
        starts = {expr.evaluate(at, point) * size for point in points}
        return (
            len({start // _SECTOR for start in starts}) * _SECTOR / max(len(starts) * size, _SECTOR)
        )

    points = [] if nest.table else list(_first_tile(nest, sizes))
    direct = (op for op in nest.accesses if not kernel.index_operands(op))
    return max([1.0, *(waste(op) for op in direct if nest.axes[op] >= nest.extents.keys())])


def _trips(nest: NestAnalysis | Grid, sizes: Mapping[str, int]) -> int:
    known = {**dict.fromkeys(nest.extents, 0), **sizes}
    if isinstance(nest, Grid):
        return _steps(nest.op, known)
    looped = (dim for dim in nest.tile.inner if dim.looped)
    counts = (nest.for_each_row(expr.ceildiv(dim.extent, dim.block))[0] for dim in looped)
    return math.prod(expr.evaluate(count, known) for count in counts)


def _phases(program: GpuProgram, sizes: Mapping[str, int], moved: int) -> Iterator[Counts]:
    code, binaries = program.compile(program.variant(sizes))
    with program.function() as function:
        for phase, binary, nests in zip(
            code.phases, binaries, analysis.phases(function), strict=True
        ):
            cubin, programs = binary.asm["cubin"], expr.evaluate(phase.programs, sizes)
            trips = max(_trips(nest, sizes) for nest in nests)
            executed = _executed(disassembly.of_cubin(cubin) or "", trips)
            loads = [(_load_bytes(text), n) for text, n in executed if _LOAD.search(text)] or [
                (0, 1)
            ]
            each = sum(n for _, n in executed) / len(nests)
            usage = disassembly.resources(cubin)
            yield Counts(
                "",
                programs,
                sum(size * size * n for size, n in loads) / max(sum(s * n for s, n in loads), 1),
                max(_sectors(nest, sizes) for nest in nests),
                usage["REG"],
                usage["STACK"],
                each * programs * phase.warps * WARP / moved,
            )


def _added_by_phases(program: GpuProgram, sizes: Mapping[str, int]) -> int:
    """The bytes that the report leaves out: partial results, and inputs that are read again."""
    touches = Counter[int]()
    with program.function() as function:
        for steps in analysis.phases(function):
            accesses = (op for step in steps for op in step.body if op.name in _ACCESSES)
            touches.update(at for at, _ in {(x.operands[0].arg_number, x.name) for x in accesses})
    interface = program.interface
    spans = program.spans(sizes)
    return sum(
        max(count - _COUNTED[interface.roles[at]], 0)
        * spans[at]
        * interface.buffers[at].dtype.bytes
        for at, count in touches.items()
    )


def count(name: str, fast: Any, inputs: Sequence[torch.Tensor]) -> Counts:
    """The instructions of all its launches, the loads and blocks of the longest, and the worst."""

    def example(node: torch.fx.Node) -> Any:
        return node.meta["val"]

    results = torch.fx.map_arg(fast.graph.output_node().args, example)
    tensors = torch_internals.tree_leaves((inputs, results))
    moved = sum((torch_internals.example_size(x.numel()) or 0) * x.itemsize for x in tensors)
    found: list[Counts] = []
    report = fast.meta[REPORT]
    total = report.after.bytes
    for node in fast.graph.nodes:
        if called := kernels.behind(node.target):
            args: Any = torch.fx.map_arg(node.args, example)
            symbols = torch_types.symbol_values(called.signature.bindings, calls.flat(args))
            sizes = {key: torch_internals.example_size(n) or 0 for key, n in symbols.items()}
            program = called.direct_site(**node.kwargs).compile_for(torch.device("cpu"), sizes)
            assert isinstance(program, GpuProgram)
            found += _phases(program, sizes, moved)
            total += _added_by_phases(program, sizes)
    if not found:
        raise Skip("it has no kernel")
    longest = max(found, key=lambda counts: counts.instructions)
    worst = {key: max(vars(c)[key] for c in found) for key in ("sectors", "registers", "spilled")}
    instructions = sum(counts.instructions for counts in found)
    traffic = {"moved": total, "unfused": report.before.bytes}
    return dataclasses.replace(longest, case=name, instructions=instructions, **worst, **traffic)


@torch.no_grad()
def of_pattern(name: str, rows: int, dtype: torch.dtype) -> Counts:
    function, inputs = PATTERNS[name](rows, dtype)
    fast = fxmlir.compile(function, inputs, strict=True, **_OPTIONS)
    return count(f"{name}; {rows} rows; {str(dtype).removeprefix('torch.')}", fast, inputs)


@torch.no_grad()
def of_gpu_case(name: str) -> Counts:
    """A product is held against cuBLAS, with kernels of ours for the ops around that."""
    function, inputs = gpu_cases.CASES[name]()
    options = {"strict": True, **_OPTIONS}
    fast = fxmlir.compile(function, inputs, products="fused", autotune=True, **options)
    found = count(name, fast, inputs)
    plain = fxmlir.compile(function, inputs, **options).meta[REPORT]
    return dataclasses.replace(found, unfused=plain.after.bytes) if plain.native else found


@torch.no_grad()
def of_case(case: cliffs.Case) -> Counts:
    inputs = case.inputs("cpu")
    return count(str(case), case.compile(inputs, **_OPTIONS), inputs)
