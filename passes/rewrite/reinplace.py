"""copy_(x, index_copy(x, ...)) -> index_copy_(x, ...), where `x` is an input.

Functionalization turns each update of a KV cache into two copies of the whole cache. Undoing that
moves the write earlier, so it is right only if no other input overlaps `x`, as under AOTAutograd.
"""

from collections import defaultdict

from fxmlir.dialects.core import ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.fx import native, program
from fxmlir.passes.aliasing import Aliasing, unversioned
from fxmlir.passes.rewrite import building
from fxmlir.passes.rewrite.building import Rewriter

_SCATTERS = (
    "index_copy",
    "index_put",
    "index_add",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "index_fill",
    "masked_scatter",
)


def run(module: ir.Operation) -> None:
    for function in program.graphs(module):
        aliasing, body = Aliasing(function), ops.children(function)
        users: dict[ir.Value, list[ir.Operation]] = defaultdict(list)  # by storage, in order
        for op in body:
            for value in op.operands if op.name != "fx.after" else ():
                users[aliasing.root(value)].append(op)
        inputs = set(ops.body(function).arguments)
        found = []
        for copy in (op for op in body if op.name == "aten.copy_.default"):
            target, value = copy.operands
            scatter = ops.producer(value)
            if scatter is None or building.packet(scatter) not in _SCATTERS:
                continue
            uses = users[aliasing.root(target)]
            alone = uses[-2:] == [scatter, copy] and scatter not in uses[:-2]
            escapes = any(
                user.name == "func.return" or (user != copy and native.written(user))
                for user in users[value]
            )
            whole = scatter.operands[0] in inputs and unversioned(target) == scatter.operands[0]
            if alone and whole and not escapes and value.type == target.type:
                found.append((scatter, copy))
        with Rewriter(function, "reinplace") as rewriter:
            for scatter, copy in found:
                _rewrite(rewriter, scatter, copy)


def _rewrite(rewriter: Rewriter, scatter: ir.Operation, copy: ir.Operation) -> None:
    _, packet, overload = scatter.name.split(".")
    attrs = native.arguments(scatter) | {native.WRITES: [0], native.ALIASES: [0]}
    copy.result.replace_all_uses_with(scatter.result)
    copy.erase()
    with rewriter.in_place_of(scatter):
        type_ = types.type_of(scatter.result)
        name, operands = f"{packet}_.{overload}", list(scatter.operands)
        made = rewriter.make(name, "in_place", type_, operands, **attrs)
        rewriter.replace(scatter, made)
