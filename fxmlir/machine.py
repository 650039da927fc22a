"""The machine that this process runs on, as a `Target`."""

import functools
from dataclasses import replace

import torch

from fxmlir.dialects.core import multiplies
from fxmlir.dialects.core.errors import CompileError
from fxmlir.dialects.core.target import Target


@functools.cache
def vector_bits() -> int:
    """Of the widest CPU registers that torch uses."""
    capability = torch.backends.cpu.get_cpu_capability()
    return {"AVX512": 512, "AVX2": 256}.get(capability, 128)


@functools.cache
def features() -> tuple[str, ...]:
    has = torch.cpu.get_capabilities()
    is_wide = vector_bits() == 512
    found = {
        multiplies.BFLOAT16_DOT: is_wide and has.get("avx512_bf16", False),
        multiplies.MATRIX_UNIT: is_wide and has.get("amx_bf16", False),
    }
    return tuple(name for name, is_present in found.items() if is_present)


@functools.cache
def converts_float16() -> bool:
    """Whether the CPU has instructions for that. Only an x86 without F16C has none."""
    return bool(torch.cpu.get_capabilities().get("f16c", True))


@functools.cache
def gpu_arch(device: torch.device) -> str:
    if torch.version.hip:
        raise CompileError("kernels compile for AMD GPUs with arch=, but cannot be launched on one")
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def actual(target: Target, device: torch.device, arch: str | None = None) -> Target:
    """A typical target, with what is particular to the device that it runs on.

    `arch` stands in for a GPU's own. A target that has no instruction set to choose ignores it.
    """
    if target.processor == "cpu":
        return replace(target, vector_bits=vector_bits(), features=features())
    if target.arch is None:
        return target
    return target.with_arch(arch or (gpu_arch(device) if target.is_on_gpu else target.arch))
