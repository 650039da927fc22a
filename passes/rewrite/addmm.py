"""mm(a, b) + c -> addmm(c, a, b), which saves a pass over the product.

It rounds once where eager rounds twice, so 16-bit types need fast numerics. Where a kernel follows,
the add is left for that kernel, in which it costs nothing. With fused products that is every add.
"""

from dataclasses import dataclass

from fxmlir.dialects.core import attributes, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx import native, program
from fxmlir.passes import decompose
from fxmlir.passes.decompose import policy
from fxmlir.passes.rewrite import building
from fxmlir.passes.rewrite.building import Rewriter, Writes

_PRODUCTS = ("aten.mm.default", "aten.matmul.default", "aten.linear.default")


@dataclass(frozen=True)
class _Match:
    add: ir.Operation
    side: int  # which of its operands is the product
    product: ir.Operation


def run(module: ir.Operation) -> None:
    settings = program.Settings.read(module)
    if policy.is_bypassed("aten.addmm.default", settings) or settings.products == "fused":
        return
    for function in program.graphs(module):
        writes = Writes(function)
        adds = [op for op in ops.children(function) if _is_candidate(op, settings)]
        found = [_match(op, 0, writes, settings) or _match(op, 1, writes, settings) for op in adds]
        with Rewriter(function, "fuse-addmm") as rewriter:
            for match in filter(None, found):
                _rewrite(rewriter, match)


def _is_candidate(op: ir.Operation, settings: program.Settings) -> bool:
    in_place = op.name == "aten.add_.Tensor" and native.PRIVATE in op.attributes
    if not (in_place or op.name == "aten.add.Tensor") or len(op.operands) != 2:
        return False
    result = types.type_of(op.result)
    return (
        isinstance(result, Tensor)
        and building.is_contiguous(result)
        and result.dtype.is_float
        and (result.dtype.bits >= 32 or (result.dtype.bits == 16 and settings.numerics == "fast"))
        and attributes.get(op, "alpha") != 0  # addmm would then skip a term, with its NaNs
        and not policy.is_bypassed(op.name, settings)
    )


def _feeds_a_kernel(value: ir.Value, settings: program.Settings) -> bool:
    pending = list(ops.users(value))
    while pending:
        user = pending.pop()
        if native.is_view(user) or user.name == "fx.after":
            pending += ops.users(user.result)
        elif decompose.accepts(user, settings):
            return True
    return False


def _match(
    add: ir.Operation, side: int, writes: Writes, settings: program.Settings
) -> _Match | None:
    value, addend = add.operands[side], add.operands[1 - side]
    while (op := ops.producer(value)) and building.has_one_user(value) and op.name not in _PRODUCTS:
        if not building.is_reshape(op):
            return None
        value = op.operands[0]
    if op is None or not building.has_one_user(value) or addend == add.operands[side]:
        return None
    found = building.tensors(*op.operands, value, add.operands[side], addend, add.result)
    if found is None or len(op.operands) != 2 or policy.is_bypassed(op.name, settings):
        return None
    a, b, product, seen, c, result = found
    if len({(t.dtype, t.device) for t in found}) > 1 or len(a.shape) < 2 or len(b.shape) != 2:
        return None
    depth, columns = b.shape[::-1] if op.name == "aten.linear.default" else b.shape
    consistent = (a.shape[-1], product.shape) == (depth, (*a.shape[:-1], columns))
    # Seen through a view, the addend's rows must still be the product's.
    rows = (1, Tensor(a.shape[:-1], a.dtype).numel)
    broadcasts = len(c.shape) < 2 or (
        len(c.shape) == 2 and c.shape[0] in rows and (c.shape[0],) in ((1,), seen.shape[-2:-1])
    )
    fits = result.shape == seen.shape and seen.shape[-1:] == (columns,)
    if not (consistent and broadcasts and fits and c.shape[-1:] in ((), (1,), (columns,))):
        return None
    if any(writes.change(operand, op, add) for operand in op.operands):
        return None
    maker = ops.producer(addend)  # if that is a kernel of the same size, it can follow the product
    if maker and c.numel == result.numel and decompose.accepts(maker, settings):
        return None
    if _feeds_a_kernel(add.result, settings):
        return None
    return _Match(add, side, op)


def _rewrite(rewriter: Rewriter, match: _Match) -> None:
    add, (a, b) = match.add, match.product.operands
    left, result = types.tensor_of(a), types.tensor_of(add.result)
    shape = Tensor(left.shape[:-1], left.dtype).numel, result.shape[-1]
    scale = {"alpha" if match.side else "beta": attributes.get(add, "alpha", 1)}
    with rewriter.in_place_of(add):
        if len(left.shape) > 2:
            a = rewriter.reshape(a, (shape[0], left.shape[-1]), "rows")
        if match.product.name == "aten.linear.default":
            b = rewriter.transpose(b, "weight")
        total = rewriter.make(
            "addmm.default",
            "matrix",
            Tensor(shape, result.dtype, device=result.device),
            [add.operands[1 - match.side], a, b],
            **{name: factor for name, factor in scale.items() if factor != 1},
        )
        rewriter.replace(add, total)
