"""The machines that kernels are made for.

`TARGETS` describes a typical machine of each kind, in figures that are the same wherever the
compiler runs. They are all that `fuse` sees, so a graph is cut into the same kernels on every host.
`decompose` asks only whether the host has AMX, to which it leaves some products. `schedule` and the
back ends are told of an actual machine, by `fxmlir/machine.py`: its `arch`, its vectors, its
features, its cache and its threads.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fxmlir.dialects.core.dtypes import BF16, F16, F32, I8, I32

FLOAT16_CONVERSION = "float16-conversion"  # a feature of every CPU but an x86 without F16C
TF32 = "tf32"  # a feature of an NVIDIA GPU, while torch lets products of float32 use it

# For the operands that a GPU multiplies as matrices: the type of their sum, and the least depth.
# Triton's for float64 does not compile after a prologue that unpacks codes.
GPU_DOTS = {BF16: (F32, 16), F16: (F32, 16), F32: (F32, 16), I8: (I32, 32)}
# The KiB of shared memory that a block may have, by NVIDIA's compute capability.
_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
_LEAST_SHARED_KIB = 64  # of other GPUs, among them AMD's


@dataclass(frozen=True)
class Target:
    kind: str  # its name in the option `target`
    device: str  # the type of torch device that holds its tensors
    arithmetic: str  # the type of device whose eager results it gives; `meta` if not yet known
    processor: str  # `cpu` or `gpu`: what its loops are arranged for
    workers: int  # cores or multiprocessors: so many rows keep it busy
    launch_cost: int  # the bytes that it could move in the time that a launch takes
    vector_bits: int  # of a CPU's registers, or of the widest access by one thread of a GPU
    arch: str | None = None  # a GPU's instruction set, such as `sm_90`
    features: tuple[str, ...] = ()  # they decide which multiply instructions it may use
    cache_bytes: int = 1 << 20  # of a CPU: the largest cache that each core has to itself
    threads: int = 16  # of a CPU: how many share the blocks of a product

    @property
    def registers(self) -> int:
        """How many vectors a CPU holds."""
        return 32 if self.vector_bits == 512 else 16

    @property
    def capability(self) -> int:
        """Of an NVIDIA GPU, such as 90. It is 0 for any other processor."""
        return int(self.arch[3:]) if self.arch and self.arch.startswith("sm_") else 0

    @property
    def warp_size(self) -> int:
        """In threads. AMD's GPUs for data centres have wavefronts of 64."""
        return 64 if self.arch and self.arch.startswith("gfx9") else 32

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block of a GPU may have."""
        return _SHARED_KIB.get(self.capability, _LEAST_SHARED_KIB) << 10

    @property
    def is_on_gpu(self) -> bool:
        return self.device != "cpu"

    def with_arch(self, arch: str | None) -> Target:
        return replace(self, arch=arch)


# A launch takes a few microseconds on either device, and their bandwidths differ a hundredfold.
CPU = Target("cpu", "cpu", "cpu", "cpu", workers=16, launch_cost=128 << 10, vector_bits=512)
CUDA = Target(
    "cuda", "cuda", "cuda", "gpu", workers=256, launch_cost=4 << 20, vector_bits=128, arch="sm_90"
)
SIMULATE = replace(CUDA, kind="simulate", device="cpu")
INTERPRET = replace(CPU, kind="interpret", processor="gpu", vector_bits=CUDA.vector_bits)
TARGETS = {target.kind: target for target in (CPU, CUDA, SIMULATE, INTERPRET)}
PROCESSORS = tuple(dict.fromkeys(target.processor for target in TARGETS.values()))
CHOICES = ("auto", *TARGETS)  # of the option `target`

# A graph on the meta device is fused as for a GPU, and keeps the arithmetic of both devices.
UNPLACED = replace(CUDA, arithmetic="meta")


def select(option: str, device: str) -> Target:
    """The target that the option `target` names for tensors on a device, such as `cuda:1`."""
    if option not in CHOICES:
        raise ValueError(f"there is no target {option!r:.80}; the choices are {', '.join(CHOICES)}")
    if option != "auto":
        return TARGETS[option]
    device_type = device.partition(":")[0]
    return next((t for t in TARGETS.values() if t.device == device_type), UNPLACED)
