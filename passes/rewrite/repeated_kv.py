"""Folds repeated KV heads into the attention that reads them, so that they are never copied.

Seen as a stack of matrices, the second operand holds each of its matrices several times running.
The matrices of the first that meet the same one are then stacked into one taller matrix:

    q[B, H*G, L, D] @ repeat(k[B, H, D, S])  ->  q[B, H, G*L, D] @ k

PyTorch's fused attention on the CPU takes the heads as they are, so it is just given them.
"""

from dataclasses import dataclass

from fxmlir.dialects.core import attributes, expr, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.types import Shape, Tensor
from fxmlir.dialects.fx import native, program
from fxmlir.passes.decompose import policy
from fxmlir.passes.rewrite import building
from fxmlir.passes.rewrite.building import ATTENTION, Rewriter, Writes, packet

_PRODUCTS = ("aten.matmul.default", "aten.bmm.default")
_CPU_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"
_ELEMENTWISE = ("mul", "div", "to", "_to_copy")


@dataclass(frozen=True)
class _Repeat:
    """Where the heads are found before they are repeated, and what is done to them after."""

    reader: ir.Operation
    position: int
    times: Size
    transposed: bool = False
    elementwise: tuple[ir.Operation, ...] = ()

    @property
    def heads(self) -> ir.Value:
        return self.reader.operands[self.position]

    @property
    def shape(self) -> Shape:
        *stack, rows, columns = types.tensor_of(self.heads).shape
        return (*stack, columns, rows) if self.transposed else (*stack, rows, columns)


def run(module: ir.Operation) -> None:
    settings = program.Settings.read(module)
    for function in program.graphs(module):
        writes = Writes(function)
        body = [op for op in ops.children(function) if not policy.is_bypassed(op.name, settings)]
        products = [(op, _in_product(op, writes)) for op in body if op.name in _PRODUCTS]
        fused = [op for op in body if op.name in (ATTENTION, _CPU_ATTENTION)]
        with Rewriter(function, "fold-repeated-kv") as rewriter:
            for op, pair in [(op, _in_attention(op, writes, settings)) for op in fused]:
                if pair:
                    _fold_into_attention(rewriter, op, pair)
            for op, repeat in products:
                if repeat:
                    _fold_into_product(rewriter, op, repeat)


def _times(source: Shape, shape: Shape) -> Size | None:
    """How often a broadcast repeats each matrix, if its copies follow each other."""
    if len(source) < 3 or len(source) > len(shape) or source[-2:] != shape[-2:]:
        return None
    source = (1,) * (len(shape) - len(source)) + source
    first = next((dim for dim, size in enumerate(source) if size != shape[dim]), None)
    if first is None or any(size != 1 for size in source[first:-2]):
        return None
    return expr.product(shape[first:-2])


def _repeats(op: ir.Operation, source: Tensor, result: Tensor) -> Size | None:
    if packet(op) in ("expand", "expand_as", "broadcast_to"):
        return _times(source.shape, result.shape)
    times = attributes.get(op, "repeats")
    if op.name != "aten.repeat_interleave.self_int" or not isinstance(times, int):
        return None
    *outer, heads, rows, columns = source.shape if len(source.shape) > 2 else (0, 0, 0)
    return times if times > 1 and result.shape == (*outer, heads * times, rows, columns) else None


def _transposes(op: ir.Operation, rank: int) -> bool:
    if op.name == "aten.transpose.int":
        dims = [attributes.get(op, name) % rank for name in ("dim0", "dim1")]
        return sorted(dims) == [rank - 2, rank - 1]
    if op.name == "aten.permute.default":
        dims = [dim % rank for dim in attributes.get(op, "dims")]
        return dims == [*range(rank - 2), rank - 1, rank - 2]
    return packet(op) == "mT"


