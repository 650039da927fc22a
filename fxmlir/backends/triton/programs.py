"""Kernels in Triton, ready to launch."""

import ctypes
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fxmlir.backends import executor
from fxmlir.backends.interface import Interface, Launch
from fxmlir.backends.triton import device, driver, emulation, hip, internals, source
from fxmlir.backends.triton.source import TritonCode
from fxmlir.backends.triton.tuning import Tuning
from fxmlir.dialects import fx
from fxmlir.dialects.core import attributes, expr, ops
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.context import ir_context
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.core.target import Target
from fxmlir.dialects.core.types import span
from fxmlir.dialects.fx import program
from fxmlir.dialects.kernel import analysis, blocks
from fxmlir.dialects.kernel.views import Style

# Lanes past the end of a tile compute offsets too, so 32-bit indices keep some room.
_NARROW_LIMIT = 2**31 - 2**24
_MAX_PROGRAMS = 2**31 - 1
_ANY_SIZE = 3  # for a size with no example: code for this one assumes nothing of its alignment


@dataclass(frozen=True)
class Variant:
    """What a compiled kernel assumes of sizes that were symbolic."""

    wide: bool  # 64-bit indices
    multiples_of_16: frozenset[str] = frozenset()
    tuning: Tuning | None = None


class _TritonProgram:
    def __init__(self, function: ir.Operation) -> None:
        self.interface = Interface.read(function)
        self._text = ops.to_text(function, locations=True)
        nests = analysis.nests(function)
        grids = blocks.grids(function)
        self.is_tunable = not grids and all(nest.style is Style.FLAT for nest in nests)
        self._volumes = [
            volume
            for nest in nests
            for task in (*nest.named("kernel.store"), *nest.reductions)
            for volume in nest.for_each_row(nest.reach(task))
        ]
        self._volumes += (grid.programs * max(grid.block_sizes) for grid in grids)
        # Vector accesses need to know that a contiguous run's length is a multiple of the vector's.
        lengths = (t.shape[t.strides.index(1)] for t in self.interface.buffers if 1 in t.strides)
        self._lengths = expr.symbols_of(n for n in lengths if expr.exact_quotient(n, 16) is None)

    @contextmanager
    def function(self) -> Iterator[ir.Operation]:
        with ir_context():
            module = ir.Module.parse(self._text)
            yield program.kernels(module.operation)[0]

    def wait(self, *, for_any_sizes: bool = False) -> None:
        """Triton compiles in the caller's thread."""

    def spans(self, sizes: Mapping[str, int]) -> list[int]:
        """How many elements of memory each buffer reaches over."""
        return [
            span(*([expr.evaluate(n, sizes) for n in part] for part in (t.shape, t.strides)))
            for t in self.interface.buffers
        ]

    @property
    def by_value(self) -> list[int]:
        """For each buffer, the bytes of its element if the kernel takes that by value, or 0."""
        buffers = zip(self.interface.buffers, self.interface.roles, strict=True)
        return [buffer.dtype.bytes if role == "value" else 0 for buffer, role in buffers]

    def addresses(self, block: int) -> list[int]:
        """Of the buffers, given that of a `Launch`'s block."""
        return list((ctypes.c_int64 * len(self.interface.buffers)).from_address(block))

    def variant(self, sizes: Mapping[str, int]) -> Variant:
        volumes = (expr.evaluate(volume, sizes) for volume in self._volumes)
        reach = max([*self.spans(sizes), *volumes, *map(abs, sizes.values()), 0])
        return Variant(
            reach > _NARROW_LIMIT, frozenset(s for s in self._lengths if sizes[s] % 16 == 0)
        )


