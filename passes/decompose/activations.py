"""Rules for the activations that most models use. The others are traced."""

import math

from fxmlir.dialects.values import Value, apply, where
from fxmlir.passes.decompose.rules import pointwise

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@pointwise("sigmoid", to_float=True)
def sigmoid(x: Value, /) -> Value:
    return 1 / (1 + apply("exp", -x))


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
