"""Rules for normalisation layers."""

from collections.abc import Sequence
from typing import Any

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.dtypes import F64
from fxmlir.dialects.core.expr import Size
from fxmlir.dialects.core.ops import require
from fxmlir.dialects.core.types import Tensor
from fxmlir.dialects.fx.values import Value, apply, full, where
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


def _in_training(
    site: Site,
    x: Value,
    weight: Maybe,
    bias: Maybe,
    running: Sequence[Maybe],
    momentum: float,
    eps: float,
) -> list[Value]:
    """The result, the mean, the inverse deviation, and the new values of any running statistics."""
    held_in = next((v.dtype for v in (weight, bias, *running) if v is not None), x.dtype)

    def kept(statistic: Value) -> Value:
        """On the CPU, eager holds each in the parameters' type."""
        return site.per_device(lambda: statistic.round_to(held_in).widen(), lambda: statistic)

    x, dims = x.widen(), [0, *range(2, x.rank)]
    mean, _, squares = moments(x, dims)
    mean, squares = kept(mean), kept(squares)
    variance = kept(squares / count(x, dims))
    inverse = kept(apply("rsqrt", variance + eps))
    if eps == 0:  # eager then leaves a constant channel at 0
        inverse = where(variance.eq(0), 0, inverse)
    scale = _affine(inverse, weight and _per_channel(x, weight), None)
    found = [_affine(x - mean, scale, bias and _per_channel(x, bias)), mean, inverse]
    for old, new in zip(running, (mean, kept(squares / (count(x, dims) - 1))), strict=True):
        if old is not None:
            share = kept(full(old.shape, momentum, x.dtype))
            fresh = share * new.reshape(old.shape)
            blend = (kept(fresh) if new is mean else fresh) + kept(
                kept(1 - share) * old.to(x.dtype)
            )
            found.append(blend.round_to(old.dtype))
    return found


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    site: Site, x: Value, weight: Maybe, bias: Maybe, *rest: Any
) -> Any:
    return batch_norm(site, x, weight, bias, None, None, *rest)


@rule("_native_batch_norm_legit_functional")
def batch_norm_functional(site: Site, x: Value, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
    *running, training, momentum, eps = rest
    require(training, "is in training form, but not in training")
    return _with_statistics(site, *_in_training(site, x, weight, bias, running, momentum, eps))


@rule("batch_norm", "native_batch_norm", "_native_batch_norm_legit.default")
def batch_norm(
    site: Site,
    x: Value,
    weight: Maybe,
    bias: Maybe,
    mean: Maybe,
    variance: Maybe,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Any:
    if training:
        found = _in_training(site, x, weight, bias, (mean, variance), momentum, eps)
        site.updates.extend(zip(filter(None, (mean, variance)), found[3:], strict=True))
        return _with_statistics(site, *found[:3])
    assert mean is not None and variance is not None
    x = x.widen()
    weight, bias = (v and _per_channel(x, v) for v in (weight, bias))
    centre = _per_channel(x, mean)
    inverse = apply("rsqrt", _per_channel(x, variance) + eps)

    def folded() -> Value:
        scale = _affine(inverse, weight, None)
        return apply("fma", x, scale, _affine(-centre, scale, bias))

    def direct() -> Value:
        return _affine(_affine(x - centre, weight, None), inverse, bias)

    return _with_statistics(site, site.per_device(folded, direct), centre, inverse)


@rule("native_batch_norm_backward.default")
def batch_norm_backward(site: Site, grad: Value, x: Value, weight: Maybe, *rest: Any) -> Any:
    """PyTorch's decomposition divides sizes, which cannot be traced where they are dynamic."""
    running_mean, running_variance, saved_mean, saved_inverse, training, eps, _ = rest
    x = x.widen()
    grad = grad.to(x.dtype)
    dims = [0, *range(2, x.rank)]
    if training:
        deviation = x - _per_channel(x, saved_mean)
        inverse = _per_channel(x, saved_inverse)
    else:
        deviation = x - _per_channel(x, running_mean)
        inverse = apply("rsqrt", _per_channel(x, running_variance) + eps)
    total = grad.reduce("sum", dims)
    dot = (grad * deviation).reduce("sum", dims)
    if training:
        slope = dot / count(x, dims) * (inverse * inverse)
        grad = grad - deviation * slope - total / count(x, dims)
    of_input = grad * _affine(inverse, weight and _per_channel(x, weight), None)
    assert isinstance(site.result, tuple)
    return tuple(
        value.round_to(type_.dtype).reshape(type_.shape) if isinstance(type_, Tensor) else None
        for value, type_ in zip((of_input, dot * inverse, total), site.result, strict=True)
    )


@rule("instance_norm")
def instance_norm(site: Site, x: Value, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
    """As in eager, it is a batch norm of one image that has the channels of all."""
    mean, variance, use_input_statistics, momentum, eps, _ = rest
    if not use_input_statistics:
        return batch_norm(site, x, weight, bias, mean, variance, False, momentum, eps)
    require(mean is None and variance is None, "updates its running statistics")
    channels = x.shape[0] * x.shape[1]
    weight, bias = (v and v.expand(x.shape[:2]).reshape((channels,)) for v in (weight, bias))
    image = x.reshape((1, channels, *x.shape[2:]))
    return batch_norm(site, image, weight, bias, None, None, True, momentum, eps)


@rule("_native_batch_norm_legit_no_training")
def batch_norm_no_training(site: Site, x: Value, *rest: Any) -> Any:
    weight, bias, mean, variance, momentum, eps = rest
    return batch_norm(site, x, weight, bias, mean, variance, False, momentum, eps)
