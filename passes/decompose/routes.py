"""Chooses the route of a product, a convolution or an attention: our kernel, or PyTorch's."""

from fxmlir.dialects.core import expr, multiplies, ops, types
from fxmlir.dialects.core.bindings import ir
from fxmlir.dialects.core.dtypes import BF16, I8, U8
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import traits
from fxmlir.dialects.fx.values import Value
from fxmlir.passes.decompose.rules import Site

_FEW_ROWS_FOR_AMX = 16  # up to one tile of AMX, reading the weight takes the time


def require_ours(site: Site, left: Value, right: Value, groups: Size = 1) -> None:
    """Of `[b, m, k]` and `[b, n, k]`. Raises the reason to leave their product to PyTorch."""
    rows = expr.ceildiv(left.shape[1], max(site.settings.typical(groups), 1))
    if site.device != "cpu":
        _require_ours_on_gpu(site, right)
    elif multiplies.MATRIX_UNIT in site.settings.features and left.dtype in (BF16, I8, U8):
        is_dequantised = left.dtype.is_float and _is_quantised(site, right)
        why = f"matrix product: PyTorch's uses AMX for {left.dtype}, and has many rows here"
        require(is_dequantised or site.settings.typical(rows) <= _FEW_ROWS_FOR_AMX, why)


def _require_ours_on_gpu(site: Site, right: Value) -> None:
    """A quantised weight is ours, since cuBLAS would need it widened in memory first."""
    settings = site.settings
    if reason := settings.slower_nodes.get(ops.node_name(ir.Location.current) or ""):
        raise Unsupported(reason)
    if site.is_in_attention:  # for cuBLAS, the scores would have to be stored
        return
    can_try = settings.target == "simulate" or settings.device.startswith("cuda")
    why = "matrix product: on a GPU, fusing it needs a quantised weight, or a win under autotune"
    require((settings.tries_products and can_try) or _is_quantised(site, right), why)


def _is_quantised(site: Site, weight: Value) -> bool:
    """Whether the largest tensor that it is computed from holds codes."""
    seen = {weight.ir}
    pending = [weight.ir]
    loads = []
    while pending:
        op = ops.producer(pending.pop())
        assert op is not None
        if traits.of(op.name).is_load:
            loads.append(types.tensor_of(op.result))
        elif not traits.of(op.name).folds:
            pending += set(op.operands) - seen
            seen.update(op.operands)
    largest = max(loads, key=lambda type_: site.settings.typical(type_.numel), default=None)
    return largest is not None and largest.dtype.is_quantised
