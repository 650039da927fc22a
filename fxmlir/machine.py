"""The machine that this process runs on, as a `Target`."""

import functools
import os
from dataclasses import replace

import torch

from fxmlir.dialects.core import multiplies
from fxmlir.dialects.core.target import CPU, FLOAT16_CONVERSION, TF32, Target

_LIKELY_THREADS = 8  # that a process may turn to later, though it compiles with fewer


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
        FLOAT16_CONVERSION: has.get("f16c", True),
        multiplies.BFLOAT16_DOT: is_wide and has.get("avx512_bf16", False),
        multiplies.INT8_DOT: has.get(
            {512: "avx512_vnni", 256: "avx_vnni"}.get(vector_bits(), ""), False
        ),
        multiplies.MATRIX_UNIT: is_wide and has.get("amx_bf16", False),
    }
    return tuple(name for name, is_present in found.items() if is_present)


@functools.cache
def cache_bytes() -> int:
    return int(torch.cpu.get_capabilities().get("l2_cache_size") or CPU.cache_bytes)


@functools.cache
def threads() -> int:
    """How many to cut a product's blocks for. Its answer is the same with any number."""
    return max(torch.get_num_threads(), min(os.cpu_count() or 1, _LIKELY_THREADS))


@functools.cache
def gpu_arch(device: torch.device) -> str:
    if torch.version.hip:
        return str(torch.cuda.get_device_properties(device).gcnArchName).partition(":")[0]
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def actual(target: Target, device: torch.device, arch: str | None = None) -> Target:
    """A typical target, with what is particular to the device that it runs on.

    `arch` stands in for a GPU's own. A target that has no instruction set to choose ignores it.
    """
    if target.processor == "cpu":
        return replace(
            target,
            vector_bits=vector_bits(),
            features=features(),
            cache_bytes=cache_bytes(),
            threads=threads(),
        )
    if target.arch is None:
        return target
    target = target.with_arch(arch or (gpu_arch(device) if target.is_on_gpu else target.arch))
    has_tf32 = target.capability >= 80 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return replace(target, features=(TF32,)) if has_tf32 else target
