"""Rules for attention with few queries, which apply only under `products="fused"`.

The queries of all the heads that share a KV head are the rows of one product, so that each key and
each value is read once. The exponentials stay in float32, and are divided by their sum at the end.
"""

import math
from typing import Any

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.dtypes import BOOL
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import products, values
from fxmlir.dialects.fx.values import Value, apply, iota, position, where
from fxmlir.passes.decompose.products import rule
from fxmlir.passes.decompose.rules import Site

_FEW_QUERIES = products.FEW_ROWS // 2


def _attend(
    site: Site, qkv: tuple[Value, ...], mask: Value | None, *, is_causal: bool, scale: Any
) -> tuple[Value, Value]:
    """The result, and the logarithm of each softmax's sum."""
    q, k, v = qkv
    require(site.device == "cpu", "attention: on a GPU, PyTorch's kernel is kept")
    require(q.rank == k.rank == v.rank >= 3, "attention: it has no dimension for heads")
    *outer, heads, queries, depth = q.shape
    why = f"attention: with more than {_FEW_QUERIES} queries, PyTorch has a better kernel"
    require(site.ranges.nonnegative(_FEW_QUERIES - queries), why)
    stack, keys = (*outer, k.shape[-3]), k.shape[-2]
    shared = expr.exact_quotient(heads, k.shape[-3])
    require(shared is not None and isinstance(depth, int), "attention: its heads vary in size")
    assert shared is not None and isinstance(depth, int)
    k, v = (x.expand((*stack, keys, x.shape[-1])) for x in (k, v))
    k, v = (x.reshape((expr.product(stack), keys, x.shape[-1])) for x in (k, v))
    grouped = (expr.product(stack), shared * queries)

    scores = values.contract(q.reshape((*grouped, depth)).widen(), k.widen())
    scores = scores.reshape((*outer, heads, queries, keys))
    scores *= 1 / math.sqrt(depth) if scale is None else scale
    if is_causal:
        distance = position(scores.rank - 2) - position(scores.rank - 1)
        scores = where(iota(scores.shape, distance) >= 0, scores, -math.inf)
    if mask is not None:
        zero = values.full((), 0, scores.dtype)
        scores += where(mask, zero, -math.inf) if mask.dtype is BOOL else mask.to(scores.dtype)
    top = scores.reduce("max", [scores.rank - 1])
    is_closed = top.eq(-math.inf)  # a query that may see no key gives zeros
    top = where(is_closed, 0, top)
    weights = apply("exp", scores - top)
    total = where(is_closed, 1, weights.reduce("sum", [scores.rank - 1]))
    mixed = values.contract(weights.reshape((*grouped, keys)), v.permute((0, 2, 1)).widen())
    result = mixed.reshape((*q.shape[:-1], v.shape[-1])) / total
    return result.round_to(q.dtype), (top + apply("log", total)).reshape(q.shape[:-1])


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
    return _attend(site, (q, k, v), attn_mask, is_causal=is_causal, scale=scale)
