"""The Triton source of a kernel: a function for each phase."""

import itertools
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fxmlir.backends.interface import Interface
from fxmlir.backends.triton import spelling
from fxmlir.backends.triton.blocks import GridWriter
from fxmlir.backends.triton.tuning import Tuning
from fxmlir.backends.triton.writer import NestWriter
from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import I32, I64
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.core.target import INTERPRET, TF32, Target
from fxmlir.dialects.fx import program
from fxmlir.dialects.kernel import analysis
from fxmlir.dialects.kernel.analysis import NestAnalysis
from fxmlir.dialects.kernel.blocks import Grid
from fxmlir.dialects.kernel.tables import ROW_SIZE
from fxmlir.dialects.kernel.views import FunctionOp

# Left out of the text that is run, where `device` may be its emulation instead.
IMPORTS = "import triton.language as tl\n\nfrom fxmlir.backends.triton import device\n"


@dataclass(frozen=True)
class Phase:
    name: str
    programs: Size
    warps: int
    stages: int  # of the pipeline in which its loops load the operands of dots


@dataclass(frozen=True)
class TritonCode:
    text: str
    signature: dict[str, str]
    phases: list[Phase]
    has_checks: bool
    overlaps: bool  # whether each phase waits for the kernel before it, and so may start early


def _can_overlap(target: Target) -> bool:
    """Whether a GPU has programmatic dependent launch, and the user has not turned it off."""
    return target.capability >= 90 and os.environ.get("FXMLIR_PDL") != "0"


def _signature(interface: Interface, *, wide: bool) -> dict[str, str]:
    """A buffer that is passed by value comes as the bits of its one element."""
    seen: Counter[str] = Counter()
    signature = {}
    for role, buffer in zip(interface.roles, interface.buffers, strict=True):
        pointer = f"*{spelling.TYPES[buffer.dtype.held_as or buffer.dtype][1]}"
        signature[f"{role}{seen[role]}"] = "i64" if role == "value" else pointer
        seen[role] += 1
    return signature | dict.fromkeys(interface.symbols, "i64" if wide else "i32")


def _inline(size: Size, ranges: Ranges) -> str:
    """As one operand, with no lines before it."""

    def spell(atom: expr.Atom) -> str:
        if atom.kind == "symbol":
            return atom
        return spelling.index_op(atom, spell, ranges, define="({})".format)

    return expr.grouped(size, spell)


def _by_halves(starts: Sequence[str], cases: Sequence[list[str]], depth: int = 1) -> list[str]:
    """Runs the lines of the case in whose range of programs this one lies."""
    indent, half = "    " * depth, len(cases) // 2
    if not half:
        return [indent + line for line in cases[0]]
    return [
        f"{indent}if program < {starts[half]}:",
        *_by_halves(starts[:half], cases[:half], depth + 1),
        f"{indent}else:",
        *_by_halves(starts[half:], cases[half:], depth + 1),
    ]


def _starts(counts: Sequence[Size]) -> list[Size]:
    return list(itertools.accumulate(counts, initial=0))