class GpuProgram(_TritonProgram):
    alignment = 16

    def __init__(self, function: ir.Operation, target: Target, examples: Mapping[str, int]) -> None:
        """It compiles now for the example sizes, and for others when a call needs that."""
        super().__init__(function)
        assert target.arch is not None
        self.arch = target.arch
        self.target = target
        self._fast = attributes.get(function, program.KERNEL)["numerics"] == "fast"
        self._compiled: dict[Variant, tuple[TritonCode, list[Any]]] = {}
        self._loaded: dict[tuple[Variant, driver.Gpu], list[driver.Function]] = {}
        self._usual = self.variant({s: examples.get(s, _ANY_SIZE) for s in self.interface.symbols})
        self.compile(self._usual)

    def __getstate__(self) -> dict[str, Any]:
        """`compile_for` keeps its binaries."""
        return vars(self) | {"_compiled": {}, "_loaded": {}}

    def wait(self, *, for_any_sizes: bool = False) -> None:
        self.compile(self._usual)
        if for_any_sizes:
            symbols = self.interface.symbols
            largest = {name: facts.get("max", _MAX_PROGRAMS) for name, facts in symbols.items()}
            counts = range(len(self._lengths) + 1)
            subsets = (each for n in counts for each in itertools.combinations(self._lengths, n))
            for multiples, wide in itertools.product(subsets, {False, self.variant(largest).wide}):
                self.compile(Variant(wide, frozenset(multiples)))

    def compile(self, variant: Variant) -> tuple[TritonCode, list[Any]]:
        if variant not in self._compiled:
            with self.function() as function:
                code = source.write(
                    function,
                    wide=variant.wide,
                    target=self.target,
                    tuning=variant.tuning,
                    multiples_of_16=variant.multiples_of_16,
                )
            functions = internals.load(code.text, {"device": device})
            aligned = [
                n for n, t in code.signature.items() if t[0] == "*" or n in variant.multiples_of_16
            ]
            binaries = [
                self._compile_phase(functions[p.name], p, code, aligned) for p in code.phases
            ]
            self._compiled[variant] = code, binaries
        return self._compiled[variant]

    def _compile_phase(
        self, function: Any, phase: source.Phase, code: TritonCode, aligned: list[str]
    ) -> Any:
        """With fewer stages if need be, since only Triton knows what room a prologue takes."""
        for stages in range(phase.stages, 0, -1):
            binary = internals.compile_for(
                self.arch,
                function,
                code.signature,
                aligned,
                num_warps=phase.warps,
                num_stages=stages,
                enable_fp_fusion=self._fast,
                debug=code.has_checks,
            )
            if binary.metadata.shared <= self.target.shared_bytes:
                return binary
        raise CompileError(
            f"it needs {binary.metadata.shared} bytes of shared memory, "
            f"and {self.arch} has {self.target.shared_bytes}"
        )

    def gpu(self, device: torch.device) -> driver.Gpu:
        return driver.gpu(device.index) if self.target.capability else hip.gpu(device.index)

    def bind(self, sizes: Mapping[str, int], device: torch.device) -> Launch:
        return self.bind_variant(self.variant(sizes), sizes, device)

    def bind_variant(
        self, variant: Variant, sizes: Mapping[str, int], device: torch.device
    ) -> Launch:
        code, compiled = self.compile(variant)
        gpu = self.gpu(device)
        if (key := (variant, gpu)) not in self._loaded:
            self._loaded[key] = list(map(gpu.load, compiled))
        grids = [expr.evaluate(phase.programs, sizes) for phase in code.phases]
        if max(grids, default=0) > _MAX_PROGRAMS:
            raise CompileError(f"a launch of {max(grids)} programs is more than a grid can hold")
        values = [sizes[name] for name in self.interface.symbols]
        phases = list(zip(self._loaded[key], grids, strict=True))
        return gpu.bind(phases, self.by_value, values, overlap=code.overlaps)

    def listings(self) -> dict[str, Any]:
        code, compiled = self.compile(self._usual)
        found = {"py": source.IMPORTS + code.text}
        for number, binary in enumerate(compiled):
            stages = ("ttir", "ttgir", "llir", "ptx", "cubin", "amdgcn")
            prefix = f"phase{number}." if number else ""
            found |= {prefix + stage: binary.asm[stage] for stage in stages if stage in binary.asm}
        return found


class InterpretedProgram(_TritonProgram):
    alignment = 1

    def __init__(self, function: ir.Operation, target: Target, examples: Mapping[str, int]) -> None:
        super().__init__(function)
        self._sources = {False: source.write(function, wide=False)}

    def bind(self, sizes: Mapping[str, int], device: torch.device) -> Launch:
        wide = self.variant(sizes).wide
        if wide not in self._sources:
            with self.function() as function:
                self._sources[wide] = source.write(function, wide=wide)
        code = self._sources[wide]
        functions = internals.load(code.text, {"device": emulation, "range": emulation.range})
        symbols = self.interface.symbols
        integers = {name: internals.argument(sizes[name], code.signature[name]) for name in symbols}

        by_value = self.by_value

        def launch(block: int) -> int:
            words = self.addresses(block)
            for at, size in enumerate(by_value):
                if size:
                    element = ctypes.string_at(words[at], size).ljust(8, b"\0")
                    words[at] = int.from_bytes(element, "little", signed=True)
            pairs = zip(code.signature.items(), words, strict=False)
            arguments = {name: internals.argument(word, type_) for (name, type_), word in pairs}
            try:
                for phase in code.phases:
                    programs = expr.evaluate(phase.programs, sizes)
                    internals.interpret(functions[phase.name], programs, arguments | integers)
            except emulation.FailedCheck as failure:
                return 1 + fx.ERRORS.index(str(failure))
            return 0

        return executor.through_python(launch)

    def listings(self) -> dict[str, Any]:
        return {"py": source.IMPORTS + self._sources[False].text}
