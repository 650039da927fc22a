"""Rules for attention, which apply only under `products="fused"`.

The queries of all the heads that share a KV head are the rows of one product, so that each key and
each value is read once for them all.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.dtypes import BOOL
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.fx import native, values
from fxmlir.dialects.fx.values import Value, iota, position, where
from fxmlir.passes.decompose import routes
from fxmlir.passes.decompose.products import RULES, rounds_shares, rule
from fxmlir.passes.decompose.rules import Site


def _by_kv_head(x: Value, outer: Sequence[Size], kv_heads: Size) -> Value:
    """`[..., heads, rows, depth]` as a matrix for each KV head, with all its heads' rows."""
    heads = kv_heads if x.shape[-3] == 1 else x.shape[-3]
    shared = expr.exact_quotient(heads, kv_heads)
    require(shared is not None, "attention: its heads vary in size")
    assert shared is not None
    rows, depth = x.shape[-2:]
    x = x.expand((*outer, heads, rows, depth))
    return x.reshape((expr.product((*outer, kv_heads)), shared * rows, depth))


def _require_depth(q: Value) -> int:
    depth = q.shape[-1]
    require(isinstance(depth, int), "attention: its heads vary in size")
    assert isinstance(depth, int)
    require(depth > 0, "attention: its queries are empty")
    return depth


def admit(site: Site, dropout_p: float) -> None:
    require(not dropout_p, "attention: its dropout draws random numbers")
    why = "attention: on a GPU, PyTorch's kernel is kept unless autotuning finds ours faster"
    require(site.device == "cpu" or site.settings.tries_products, why)


def scale_of(q: Value, given: Any) -> Any:
    depth = _require_depth(q)
    return 1 / math.sqrt(depth) if given is None else given


def _mix(attend: Callable[..., Value], *, wants_sums: bool) -> tuple[Value, Value]:
    """The result, and each row's log-sum-exp."""
    total = attend(masked="zero", statistic="logsumexp")
    if wants_sums:  # as the result's operand, it is computed in the result's loop
        return where(total.eq(-math.inf), 0, attend(masked="nan")), total
    return attend(masked="zero"), total


def _attend(
    site: Site, qkv: tuple[Value, ...], mask: Value | None, *, is_causal: bool, scale: Any
) -> tuple[Value, Value]:
    """The result, and each row's log-sum-exp."""
    rank = len(site.shape)
    q, k, v = (x.reshape((1,) * (max(rank, 3) - x.rank) + x.shape) for x in qkv)
    *outer, heads, queries, _ = (1,) * (3 - rank) + site.shape
    depth = _require_depth(q)
    keys = k.shape[-2]
    kv_heads = v.shape[-3] if k.shape[-3] == 1 else k.shape[-3]
    require(v.shape[-3] in (1, kv_heads), "attention: its keys and values have different heads")
    q = q.expand((*outer, heads, queries, depth))
    q, k, v = (_by_kv_head(x, outer, kv_heads) for x in (q, k, v))
    routes.require_ours(site, q, k)

    product = values.contract(q.widen(), k.widen())
    scores = product.reshape((*outer, heads, queries, keys))
    scores *= scale_of(q, scale)
    if is_causal:
        distance = position(scores.rank - 2) - position(scores.rank - 1)
        scores = where(iota(scores.shape, distance) >= 0, scores, -math.inf)
    if mask is not None and mask.dtype is BOOL:  # eager adds it, so a hidden NaN stays one
        scores = where(mask, scores, scores + -math.inf)
    elif mask is not None:
        scores += mask.to(scores.dtype)
    operands = scores.reshape(product.shape), v.permute((0, 2, 1)).widen()
    attend = functools.partial(values.attend, *operands, rounds_shares=rounds_shares(site, v))
    mixed, total = _mix(attend, wants_sums=1 in site.used_items)
    return mixed.reshape(site.shape).round_to(q.dtype), total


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
    admit(site, dropout_p)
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
    admit(site, dropout_p)
    result, total = _attend(site, (q, k, v), attn_mask, is_causal=is_causal, scale=scale)
    return result, where(total.eq(-math.inf), 0, total).reshape(site.outputs[1].shape)


def flex_scores(site: Site, q: Value, k: Value, scale: float) -> Value:
    _require_depth(q)
    operands = (_by_kv_head(x, site.shape[:1], k.shape[1]).to(site.dtype) for x in (q, k))
    scores: Value = values.contract(*operands).reshape(site.shape) * scale
    return scores


def flex_mix(
    site: Site,
    scores: Value,
    v: Value,
    blocks: Value | None,
    block_size: Sequence[Size],
    wants_sums: bool,
) -> tuple[Value, ...]:
    if blocks is not None:
        for dim, size in zip((2, 3), block_size, strict=True):
            blocks = blocks.gather(dim, iota([scores.shape[dim]], expr.floordiv(position(0), size)))
        scores = where(blocks.widen().ne(0), scores, -math.inf)
    scores, columns = (_by_kv_head(x, site.shape[:1], v.shape[1]) for x in (scores, v))
    columns = columns.permute((0, 2, 1)).to(scores.dtype)
    attend = functools.partial(
        values.attend, scores, columns, recomputes=True, rounds_shares=rounds_shares(site, v)
    )
    mixed, total = _mix(attend, wants_sums=wants_sums)
    top = attend(masked="zero", statistic="max")
    statistics = (x.reshape(site.shape[:-1]) for x in (total, top))
    return mixed.reshape(site.shape).round_to(site.dtype), *statistics


RULES[native.torch_name(native.FLEX_SCORES)] = flex_scores
RULES[native.torch_name(native.FLEX_MIX)] = flex_mix