class _Part:
    """A nest or a grid of a phase. One that shares its launch, or has a table, is a function."""

    def __init__(
        self, name: str, step: NestAnalysis | Grid, tuning: Tuning | None, signature: Sequence[str]
    ) -> None:
        self.name = name
        self.step = step
        self.signature = signature
        self.symbols = list(step.function.symbols)
        if isinstance(step, Grid):
            self.table = None
            self.ranges = step.ranges
            self.counts = [step.programs]
            self.claim = True, step.warps
        else:
            self.tile = tuning.applied_to(step.tile) if tuning else step.tile
            self.table = step.table
            self.ranges = step.sizes
            self.counts = step.for_each_row(self.tile.programs)
            self.claim = bool(self.tile.inner), self.tile.warps  # one that reduces has its way
        accesses = (op for op in step.body if op.name in ("kernel.load", "kernel.store"))
        touched = dict.fromkeys(op.operands[0].arg_number for op in accesses)
        self.buffers = [signature[at] for at in (self.table.buffers[0] if self.table else touched)]

    @property
    def parameters(self) -> str:
        row_size = [ROW_SIZE] if self.table else []
        return ", ".join(["program", *self.buffers, *self.symbols, *row_size])

    def call(self, start: Size, *, wide: bool) -> list[str]:
        ranges = self.ranges
        if (table := self.table) is None:
            own = f"program - {_inline(start, ranges)}"
            return [f"{self.name}({', '.join([own, *self.buffers, *self.symbols])})"]
        names = [f"{self.name}_{role}" for role in ("start", "size", *range(len(self.buffers)))]
        starts = [_inline(start + at, ranges) for at in _starts(self.counts)]
        zero, rows = spelling.constant(0, I64 if wide else I32), []
        for first, size, positions in zip(starts, table.sizes, table.buffers, strict=False):
            values = [f"{zero} + {n}" for n in (first, _inline(size, ranges))]
            values += [self.signature[at] for at in positions]
            rows.append([f"{name} = {value}" for name, value in zip(names, values, strict=True)])
        arguments = ", ".join([f"program - {names[0]}", *names[2:], *self.symbols, names[1]])
        return [*_by_halves(starts, rows, 0), f"{self.name}({arguments})"]


def write(
    function: ir.Operation,
    *,
    wide: bool,
    target: Target = INTERPRET,
    tuning: Tuning | None = None,
    multiples_of_16: frozenset[str] = frozenset(),
) -> TritonCode:
    """`wide` asks for 64-bit indices."""
    signature = _signature(Interface.read(function), wide=wide)
    buffers = dict(zip(ops.body(function).arguments, signature, strict=False))
    by_value = {buffer for buffer, name in buffers.items() if signature[name][0] != "*"}
    fast = FunctionOp(function).has_fast_numerics
    float16 = attributes.parse_type("f16")
    has_float16 = any(value.type == float16 for op in ops.walk(function) for value in op.results)
    flags = spelling.Flags(
        wide,
        fast,
        ptx=bool(target.capability),
        has_float16=has_float16,
        converts_float8=target.capability >= 90,  # for sm_89, Triton rounds to float16 first
        tf32=TF32 in target.features,
        is_compiled=target.arch is not None,
        multiples_of_16=multiples_of_16,
    )
    overlaps = _can_overlap(target)
    arguments, lines, phases = ", ".join(signature), [], []

    def define(name: str, parameters: str, body: list[str]) -> None:
        lines.extend(["", "", "@device.jit", f"def {name}({parameters}):", *body])

    def body(part: _Part) -> list[str]:
        if isinstance(part.step, Grid):
            return GridWriter(part.step, buffers, by_value, flags).write()
        return NestWriter(part.step, part.tile, buffers, by_value, flags).write()

    for number, steps in enumerate(analysis.phases(function)):
        name = program.name_of(function).removesuffix("_gpu")
        name += f"_phase{number}" if number else ""
        start = ["    program = tl.program_id(0)" + ".to(tl.int64)" * wide]
        if overlaps:
            start.append("    device.follow_previous_kernel()")
        parts = [_Part(f"{name}_part{i}", x, tuning, list(signature)) for i, x in enumerate(steps)]
        starts = _starts([sum(part.counts) for part in parts])
        if len(parts) == 1 and parts[0].table is None:
            define(name, arguments, start + body(parts[0]))
        else:
            for part in parts:
                define(part.name, part.parameters, body(part))
            calls = [part.call(at, wide=wide) for part, at in zip(parts, starts, strict=False)]
            firsts = [_inline(at, parts[0].ranges) for at in starts]
            define(name, arguments, start + _by_halves(firsts, calls))
        _, warps = max(part.claim for part in parts)
        stages = max((step.stages for step in steps if isinstance(step, Grid)), default=1)
        phases.append(Phase(name, starts[-1], warps, stages))
    has_checks = any(op.name == "kernel.check" for op in ops.walk(function))
    return TritonCode("\n".join(lines) + "\n", signature, phases, has_checks, overlaps)
