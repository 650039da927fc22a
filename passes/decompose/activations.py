"""Rules for the activations that most models use. The others are traced."""

import math
from collections.abc import Callable

from fxmlir.dialects.fx.values import Value, apply, full, where
from fxmlir.passes.decompose.rules import Site, computable, pointwise, rule, wrap_dim

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@pointwise("sigmoid", to_float=True)
def sigmoid(x: Value, /) -> Value:
    return 1 / (1 + apply("exp", -x))


@rule("glu")
def glu(site: Site, x: Value, dim: int) -> Value:
    dim = wrap_dim(dim, x.rank)
    half, wide = site.shape[dim], x.widen()
    return (wide.slice(dim, 0, half) * sigmoid(wide.slice(dim, half, half))).round_to(x.dtype)


@rule("logit")
def logit(site: Site, x: Value, eps: float | None) -> Value:
    dtype = site.promote(x, to_float=True)

    def odds(step: Callable[[Value], Value]) -> Value:
        p = computable(x, dtype)
        if eps is not None and eps >= 0:
            low = step(full((), eps, p.dtype))
            high = step(1 - low)
            p = where(p < low, low, where(p > high, high, p))
        return step(p / step(1 - p))

    # On the CPU, eager rounds each step to the tensor's type.
    ratio = site.per_device(
        lambda: odds(lambda v: v.round_to(dtype).widen()), lambda: odds(lambda v: v)
    )
    return apply("log", ratio).round_to(dtype)


@pointwise("silu")
def silu(x: Value, /) -> Value:
    return x / (1 + apply("exp", -x))


def _gelu_tanh(x: Value) -> Value:
    return apply("tanh", _GELU_SCALE * apply("fma", _GELU_CUBIC, x * x * x, x))


@pointwise("gelu")
def gelu(x: Value, /, approximate: str = "none") -> Value:
    curve = _gelu_tanh(x) if approximate == "tanh" else apply("erf", x * math.sqrt(0.5))
    return x * 0.5 * (1 + curve)


@pointwise("gelu_backward")
def gelu_backward(grad: Value, x: Value, /, approximate: str = "none") -> Value:
    if approximate == "tanh":
        curve = _gelu_tanh(x)
        slope = _GELU_SCALE * apply("fma", 3 * _GELU_CUBIC, x * x, 1)
        steepness = x * 0.5 * apply("fma", -curve, curve, 1)
        return grad * apply("fma", steepness, slope, 0.5 * (1 + curve))
    density = apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * apply("fma", x, density, 0.5 * (1 + apply("erf", x * math.sqrt(0.5))))


@pointwise("softplus")
def softplus(x: Value, /, beta: float = 1, threshold: float = 20) -> Value:
    scaled = x * beta
    return where(scaled > threshold, x, apply("log1p", apply("exp", scaled)) / beta)


@pointwise("leaky_relu")
def leaky_relu(x: Value, /, slope: float = 0.01) -> Value:
    return where(x > 0, x, x * slope)
