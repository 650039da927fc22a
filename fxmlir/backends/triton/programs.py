"""Kernels in Triton, ready to launch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fxmlir.backends.interface import Interface, Launch, span
from fxmlir.backends.triton import device, driver, emulation, internals, source
from fxmlir.backends.triton.source import Source
from fxmlir.backends.triton.tiling import Tuning
from fxmlir.dialects import attributes, expr, fx, kernel, ops, program
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.context import ir_context
from fxmlir.dialects.errors import CompileError

# Lanes past the end of a tile compute offsets too, so 32-bit indices keep some room.
_NARROW_LIMIT = 2**31 - 2**24
_MAX_PROGRAMS = 2**31 - 1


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
        nests = kernel.nests(function)
        self.is_tunable = all(nest.style == "flat" for nest in nests)
        self._volumes = [
            nest.reach(task)
            for nest in nests
            for task in nest.named("kernel.store", "kernel.reduce")
        ]
        # Vector accesses need to know that a contiguous run's length is a multiple of the vector's.
        lengths = (t.shape[t.strides.index(1)] for t in self.interface.buffers if 1 in t.strides)
        self._lengths = expr.symbols_of(n for n in lengths if expr.exact_quotient(n, 16) is None)

    @contextmanager
    def function(self) -> Iterator[ir.Operation]:
        with ir_context():
            module = ir.Module.parse(self._text)
            yield program.kernels(module.operation)[0]

    def variant(self, sizes: Mapping[str, int]) -> Variant:
        spans = (
            span(*([expr.evaluate(n, sizes) for n in part] for part in (t.shape, t.strides)))
            for t in self.interface.buffers
        )
        reach = max(
            [
                *spans,
                *(expr.evaluate(v, sizes) for v in self._volumes),
                *map(abs, sizes.values()),
                0,
            ]
        )
        return Variant(
            reach > _NARROW_LIMIT, frozenset(s for s in self._lengths if sizes[s] % 16 == 0)
        )

    @property
    def usual_variant(self) -> Variant:
        """The one to compile before any call."""
        return self.variant(dict.fromkeys(self.interface.symbols, 3))


class GpuProgram(_TritonProgram):
    alignment = 16

    def __init__(self, function: ir.Operation, arch: str) -> None:
        super().__init__(function)
        self.arch = arch
        self._fast = attributes.get(function, program.KERNEL)["numerics"] == "fast"
        self._compiled: dict[Variant, tuple[Source, list[Any]]] = {}
        self._loaded: dict[tuple[Variant, int], list[driver.Function]] = {}
        self.compile(self.usual_variant)

    def compile(self, variant: Variant) -> tuple[Source, list[Any]]:
        if variant not in self._compiled:
            with self.function() as function:
                code = source.write(
                    function, wide=variant.wide, arch=self.arch, tuning=variant.tuning
                )
            functions = internals.load(code.text, {"device": device})
            aligned = [
                n for n, t in code.signature.items() if t[0] == "*" or n in variant.multiples_of_16
            ]
            options = {"enable_fp_fusion": self._fast, "debug": code.has_checks}
            self._compiled[variant] = (
                code,
                [
                    internals.compile_for(
                        self.arch,
                        functions[p.name],
                        code.signature,
                        aligned,
                        num_warps=p.warps,
                        **options,
                    )
                    for p in code.phases
                ],
            )
        return self._compiled[variant]

    def bind(self, sizes: Mapping[str, int], device: torch.device) -> Launch:
        return self.bind_variant(self.variant(sizes), sizes, device)

    def bind_variant(
        self, variant: Variant, sizes: Mapping[str, int], device: torch.device
    ) -> Launch:
        code, compiled = self.compile(variant)
        key = (variant, device.index)
        if key not in self._loaded:
            self._loaded[key] = [driver.load(binary, device.index) for binary in compiled]
        grids = [expr.evaluate(phase.programs, sizes) for phase in code.phases]
        if max(grids, default=0) > _MAX_PROGRAMS:
            raise CompileError(f"a launch of {max(grids)} programs is more than a grid can hold")
        values = [sizes[name] for name in self.interface.symbols]
        phases = list(zip(self._loaded[key], grids, strict=True))
        return driver.launcher(
            phases,
            len(self.interface.buffers),
            values,
            device.index,
            overlap=source.can_overlap(self.arch),
        )

    def listings(self) -> dict[str, Any]:
        code, compiled = self.compile(self.usual_variant)
        found = {"py": source.IMPORTS + code.text}
        for number, binary in enumerate(compiled):
            stages = ("ttir", "ttgir", "llir", "ptx", "cubin", "amdgcn")
            prefix = f"phase{number}." if number else ""
            found |= {prefix + stage: binary.asm[stage] for stage in stages if stage in binary.asm}
        return found


class InterpretedProgram(_TritonProgram):
    alignment = 1

    def __init__(self, function: ir.Operation) -> None:
        super().__init__(function)
        self._sources = {False: source.write(function, wide=False)}

    def bind(self, sizes: Mapping[str, int], device: torch.device) -> Launch:
        wide = self.variant(sizes).wide
        if wide not in self._sources:
            with self.function() as function:
                self._sources[wide] = source.write(function, wide=wide)
        code = self._sources[wide]
        functions = internals.load(code.text, {"device": emulation, "range": emulation.range})
        integers = {
            name: internals.integer(sizes[name], wide=wide) for name in self.interface.symbols
        }

        def launch(addresses: bytes) -> int:
            pairs = zip(code.signature.items(), memoryview(addresses).cast("q"), strict=False)
            arguments = {name: internals.pointer(at, type_[1:]) for (name, type_), at in pairs}
            try:
                for phase in code.phases:
                    programs = expr.evaluate(phase.programs, sizes)
                    internals.interpret(functions[phase.name], programs, arguments | integers)
            except emulation.FailedCheck as failure:
                return 1 + fx.ERRORS.index(str(failure))
            return 0

        return launch

    def listings(self) -> dict[str, Any]:
        return {"py": source.IMPORTS + self._sources[False].text}
