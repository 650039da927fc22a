"""Reading the values of size symbols off tensors."""

import pytest
import torch

from fxmlir import torch_types
from fxmlir.dialects.core import dtypes, expr, types
from fxmlir.dialects.fx.solving import Bindings


def values(*pairs):
    """Each pair is the sizes of a type, as text, and the shape of its tensor."""
    declared = [types.Tensor(tuple(map(expr.parse, sizes)), dtypes.F32) for sizes, _ in pairs]
    bindings = Bindings()
    bindings.learn_inputs(enumerate(declared))
    return torch_types.symbol_values(bindings, [torch.empty(shape) for _, shape in pairs])


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([(["2*n + 1"], [7])], {"n": 3}),
        ([(["n + m"], [7]), (["m"], [2])], {"m": 2, "n": 5}),
        ([(["2*n"], [6]), (["n", "4"], [3, 4])], {"n": 3}),
        ([(["n*m"], [6])], {}),
        ([(["n // 2"], [3])], {}),
    ],
)
def test_symbols_are_solved_where_one_is_unknown_and_linear(pairs, expected):
    assert values(*pairs) == expected
