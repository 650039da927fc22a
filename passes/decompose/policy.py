"""Which ops are left to PyTorch without trying."""

from fnmatch import fnmatchcase
from functools import cache

from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.errors import CompileError, Unsupported
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.target import TARGETS
from fxmlir.dialects.fx import native, program, sources
from fxmlir.passes.decompose import convolutions, products
from fxmlir.passes.decompose.custom import DECOMPOSITIONS
from fxmlir.passes.decompose.rules import RULES

# The ops that are decomposed only by a rule of their own, which may refuse. A bare name is an ATen
# op, whose kernel is better than any fusion of PyTorch's decomposition. The others order or contain
# ops, and must keep their place.
NATIVE_OPS = {
    "matrix product": (
        *("mm", "bmm", "mv", "dot", "vdot", "addmm", "addmv", "addbmm", "baddbmm", "matmul"),
        *("*linear", "einsum", "tensordot", "inner", "*_mm", "_addmm_*", "*lstm*", "*gru*", "rnn*"),
    ),
    "attention": ("*attention*", "py.flex_attention*"),
    "convolution": ("conv*", "*_conv*", "im2col", "col2im"),
    "pooling": ("*pool*",),
    "resampling": ("*upsample*", "grid_sampler*", "reflection_pad*", "replication_pad*"),
    "sort": ("*sort*", "topk", "kthvalue", "*median", "mode", "*quantile", "bucketize", "isin"),
    "scan": ("*cum*",),
    "scatter": (
        "scatter*",
        "index_add*",
        "index_reduce*",
        "*index_put*",
        "embedding_dense_backward",
    ),
    "allocation": ("empty*", "new_empty*"),
    "collective": ("*c10d*.*",),
    "control flow": (
        *("py.cond", "py.while_loop", "py.scan", "py.map_impl"),
        *("py.wrap_*", "py.invoke_*", "py.call_module"),
    ),
    "ordering": ("py.control_deps", "py.with_effects", "prims.*_token*"),
}
_SEEDS = "draws the seeds with which kernels draw their own random numbers"
_REPLAYED = (
    "a checkpointed draw, which Python repeats for the backward pass: "
    "make it outside the checkpointed function, and pass it in"
)
_PADS = {"reflect": "reflection_pad", "replicate": "replication_pad"}


@cache
def family(name: str) -> str | None:
    """Where an op of this name stands in `NATIVE_OPS`."""
    short = ".".join(native.torch_name(name).split(".")[:2]).removeprefix("aten.")
    for kind, patterns in NATIVE_OPS.items():
        if any(("." in p) == ("." in short) and fnmatchcase(short, p) for p in patterns):
            return kind
    return None


def _family_of(op: ir.Operation) -> str | None:
    pad = _PADS.get(attributes.get(op, "mode")) if op.name == "aten.pad.default" else None
    return family(f"aten.{pad}" if pad else op.name)


def is_bypassed(name: str, settings: program.Settings) -> bool:
    name = native.torch_name(name)
    return name in settings.bypass_ops or name.rpartition(".")[0] in settings.bypass_ops


def has_rule(op: ir.Operation, settings: program.Settings) -> bool:
    """Of an op in one of those families, in place or not."""
    if family(op.name) == "convolution" and not convolutions.has_rule(op.name, settings):
        return False
    _, packet, overload = [*op.name.split("."), "", ""][:3]
    names = (f"aten.{packet.removesuffix('_')}{end}" for end in ("", f".{overload}"))
    return op.name.startswith("aten.") and packet != "pad" and any(name in RULES for name in names)


def is_in_place(op: ir.Operation) -> bool:
    """Whether it writes the elements of its first operand, and returns that."""
    is_first = attributes.get(op, native.WRITES) == attributes.get(op, native.ALIASES) == (0,)
    return is_first and bool(op.result.type == op.operands[0].type)


