"""Rules for attention, which apply only under `products="fused"`.

The queries of all the heads that share a KV head are the rows of one product, so that each key and
each value is read once for them all.
"""

import math
from typing import Any

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.dtypes import BOOL
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import values
from fxmlir.dialects.fx.values import Value, apply, iota, position, where
from fxmlir.passes.decompose import routes
from fxmlir.passes.decompose.products import rule
from fxmlir.passes.decompose.rules import Site


def _attend(
    site: Site, qkv: tuple[Value, ...], mask: Value | None, *, is_causal: bool, scale: Any
) -> tuple[Value, Value]:
    """The result, and the scores."""
    require(site.device == "cpu", "attention: on a GPU, PyTorch's kernel is kept")
    rank = len(site.shape)
    q, k, v = (x.reshape((1,) * (max(rank, 3) - x.rank) + x.shape) for x in qkv)
    *outer, heads, queries, _ = (1,) * (3 - rank) + site.shape
    depth = q.shape[-1]
    keys = k.shape[-2]
    own_heads = v.shape[-3] if k.shape[-3] == 1 else k.shape[-3]
    shared = expr.exact_quotient(heads, own_heads)
    require(shared is not None and isinstance(depth, int), "attention: its heads vary in size")
    assert shared is not None and isinstance(depth, int)
    require(v.shape[-3] in (1, own_heads), "attention: its keys and values have different heads")
    require(depth > 0, "attention: its queries are empty")
    batch = expr.product((*outer, own_heads))
    q = q.expand((*outer, heads, queries, depth)).reshape((batch, shared * queries, depth))
    k, v = (x.expand((*outer, own_heads, keys, x.shape[-1])) for x in (k, v))
    k, v = (x.reshape((batch, keys, x.shape[-1])) for x in (k, v))
    routes.require_ours(site, q, k)

    scores = values.contract(q.widen(), k.widen()).reshape((*outer, heads, queries, keys))
    scores *= 1 / math.sqrt(depth) if scale is None else scale
    if is_causal:
        distance = position(scores.rank - 2) - position(scores.rank - 1)
        scores = where(iota(scores.shape, distance) >= 0, scores, -math.inf)
    if mask is not None and mask.dtype is BOOL:  # eager adds it, so a hidden NaN stays one
        scores = where(mask, scores, scores + -math.inf)
    elif mask is not None:
        scores += mask.to(scores.dtype)
    scores = scores.reshape((batch, shared * queries, keys))
    mixed = values.attend(scores, v.permute((0, 2, 1)).widen(), masked="zero")
    return mixed.reshape(site.shape).round_to(q.dtype), scores


@rule("scaled_dot_product_attention")
def attention(
    site: Site,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    require(not dropout_p, "attention: its dropout draws random numbers")
    return _attend(site, (q, k, v), mask, is_causal=is_causal, scale=scale)[0]


@rule("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    site: Site,
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Value | None = None,
    scale: Any = None,
) -> tuple[Value, Value]:
    require(not dropout_p, "attention: its dropout draws random numbers")
    result, scores = _attend(site, (q, k, v), attn_mask, is_causal=is_causal, scale=scale)
    top = scores.reduce("max", [2])
    total = top + apply("log", apply("exp", scores - top).reduce("sum", [2]))
    return result, where(top.eq(-math.inf), 0, total).reshape(site.outputs[1].shape)
