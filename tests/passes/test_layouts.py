"""Seeded reductions, broadcasts and copies of permuted tensors.

They are large enough for what the random programs seldom reach: groups of channels, kept and
hoisted strips, and jammed loops.
"""

import contextlib
import math
import random

import pytest
import torch
import torch.nn.functional as F
from guard_pages import SIDES, fenced, fenced_results
from harness import build, device_of, duplicate, on_every_target
from torch.export import Dim

from fxmlir.torch_internals import tree_leaves

EXTENTS = (1, 2, 3, 4, 5, 7, 10, 16, 17, 33, 49, 64, 130, 257, 1100)
# `w` has some of the dimensions of `x`. `dims` are reduced, and `dim` is the first of them.
PROGRAMS = [
    "x - x.mean(dims, True)",
    "x.var(dims, correction=0), x.amax(dims)",
    "(x - x.mean(dims, True)) * (x.var(dims, False, True) + 1).rsqrt() * w + w",
    "x.sum(dims), (x * x).sum(dims), x.argmax(dim)",
    "x.softmax(dim)",
    "(x * w.sin()).log_softmax(dim)",
    "x.logsumexp(dims)",
    "(x.softmax(dim) * w).sum(dims)",
    "x.exp() / x.exp().sum(dims, True), x.exp().sum(dims)",
    "x / x.abs().amax(dims, True)",
    "x * (w * w + 1).sqrt()",
    "x * w.exp() + x.sum(dims, True).tanh()",
    "(x * w.exp()).cumsum(dim)",
    "torch.cat([x * w.exp(), x.sin()], dim).softmax(1)",
    "F.pad(x * w.cos(), (1, 2)).contiguous() * 3",
    "x.contiguous() * 2, x.mT.contiguous() + 1",
    "x.contiguous() + x.flip(dim).contiguous()",
    "x.sub_(x.mean(dims, True).sin())",
    "x.mul_(w.sigmoid())",
    "x.masked_fill_(w > 0, 2.0)",
]
# Of the largest result. Sums are in another order than eager's, and later ops inherit that.
TOLERANCES = {torch.float32: 3e-5, torch.float64: 1e-11, torch.bfloat16: 3e-2}


def check_case(number, target):
    pick, shape = random.Random(number), ()
    while not 300 < math.prod(shape) < (9000 if target == "simulate" else 300_000):
        shape = pick.choices(EXTENTS, k=4)
    a, b, c, d = order = pick.sample(range(4), 4)  # in memory, outermost first
    dims = pick.choice([[b, d], [a, b, d], [c], [b], pick.sample(order, pick.randint(1, 3))])
    of_w = pick.choice([[d], [c, d], [a, d], pick.sample(order, 2)])
    dynamic = [i for i in order if shape[i] > 1 and pick.random() < 0.15]
    dtype, source = pick.choice([torch.float32, *TOLERANCES]), pick.choice(PROGRAMS)
    names = {"torch": torch, "F": F, "dims": dims, "dim": dims[0]}
    function = eval(f"lambda x, w: ({source})", names)
    print(number, source, shape, order, dims, of_w, dynamic, dtype)

    def inputs(shape):
        shapes = shape, [n if i in of_w else 1 for i, n in enumerate(shape)]
        made = (torch.empty_permuted(s, order, dtype=dtype).normal_() for s in shapes)
        return duplicate(tuple(made), device_of(target))

    torch.manual_seed(number)
    sizes = tuple({i: Dim.AUTO for i in dynamic if i in has} for has in (order, of_w))
    fast = build(function, inputs(shape), target, dynamic_shapes=sizes)
    smaller = [pick.choice((2, 3, 9)) if i in dynamic else n for i, n in enumerate(shape)]
    for side, given in zip(SIDES, map(inputs, (shape, smaller)), strict=True):
        wanted = function(*duplicate(given, device_of(target)))
        with fenced_results() if target == "cpu" else contextlib.nullcontext() as results:
            if results is not None:
                results.side, given = side, [fenced(x, side) for x in given]
            got = fast(*given)
        for ours, theirs in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
            most = max(theirs.abs().max().item(), 1) * theirs.is_floating_point()
            torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCES[dtype] * most)


@on_every_target
def test_sample(target):
    for number in range(24 if target == "cpu" else 5):
        check_case(number, target)


@pytest.mark.sweep
@on_every_target
@pytest.mark.parametrize("start", range(100, 1100, 50))
def test_sweep(start, target):
    for number in range(start, start + (10 if target == "simulate" else 50)):
        check_case(number, target)
