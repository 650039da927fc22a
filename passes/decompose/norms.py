"""Rules for normalisation layers."""

from collections.abc import Sequence
from typing import Any

from fxmlir.dialects import expr
from fxmlir.dialects.dtypes import F64
from fxmlir.dialects.expr import Size
from fxmlir.dialects.ops import require
from fxmlir.dialects.values import Value, apply, full
from fxmlir.passes.decompose.reductions import count, mean_of, moments
from fxmlir.passes.decompose.rules import Site, rule

Maybe = Value | None


def _standardize(x: Value, dims: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    mean, deviation, squares = moments(x, dims)
    scale = apply("rsqrt", squares / count(x, dims) + eps)
    return deviation * scale, mean, scale


def _affine(x: Value, weight: Maybe, bias: Maybe) -> Value:
    if weight is None:
        return x if bias is None else x + bias.to(x.dtype)
    weight = weight.to(x.dtype)
    return x * weight if bias is None else apply("fma", x, weight, bias.to(x.dtype))


def _with_statistics(site: Site, *results: Value) -> Any:
    """The `native_` forms return their statistics too."""
    pairs = zip(results, site.outputs, strict=False)
    finished = tuple(
        x.round_to(out.dtype).reshape(out.shape)
        if out.numel != 0
        else full(out.shape, 0, out.dtype)
        for x, out in pairs
    )
    return finished if isinstance(site.result, tuple) else finished[0]


def _trailing(x: Value, shape: Sequence[Size]) -> range:
    dims = range(x.rank - len(shape), x.rank)
    require(x.shape[dims.start :] == tuple(shape), f"cannot normalise {x.type} over {list(shape)}")
    return dims


@rule("layer_norm", "native_layer_norm")
def layer_norm(
    site: Site, x: Value, shape: Sequence[Size], weight: Maybe, bias: Maybe, eps: float, *_: Any
) -> Any:
    normed, mean, scale = _standardize(x.widen(), _trailing(x, shape), eps)
    return _with_statistics(site, _affine(normed, weight, bias), mean, scale)


@rule("rms_norm", "_fused_rms_norm")
def rms_norm(site: Site, x: Value, shape: Sequence[Size], weight: Maybe, eps: float | None) -> Any:
    x = x.widen()
    eps = 2.0 ** (-52 if x.dtype is F64 else -23) if eps is None else eps
    scale = apply("rsqrt", mean_of(x * x, _trailing(x, shape)) + eps)
    return _with_statistics(site, _affine(x * scale, weight, None), scale)


def _per_channel(x: Value, vector: Value) -> Value:
    return vector.to(x.dtype).reshape((1, *vector.shape, *[1] * (x.rank - 2)))


@rule("group_norm")
def group_norm(
    site: Site, x: Value, groups: int, weight: Maybe, bias: Maybe, eps: float, *_: Any
) -> Any:
    x = x.widen()
    grouped = x.reshape(x.resized(1, groups, expr.floordiv(x.shape[1], groups)))
    normed, mean, scale = _standardize(grouped, range(2, grouped.rank), eps)
    weight, bias = (v and _per_channel(x, v) for v in (weight, bias))
    return _with_statistics(site, _affine(normed.reshape(x.shape), weight, bias), mean, scale)


@rule("native_group_norm")
def native_group_norm(site: Site, x: Value, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
    *_, groups, eps = rest
    return group_norm(site, x, groups, weight, bias, eps)


@rule("batch_norm", "native_batch_norm", "_native_batch_norm_legit.default")
def batch_norm(
    site: Site,
    x: Value,
    weight: Maybe,
    bias: Maybe,
    mean: Value,
    variance: Value,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Any:
    require(not training, "is in training mode")
    x = x.widen()
    weight, bias = (v and _per_channel(x, v) for v in (weight, bias))
    mean = _per_channel(x, mean)
    inverse = apply("rsqrt", _per_channel(x, variance) + eps)

    def folded() -> Value:
        scale = _affine(inverse, weight, None)
        return apply("fma", x, scale, _affine(-mean, scale, bias))

    def direct() -> Value:
        return _affine(_affine(x - mean, weight, None), inverse, bias)

    return _with_statistics(site, site.per_device(folded, direct), mean, inverse)


@rule("_native_batch_norm_legit_no_training")
def batch_norm_no_training(site: Site, x: Value, *rest: Any) -> Any:
    weight, bias, mean, variance, momentum, eps = rest
    return batch_norm(site, x, weight, bias, mean, variance, False, momentum, eps)
