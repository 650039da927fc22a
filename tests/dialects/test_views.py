"""The rules of `dialects/fx/views.py`, against what eager does to sizes, strides and offsets."""

import random

import pytest
import torch

from fxmlir.dialects.core import expr
from fxmlir.dialects.core.dtypes import F32, I32
from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ranges import Ranges
from fxmlir.dialects.fx import views

N = expr.symbol("n")
RANGES = Ranges({"n": (1, None)})


def regrouped(shape, rng):
    """Other sizes for as many elements, with neighbours merged, ones added, and maybe a -1."""
    found = []
    for size in shape:
        if found and rng.random() < 0.4:
            found[-1] *= size
        else:
            found += rng.choice([[size], [1, size], [size, 1], [2, 2] if size == 4 else [size]])
    if found and rng.random() < 0.3:
        found[rng.randrange(len(found))] = -1
    return tuple(found)


def arguments(name, shape, rng):
    rank = len(shape)
    dim, other = (rng.randrange(-rank, rank) if rank else 0 for _ in range(2))
    ends = [None, 0, 1, 2, -1, -3, 9, N, N - 1, 2**63 - 1]
    match name.removeprefix("aten."):
        case "reshape.default" | "view.default" | "_unsafe_view.default":
            return (regrouped(shape, rng),)
        case "flatten.using_ints" | "transpose.int":
            return dim, other
        case "unflatten.int":
            return dim, regrouped(shape[dim:][:1], rng)
        case "squeeze.dim" | "unsqueeze.default":
            return (dim,)
        case "squeeze.dims":
            return ((dim, other),)
        case "expand.default":
            sizes = [rng.choice([1, 3, N] if size == 1 else [size, -1]) for size in shape]
            return ((*rng.choice([(), (1,), (2,), (N,)]), *sizes),)
        case "slice.Tensor":
            return dim, rng.choice(ends), rng.choice(ends), rng.choice([1, 1, 2, 3])
        case "select.int":
            return dim, rng.choice([0, 1, -1, N - 1])
        case "permute.default":
            return (tuple(rng.sample(range(rank), rank)),)
        case "view.dtype":
            return (I32,)
    return ()


def at(n, value):
    if isinstance(value, tuple):
        return tuple(at(n, item) for item in value)
    if isinstance(value, expr.Expr):
        return expr.evaluate(value, {"n": n})
    return torch.int32 if value is I32 else value


@pytest.mark.parametrize("name", views.VIEWS)
def test_a_rule_gives_eagers_layout_wherever_its_conditions_hold(name):
    rng, compared = random.Random(name), 0
    _, packet, overload = name.split(".")
    op = getattr(getattr(torch.ops.aten, packet), overload)
    for _ in range(300):
        shape = tuple(rng.choice([1, 2, 3, 4, N]) for _ in range(rng.randrange(5)))
        strides, step = [0] * len(shape), 1
        order = list(range(len(shape)))[::-1]
        for dim in rng.choice([order, rng.sample(order, len(order))]):
            strides[dim] = step * rng.choice([1, 1, 1, 1, 1, 2, 0])
            step = (strides[dim] or step) * shape[dim]
        args = arguments(name, shape, rng)
        conditions = views.Conditions(RANGES, lambda size: at(3, size))
        try:
            layout = views.apply(name, conditions, views.Layout(F32, shape, (*strides,)), *args)
        except Unsupported:
            continue
        for n in (n for n in (1, 2, 3, 10) if min(at(n, (0, *conditions.found))) >= 0):
            x = torch.empty_strided(at(n, shape), at(n, (*strides,)))
            y = op(x, *at(n, args))
            assert y.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
            ours = at(n, (layout.shape, layout.strides, layout.offset))
            assert ours == (y.shape, y.stride(), y.storage_offset()), (shape, strides, args, n)
            assert str(y.dtype) == f"torch.{layout.dtype}"
            compared += 1
    assert compared >= 100