def _trace(user: ir.Operation, position: int, writes: Writes) -> _Repeat | None:
    """Follows an operand back to a repeat that nothing else needs."""
    value, transposed, elementwise = user.operands[position], False, list[ir.Operation]()
    while (op := ops.producer(value)) and packet(op) and op.operands:
        both = building.tensors(op.operands[0], value)
        if both is None or not building.has_one_user(value) or len(both[1].shape) < 3:
            return None
        source, result = both
        if times := _repeats(op, source, result):
            if writes.change(op.operands[0], op, user):
                return None
            before = ops.producer(op.operands[0], "aten.unsqueeze.default")
            if before and types.tensor_of(before.operands[0]).shape[-2:] == source.shape[-2:]:
                op = before
            return _Repeat(op, 0, times, transposed, tuple(reversed(elementwise)))
        if _transposes(op, len(result.shape)):
            transposed = not transposed
        elif packet(op) in _ELEMENTWISE and len(op.operands) == 1:
            if source.device != result.device or attributes.get(op, "memory_format"):
                return None
            elementwise.append(op)
        elif not (building.is_reshape(op) and source.shape[-2:] == result.shape[-2:]):
            return None
        value = op.operands[0]
    return None


def _in_product(op: ir.Operation, writes: Writes) -> _Repeat | None:
    found = building.tensors(*op.operands, op.result)
    if found is None or any(len(t.shape) < 3 for t in found):
        return None
    a, b, result = found
    stack = result.shape[:-2]
    if a.shape != (*stack, result.shape[-2], b.shape[-2]) or not building.is_contiguous(result):
        return None
    if b.shape[:-2] == stack:
        return _trace(op, 1, writes) if b.shape[-1] == result.shape[-1] else None
    times = _times(b.shape, (*stack, a.shape[-1], result.shape[-1]))
    return _Repeat(op, 1, times) if times else None


def _in_attention(op: ir.Operation, writes: Writes, settings: program.Settings) -> list[_Repeat]:
    # On a GPU, fewer heads would rule out the memory-efficient kernel.
    found = building.tensors(*op.operands)
    if found is None or (found[0].device or settings.device) != "cpu":
        return []
    pair = [repeat for position in (1, 2) if (repeat := _trace(op, position, writes))]
    plain = all(
        not (repeat.transposed or repeat.elementwise)
        and len(repeat.shape) == len(full.shape) == 4
        and (repeat.shape[0], repeat.times) == (full.shape[0], pair[0].times)
        and full.shape[:2] == found[0].shape[:2]
        and types.tensor_of(repeat.heads).strides[-1] == 1
        for repeat, full in zip(pair, found[1:], strict=False)
    )
    return pair if len(pair) == 2 and plain and not attributes.get(op, "dropout_p") else []


def _fold_into_product(rewriter: Rewriter, op: ir.Operation, repeat: _Repeat) -> None:
    a, result = types.tensor_of(op.operands[0]), types.tensor_of(op.result)
    *stack, depth, columns = repeat.shape
    rows = repeat.times * a.shape[-2]
    with rewriter.in_place_of(op):
        heads = repeat.heads
        for step in repeat.elementwise:
            old = types.tensor_of(heads)
            layout = old.layout if old.is_dense else None
            new = Tensor(old.shape, types.tensor_of(step.result).dtype, layout, old.device)
            name = step.name.removeprefix("aten.")
            attrs = native.arguments(step) | ({native.ALIASES: [0]} if native.aliased(step) else {})
            heads = rewriter.make(name, "heads", new, [heads], **attrs)
        heads = rewriter.transpose(heads, "heads") if repeat.transposed else heads
        grouped = rewriter.reshape(op.operands[0], (*stack, rows, depth), "groups")
        type_ = Tensor((*stack, rows, columns), result.dtype, device=result.device)
        product = rewriter.make("matmul.default", "grouped", type_, [grouped, heads])
        rewriter.replace(op, product)


def _fold_into_attention(rewriter: Rewriter, op: ir.Operation, pair: list[_Repeat]) -> None:
    for position, repeat in enumerate(pair, 1):
        op.operands[position] = repeat.heads
    rewriter.record(op)
    if op.name == ATTENTION:
        attributes.put(op, "enable_gqa", True)
