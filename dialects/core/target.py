"""The machines that kernels are made for.

`TARGETS` describes a typical machine of each kind, in figures that are the same wherever the
compiler runs. They are all that `decompose` and `fuse` see, so a graph is cut into the same kernels
on every host, and an archive does not depend on the one that saved it. Only `schedule` and the back
ends are told of an actual machine, by `fxmlir/machine.py`: its `arch`, its vectors, its
features, its cache and its threads.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

FLOAT16_CONVERSION = "float16-conversion"  # a feature of every CPU but an x86 without F16C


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
    features: tuple[str, ...] = ()  # of a CPU: they decide which of `multiplies.TABLE` it has
    cache_bytes: int = 1 << 20  # of a CPU: the largest cache that each core has to itself
    threads: int = 16  # of a CPU: how many share the blocks of a product

    @property
    def registers(self) -> int:
        """How many vectors a CPU holds."""
        return 32 if self.vector_bits == 512 else 16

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
