"""Which ops are left to PyTorch without trying."""

from fnmatch import fnmatchcase
from functools import cache

from fxmlir.dialects import attributes, native, ops, program
from fxmlir.dialects.bindings import ir
from fxmlir.dialects.ops import require

# ATen ops whose own kernels are better than any fusion of their decompositions.
NATIVE_OPS = {
    "matrix product": (
        *("mm", "bmm", "mv", "dot", "vdot", "addmm", "addmv", "addbmm", "baddbmm", "matmul"),
        *("*linear", "einsum", "tensordot", "inner", "*_mm", "_addmm_*", "*lstm*", "*gru*", "rnn*"),
    ),
    "attention": ("*attention*",),
    "convolution": ("conv*", "*_conv*", "im2col", "col2im"),
    "pooling": ("*pool*",),
    "resampling": ("*upsample*", "grid_sampler*", "reflection_pad*", "replication_pad*"),
    "sort": ("*sort*", "topk", "kthvalue", "*median", "mode", "*quantile", "bucketize", "isin"),
    "scan": ("*cum*",),
    "allocation": ("empty*", "new_empty*"),
}


@cache
def family(packet: str) -> str | None:
    families = NATIVE_OPS.items()
    return next((f for f, names in families if any(fnmatchcase(packet, n) for n in names)), None)


def is_bypassed(op: ir.Operation, settings: program.Settings) -> bool:
    name = native.torch_name(op.name)
    return name in settings.bypass_ops or name.rpartition(".")[0] in settings.bypass_ops


def admit(op: ir.Operation, settings: program.Settings) -> None:
    """Raises the reason for an op to stay native, if its name and effects give one."""
    require(not is_bypassed(op, settings), "is in bypass_ops")
    failed = settings.failed_nodes and ops.node_name(op.location) in settings.failed_nodes
    require(not failed, "its kernel failed to compile")
    require(not op.name.startswith("py."), "is not a tensor operator")
    require(not op.name.startswith("custom."), "is a custom op")
    kind = family(op.name.split(".")[1])
    require(kind is None, f"{kind}: PyTorch has a better kernel")
    effect = attributes.get(op, native.EFFECT)
    require(effect != native.RANDOM, "draws random numbers")
    require(effect is None, "has a side effect, or a size that depends on data")
    if native.written(op):
        in_place = attributes.get(op, native.WRITES) == attributes.get(op, native.ALIASES) == (0,)
        in_place = in_place and op.result.type == op.operands[0].type
        require(in_place, "writes to something other than the elements of its first argument")


def device_kind(device: str | None, settings: program.Settings) -> str:
    """Whose arithmetic an op on this device follows. Raises if no kernel can run there."""
    actual, wanted = (device or settings.device).partition(":")[0], settings.device_kind(device)
    require(actual in ("cpu", "cuda", "meta"), f"there is no back end for {actual}")
    # A graph that is wholly on the CPU may be compiled for a GPU, to read its dumps.
    foreign = actual not in (wanted, "meta") and (actual == "cuda" or settings.device != "cpu")
    require(not foreign, f"is on {actual}, and the target is {settings.target}")
    return wanted