def _draws_seeds(op: ir.Operation) -> bool:
    """Whether it is the draw of a graph under fast numerics, each of whose rows is a seed."""
    if op.name != "aten.randint.low":
        return False
    rows = (user for user in ops.users(op.result) if native.is_view(user))
    return any(user.name == native.UNIFORM for row in rows for user in ops.users(row.result))


def admit(op: ir.Operation, settings: program.Settings) -> None:
    """Raises the reason for an op to stay native, if its name and effects give one."""
    name = op.name
    require(not is_bypassed(name, settings), "is in bypass_ops")
    failed = settings.failed_nodes and native.node_of(op) in settings.failed_nodes
    require(not failed, "its kernel failed to compile")
    is_ranked = native.UNRANKED not in op.attributes
    require(is_ranked, "follows a squeeze of a size that depends on data, so its rank is unknown")
    if native.torch_name(name) in DECOMPOSITIONS or name in (
        *native.QUANTISERS,
        native.UNPACK_INT4,
        native.UNPACK_PANELS,
        native.FLEX_SCORES,
        native.FLEX_MIX,
        native.UNIFORM,
    ):
        return
    if settings.products == "fused" and name in products.RULES:
        return
    require(name != "py.flex_attention_backward", "attention: its backward pass is PyTorch's")
    if name == "py.flex_attention":
        require(settings.products == "fused", 'attention: only products="fused" takes it in')
        raise Unsupported("attention: its score_mod or mask_mod cannot be traced on whole tensors")
    if (kind := _family_of(op)) and not has_rule(op, settings):
        why = "PyTorch has a better kernel" if name.startswith("aten.") else "keeps its place"
        raise Unsupported(f"{kind}: {'it computes nothing' if kind == 'allocation' else why}")
    require(name not in native.REPLAYS, _REPLAYED)
    require(not name.startswith("py."), "is not a tensor operator")
    require(not name.startswith("custom."), "is a custom op with no registered decomposition")
    effect = attributes.get(op, native.EFFECT)
    require(not _draws_seeds(op), _SEEDS)
    require(effect != native.RANDOM, "draws random numbers")
    require(
        effect is None or not types.symbols_in(types.type_of(op.result)),
        "the size of its result depends on data",
    )
    require(not name.startswith("aten._foreach_"), "a kernel cannot do it for each of its tensors")
    require(effect is None, "it returns nothing, and runs only for its effect")
    is_known = not native.written(op) or is_in_place(op) or "batch_norm" in name
    require(is_known, "writes to something other than the elements of its first argument")


def refuse_fallback(op: ir.Operation, settings: program.Settings) -> None:
    """Raises if an op is left to compute tensors natively, and nobody asked for that."""
    reason = attributes.get(op, native.REASON)
    if reason in (None, "", _SEEDS) or not native.makes_tensors(op):
        return
    name = native.torch_name(op.name)
    is_ours = name.startswith(("fxmlir.", "fxmlir_library.")) or op.name == native.INNER_TENSOR
    if not (_family_of(op) or is_bypassed(name, settings) or is_ours):
        raise CompileError(
            f"{name} (node {native.node_of(op)}) would run unfused: {reason}",
            where=sources.model_line(op.location),
            note="implicit_fallbacks=False forbids that; list the op in bypass_ops to allow it",
        )


def arithmetic_for(device: str | None, settings: program.Settings) -> str:
    """Whose arithmetic an op on this device follows. Raises if no kernel can run there."""
    actual = (device or settings.device).partition(":")[0]
    has_back_end = any(target.device == actual for target in TARGETS.values())
    require(has_back_end or actual == "meta", f"there is no back end for {actual}")
    wanted = settings.target_of(device).arithmetic
    # A graph that is wholly on the CPU may be compiled for a GPU, to read its dumps.
    foreign = actual not in (wanted, "meta") and (actual == "cuda" or settings.device != "cpu")
    require(not foreign, f"is on {actual}, and the target is {settings.target}")
    return wanted
