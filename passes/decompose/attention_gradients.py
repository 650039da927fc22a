"""The rule for attention's backward pass, which applies only under `products="fused"`.

The shares are computed again from the saved log-sum-exp, a block at a time, and are never stored:

    shares = exp(scale * q @ k.T + mask - logsumexp)
    slopes = shares * (grad @ v.T - sum(grad * result, -1))

    grad_q = scale * slopes @ k         one pass, in which a block of queries meets all the keys
    grad_k = scale * slopes.T @ q       another, in which a block of keys meets all the queries
    grad_v = shares.T @ grad

So no two threads add to one element. Query heads that share a KV head are summed afterwards.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import Shape
from fxmlir.dialects.fx import values
from fxmlir.dialects.fx.values import Value, apply, iota, position, where
from fxmlir.passes.decompose import attention, routes
from fxmlir.passes.decompose.convolutions import stored
from fxmlir.passes.decompose.products import rounds_shares, rule
from fxmlir.passes.decompose.rules import Site

_SWAP = (0, 1, 3, 2)


def _as_matrices(x: Value) -> Value:
    return x.reshape((x.shape[0] * x.shape[1], *x.shape[2:]))


def _product(left: Value, right: Value) -> Value:
    product = values.contract(_as_matrices(left).widen(), _as_matrices(right).widen())
    return product.reshape((*left.shape[:3], right.shape[2]))


def _mix(site: Site, shares: Value, x: Value) -> Value:
    columns = _as_matrices(x.permute(_SWAP)).widen()
    rounds = rounds_shares(site, x)
    mixed = values.attend(
        _as_matrices(shares), columns, masked="zero", given_shares=True, rounds_shares=rounds
    )
    return mixed.reshape((*shares.shape[:3], x.shape[3]))


def _for_each_head(x: Value, heads: expr.Size, shared: expr.Size) -> Value:
    x = x.reshape(x.resized(1, x.shape[1], 1))
    return x.expand(x.resized(2, shared)).reshape((x.shape[0], heads, *x.shape[3:]))


def _for_each_kv_head(x: Value, shape: Shape, shared: expr.Size) -> Value:
    if shared == 1:
        return x
    return x.reshape(x.resized(1, shape[1], shared)).reduce("sum", [2]).reshape(shape)


@dataclass(frozen=True)
class _Scores:
    """All but the products, as `[batch, heads, queries, keys]` or with those last two swapped."""

    logsumexp: Value
    mean_slope: Value
    mask: Value | None
    distance: expr.Size | None  # for a causal one: from a key on to its query
    scale: Any

    def swapped(self) -> "_Scores":
        mask = self.mask
        if mask is not None:
            mask = mask.permute(_SWAP)
            mask = mask if 1 in mask.shape[2:] else stored(mask)  # or each load would be a gather
        return replace(
            self,
            logsumexp=self.logsumexp.permute(_SWAP),
            mean_slope=self.mean_slope.permute(_SWAP),
            mask=mask,
            distance=None if self.distance is None else -self.distance,
        )

    def shares_and_slopes(self, scores: Value, share_gradients: Value) -> list[Value]:
        """Each is a constant 0 where a key is hidden, which lets its block be skipped."""
        scores = scores * self.scale
        conditions = []
        if self.mask is not None:
            bias = self.mask.to(scores.dtype)
            scores = scores + bias
            conditions.append(bias.ne(-math.inf))
        if self.distance is not None:
            conditions.append(iota(scores.shape, self.distance) >= 0)
        shares = apply("exp", scores - self.logsumexp)
        found = [shares, shares * (share_gradients - self.mean_slope)]
        for is_visible in conditions:
            found = [where(is_visible, x, 0) for x in found]
        return found


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    site: Site,
    grad: Value,
    q: Value,
    k: Value,
    v: Value,
    result: Value,
    logsumexp: Value,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Value | None = None,
    scale: Any = None,
) -> tuple[Value, Value, Value]:
    attention.admit(site, dropout_p)
    heads = q.shape[1]
    shared = expr.exact_quotient(heads, k.shape[1])
    require(shared is not None, "attention: its heads vary in size")
    assert shared is not None
    scale = attention.scale_of(q, scale)
    keys = _for_each_head(k, heads, shared)
    mixed = _for_each_head(v, heads, shared)
    routes.require_ours(site, _as_matrices(q), _as_matrices(keys))
    if attn_mask is not None:
        attn_mask = attn_mask.reshape((1,) * (4 - attn_mask.rank) + attn_mask.shape)
    mean_slope = (grad.widen() * result.widen()).reduce("sum", [3])
    scores = _Scores(
        stored(logsumexp.reshape(mean_slope.shape)),
        stored(mean_slope),
        attn_mask,
        position(2) - position(3) if is_causal else None,
        scale,
    )

    _, slopes = scores.shares_and_slopes(_product(q, keys), _product(grad, mixed))
    grad_q = _mix(site, slopes, keys) * scale
    shares, slopes = scores.swapped().shares_and_slopes(_product(keys, q), _product(mixed, grad))
    grad_k = _mix(site, slopes, q)
    grad_v = _mix(site, shares, grad)
    grad_k = _for_each_kv_head(grad_k, k.shape, shared) * scale
    grad_v = _for_each_kv_head(grad_v, v.shape, shared)
    return grad_q.round_to(q.dtype), grad_k.round_to(k.dtype), grad_v.round_to(v.dtype)
